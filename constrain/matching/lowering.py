"""The grammar tree as a native grammar.

Parts are numbered as they are met and added in that order, so cycles and depth need no recursion. The span at
index `i` of `marked` opens at mark `2 * i` and closes at mark `2 * i + 1`.
"""

from collections.abc import Callable, Iterable

from constrain.errors import GrammarError
from constrain.grammar import nodes
from constrain.grammar.nodes import Node
from constrain.grammar.patterns import Patterns, checked_counts
from constrain.matching.named_tokens import SpecialId
from constrain.native import _engine

Resolve = Callable[[nodes.Special | nodes.Tokens], Node]


class Lowering:
    """`resolve` puts texts and ids in place of the tokens that the grammar names."""

    def __init__(self, root: Node, patterns: Patterns, resolve: Resolve) -> None:
        self.grammar = _engine.Grammar(patterns.engine)
        self.marked: list[nodes.Marked] = []
        self._patterns = patterns
        self._resolve = resolve
        self._ids: dict[Node | int, int] = {root: 0}
        self._queue: list[Node | int] = [root]
        for part in self._queue:
            self._add(part)

    def _numbered(self, parts: Iterable[Node | int]) -> list[int]:
        ids, queue = self._ids, self._queue
        numbers = []
        for part in parts:
            number = ids.get(part)
            if number is None:
                number = ids[part] = len(queue)
                queue.append(part)
            numbers.append(number)
        return numbers

    def _add(self, part: Node | int) -> None:
        grammar = self.grammar
        if type(part) is nodes.Sequence:
            grammar.add_sequence(self._numbered(part.parts))
        elif type(part) is nodes.Terminal:
            grammar.add_terminal(self._patterns.add(part.body))
        elif type(part) is nodes.Choice:
            grammar.add_choice(self._numbered(part.alternatives))
        elif type(part) is nodes.Members:
            self._add_members(part)
        elif type(part) is nodes.Repeat:
            grammar.add_repeat(self._numbered([part.body])[0], *checked_counts(part.low, part.high))
        elif isinstance(part, nodes.Rule):
            if part.body is None:
                raise GrammarError(f"rule {part.name!r} is used but never defined")
            grammar.add_sequence(self._numbered([part.body]))
        elif isinstance(part, nodes.Marked):
            opening = 2 * len(self.marked)
            self.marked.append(part)
            grammar.add_sequence(self._numbered([opening, part.body, opening + 1]))
        elif isinstance(part, nodes.Special | nodes.Tokens):
            self._add(self._resolve(part))
        elif isinstance(part, SpecialId):
            grammar.add_special(part.token)
        elif isinstance(part, nodes.Trigger):
            grammar.add_trigger(self._patterns.add(part.pattern))
        elif isinstance(part, int):
            grammar.add_mark(part)
        else:
            grammar.add_terminal(self._patterns.add(part))

    def _add_members(self, node: nodes.Members) -> None:
        literal = self._patterns.engine.literal
        opener, separator, *values = self._numbered(
            [node.opener, node.separator, *[member.value for member in node.named + node.others]]
        )
        members = [
            (literal(member.key), value, member.required, member.needs)
            for member, value in zip(node.named, values, strict=False)
        ]
        for other, value in zip(node.others, values[len(members) :], strict=True):
            members.append((self._patterns.add(other.key), value, other.required, ()))
        counts = checked_counts(node.low, node.high)
        self.grammar.add_members(members, len(node.named), opener, separator, node.ordered, *counts)
