"""Keeps a `oneOf` of many overlapping objects small.

An object must fail every other branch, and the ways to fail multiply. Most of them are exotic: the object has
the keys of several branches, with values that are wrong for each. Those are left out, which is never done
silently and never lets an invalid value in.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from constrain.schema.sets.objects import ObjectShape
from constrain.schema.sets.terms import FALSE, TRUE, Leaf, Not, Shape, Subschema, Term, conjuncts

# The shapes that excluding its rivals may add to one branch.
MOST_ADDED_SHAPES = 24
# With more rivals than this, a branch is not told apart from them by nested values.
MOST_RIVALS_IN_DEPTH = 2


@dataclass(slots=True, eq=False)
class Omitted(Shape):
    """Stands for valid objects that were left out, so that a union without them is not empty."""

    kind = "omitted"

    source: Subschema


class UnsureKeys(Shape):
    """Like `Omitted`, for objects with a key that may or may not have the format of `propertyNames`."""

    kind = "omitted"
    unsure = True


def has_nested_negations(term: Term) -> bool:
    """Whether `term` negates several schemas that have subschemas, so that it could multiply out in turn."""
    negated = [part.inverse for part in conjuncts(term) if type(part) is Not]
    return len(negated) > 1 and sum(map(_has_subschemas, negated)) > 1


def _has_subschemas(term: Term | None) -> bool:
    return term.has_subschemas if type(term) is Subschema else type(term) is not Leaf


def without_nested_negations(shapes: Sequence[Shape], source: Subschema) -> Sequence[Shape]:
    """Leave out the objects with a member that `has_nested_negations`."""
    kept: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, ObjectShape):
            nested = [name for name, term in shape.properties.items() if has_nested_negations(term)]
            if (
                shape.required.intersection(nested)
                or sum(rule.value is not TRUE for rule in shape.witnesses) > 1
            ):
                continue
            for name in nested:
                shape = shape.with_member(name, FALSE)
        kept.append(shape)
    return kept if kept == list(shapes) else [*kept, Omitted(source)]


def keep_simplest(shapes: Sequence[Shape], most: int, source: Subschema) -> Sequence[Shape]:
    """At most `most` shapes: those that ask for the fewest members."""
    if len(shapes) <= most or shapes[0].kind != "object":
        return shapes
    objects = [shape for shape in shapes if isinstance(shape, ObjectShape)]
    objects.sort(key=lambda shape: len(shape.required) + len(shape.witnesses))
    return [*objects[: most - 1], Omitted(source)]
