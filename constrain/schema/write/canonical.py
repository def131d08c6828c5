"""Any JSON values as a regular tree in which each has one spelling, so that equal values are equal bytes.

Object shapes that could hold equal values share one order of keys. What has no such spelling is left out.
"""

from collections.abc import Iterable

from constrain.grammar.build import choice, repeat, sequence
from constrain.grammar.nodes import EMPTY, NOTHING, Literal, Node, Sequence
from constrain.schema.sets.algebra import Algebra
from constrain.schema.sets.arrays import ArrayShape
from constrain.schema.sets.numbers import NumberShape, is_enforceable
from constrain.schema.sets.objects import ObjectShape
from constrain.schema.sets.strings import StringShape
from constrain.schema.sets.terms import FALSE, TRUE, Shape, Term, min_bound
from constrain.schema.sets.values import ConstantShape
from constrain.schema.write.layout import Layout
from constrain.schema.write.members import undeclared_members
from constrain.schema.write.numerals import one_numeral
from constrain.schema.write.spelling import QUOTE, constants, one_spelling, spelled_with_quote

DEEPEST = 6

_Spellings = dict[Term, Node]


class Canonical:
    """`omits` becomes true once a value, or its declared key order, cannot be written."""

    def __init__(self, algebra: Algebra, layout: Layout) -> None:
        self._algebra = algebra
        self._plain_numbers = layout.plain_numbers
        self._comma, self._colon = (Literal(text.encode()) for text in layout.fixed_separators)
        self._known: dict[tuple[tuple[Term, ...], int], tuple[_Spellings, bool]] = {}
        self.omits = False

    def values(self, terms: Iterable[Term], depth: int = 0) -> _Spellings:
        """The spellings of all the terms that apply at one place of an item."""
        key = tuple(dict.fromkeys(terms)), depth
        if key not in self._known:
            omitted, self.omits = self.omits, False
            self._known[key] = self._spelled(*key), self.omits
            self.omits = omitted
        self.omits |= self._known[key][1]
        return self._known[key][0]

    def _spelled(self, terms: tuple[Term, ...], depth: int) -> _Spellings:
        shapes = {term: self._algebra.writable_shapes(term) for term in terms}
        every = list(dict.fromkeys(shape for found in shapes.values() for shape in found))
        self._algebra.budget.spend(sum(shape.weight() for shape in every))
        nodes = {shape: node for shape in every if (node := self._scalar(shape))}
        if depth < DEEPEST:
            nodes |= self._arrays([shape for shape in every if isinstance(shape, ArrayShape)], depth + 1)
            objects = [shape for shape in every if isinstance(shape, ObjectShape) and not shape.witnesses]
            for group in self._overlapping(objects):
                nodes |= self._objects(group, depth + 1)
        self.omits |= len(nodes) < len(every)
        return {term: choice(nodes.get(shape, NOTHING) for shape in found) for term, found in shapes.items()}

    def _scalar(self, shape: Shape) -> Node | None:
        if isinstance(shape, StringShape):
            return Sequence((QUOTE, one_spelling(shape)))
        if isinstance(shape, NumberShape) and (not shape.step or is_enforceable(shape.step)):
            return one_numeral(shape, self._plain_numbers)
        if isinstance(shape, ConstantShape):
            return constants(shape.options)
        return None

    def _arrays(self, shapes: list[ArrayShape], depth: int) -> dict[Shape, Node]:
        shapes = [shape for shape in shapes if not shape.counts and not shape.repeating]
        if not shapes:
            return {}
        items = self.values((term for shape in shapes for term in (*shape.prefix, shape.rest)), depth)
        return {shape: self._array(shape, items) for shape in shapes}

    def _array(self, shape: ArrayShape, items: _Spellings) -> Node:
        high = min_bound(shape.high, 1 if shape.unique else None)
        self.omits |= high != shape.high
        if high is not None and shape.low > high:
            return NOTHING
        first = (shape.prefix or (shape.rest,))[:high]
        more = sequence([self._comma, items[shape.rest]])
        node = repeat(more, max(shape.low - len(first), 0), None if high is None else high - len(first))
        for index in reversed(range(len(first))):
            item = sequence([self._comma if index else EMPTY, items[first[index]], node])
            node = repeat(item, int(index < shape.low), 1)
        return sequence([Literal(b"["), node, Literal(b"]")])

    def _overlapping(self, shapes: list[ObjectShape]) -> list[list[ObjectShape]]:
        """The shapes in groups, with no value in two. Each branch of a tagged union is a group."""
        self._algebra.budget.spend_on_pairs(len(shapes))
        groups: list[list[ObjectShape]] = []
        for shape in shapes:
            joined, apart = [], []
            for group in groups:
                if self._algebra.are_disjoint([shape], group):
                    apart.append(group)
                else:
                    joined += group
            groups = [*apart, [*joined, shape]]
        return groups

    def _objects(self, shapes: list[ObjectShape], depth: int) -> dict[Shape, Node]:
        names = dict.fromkeys(name for shape in shapes for name in (*shape.declared, *shape.properties))
        self._algebra.budget.spend(len(names) * (len(shapes) - 1))
        values = {name: self.values((shape.value(name) for shape in shapes), depth) for name in names}
        named = StringShape(avoided=(StringShape(frozenset(names)).language(),) if names else ())
        others = {shape: undeclared_members(shape, named, self._algebra) for shape in shapes}
        omits = self.omits
        other_values = self.values((term for found in others.values() for _, term in found), depth)
        # Most objects are open, so the depth bound on their unconstrained extra values needs no warning.
        self.omits = omits if other_values.keys() == {TRUE} else self.omits
        nodes: dict[Shape, Node] = {}
        for shape in shapes:
            self.omits |= tuple(filter(set(shape.declared).__contains__, names)) != shape.declared
            other = choice(
                sequence([QUOTE, one_spelling(keys), self._colon, other_values[term]])
                for keys, term in others[shape]
            )
            members = {
                name: sequence(
                    [Literal(b'"' + spelled_with_quote(name)), self._colon, values[name][shape.value(name)]]
                )
                for name in names
                if shape.value(name) is not FALSE or name in shape.required
            }
            nodes[shape] = sequence([Literal(b"{"), self._members(shape, members, other), Literal(b"}")])
        return nodes

    def _members(self, shape: ObjectShape, named: dict[str, Node], other: Node) -> Node:
        """The named members in order, and then at most one other, since those have no order."""
        dependent = {name for name, needed in shape.needs if needed not in shape.required}
        members = [
            (NOTHING if name in dependent else node, name in shape.required) for name, node in named.items()
        ]
        members.append((other, False))
        owed = len(shape.required)
        if shape.high is not None and shape.high < len(members):
            members = [member for member in members if member[1]]
        self.omits |= bool(dependent) or len(members) <= len(named) or shape.low > max(owed, 1)
        if shape.low > max(owed, 1) or (shape.high is not None and shape.high < owed):
            return NOTHING
        first: Node = NOTHING if shape.low and not owed else EMPTY
        rest: Node = EMPTY
        for node, required in reversed(members):
            first = choice([Sequence((node, rest)), NOTHING if required else first])
            rest = Sequence((repeat(sequence([self._comma, node]), int(required), 1), rest))
        return first
