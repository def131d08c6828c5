"""Turns a term into a union of shapes.

Everything is one operation, `restrict`: the part of a shape that a term allows. Working inside a shape prunes
early, since most alternatives of a `oneOf` or a `not` contradict what is already known.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from constrain.errors import SchemaError
from constrain.grammar.nodes import Choice
from constrain.schema.sets.budget import ExpansionBudget
from constrain.schema.sets.numbers import NumberShape
from constrain.schema.sets.objects import ANY_OBJECT, KeyRule, ObjectShape
from constrain.schema.sets.overlap import (
    MOST_ADDED_SHAPES,
    MOST_RIVALS_IN_DEPTH,
    UnsureKeys,
    has_nested_negations,
    keep_simplest,
    without_nested_negations,
)
from constrain.schema.sets.strings import ANY_STRING, StringShape
from constrain.schema.sets.terms import (
    FALSE,
    IGNORED,
    TRUE,
    AllOf,
    AnyOf,
    Leaf,
    Not,
    OneOf,
    PropertyNames,
    Shape,
    Subschema,
    Term,
    negate,
)
from constrain.schema.sets.values import WHOLE_KINDS, where_applicable

Shapes = Sequence[Shape]

_PROBE_DEPTH = 6


class Algebra:
    """`body_of` reads a subschema when it is first needed."""

    def __init__(self, body_of: Callable[[Subschema], Term], budget: ExpansionBudget) -> None:
        self._body_of = body_of
        self.budget = budget
        self._known: dict[tuple[Shape, Term], Shapes] = {}
        self._empty: dict[Term, bool] = {TRUE: False, FALSE: True}
        self._complements: dict[Shape, Shapes] = {}
        self._known_names: dict[PropertyNames, tuple[Leaf, Leaf]] = {}
        self._open: set[Subschema] = set()
        self._probes = 0

    def shapes(self, term: Term) -> list[Shape]:
        """The values of `term`, of all kinds."""
        body = self._body_of(term) if type(term) is Subschema else term
        if type(body) is Leaf:
            return [shape for shapes in body.shapes.values() for shape in shapes]
        kinds: Iterable[str] = WHOLE_KINDS
        if type(body) is AllOf and body.parts and type(body.parts[0]) is Leaf:
            kinds = body.parts[0].shapes
        return [shape for kind in kinds for shape in self.restrict(WHOLE_KINDS[kind], term)]

    def writable_shapes(self, term: Term) -> list[Shape]:
        """The values of `term` that may be written."""
        return [shape for shape in self.shapes(term) if not shape.unsure]

    def is_empty(self, term: Term) -> bool:
        """True only if `term` surely allows nothing. Deeper emptiness is left for the engine to prune."""
        empty = self._empty.get(term)
        if empty is None:
            if self._probes == _PROBE_DEPTH or has_nested_negations(term):
                return False
            self._empty[term] = False
            self._probes += 1
            outer, self._open = self._open, set()
            empty = self._empty[term] = not self.shapes(term)
            self._open = outer
            self._probes -= 1
        return empty

    def restrict(self, shape: Shape, term: Term) -> Shapes:
        """The values of `shape` that `term` allows."""
        if term is TRUE or term is IGNORED or shape.kind == "omitted":
            return (shape,)
        if type(term) is Leaf and (shape.kind not in term.shapes or shape is WHOLE_KINDS[shape.kind]):
            return term.shapes.get(shape.kind, ())
        found = self._known.get((shape, term))
        if found is None:
            found = self._known[shape, term] = self._restrict_uncached(shape, term)
        return found

    def _restrict_uncached(self, shape: Shape, term: Term) -> Shapes:
        if type(term) is Subschema:
            return self._read(shape, term)
        if type(term) is Leaf:
            return self._intersect(shape, term.shapes[shape.kind])
        if type(term) is AllOf:
            return self._restrict_to_all([shape], sorted(term.parts, key=lambda part: type(part) is Not))
        if type(term) is AnyOf:
            return self._restrict_to_any(shape, term.parts)
        if type(term) is OneOf:
            return self._restrict_to_one(shape, term)
        if type(term) is PropertyNames:
            return self._restrict_keys(shape, *self._name_rules(term)) if shape.kind == "object" else (shape,)
        return self._subtract(shape, negate(term))

    def _read(self, shape: Shape, source: Subschema) -> Shapes:
        if source in self._open:
            raise SchemaError(f"{source.place()}: the schema refers to itself without going into a value")
        self._open.add(source)
        found = self.restrict(shape, self._body_of(source))
        self._open.remove(source)
        return found

    def _subtract(self, shape: Shape, term: Term) -> Shapes:
        """The values of `shape` that `term` does not allow."""
        if not self.restrict(shape, term):
            return (shape,)
        if type(term) is Subschema:
            return self.restrict(shape, negate(self._body_of(term)))
        if type(term) is AllOf:
            return self._restrict_to_any(shape, map(negate, term.parts))
        if type(term) is AnyOf:
            return self._restrict_to_all([shape], map(negate, term.parts))
        if type(term) is OneOf:
            possible = [part for part in term.parts if self.restrict(shape, part)]
            self.budget.spend(len(possible) ** 2 // 2)
            return self._restrict_to_any(
                shape, [AllOf(map(negate, possible)), *map(AllOf, combinations(possible, 2))]
            )
        if type(term) is PropertyNames:
            if shape.kind != "object":
                return ()
            strict, generous = self._name_rules(term)
            return self._restrict_keys(shape, negate(generous), negate(strict))
        assert type(term) is Leaf
        return self.budget.multiply([shape], term.shapes[shape.kind], self._subtract_shape_from_each)

    def _subtract_shape_from_each(self, shapes: Shapes, excluded: Shape) -> Shapes:
        return _union([found for shape in shapes for found in self._subtract_shape(shape, excluded)])

    def _subtract_shape(self, shape: Shape, excluded: Shape) -> Shapes:
        if not self._intersect(shape, [excluded]):
            return (shape,)
        if excluded not in self._complements:
            self._complements[excluded] = excluded.complement()
        return self._intersect(shape, self._complements[excluded])

    def _intersect(self, shape: Shape, others: Shapes) -> Shapes:
        whole = WHOLE_KINDS[shape.kind]
        if shape is whole:
            return others
        if whole in others or shape in others:
            return (shape,)
        found: list[Shape] = []
        for other in others:
            met = shape.intersect(other, self.is_empty)
            self.budget.spend(sum(each.weight() for each in met))
            found += met
        return _union(found)

    def _restrict_to_all(self, shapes: Shapes, terms: Iterable[Term]) -> Shapes:
        return self.budget.multiply(shapes, list(terms), self._restrict_each)

    def _restrict_each(self, shapes: Shapes, term: Term) -> Shapes:
        if len(shapes) == 1:
            return self.restrict(shapes[0], term)
        self.budget.spend(len(shapes))
        return _union([found for shape in shapes for found in self.restrict(shape, term)])

    def _restrict_to_any(self, shape: Shape, terms: Iterable[Term]) -> Shapes:
        found: list[Shape] = []
        for term in terms:
            allowed = self.restrict(shape, term)
            if shape in allowed:
                return (shape,)
            found += allowed
        return _union(found)

    def _restrict_to_one(self, shape: Shape, one: OneOf) -> Shapes:
        branches = [(part, allowed) for part in one.parts if (allowed := self.restrict(shape, part))]
        if len(branches) > 1 and (listed := _listed_once([allowed for _, allowed in branches])) is not None:
            return listed
        self.budget.spend_on_pairs(sum(len(allowed) for _, allowed in branches))
        rivals: list[list[Term]] = [[] for _ in branches]

        def only_in(index: int) -> Shapes:
            part, allowed = branches[index]
            for later in range(index + 1, len(branches)):
                if not self.are_disjoint(allowed, branches[later][1]):
                    rivals[index].append(branches[later][0])
                    rivals[later].append(part)
            return self._exclude_rivals(allowed, rivals[index], one.source)

        return _union([shape for found in self.budget.map(only_in, range(len(branches))) for shape in found])

    def _exclude_rivals(self, shapes: Shapes, rivals: list[Term], source: Subschema) -> Shapes:
        """The values of one branch of a `oneOf` that are in none of its rivals."""
        most = len(shapes) + MOST_ADDED_SHAPES
        for rival in rivals:
            shapes = self._restrict_to_all(shapes, [negate(rival)])
            if len(rivals) > MOST_RIVALS_IN_DEPTH:
                shapes = without_nested_negations(shapes, source)
            if len(rivals) > 1:
                shapes = keep_simplest(shapes, most, source)
        return shapes

    def are_disjoint(self, firsts: Shapes, seconds: Shapes) -> bool:
        """True for objects that differ in a required key, as most branches do. It may miss other cases."""
        return all(
            type(first) is ObjectShape
            and type(second) is ObjectShape
            and first.clashes(second, self.is_empty)
            for first in firsts
            for second in seconds
        )

    def _restrict_keys(self, shape: Shape, sure: Term, possible: Term) -> Shapes:
        """The objects in `sure`, and a marker if `possible` has more."""
        found = self.restrict(shape, sure)
        return [*found, UnsureKeys()] if possible is not sure and self.restrict(shape, possible) else found

    def _name_rules(self, term: PropertyNames) -> tuple[Leaf, Leaf]:
        """The objects whose keys surely obey `term`, and those whose keys may."""
        if term not in self._known_names:
            outer, self._open = self._open, set()
            names = [name for name in self.restrict(ANY_STRING, term.names) if isinstance(name, StringShape)]
            self._open = outer
            sure = [name for name in names if not name.unsure]
            strict = _with_keys(sure)
            self._known_names[term] = strict, strict if sure == names else _with_keys(names)
        return self._known_names[term]


def _with_keys(names: list[StringShape]) -> Leaf:
    if ANY_STRING in names:
        return where_applicable(ANY_OBJECT)
    pattern = names[0].language() if len(names) == 1 else Choice(tuple(name.language() for name in names))
    return where_applicable(ObjectShape({}, rules=(KeyRule((pattern,), False, FALSE),)))


def _union(shapes: list[Shape]) -> Shapes:
    if len(shapes) < 2:
        return shapes
    omitted = {type(shape): shape for shape in reversed(shapes) if shape.kind == "omitted"}
    kept = [shape for shape in dict.fromkeys(shapes) if shape.kind != "omitted"]
    return [*(type(kept[0]).merge(kept) if len(kept) > 1 else kept), *omitted.values()]


def _listed_once(branches: list[Shapes]) -> Shapes | None:
    """If each branch is a list of scalars, those in exactly one. Pair by pair, a long list would be slow."""
    lists = [shape for shapes in branches for shape in shapes if isinstance(shape, StringShape | NumberShape)]
    if len(lists) != len(branches) or any(len(shapes) > 1 for shapes in branches):
        return None
    if any(shape.options is None or shape.unsure for shape in lists):
        return None
    if len({shape.bare for shape in lists if isinstance(shape, NumberShape)}) > 1:
        return None
    seen = Counter(option for shape in lists for option in shape.options or ())
    once: list[Any] = [
        (shape, [option for option in shape.options or () if seen[option] == 1]) for shape in lists
    ]
    return _union([replace(shape, options=frozenset(options)) for shape, options in once if options])
