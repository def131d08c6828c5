"""`uniqueItems`, which no grammar can say in general.

The engine remembers the keys of an object and lets none come twice. So the items of a list are written as
such keys, each value in one spelling. Any other array must have so few values that they can all be listed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

from constrain.grammar import automata
from constrain.grammar.build import choice, repeat
from constrain.grammar.nodes import (
    EMPTY,
    NOTHING,
    Literal,
    Members,
    NamedMember,
    Node,
    OtherMember,
    Sequence,
    Terminal,
)
from constrain.schema.sets.algebra import Algebra
from constrain.schema.sets.arrays import ArrayShape
from constrain.schema.sets.numbers import NumberShape
from constrain.schema.sets.objects import ObjectShape
from constrain.schema.sets.strings import StringShape
from constrain.schema.sets.terms import FALSE, Shape, Term
from constrain.schema.sets.values import ConstantShape, enumeration, identity
from constrain.schema.write.canonical import Canonical
from constrain.schema.write.layout import Layout, with_space
from constrain.schema.write.spelling import one_spelling, spelled_with_quote

_MOST_LISTED = 2000
_DEEPEST_LISTED = 8
_ABSENT = object()

WriteMembers = Callable[[ObjectShape], Node]


def unique_list(shape: ArrayShape, algebra: Algebra, layout: Layout, canonical: Canonical) -> Node:
    """The inside of a plain list of distinct items."""
    items = algebra.writable_shapes(shape.rest)
    strings = [item for item in items if isinstance(item, StringShape)]
    if len(strings) == len(items):
        keys, opener = choice(map(one_spelling, strings)), layout.inner.quote
    else:
        keys, opener = canonical.values([shape.rest])[shape.rest], with_space(layout.inner.space, EMPTY)
    # Few values become named keys, which are faster. Also, unnamed keys must not run out.
    algebra.budget.spend(shape.low)
    options = sum(len(getattr(item, "options", None) or ()) for item in items)
    listed = automata.list_texts(keys, max(shape.low, options))
    if listed is not None and len(listed) < shape.low:
        return NOTHING
    named = tuple(NamedMember(key, EMPTY) for key in listed or ())
    others = (OtherMember(keys, EMPTY),) if listed is None else ()
    return Members(named, others, opener, layout.comma, False, shape.low, shape.high)


def unique_by_first_member(
    shape: ArrayShape, algebra: Algebra, layout: Layout, canonical: Canonical, write_members: WriteMembers
) -> Node:
    """The inside of a list of objects that all begin with the same key, and differ in its value.

    Only that value is compared, so the other members need no canonical spelling.
    """
    items = [
        item
        for item in algebra.writable_shapes(shape.rest)
        if isinstance(item, ObjectShape) and item.declared and not item.needs and item.high != 0
    ]
    if not items:
        return NOTHING
    name = items[0].declared[0]
    items = [item for item in items if item.declared[0] == name]
    spellings = canonical.values(item.value(name) for item in items)
    members = tuple(
        OtherMember(keys, Sequence((_after_first(item, layout, write_members), layout.closing_brace)))
        for item in items
        # With few values to differ in, as under a tag, a model would be made to end its list early.
        if automata.list_texts(keys := spellings[item.value(name)], shape.low + _MOST_LISTED) is None
    )
    inner = layout.inner
    opener = Terminal(
        Sequence((inner.brace, inner.quote, Literal(spelled_with_quote(name)), layout.colon, inner.space))
    )
    return Members((), members, opener, layout.comma, False, shape.low, shape.high) if members else NOTHING


def _after_first(shape: ObjectShape, layout: Layout, write_members: WriteMembers) -> Node:
    """The members that follow the first declared one, with the comma before them."""
    name = shape.declared[0]
    rest = replace(
        shape.with_member(name, FALSE),
        required=shape.required - {name},
        low=max(shape.low - 1, 1),
        high=shape.high and shape.high - 1,
    )
    is_needed = bool(rest.required or shape.witnesses or shape.low > 1)
    return repeat(Sequence((layout.comma, write_members(rest))), int(is_needed), 1)


def listed_arrays(shape: ArrayShape, algebra: Algebra) -> list[ArrayShape] | None:
    """Each array of `shape` as a shape of its own, or None if there are too many."""
    arrays = _Lister(algebra).arrays(shape, 0)
    if arrays is None:
        return None
    loose = replace(shape, unique=None, repeating=None)
    found = []
    for array in arrays:
        if (len(set(map(identity, array))) == len(array)) == bool(shape.unique):
            found += [
                met
                for met in algebra.restrict(loose, enumeration("const", [array]))
                if isinstance(met, ArrayShape)
            ]
    return found


class _Lister:
    """Lists all the values of a term, and maybe others. Each method gives None for too many."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra

    def _values(self, term: Term, depth: int) -> list[Any] | None:
        if depth > _DEEPEST_LISTED:
            return None
        found: list[Any] = []
        for shape in self._algebra.writable_shapes(term):
            values = self._of_shape(shape, depth + 1)
            if values is None or len(found) + len(values) > _MOST_LISTED:
                return None
            found += values
        return found

    def _of_shape(self, shape: Shape, depth: int) -> list[Any] | None:
        if isinstance(shape, ArrayShape):
            return self.arrays(shape, depth)
        if isinstance(shape, ObjectShape):
            return self._objects(shape, depth)
        if isinstance(shape, StringShape | NumberShape | ConstantShape) and shape.options is not None:
            return sorted(shape.options, key=repr)
        return None

    def arrays(self, shape: ArrayShape, depth: int) -> list[Any] | None:
        found: list[Any] = []
        arrays: list[list[Any]] = [[]]
        while arrays:
            length = len(arrays[0])
            found += arrays if length >= shape.low else []
            if length == shape.high:
                break
            items = self._values(shape.item(length), depth)
            if items is None or length + len(found) + len(arrays) * len(items) > _MOST_LISTED:
                return None
            arrays = [[*array, item] for array in arrays for item in items]
            if shape.unique:
                arrays = [array for array in arrays if len(set(map(identity, array))) > length]
        return found

    def _objects(self, shape: ObjectShape, depth: int) -> list[Any] | None:
        if not any(rule.value is FALSE and not rule.patterns and not rule.inside for rule in shape.rules):
            return None
        columns: list[list[Any]] = []
        for name, term in shape.properties.items():
            values = self._values(term, depth)
            if values is None:
                return None
            columns.append(values if name in shape.required else [_ABSENT, *values])
        if math.prod(map(len, columns)) > _MOST_LISTED:
            return None
        return [
            {name: value for name, value in zip(shape.properties, row, strict=True) if value is not _ABSENT}
            for row in product(*columns)
        ]
