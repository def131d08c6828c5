"""`unevaluatedProperties` and `unevaluatedItems`.

What counts as evaluated depends on which subschemas a value passes. So the keyword becomes a list of cases,
each with a condition, under which it is an ordinary `additionalProperties` or `items`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from constrain.grammar.nodes import Node
from constrain.schema.read.containers import Child, item_keywords, list_at, mapping_at, subschema_at
from constrain.schema.read.keywords import read_pattern
from constrain.schema.sets.arrays import ArrayShape
from constrain.schema.sets.budget import ExpansionBudget
from constrain.schema.sets.objects import KeyRule, ObjectShape
from constrain.schema.sets.terms import TRUE, AllOf, AnyOf, Shape, Subschema, Term
from constrain.schema.sets.values import where_applicable


class Applied(NamedTuple):
    """A keyword that applies subschemas to the value itself.

    A value in `term` falls into exactly one case of each of `splits`. A case lists the terms that it passes.
    """

    term: Term
    splits: Iterable[Sequence[tuple[Term, ...]]]


class SchemaReader(Protocol):
    """What this module needs of the `Reader` that calls it."""

    budget: ExpansionBudget

    def read(self, source: Subschema) -> Term: ...
    def child(self, raw: object, parent: Subschema, path: tuple[object, ...]) -> Term: ...
    def applied(self, source: Subschema) -> Iterable[Applied]: ...


class _Case(NamedTuple):
    """Where all of `condition` holds, this much is evaluated."""

    condition: tuple[Term, ...] = ()
    everything: bool = False
    names: tuple[str, ...] = ()
    patterns: tuple[Node, ...] = ()
    first_items: int = 0
    contained: tuple[Term, ...] = ()

    def joined(self, other: "_Case") -> "_Case":
        return _Case(
            self.condition + other.condition,
            self.everything or other.everything,
            self.names + other.names,
            self.patterns + other.patterns,
            max(self.first_items, other.first_items),
            self.contained + other.contained,
        )


def unevaluated(root: Subschema, keyword: str, reader: SchemaReader) -> Term:
    """What `keyword` adds to the rest of `root`."""
    value = subschema_at(root, keyword, reader.child)

    def product(firsts: list[_Case], seconds: list[_Case]) -> list[_Case]:
        reader.budget.spend(len(firsts) * len(seconds))
        return [first.joined(second) for first in firsts for second in seconds]

    def passing(terms: tuple[Term, ...]) -> list[_Case]:
        found = [_Case(terms)]
        for term in terms:
            if isinstance(term, Subschema):
                reader.read(term)  # so that a wrong keyword is reported at its own place
                found = product(found, cases(term))
        return found

    def cases(source: Subschema) -> list[_Case]:
        if "$ref" in source.raw and source.scope.draft <= 7:
            return passing((reader.read(source),))
        found = [_evaluated_here(source, keyword, reader.child)]
        if found[0].everything or (keyword in source.raw and source is not root):
            return [_Case(everything=True)]
        for split in (split for keywords in reader.applied(source) for split in keywords.splits):
            alternatives = [case for terms in split for case in passing(terms)]
            if any(any(case[1:]) for case in alternatives):
                found = product(found, alternatives)
        return found

    if value is TRUE:
        return TRUE
    return AnyOf(AllOf((*case.condition, _for_unevaluated(case, keyword, value))) for case in cases(root))


def _evaluated_here(source: Subschema, keyword: str, child: Child) -> _Case:
    raw = source.raw
    if keyword == "unevaluatedProperties":
        patterns = tuple(
            read_pattern("patternProperties", text) for text in mapping_at(raw, "patternProperties")
        )
        return _Case((), "additionalProperties" in raw, tuple(mapping_at(raw, "properties")), patterns)
    first, rest = item_keywords(raw)
    counts = "contains" in raw and source.scope.draft > 2019
    contained = (subschema_at(source, "contains", child),) if counts else ()
    return _Case((), rest in raw, first_items=len(list_at(raw, first)), contained=contained)


def _for_unevaluated(case: _Case, keyword: str, value: Term) -> Term:
    if case.everything:
        return TRUE
    shape: Shape
    if keyword == "unevaluatedProperties":
        shape = ObjectShape(dict.fromkeys(case.names, TRUE), rules=(KeyRule(case.patterns, False, value),))
    else:
        shape = ArrayShape(
            (TRUE,) * case.first_items, AnyOf((value, *case.contained)) if case.contained else value
        )
    return where_applicable(shape)
