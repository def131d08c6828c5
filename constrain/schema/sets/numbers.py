"""Sets of numbers, in exact arithmetic. Every number here has a finite decimal expansion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from constrain.schema.sets.terms import IsEmpty, Shape

Number = int | Fraction

_MOST_LISTED = 16
# The automaton has a state for each remainder, and may have to search them all for a way to finish.
_LARGEST_MODULUS = 99_999
TOO_FINE = "the step has more than five significant digits"


class Bound(NamedTuple):
    value: Number
    exclusive: bool = False

    def as_upper(self) -> tuple[Number, bool]:
        """A key that puts the tightest upper bound first. Without it, the tightest lower one is last."""
        return self.value, not self.exclusive


@dataclass(slots=True, eq=False)
class NumberShape(Shape):
    """Either exactly the `options`, or the multiples of `step` in a range that none of `avoided` divides.

    With `bare`, integers are written without a fraction, as draft 4 and Python types want them. The `unsure`
    numbers are the integers that have one, such as 1.0.
    """

    kind = "number"

    options: frozenset[Number] | None = None
    low: Bound | None = None
    high: Bound | None = None
    step: Number | None = None
    avoided: frozenset[Number] = frozenset()
    bare: bool = False
    unsure: bool = False

    def allows(self, value: Number) -> bool:
        if self.options is not None:
            return value in self.options
        low, high = self.low, self.high
        return (
            (low is None or value > low.value or (value == low.value and not low.exclusive))
            and (high is None or value < high.value or (value == high.value and not high.exclusive))
            and (self.step is None or value % self.step == 0)
            and all(value % divisor for divisor in self.avoided)
        )

    def intersect(self, other: "NumberShape", is_empty: IsEmpty) -> Sequence["NumberShape"]:
        bare, unsure = self.bare or other.bare, self.unsure or other.unsure
        if bare and unsure:
            return ()
        for finite, rest in ((self, other), (other, self)):
            if finite.options is not None:
                return _finite(frozenset(filter(rest.allows, finite.options)), bare, unsure)
        low = max(filter(None, (self.low, other.low)), default=None)
        high = min(filter(None, (self.high, other.high)), key=Bound.as_upper, default=None)
        step = common_step(self.step, other.step)
        return NumberShape(None, low, high, step, self.avoided | other.avoided, bare, unsure).tightened()

    def tightened(self) -> tuple["NumberShape", ...]:
        """The same values, with bounds that are multiples of the step, and as options if they are few."""
        low, high, step = self.low, self.high, self.step
        if step is not None:
            if any(step % divisor == 0 for divisor in self.avoided):
                return ()
            low = low and Bound((low.value // step + (low.exclusive or low.value % step != 0)) * step)
            high = high and Bound((high.value // step - (high.exclusive and high.value % step == 0)) * step)
        if low and high:
            if low.value >= high.value:
                return _finite(frozenset(filter(self.allows, [low.value])), self.bare, self.unsure)
            if step is not None and (count := (high.value - low.value) // step + 1) <= _MOST_LISTED:
                values = (low.value + index * step for index in range(count))
                return _finite(frozenset(filter(self.allows, values)), self.bare, self.unsure)
        return (replace(self, low=low, high=high),)

    def complement(self) -> Sequence["NumberShape"]:
        shapes = [NumberShape(step=1, unsure=True)] if self.bare else []
        if self.options is not None:
            points = [None, *(Bound(value, True) for value in sorted(self.options)), None]
            return shapes + [NumberShape(low=low, high=high) for low, high in pairwise(points)]
        if self.step:
            shapes.append(NumberShape(avoided=frozenset([self.step])))
        if self.low:
            shapes.append(NumberShape(high=Bound(self.low.value, not self.low.exclusive)))
        if self.high:
            shapes.append(NumberShape(low=Bound(self.high.value, not self.high.exclusive)))
        return shapes

    @classmethod
    def merge(cls, shapes: list["NumberShape"]) -> list["NumberShape"]:
        merged = list(
            {
                (s.low, s.high, s.step, s.avoided, s.bare, s.unsure): s for s in shapes if not s.options
            }.values()
        )
        for flags in ((False, False), (True, False), (False, True)):
            options = [
                shape.options for shape in shapes if shape.options and (shape.bare, shape.unsure) == flags
            ]
            merged += _finite(frozenset().union(*options), *flags)
        return merged


ANY_NUMBER = NumberShape()


def _finite(options: frozenset[Number], bare: bool, unsure: bool) -> tuple[NumberShape, ...]:
    return (NumberShape(options, bare=bare, unsure=unsure),) if options else ()


def decimal_places(value: Number) -> int:
    places = 0
    while 10**places % value.denominator:
        places += 1
    return places


def step_digits(step: Number) -> str:
    return str(int(step * 10 ** decimal_places(step)))


def is_enforceable(step: Number) -> bool:
    return int(step_digits(step).rstrip("0")) <= _LARGEST_MODULUS


def common_step(first: Number | None, second: Number | None) -> Number | None:
    """The least common multiple."""
    if first is None or second is None:
        return first or second
    step = Fraction(
        math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator)
    )
    return step.numerator if step.denominator == 1 else step
