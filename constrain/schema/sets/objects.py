"""Sets of objects."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from constrain.grammar import automata
from constrain.grammar.nodes import Node
from constrain.schema.sets.terms import (
    FALSE,
    TRUE,
    AllOf,
    IsEmpty,
    Leaf,
    Shape,
    Term,
    conjoin,
    conjuncts,
    min_bound,
    most_general,
    negate,
)

_PROPERTIES_PER_ALTERNATIVE = 100


@dataclass(slots=True, eq=False)
class KeyRule:
    """A value for the keys that match one of `patterns` if `inside`, or else for those that match none."""

    patterns: tuple[Node, ...]
    inside: bool
    value: Term

    def meaning(self) -> Hashable:
        return self.patterns, self.inside, self.value

    def covers(self, name: str) -> bool:
        return self.inside == any(automata.matches(pattern, name.encode()) for pattern in self.patterns)


@dataclass(slots=True, eq=False)
class ObjectShape(Shape):
    """A set of objects.

    `properties` holds the whole constraint on each named key, and names every key in `required` and `needs`.
    `rules` and `witnesses` are about the other keys: each such member obeys the rules that cover its key, and
    each witness, which comes from negating a rule, must be obeyed by at least one member that it covers.
    `needs` pairs a key with one that must come with it. `declared` lists the keys whose order the schema
    gave. `facts` caches `_facts()`.
    """

    kind = "object"

    properties: dict[str, Term]
    required: frozenset[str] = frozenset()
    declared: tuple[str, ...] = ()
    rules: tuple[KeyRule, ...] = ()
    low: int = 0
    high: int | None = None
    needs: tuple[tuple[str, str], ...] = ()
    witnesses: tuple[KeyRule, ...] = ()
    facts: frozenset[Hashable] | None = None

    def value(self, name: str) -> Term:
        term = self.properties.get(name)
        return ruled_value(self.rules, name) if term is None else term

    def weight(self) -> int:
        return 1 + len(self.properties) // _PROPERTIES_PER_ALTERNATIVE

    def intersect(self, other: "ObjectShape", is_empty: IsEmpty) -> Sequence["ObjectShape"]:
        if self.clashes(other, is_empty):
            return ()
        met = [
            mine._joined(theirs)
            for mine in self.with_properties(other.properties)
            for theirs in other.with_properties(self.properties)
        ]
        if self.witnesses or other.witnesses:
            met = [
                shape for shape in met if not any(is_empty(shape.properties[name]) for name in shape.required)
            ]
        return [shape for shape in met if not shape._is_impossible(is_empty)]

    def clashes(self, other: "ObjectShape", is_empty: IsEmpty) -> bool:
        """Whether the shapes are disjoint because no value of some required key is allowed by both."""
        costly = []
        for name in sorted(self.required | other.required):
            mine, theirs = self.value(name), other.value(name)
            term = conjoin(mine, theirs)
            if term is FALSE:
                return True
            if term is not mine or name not in self.required:
                costly.append(term)
        return any(map(is_empty, costly))

    def with_properties(self, names: Iterable[str]) -> list["ObjectShape"]:
        """The same objects, with `names` in `properties` wherever one of them could be a witness.

        A witness is about unnamed keys, so each newly named key that could satisfy it becomes a case.
        """
        added = [name for name in names if name not in self.properties] if self.witnesses else ()
        if not added:
            return [self]
        properties = self.properties | {name: self.value(name) for name in added}
        shapes = [replace(self, properties=properties, witnesses=(), facts=None)]
        for witness in self.witnesses:
            covered = [name for name in added if witness.covers(name)]
            shapes = self.merge(
                [split for shape in shapes for split in shape._witness_cases(witness, covered)]
            )
        return shapes

    def _witness_cases(self, witness: KeyRule, names: list[str]) -> Iterable["ObjectShape"]:
        yield replace(self, witnesses=(*self.witnesses, witness), facts=None)
        for name in names:
            if (term := conjoin(self.properties[name], witness.value)) is not FALSE:
                yield self.with_member(name, term)

    def with_member(self, name: str, term: Term) -> "ObjectShape":
        """With `name` present and in `term`, or absent if `term` is `FALSE`."""
        required = self.required if term is FALSE else self.required | {name}
        return replace(self, properties=self.properties | {name: term}, required=required, facts=None)

    def _joined(self, other: "ObjectShape") -> "ObjectShape":
        properties = dict(self.properties)
        if other.rules:
            for name in self.properties.keys() - other.properties.keys():
                properties[name] = conjoin(properties[name], ruled_value(other.rules, name))
        for name, term in other.properties.items():
            properties[name] = conjoin(self.value(name), term)
        joined = ObjectShape(
            properties,
            self.required | other.required,
            tuple(dict.fromkeys(self.declared + other.declared)) if other.declared else self.declared,
            self.rules + tuple(rule for rule in other.rules if rule not in self.rules),
            max(self.low, other.low),
            min_bound(self.high, other.high),
            self.needs + tuple(need for need in other.needs if need not in self.needs),
            tuple({witness.meaning(): witness for witness in self.witnesses + other.witnesses}.values()),
        )
        # Callers see by identity that a constraint changed nothing.
        return self if _fields(joined) == _fields(self) else joined

    def _is_impossible(self, is_empty: IsEmpty) -> bool:
        if self.high is not None and max(self.low, len(self.required) + bool(self.witnesses)) > self.high:
            return True
        return any(
            is_empty(conjoin(rule.value, witness.value))
            for witness in self.witnesses
            for rule in self.rules
            if (not rule.patterns and not rule.inside)
            or (rule.patterns, rule.inside) == (witness.patterns, witness.inside)
        )

    def complement(self) -> Sequence["ObjectShape"]:
        """The shapes for a failure in anything but a tag keep the tags. So the complements of two branches
        with different tags contradict each other, and do not multiply."""
        tags = {name: term for name, term in self.properties.items() if type(term) is Leaf and term.tags}
        tagged = ObjectShape(dict(tags), self.required.intersection(tags))
        failures = self._other_failures(self.properties.keys() - tags.keys())
        if tags:
            failures = [shape._joined(tagged) for shape in failures]
        return [*map(self._failure, tags), *failures]

    def _failure(self, name: str) -> "ObjectShape":
        # A required name fails by being absent or wrong, which one shape can say.
        return ObjectShape({name: negate(self.properties[name])}, frozenset([name]) - self.required)

    def _other_failures(self, names: set[str]) -> list["ObjectShape"]:
        shapes = [
            self._failure(name)
            for name, term in self.properties.items()
            if name in names and (term is not TRUE or name in self.required)
        ]
        for rule in self.rules:
            witness = KeyRule(rule.patterns, rule.inside, negate(rule.value))
            shapes.append(ObjectShape(dict.fromkeys(self.properties, TRUE), witnesses=(witness,)))
        shapes += [ObjectShape({name: TRUE, needed: FALSE}, frozenset([name])) for name, needed in self.needs]
        if self.low:
            shapes.append(ObjectShape({}, high=self.low - 1))
        if self.high is not None:
            shapes.append(ObjectShape({}, low=self.high + 1))
        return shapes

    @classmethod
    def merge(cls, shapes: list["ObjectShape"]) -> list["ObjectShape"]:
        return [shapes[index] for index in most_general([shape._facts() for shape in shapes])]

    def _facts(self) -> frozenset[Hashable]:
        if self.facts is None:
            members = self.properties.items()
            facts: list[Hashable] = [member for member in members if type(member[1]) is not AllOf]
            facts += [
                (name, part) for name, term in members if type(term) is AllOf for part in conjuncts(term)
            ]
            facts += [
                *self.required,
                *self.rules,
                *self.needs,
                *map(KeyRule.meaning, self.witnesses),
                (self.declared,),
            ]
            facts += [bound for bound in enumerate((self.low or None, self.high)) if bound[1] is not None]
            if self.witnesses:
                facts += [(name, None) for name in self.properties]
            self.facts = frozenset(facts)
        return self.facts


ANY_OBJECT = ObjectShape({})

_fields = attrgetter("required", "rules", "needs", "witnesses", "low", "high", "declared", "properties")


def ruled_value(rules: Iterable[KeyRule], name: str) -> Term:
    """What the rules that cover `name` ask of its value."""
    term: Term = TRUE
    for rule in rules:
        if rule.covers(name) if rule.patterns else not rule.inside:
            term = conjoin(term, rule.value)
    return term
