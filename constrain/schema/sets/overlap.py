"""Keeps a `oneOf` of many overlapping objects small.

An object must fail every other branch, and the ways to fail multiply. Most of them are exotic: the object has
the keys of several branches, with values that are wrong for each. Those are left out, which is never done
silently and never lets an invalid value in.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from constrain.schema.sets.objects import ObjectShape
from constrain.schema.sets.terms import FALSE, TRUE, Leaf, Not, Shape, Source, Term, conjuncts

MOST_EXCEPTIONS = 24
MOST_RIVALS_IN_DEPTH = 2


@dataclass(slots=True, eq=False)
class Omitted(Shape):
    """Stands for valid objects that were left out, so that a union without them is not empty."""

    kind = "omitted"

    source: Source


class UnsureKeys(Shape):
    """Stands likewise for objects with a key that may or may not have the format of `propertyNames`."""

    kind = "omitted"
    unsure = True


def is_tangled(term: Term) -> bool:
    """Whether `term` negates several schemas that have subschemas, so that it could multiply out in turn."""
    negated = [part.inverse for part in conjuncts(term) if type(part) is Not]
    return len(negated) > 1 and sum(map(_has_subschemas, negated)) > 1


def _has_subschemas(term: Term | None) -> bool:
    return term.has_subschemas if type(term) is Source else type(term) is not Leaf


def untangled(shapes: Sequence[Shape], source: Source) -> Sequence[Shape]:
    """Without the objects that have a tangled member."""
    kept: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, ObjectShape):
            tangled = [name for name, term in shape.properties.items() if is_tangled(term)]
            if (
                shape.required.intersection(tangled)
                or sum(rule.value is not TRUE for rule in shape.witnesses) > 1
            ):
                continue
            for name in tangled:
                shape = shape.having(name, FALSE)
        kept.append(shape)
    return kept if kept == list(shapes) else [*kept, Omitted(source)]


def plainest(shapes: Sequence[Shape], most: int, source: Source) -> Sequence[Shape]:
    """At most `most` shapes: those that ask for the fewest members."""
    if len(shapes) <= most or shapes[0].kind != "object":
        return shapes
    objects = [shape for shape in shapes if isinstance(shape, ObjectShape)]
    objects.sort(key=lambda shape: len(shape.required) + len(shape.witnesses))
    return [*objects[: most - 1], Omitted(source)]
