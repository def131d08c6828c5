"""`uniqueItems`, which no grammar can say in general.

The engine remembers the keys of an object, so the items of a list can be written as keys with one spelling
each. Any other array must have so few values that they can all be listed.
"""

import math
from dataclasses import replace
from itertools import product
from typing import Any

from constrain.grammar import automata
from constrain.grammar.build import choice
from constrain.grammar.nodes import EMPTY, Members, NamedMember, Node, OtherMember
from constrain.schema.sets.algebra import Algebra
from constrain.schema.sets.arrays import ArrayShape
from constrain.schema.sets.numbers import NumberShape
from constrain.schema.sets.objects import ObjectShape
from constrain.schema.sets.strings import StringShape
from constrain.schema.sets.terms import FALSE, Shape, Term
from constrain.schema.sets.values import ConstantShape, enumeration, identity
from constrain.schema.write.canonical import Canonical
from constrain.schema.write.layout import Layout, after
from constrain.schema.write.spelling import one_spelling

_MOST_LISTED = 2000
_DEEPEST_LISTED = 8
_ABSENT = object()


def unique_list(shape: ArrayShape, algebra: Algebra, layout: Layout, canonical: Canonical) -> Node:
    """The inside of a plain list of distinct items."""
    items = algebra.sure_shapes(shape.rest)
    strings = [item for item in items if isinstance(item, StringShape)]
    if len(strings) == len(items):
        keys, opener = choice(map(one_spelling, strings)), layout.inner.quote
    else:
        keys, opener = canonical.values([shape.rest])[shape.rest], after(layout.inner.space, EMPTY)
    # The engine counts on its other keys not running out before the minimum, and is quicker with named ones.
    algebra.effort.spend(shape.low)
    options = sum(len(getattr(item, "options", None) or ()) for item in items)
    listed = automata.list_texts(keys, max(shape.low, options))
    named = tuple(NamedMember(key, EMPTY) for key in listed or ())
    others = (OtherMember(keys, EMPTY),) if listed is None else ()
    return Members(named, others, opener, layout.comma, False, shape.low, shape.high)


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
                for met in algebra.within(loose, enumeration("const", [array]))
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
        for shape in self._algebra.sure_shapes(term):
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
