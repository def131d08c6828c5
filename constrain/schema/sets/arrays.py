"""Sets of arrays."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from constrain.schema.sets.terms import (
    FALSE,
    TRUE,
    IsEmpty,
    Shape,
    Term,
    conjoin,
    conjuncts,
    min_bound,
    most_general,
    negate,
)


class Count(NamedTuple):
    """From `low` to `high` of the items from index `start` on are in `term`."""

    term: Term
    low: int = 1
    high: int | None = None
    start: int = 0


@dataclass(slots=True, eq=False)
class ArrayShape(Shape):
    """`unique` (no two items are equal) and `repeating` (some are) hold the keyword's pointer."""

    kind = "array"

    prefix: tuple[Term, ...] = ()
    rest: Term = TRUE
    low: int = 0
    high: int | None = None
    counts: tuple[Count, ...] = ()
    unique: str | None = None
    repeating: str | None = None

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def intersect(self, other: "ArrayShape", is_empty: IsEmpty) -> Sequence["ArrayShape"]:
        size = max(len(self.prefix), len(other.prefix))
        met = ArrayShape(
            tuple(conjoin(self.item(index), other.item(index)) for index in range(size)),
            conjoin(self.rest, other.rest),
            max(self.low, other.low),
            min_bound(self.high, other.high),
            tuple(dict.fromkeys(self.counts + other.counts)),
            self.unique or other.unique,
            self.repeating or other.repeating,
        )
        return () if met._is_impossible(is_empty) else (met,)

    def _is_impossible(self, is_empty: IsEmpty) -> bool:
        size = len(self.prefix) + 1
        return (
            (self.high is not None and self.low > self.high)
            or bool(self.unique and self.repeating)
            or any(is_empty(self.item(index)) for index in range(min(self.low, size)))
            or any(
                all(is_empty(conjoin(term, count.term)) for term in (*self.prefix[count.start :], self.rest))
                for count in self.counts
                if count.low
            )
        )

    def complement(self) -> Sequence["ArrayShape"]:
        shapes = [
            ArrayShape((*[TRUE] * index, negate(term)), low=index + 1)
            for index, term in enumerate(self.prefix)
            if term is not TRUE
        ]
        if self.rest is FALSE:
            shapes.append(ArrayShape(low=len(self.prefix) + 1))
        elif self.rest is not TRUE:
            shapes.append(ArrayShape(counts=(Count(negate(self.rest), start=len(self.prefix)),)))
        if self.low:
            shapes.append(ArrayShape(high=self.low - 1))
        if self.high is not None:
            shapes.append(ArrayShape(low=self.high + 1))
        for term, low, high, _ in self.counts:
            if low:
                fewer = ArrayShape(counts=(Count(term, 0, low - 1),))
                shapes.append(fewer if low > 1 else ArrayShape(rest=negate(term)))
            if high is not None:
                shapes.append(ArrayShape(counts=(Count(term, high + 1),)))
        if self.unique:
            shapes.append(ArrayShape(low=2, repeating=self.unique))
        return shapes

    @classmethod
    def merge(cls, shapes: list["ArrayShape"]) -> list["ArrayShape"]:
        return [shapes[index] for index in most_general([shape._facts() for shape in shapes])]

    def _facts(self) -> frozenset[Hashable]:
        facts: list[Hashable] = [("rest", len(self.prefix), part) for part in conjuncts(self.rest)]
        facts += [(index, part) for index, term in enumerate(self.prefix) for part in conjuncts(term)]
        limits = {
            "low": self.low or None,
            "high": self.high,
            "unique": self.unique,
            "repeating": self.repeating,
        }
        return frozenset((*facts, *self.counts, *(limit for limit in limits.items() if limit[1] is not None)))


ANY_ARRAY = ArrayShape()
