"""Turns a term into a union of shapes.

Everything is one operation, `within`: the part of a shape that a term allows. Working inside a shape prunes
early, since most alternatives of a `oneOf` or a `not` contradict what is already known.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from constrain.errors import SchemaError
from constrain.grammar.nodes import Choice
from constrain.schema.sets.effort import Effort
from constrain.schema.sets.numbers import NumberShape
from constrain.schema.sets.objects import ANY_OBJECT, KeyRule, ObjectShape
from constrain.schema.sets.overlap import (
    MOST_EXCEPTIONS,
    MOST_RIVALS_IN_DEPTH,
    UnsureKeys,
    is_tangled,
    plainest,
    untangled,
)
from constrain.schema.sets.strings import ANY_STRING, StringShape
from constrain.schema.sets.terms import (
    FALSE,
    IGNORED,
    TRUE,
    All,
    Leaf,
    Names,
    Not,
    One,
    Shape,
    Some,
    Source,
    Term,
    negate,
)
from constrain.schema.sets.values import WHOLE_KINDS, where_applicable

Shapes = Sequence[Shape]

_PROBE_DEPTH = 6


class Algebra:
    """`body_of` reads a subschema when it is first needed."""

    def __init__(self, body_of: Callable[[Source], Term], effort: Effort) -> None:
        self._body_of = body_of
        self.effort = effort
        self._known: dict[tuple[Shape, Term], Shapes] = {}
        self._empty: dict[Term, bool] = {TRUE: False, FALSE: True}
        self._complements: dict[Shape, Shapes] = {}
        self._known_names: dict[Names, tuple[Leaf, Leaf]] = {}
        self._open: set[Source] = set()
        self._probes = 0

    def shapes(self, term: Term) -> list[Shape]:
        """The values of `term`, of all kinds."""
        body = self._body_of(term) if type(term) is Source else term
        if type(body) is Leaf:
            return [shape for shapes in body.shapes.values() for shape in shapes]
        kinds: Iterable[str] = WHOLE_KINDS
        if type(body) is All and body.parts and type(body.parts[0]) is Leaf:
            kinds = body.parts[0].shapes
        return [shape for kind in kinds for shape in self.within(WHOLE_KINDS[kind], term)]

    def sure_shapes(self, term: Term) -> list[Shape]:
        """The values of `term` that may be written."""
        return [shape for shape in self.shapes(term) if not shape.unsure]

    def is_empty(self, term: Term) -> bool:
        """True only if `term` surely allows nothing. What lies deep, the engine prunes."""
        empty = self._empty.get(term)
        if empty is None:
            if self._probes == _PROBE_DEPTH or is_tangled(term):
                return False
            self._empty[term] = False
            self._probes += 1
            outer, self._open = self._open, set()
            empty = self._empty[term] = not self.shapes(term)
            self._open = outer
            self._probes -= 1
        return empty

    def within(self, shape: Shape, term: Term) -> Shapes:
        """The values of `shape` that `term` allows."""
        if term is TRUE or term is IGNORED or shape.kind == "omitted":
            return (shape,)
        if type(term) is Leaf and (shape.kind not in term.shapes or shape is WHOLE_KINDS[shape.kind]):
            return term.shapes.get(shape.kind, ())
        found = self._known.get((shape, term))
        if found is None:
            found = self._known[shape, term] = self._restrict(shape, term)
        return found

    def _restrict(self, shape: Shape, term: Term) -> Shapes:
        if type(term) is Source:
            return self._read(shape, term)
        if type(term) is Leaf:
            return self._meet(shape, term.shapes[shape.kind])
        if type(term) is All:
            return self._all([shape], sorted(term.parts, key=lambda part: type(part) is Not))
        if type(term) is Some:
            return self._some(shape, term.parts)
        if type(term) is One:
            return self._one(shape, term)
        if type(term) is Names:
            return self._between(shape, *self._name_rules(term)) if shape.kind == "object" else (shape,)
        return self._outside(shape, negate(term))

    def _read(self, shape: Shape, source: Source) -> Shapes:
        if source in self._open:
            raise SchemaError(f"{source.place()}: the schema refers to itself without going into a value")
        self._open.add(source)
        found = self.within(shape, self._body_of(source))
        self._open.remove(source)
        return found

    def _outside(self, shape: Shape, term: Term) -> Shapes:
        """The values of `shape` that `term` does not allow."""
        if not self.within(shape, term):
            return (shape,)
        if type(term) is Source:
            return self.within(shape, negate(self._body_of(term)))
        if type(term) is All:
            return self._some(shape, map(negate, term.parts))
        if type(term) is Some:
            return self._all([shape], map(negate, term.parts))
        if type(term) is One:
            possible = [part for part in term.parts if self.within(shape, part)]
            self.effort.spend(len(possible) ** 2 // 2)
            return self._some(shape, [All(map(negate, possible)), *map(All, combinations(possible, 2))])
        if type(term) is Names:
            if shape.kind != "object":
                return ()
            strict, generous = self._name_rules(term)
            return self._between(shape, negate(generous), negate(strict))
        assert type(term) is Leaf
        return self.effort.multiply([shape], term.shapes[shape.kind], self._each_without)

    def _each_without(self, shapes: Shapes, excluded: Shape) -> Shapes:
        return _union([found for shape in shapes for found in self._without(shape, excluded)])

    def _without(self, shape: Shape, excluded: Shape) -> Shapes:
        if not self._meet(shape, [excluded]):
            return (shape,)
        if excluded not in self._complements:
            self._complements[excluded] = excluded.complement()
        return self._meet(shape, self._complements[excluded])

    def _meet(self, shape: Shape, others: Shapes) -> Shapes:
        whole = WHOLE_KINDS[shape.kind]
        if shape is whole:
            return others
        if whole in others or shape in others:
            return (shape,)
        found: list[Shape] = []
        for other in others:
            met = shape.meet(other, self.is_empty)
            self.effort.spend(sum(each.weight() for each in met))
            found += met
        return _union(found)

    def _all(self, shapes: Shapes, terms: Iterable[Term]) -> Shapes:
        return self.effort.multiply(shapes, list(terms), self._each_within)

    def _each_within(self, shapes: Shapes, term: Term) -> Shapes:
        if len(shapes) == 1:
            return self.within(shapes[0], term)
        self.effort.spend(len(shapes))
        return _union([found for shape in shapes for found in self.within(shape, term)])

    def _some(self, shape: Shape, terms: Iterable[Term]) -> Shapes:
        found: list[Shape] = []
        for term in terms:
            allowed = self.within(shape, term)
            if shape in allowed:
                return (shape,)
            found += allowed
        return _union(found)

    def _one(self, shape: Shape, one: One) -> Shapes:
        branches = [(part, allowed) for part in one.parts if (allowed := self.within(shape, part))]
        if len(branches) > 1 and (listed := _listed_once([allowed for _, allowed in branches])) is not None:
            return listed
        self.effort.spend_on_pairs(sum(len(allowed) for _, allowed in branches))
        rivals: list[list[Term]] = [[] for _ in branches]

        def only_in(index: int) -> Shapes:
            part, allowed = branches[index]
            for later in range(index + 1, len(branches)):
                if not self.are_disjoint(allowed, branches[later][1]):
                    rivals[index].append(branches[later][0])
                    rivals[later].append(part)
            return self._failing(allowed, rivals[index], one.source)

        return _union([shape for found in self.effort.map(only_in, range(len(branches))) for shape in found])

    def _failing(self, shapes: Shapes, rivals: list[Term], source: Source) -> Shapes:
        """The values of one branch of a `oneOf` that are in none of its rivals."""
        most = len(shapes) + MOST_EXCEPTIONS
        for rival in rivals:
            shapes = self._all(shapes, [negate(rival)])
            if len(rivals) > MOST_RIVALS_IN_DEPTH:
                shapes = untangled(shapes, source)
            if len(rivals) > 1:
                shapes = plainest(shapes, most, source)
        return shapes

    def are_disjoint(self, firsts: Shapes, seconds: Shapes) -> bool:
        """A quick test for objects that differ in a required name, as most branches do."""
        return all(
            type(first) is ObjectShape
            and type(second) is ObjectShape
            and first.clashes(second, self.is_empty)
            for first in firsts
            for second in seconds
        )

    def _between(self, shape: Shape, sure: Term, possible: Term) -> Shapes:
        found = self.within(shape, sure)
        return [*found, UnsureKeys()] if possible is not sure and self.within(shape, possible) else found

    def _name_rules(self, term: Names) -> tuple[Leaf, Leaf]:
        """The objects whose keys surely obey `term`, and those whose keys may."""
        if term not in self._known_names:
            outer, self._open = self._open, set()
            names = [name for name in self.within(ANY_STRING, term.names) if isinstance(name, StringShape)]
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
