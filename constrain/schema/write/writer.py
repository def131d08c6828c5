"""Writes shapes out as a grammar."""

from dataclasses import replace
from functools import lru_cache

from constrain.grammar.automata import is_productive
from constrain.grammar.nodes import NOTHING, Choice, Node, Rule, Sequence, Terminal
from constrain.schema.read.keywords import BARE_TYPE_LEAVES, TYPE_LEAVES
from constrain.schema.read.reader import Reader
from constrain.schema.sets.algebra import Algebra
from constrain.schema.sets.arrays import ArrayShape
from constrain.schema.sets.numbers import TOO_FINE, NumberShape, is_enforceable
from constrain.schema.sets.objects import ObjectShape
from constrain.schema.sets.overlap import Omitted
from constrain.schema.sets.strings import StringShape
from constrain.schema.sets.terms import FALSE, TRUE, Shape, Term
from constrain.schema.sets.values import ConstantShape
from constrain.schema.write.items import Items
from constrain.schema.write.layout import OUTERMOST, Layout, Openers, with_space
from constrain.schema.write.members import write_members
from constrain.schema.write.numerals import numerals
from constrain.schema.write.spelling import constants, string_body

# References can chain far deeper than any schema nests, so a deeper value is deferred as a rule.
_DEEPEST = 24


class Writer:
    def __init__(self, reader: Reader, layout: Layout, shared: "Writer | None") -> None:
        self._reader = reader
        self._layout = layout
        self._algebra = Algebra(reader.read, reader.budget)
        self._items = Items(reader, self._algebra, layout, self._value, self._members)
        self._values: dict[Term, Node | None] = dict(shared._values) if shared else {FALSE: NOTHING}
        self._member_values: dict[Term, Node] = dict(shared._member_values) if shared else {FALSE: NOTHING}
        self._written: dict[Shape, Node] = {}
        self._waiting: list[tuple[Rule, Term]] = []
        self._maybe_empty: set[Node] = set()
        self._depth = 0

    def document(self) -> Node:
        node = self._union(self._reader.root, OUTERMOST)
        while self._waiting:
            rule, term = self._waiting.pop()
            rule.body = self._union(term, self._layout.inner)
        return node if is_productive(node, self._maybe_empty) else NOTHING

    def _value(self, term: Term) -> Node:
        """A value inside an array or object, with the whitespace before it."""
        if term not in self._values:
            if self._depth == _DEEPEST:
                rule = self._values[term] = Rule("value")
                self._waiting.append((rule, term))
                return rule
            self._values[term] = None
            self._depth += 1
            body = self._union(term, self._layout.inner)
            self._depth -= 1
            if isinstance(recursive := self._values[term], Rule):
                recursive.body = body
            else:
                self._values[term] = body
        node = self._values[term]
        if node is None:
            node = self._values[term] = Rule("value")
        return node

    def _member_value(self, term: Term) -> Node:
        node = self._member_values.get(term)
        if node is None:
            node = self._member_values[term] = Sequence((self._layout.colon, self._value(term)))
        return node

    def _union(self, term: Term, openers: Openers) -> Node:
        shapes = self._algebra.writable_shapes(term)
        if len(shapes) < 2:
            return self._shape(shapes[0], openers) if shapes else NOTHING
        return Choice(tuple(self._reader.budget.map(lambda shape: self._shape(shape, openers), shapes)))

    def _members(self, shape: ObjectShape) -> Node:
        return write_members(shape, self._algebra, self._layout, self._member_value)

    def _shape(self, shape: Shape, openers: Openers) -> Node:
        if type(shape) is StringShape:
            body = string_body(shape)
            if shape.may_be_empty():
                self._maybe_empty.add(body)
            return Sequence((openers.quote, body))
        if type(shape) is NumberShape:
            if shape.step and not is_enforceable(shape.step):
                self._reader.refuse(self._reader.budget.place(), f"with another multipleOf, {TOO_FINE}")
                shape = replace(shape, step=1 if shape.step.denominator == 1 else None)
            body = numerals(shape, self._layout.plain_numbers)
            if shape.options is not None:
                return Terminal(Sequence((openers.space, body)))
            return with_space(openers.space, body)
        if type(shape) is ConstantShape:
            return with_space(openers.space, constants(shape.options))
        if type(shape) is Omitted:
            self._reader.narrow(
                shape.source.place("oneOf"),
                "the branches overlap in too many ways, so some valid objects with keys of several branches"
                " are left out; a required const key would tell them apart",
            )
            return NOTHING
        inside = self._written.get(shape)
        if type(shape) is ObjectShape:
            if inside is None:
                inside = self._written[shape] = self._members(shape)
            return Sequence((openers.brace, inside, self._layout.closing_brace))
        assert type(shape) is ArrayShape
        if inside is None:
            inside = self._written[shape] = self._items.write(shape)
        return Sequence((openers.bracket, inside, self._layout.closing_bracket))


@lru_cache(maxsize=64)
def shared_writer(layout: Layout) -> Writer:
    """A writer whose nodes for the plain types and for any value are reused by every schema."""
    writer = Writer(Reader(True, bare_integers=False, lenient=False, documents={}), layout, None)
    for term in (TRUE, *TYPE_LEAVES.values(), *BARE_TYPE_LEAVES.values()):
        writer._member_value(term)
    return writer
