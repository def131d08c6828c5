"""Sets of strings, as automata over their decoded characters."""

from collections.abc import Sequence as Many
from dataclasses import dataclass, replace
from functools import lru_cache

from constrain.grammar import automata
from constrain.grammar.nodes import (
    ANY_CHAR,
    ANY_TEXT,
    Chars,
    Choice,
    Difference,
    Intersection,
    Length,
    Node,
    Options,
    Repeat,
)
from constrain.schema.sets.terms import IsEmpty, Shape, min_bound

# More alternatives than this become one pattern, so that they do not multiply.
_MOST_KEPT_APART = 3
# To find an intersection empty takes time exponential in its patterns, and the engine prunes it anyway.
_MOST_SEARCHED = 5


@dataclass(slots=True, eq=False)
class StringShape(Shape):
    """Either exactly the `options`, or a length, all of `patterns` and none of `avoided`."""

    kind = "string"

    options: frozenset[str] | None = None
    low: int = 0
    high: int | None = None
    patterns: tuple[Node, ...] = ()
    avoided: tuple[Node, ...] = ()
    unsure: bool = False

    def allows(self, text: str) -> bool:
        if self.options is not None:
            return text in self.options
        return (
            self.low <= len(text)
            and (self.high is None or len(text) <= self.high)
            and all(automata.matches(pattern, text.encode()) for pattern in self.patterns)
            and not any(automata.matches(pattern, text.encode()) for pattern in self.avoided)
        )

    def intersect(self, other: "StringShape", is_empty: IsEmpty) -> Many["StringShape"]:
        unsure = self.unsure or other.unsure
        if self.options is not None and other.options is not None:
            return _finite(self.options & other.options, unsure)
        for finite, rest in ((self, other), (other, self)):
            if finite.options is not None:
                return _finite(frozenset(filter(rest.allows, finite.options)), unsure)
        met = StringShape(
            None,
            max(self.low, other.low),
            min_bound(self.high, other.high),
            tuple(dict.fromkeys(self.patterns + other.patterns)),
            tuple(dict.fromkeys(self.avoided + other.avoided)),
            unsure,
        )
        if met.high is not None and met.low > met.high:
            return ()
        if not set(met.patterns).isdisjoint(met.avoided):
            return ()
        return () if len(met.patterns) <= _MOST_SEARCHED and met.matches_nothing() else (met,)

    def may_be_empty(self) -> bool:
        """Whether it has constraints that could contradict each other, such as a pattern and a length."""
        constraints = len(self.patterns) + len(self.avoided) + bool(self.low or self.high is not None)
        return constraints > 1 or any(isinstance(each, Intersection | Difference) for each in self.patterns)

    def matches_nothing(self) -> bool:
        return bool(self.patterns or self.avoided) and automata.is_empty(self.language())

    def complement(self) -> Many["StringShape"]:
        if self.options is not None:
            return (StringShape(avoided=(self.language(),)),)
        shapes = [StringShape(avoided=(pattern,)) for pattern in self.patterns]
        if self.low:
            shapes.append(StringShape(high=self.low - 1))
        if self.high is not None:
            shapes.append(StringShape(low=self.high + 1))
        return [*shapes, self] if self.unsure else shapes

    @classmethod
    def merge(cls, shapes: list["StringShape"]) -> list["StringShape"]:
        merged: list[StringShape] = []
        for unsure in (False, True):
            alike = [shape for shape in shapes if shape.unsure == unsure]
            others = [shape for shape in alike if shape.options is None]
            merged += _finite(frozenset().union(*(shape.options for shape in alike if shape.options)), unsure)
            merged += [_as_one(others)] if len(others) > _MOST_KEPT_APART else others
        return merged

    def language(self) -> Node:
        """The decoded texts, as a regular tree."""
        if self.options is not None:
            return Options(tuple(sorted(option.encode() for option in self.options)))
        return _language(self.low, self.high, self.patterns, self.avoided)


ANY_STRING = StringShape()


def _finite(options: frozenset[str], unsure: bool) -> tuple[StringShape, ...]:
    return (StringShape(options, unsure=unsure),) if options else ()


def _as_one(shapes: list[StringShape]) -> StringShape:
    """The union. Shared patterns stay outside it, or each further merge would hold copies of the last."""
    shared = tuple(each for each in shapes[0].patterns if all(each in shape.patterns for shape in shapes))
    rests = (
        replace(shape, patterns=tuple(each for each in shape.patterns if each not in shared)).language()
        for shape in shapes
    )
    return StringShape(patterns=(*shared, Choice(tuple(rests))), unsure=shapes[0].unsure)


@lru_cache(maxsize=1024)
def _language(low: int, high: int | None, patterns: tuple[Node, ...], avoided: tuple[Node, ...]) -> Node:
    first, *rest = patterns or (ANY_TEXT,)
    if low or high is not None:
        first = _bounded(first, low, high)
    node = Intersection((first, *rest)) if rest else first
    return Difference(node, Choice(avoided)) if avoided else node


def _bounded(pattern: Node, low: int, high: int | None) -> Node:
    """The texts of `pattern` with these lengths. A plain count, where that will do, needs fewer masks."""
    if isinstance(pattern, Repeat) and isinstance(pattern.body, Chars):
        return Repeat(pattern.body, max(pattern.low, low), min_bound(pattern.high, high))
    return Length(pattern, low, high, ANY_CHAR)
