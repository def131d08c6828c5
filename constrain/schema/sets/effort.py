"""Holds one compilation within `limits.schema_expansion`, and sees early when it cannot stay there."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from constrain._limits import limits
from constrain.schema.sets.terms import MOST_COMPARED

_Case = TypeVar("_Case")
_Factor = TypeVar("_Factor")
_Result = TypeVar("_Result")

_SAMPLE = 7
_WORTH_SAMPLING = 150


class Effort:
    """`place` gives the pointer of the subschema that is being worked on."""

    def __init__(self) -> None:
        self.place: Callable[[], str] = lambda: "#"
        self._alternatives = 0

    def spend(self, alternatives: int) -> None:
        self._alternatives += alternatives
        self._check(self._alternatives)

    def multiply(
        self,
        cases: Sequence[_Case],
        factors: Sequence[_Factor],
        step: Callable[[Sequence[_Case], _Factor], Sequence[_Case]],
        few: int = MOST_COMPARED,
    ) -> Sequence[_Case]:
        """What `step` makes of `cases` with each factor in turn.

        Once there are more than a `few`, and whenever they have doubled, a sample goes ahead to see whether
        the limit will hold. A sample cannot show cases absorbing each other, which ends at the default.
        """
        for index, factor in enumerate(factors):
            if len(cases) > few:
                few = 2 * len(cases)
                self._look_ahead(cases, factors[index:], step)
            cases = step(cases, factor)
        return cases

    def foresee(self, cases: Sequence[_Case], work: Callable[[_Case], object]) -> None:
        """Raise now if, to judge by a sample, `work` on every case would pass the limit."""
        if len(cases) > _WORTH_SAMPLING:
            _, cost = self._try(random.Random(0).sample(cases, _SAMPLE), work)
            self._check(self._alternatives + (len(cases) - _SAMPLE) * cost)

    def _look_ahead(
        self,
        cases: Sequence[_Case],
        factors: Sequence[_Factor],
        step: Callable[[Sequence[_Case], _Factor], Sequence[_Case]],
    ) -> None:
        chance = random.Random(0)
        count, forecast = float(len(cases)), float(self._alternatives)
        for factor in factors:
            sample = chance.sample(cases, min(_SAMPLE, len(cases)))
            results, cost = self._try([[case] for case in sample], step, factor)
            forecast += count * cost
            self._check(forecast)
            cases = [case for result in results for case in result]
            if not cases:
                return
            count *= len(cases) / len(sample)

    def _try(
        self, sample: Sequence[object], work: Callable[..., _Result], *arguments: object
    ) -> tuple[list[_Result], int]:
        """The results, and the median cost, which leaves out the work that is done once for all cases."""
        results, costs = [], []
        for case in sample:
            before = self._alternatives
            results.append(work(case, *arguments))
            costs.append(self._alternatives - before)
        return results, sorted(costs)[(len(costs) - 1) // 2]

    def _check(self, alternatives: float) -> None:
        if alternatives > limits.schema_expansion:
            raise limits.exceeded("schema_expansion", f"near {self.place()}, the alternatives of this schema")
