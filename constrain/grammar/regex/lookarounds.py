"""Rewrites anchors and lookarounds as intersections and differences, which keeps counted repeats rolled up.

A lookbehind restricts the text before it and a lookahead the text after it, so one pass from the left removes
the first kind and one from the right the second. What that cannot untangle, such as a lookahead that reaches
from one round of a loop into the next, goes through an automaton.
"""

from constrain.grammar.budget import Budget
from constrain.grammar.build import as_ranges, choice, parts_of, repeat, sequence
from constrain.grammar.nodes import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Chars,
    Choice,
    Difference,
    Intersection,
    Length,
    Node,
    Repeat,
    Sequence,
)
from constrain.grammar.regex.machine import Machine, full_matches
from constrain.grammar.regex.syntax import END, START, Look, Shapes


class _Entangled(Exception):
    """A lookaround reaches text that the rewriting does not have at hand."""


def without_lookarounds(regex: Node) -> Node:
    """A plain tree for the texts that `regex` matches from end to end."""
    return _with_lengths(_Rewriter().whole(regex))


def _with_lengths(node: Node, restricted: bool = False) -> Node:
    """Has the idiom `(?=.{1,200}$)`, and a counted character that lookaheads restrict, run as a `Length`."""
    match node:
        case Intersection(parts):
            return Intersection(tuple([_with_lengths(part, True) for part in parts]))
        case Difference(base, excluded):
            return Difference(_with_lengths(base, restricted), excluded)
        case Repeat(Chars() as character, low, high) if restricted and (low > 1 or high is not None):
            return Length(Repeat(character), low, high, ANY_CHAR)
    return node


def _restricted(node: Node, condition: Node, negated: bool) -> Node:
    if node is NOTHING or condition is NOTHING:
        return node if negated else NOTHING
    if negated:
        return Difference(node, condition)
    return condition if node is ANY_TEXT else Intersection((node, condition))


class _Rewriter:
    """In both passes, `closed` says that the text at hand runs to the edge of the whole text."""

    def __init__(self) -> None:
        self._shapes = Shapes()
        self._budget = Budget("the lookarounds of a regex")

    def whole(self, regex: Node) -> Node:
        try:
            return self._ahead(sequence(self._behind([], regex, True)), EMPTY, True)
        except _Entangled:
            pass
        # Keep what can be kept out of the automaton: its size is the product of its parts'.
        if isinstance(regex, Choice):
            return choice([self.whole(alternative) for alternative in regex.alternatives])
        first, *rest = parts_of(regex)
        if first is ANY_TEXT and rest[0] is START:
            return self.whole(sequence(rest[1:]))
        if isinstance(first, Look) and first.ahead:
            condition = self.whole(sequence([first.body, ANY_TEXT]))
            return _restricted(self.whole(sequence(rest)), condition, first.negated)
        if first is START:
            return self.whole(sequence(rest))
        return full_matches(Machine(regex, self._budget)).texts(True, self._budget)

    def _behind(self, before: list[Node], node: Node, closed: bool) -> list[Node]:
        """`before`, which may be changed, with `node` added and its lookbehinds gone."""
        self._budget.spend(1)
        if not self._shapes.of(node).looks_behind:
            before += parts_of(node)
            return before
        match node:
            case Sequence(parts):
                for part in parts:
                    before = self._behind(before, part, closed)
                return before
            case Choice(alternatives):
                self._budget.spend(len(before) * len(alternatives))
                return _factored([self._behind(before.copy(), other, closed) for other in alternatives])
            case Repeat(body, 0, 1):
                return self._behind(before, Choice((body, EMPTY)), closed)
            case Repeat(body, low, high):
                return [*before, repeat(sequence(self._behind([], body, False)), low, high)]
            case Look(body, True, negated):
                at_start = closed and not self._shapes.of(sequence(before)).longest
                return [*before, Look(sequence(self._behind([], body, at_start)), True, negated)]
        assert isinstance(node, Look)
        return self._lookbehind(before, node, closed)

    def _lookbehind(self, before: list[Node], look: Look, closed: bool) -> list[Node]:
        self._budget.spend(len(before))
        if look is START and closed:
            return list(parts_of(self._when_empty(sequence(before))))
        shape = self._shapes.of(look.body)
        if shape.looks:
            raise _Entangled
        cut, width = len(before), 0
        while cut and width < shape.longest and not self._shapes.of(before[cut - 1]).looks:
            cut -= 1
            width += self._shapes.of(before[cut]).shortest
        if width < shape.longest and (not closed or self._shapes.of(sequence(before[:cut])).longest):
            raise _Entangled
        ending = sequence([ANY_TEXT, look.body])
        return [*before[:cut], _restricted(sequence(before[cut:]), ending, look.negated)]

    def _when_empty(self, node: Node) -> Node:
        """The lookaheads that must hold for `node` to match no characters."""
        self._budget.spend(1)
        if self._shapes.of(node).shortest:
            return NOTHING
        match node:
            case Sequence(parts) | Intersection(parts):
                return sequence([self._when_empty(part) for part in parts])
            case Choice(alternatives):
                return choice([self._when_empty(alternative) for alternative in alternatives])
            case Repeat(body, low):
                return self._when_empty(body) if low else EMPTY
            case Difference(base, excluded):
                return self._when_empty(base) if self._when_empty(excluded) is NOTHING else NOTHING
        return node

    def _ahead(self, node: Node, after: Node, closed: bool) -> Node:
        """`node` without its lookaheads, followed by `after`."""
        self._budget.spend(1)
        if after is NOTHING or not self._shapes.of(node).looks:
            return sequence([node, after])
        match node:
            case Sequence(parts):
                for part in reversed(parts):
                    after = self._ahead(part, after, closed)
                return after
            case Choice(alternatives):
                return choice([self._ahead(alternative, after, closed) for alternative in alternatives])
            case Repeat(body, 0, 1):
                return choice([self._ahead(body, after, closed), after])
            case Repeat(body, low, high):
                if closed and after is EMPTY and (tempered := self._tempered(node)):
                    return tempered
                return sequence([repeat(self._ahead(body, EMPTY, False), low, high), after])
        assert isinstance(node, Look)
        return self._lookahead(node, after, closed)

    def _lookahead(self, look: Look, after: Node, closed: bool) -> Node:
        if look is END and closed:
            return self._when_empty(after)
        shape = self._shapes.of(look.body)
        if not closed and (shape.looks or self._shapes.of(after).shortest < shape.longest):
            raise _Entangled
        beginning = self._ahead(look.body, ANY_TEXT, True)
        if after is EMPTY:
            return EMPTY if (self._when_empty(beginning) is EMPTY) != look.negated else NOTHING
        return _restricted(after, beginning, look.negated)

    def _tempered(self, loop: Repeat) -> Node | None:
        """The idiom `((?!word).)*` at the end of the text, which says that `word` is nowhere in it."""
        match parts_of(loop.body):
            case [Look(word, True, True), char] if as_ranges(char) and self._shapes.of(word).shortest:
                somewhere = sequence([ANY_TEXT, self._ahead(word, ANY_TEXT, True)])
                return _restricted(repeat(char, loop.low, loop.high), somewhere, True)
        return None


def _factored(ways: list[list[Node]]) -> list[Node]:
    """The parts that all ways begin with, then the choice of their remainders."""
    shared = 0
    while all(shared < len(way) and way[shared] is ways[0][shared] for way in ways):
        shared += 1
    return [*ways[0][:shared], choice(sequence(way[shared:]) for way in ways)]
