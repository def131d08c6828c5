"""Writes the inside of an object."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from constrain.grammar import automata
from constrain.grammar.nodes import NOTHING, Choice, Members, NamedMember, Node, OtherMember
from constrain.schema.sets.algebra import Algebra
from constrain.schema.sets.objects import KeyRule, ObjectShape
from constrain.schema.sets.strings import ANY_STRING, StringShape
from constrain.schema.sets.terms import FALSE, TRUE, Term, conjoin
from constrain.schema.write.layout import Layout
from constrain.schema.write.spelling import one_spelling, spelled_with_quote

_ANY_KEY = one_spelling(ANY_STRING)
# A split searches two automata, which costs this many alternatives, and double for each pattern in them.
_ALTERNATIVES_PER_SPLIT = 4
_FEW_REGIONS = 50


@dataclass(slots=True, eq=False)
class _Region:
    """Undeclared keys that obey the same rules. They match `matched`, and no other pattern of the object."""

    keys: StringShape
    matched: frozenset[Node]
    value: Term = TRUE

    def obeys(self, rule: KeyRule) -> bool:
        return rule.inside != self.matched.isdisjoint(rule.patterns)


_Assignment = list[tuple[_Region, Term]]


def write_members(
    shape: ObjectShape, algebra: Algebra, layout: Layout, value: Callable[[Term], Node]
) -> Node:
    """`value` writes a colon and the value after it."""

    def members(shape: ObjectShape, others: tuple[OtherMember, ...]) -> Node:
        if shape.needs:
            shape = _with_needs_required(shape)
        if not _can_meet_counts(shape, bool(others), algebra):
            return NOTHING
        named = _named(shape, value)
        ordered = layout.ordered and bool(shape.declared)
        return Members(named, others, layout.inner.quote, layout.comma, ordered, shape.low, shape.high)

    if not shape.low and not shape.witnesses and not any(rule.patterns for rule in shape.rules):
        term: Term = TRUE
        for rule in shape.rules:
            term = term if rule.inside else conjoin(term, rule.value)
        return members(shape, () if term is FALSE else (OtherMember(_ANY_KEY, value(term)),))

    algebra.budget.spend(shape.low)
    regions, names = _list_small_regions(shape, _regions(shape, algebra))
    others = tuple(OtherMember(one_spelling(region.keys), value(region.value)) for region in regions)
    alternatives = []
    for named in shape.with_properties(names):
        named = replace(
            named, properties=named.properties | {name: named.value(name) for name in names}, facts=None
        )
        for witnesses in _witness_members(named.witnesses, regions, algebra):
            required = tuple(OtherMember(one_spelling(keys), value(term), True) for keys, term in witnesses)
            alternatives += [members(case, others + required) for case in _without_needs(named, algebra)]
    return alternatives[0] if len(alternatives) == 1 else Choice(tuple(alternatives))


def undeclared_members(
    shape: ObjectShape, keys: StringShape, algebra: Algebra
) -> list[tuple[StringShape, Term]]:
    """These undeclared keys, in groups that each have one term for their values."""
    return [(region.keys, region.value) for region in _regions(shape, algebra, keys)]


def _with_needs_required(shape: ObjectShape) -> ObjectShape:
    """The same objects, with the keys that a required key depends on marked as required too."""
    required = shape.required
    while more := {needed for name, needed in shape.needs if name in required} - required:
        required |= more
    return replace(shape, required=required, facts=None)


def _can_meet_counts(shape: ObjectShape, has_others: bool, algebra: Algebra) -> bool:
    """The engine would prune what fails here too, but only once there is a vocabulary, and with no cause."""
    if shape.high is not None and shape.high < max(shape.low, len(shape.required)):
        return False
    if has_others or not shape.low:
        return True
    return shape.low <= sum(not algebra.is_empty(term) for term in shape.properties.values())


def _named(shape: ObjectShape, value: Callable[[Term], Node]) -> tuple[NamedMember, ...]:
    properties, required = shape.properties, shape.required
    if shape.declared != tuple(properties):
        properties = {name: properties[name] for name in shape.declared if name in properties} | properties
    if not shape.needs:
        return tuple(
            [
                NamedMember(spelled_with_quote(name), value(term), name in required)
                for name, term in properties.items()
            ]
        )
    indexes = {name: index for index, name in enumerate(properties)}
    needs: dict[str, tuple[int, ...]] = {}
    for name, needed in shape.needs:
        needs[name] = (*needs.get(name, ()), indexes[needed])
    return tuple(
        NamedMember(spelled_with_quote(name), value(term), name in required, needs.get(name, ()))
        for name, term in properties.items()
    )


def _regions(shape: ObjectShape, algebra: Algebra, keys: StringShape = ANY_STRING) -> list[_Region]:
    """Split the undeclared keys by the patterns that they match, and keep those that can have a value."""

    def split(regions: Sequence[_Region], pattern: Node) -> list[_Region]:
        algebra.budget.spend(sum(_ALTERNATIVES_PER_SPLIT << len(region.matched) for region in regions))
        return [part for region in regions for part in _split(region, pattern, algebra)]

    patterns = dict.fromkeys(pattern for rule in shape.rules + shape.witnesses for pattern in rule.patterns)
    regions = algebra.budget.multiply([_Region(keys, frozenset())], list(patterns), split, _FEW_REGIONS)
    for region in regions:
        for rule in filter(region.obeys, shape.rules):
            region.value = conjoin(region.value, rule.value)
    return [region for region in regions if not algebra.is_empty(region.value)]


def _split(region: _Region, pattern: Node, algebra: Algebra) -> list[_Region]:
    inside = region.keys.intersect(StringShape(patterns=(pattern,)), algebra.is_empty)
    if not inside or inside[0].matches_nothing():
        return [region]
    outside = region.keys.intersect(StringShape(avoided=(pattern,)), algebra.is_empty)
    return [
        _Region(inside[0], region.matched | {pattern}),
        *(_Region(keys, region.matched) for keys in outside if not keys.matches_nothing()),
    ]


def _list_small_regions(shape: ObjectShape, regions: list[_Region]) -> tuple[list[_Region], list[str]]:
    """The regions with plenty of keys, and the keys of the others, which become named members.

    The engine assumes that undeclared keys do not run out before the minimum is met.
    """
    wanted = shape.low + len(shape.witnesses)
    if not wanted:
        return regions, []
    large, names = [], []
    for region in regions:
        keys = automata.list_texts(region.keys.language(), wanted + len(shape.properties))
        if keys is None:
            large.append(region)
        else:
            names += [key.decode() for key in keys]
    return large, names


def _witness_members(
    rules: tuple[KeyRule, ...], regions: list[_Region], algebra: Algebra
) -> Iterator[list[tuple[StringShape, Term]]]:
    """Each way to give every witness rule a member in some region. One member may serve several rules."""

    def extend(assignments: Sequence[_Assignment], rule: KeyRule) -> list[_Assignment]:
        extended: list[_Assignment] = []
        for assignment in assignments:
            extended += [
                [*assignment, (region, conjoin(region.value, rule.value))]
                for region in regions
                if region.obeys(rule)
            ]
            extended += [
                [*assignment[:index], *assignment[index + 1 :], (region, conjoin(term, rule.value))]
                for index, (region, term) in enumerate(assignment)
                if region.obeys(rule)
            ]
        algebra.budget.spend(len(extended))
        return list(
            {
                frozenset(assignment): assignment
                for assignment in extended
                if not algebra.is_empty(assignment[-1][1])
            }.values()
        )

    for assignment in algebra.budget.multiply([_Assignment()], rules, extend):
        yield [(region.keys, term) for region, term in assignment]


def _without_needs(shape: ObjectShape, algebra: Algebra) -> Sequence[ObjectShape]:
    """The engine cannot combine dependencies with a minimum, so they are split into cases without any."""
    if shape.low < 2 or not shape.needs:
        return [shape]

    def decide(cases: Sequence[ObjectShape], need: tuple[str, str]) -> list[ObjectShape]:
        options = [ObjectShape({need[0]: FALSE}), ObjectShape(dict.fromkeys(need, TRUE), frozenset(need))]
        decided = ObjectShape.merge(
            [met for case in cases for option in options for met in case.intersect(option, algebra.is_empty)]
        )
        algebra.budget.spend(sum(case.weight() for case in decided))
        return decided

    return algebra.budget.multiply([replace(shape, needs=(), facts=None)], shape.needs, decide)
