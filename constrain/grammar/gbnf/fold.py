"""Folds all that is regular in a character-level grammar into terminals, so that the parser seldom runs."""

from itertools import groupby
from typing import NamedTuple

from constrain.grammar.build import bottom_up, children, choice, repeat, sequence
from constrain.grammar.nodes import (
    EMPTY,
    NOTHING,
    Choice,
    Node,
    Repeat,
    Rule,
    Sequence,
    Terminal,
    Tokens,
)


class _Extent(NamedTuple):
    """Of a tree when it is written out."""

    depth: int
    size: int


# A larger rule stays a rule, so that rules which chain or double each other meet no limit.
_LARGEST_TERMINAL = _Extent(200, 1_000_000)


class Folder:
    """`root` is the folded grammar. `names` has the name of each rule that became regular, by its tree."""

    def __init__(self, start: Rule) -> None:
        self.names: dict[Node, str] = {}
        self._trees: dict[Rule, Node] = {}
        self._extents: dict[Node, _Extent | None] = {}
        self._terminals: dict[Node, Node] = {}
        kept = []
        for rule in [node for node in bottom_up(start) if isinstance(node, Rule)]:
            body = self._inlined(_without_tail_calls(rule))
            extent = self._extent(body)
            if extent and extent.depth < _LARGEST_TERMINAL.depth and extent.size < _LARGEST_TERMINAL.size:
                self._trees[rule] = body
                self.names.setdefault(body, rule.name)
            else:
                rule.body = body
                kept.append(rule)
        for rule in kept:
            rule.body = self._folded(rule.body or NOTHING)
        self.root = self._folded(self._trees.get(start, start))

    def _inlined(self, node: Node) -> Node:
        """`node`, with the trees of the regular rules in place of the rules."""
        match node:
            case Sequence(parts):
                return Sequence(tuple([self._inlined(part) for part in parts]))
            case Choice(alternatives):
                return choice([self._inlined(alternative) for alternative in alternatives])
            case Repeat(body, low, high):
                return repeat(self._inlined(body), low, high)
            case Rule():
                return self._trees.get(node, node)
        return node

    def _extent(self, node: Node) -> _Extent | None:
        """None for a tree that is not regular."""
        if isinstance(node, Rule | Tokens):
            return None
        if node not in self._extents:
            below = [self._extent(child) for child in children(node)]
            regular = [extent for extent in below if extent]
            depth, size = max((each.depth for each in regular), default=0), sum(each.size for each in regular)
            self._extents[node] = _Extent(depth + 1, size + 1) if len(regular) == len(below) else None
        return self._extents[node]

    def _is_regular(self, node: Node) -> bool:
        return self._extent(node) is not None

    def _folded(self, node: Node) -> Node:
        if self._is_regular(node):
            return node if node in (EMPTY, NOTHING) else self._terminals.setdefault(node, Terminal(node))
        match node:
            case Sequence(parts):
                return sequence([self._folded(part) for part in self._runs(parts, Sequence)])
            case Choice(alternatives):
                return choice(
                    [self._folded(other) for other in self._runs(self._regular_first(node), Choice)]
                )
            case Repeat(Choice() as body, 0, None):
                # (text | rule)* is text* (rule text*)*, where the loop over text is a terminal.
                alternatives = self._regular_first(body)
                count = sum(map(self._is_regular, alternatives))
                text = self._folded(repeat(choice(alternatives[:count])))
                return sequence([text, repeat(sequence([self._folded(choice(alternatives[count:])), text]))])
            case Repeat(body, low, high):
                return repeat(self._folded(body), low, high)
        return node

    def _regular_first(self, node: Choice) -> tuple[Node, ...]:
        return tuple(sorted(node.alternatives, key=self._is_regular, reverse=True))

    def _runs(self, nodes: tuple[Node, ...], join: type[Sequence] | type[Choice]) -> list[Node]:
        """The nodes, with each run of regular ones joined."""
        runs: list[Node] = []
        for regular, group in groupby(nodes, self._is_regular):
            run = tuple(group)
            runs += [join(run)] if regular and len(run) > 1 else run
        return runs


def _without_tail_calls(rule: Rule) -> Node:
    """The rule's body, as a loop if it ends in the rule itself: `ws ::= (" " ws)?` is `" "*`."""

    def split(node: Node) -> tuple[Node, Node]:
        """What comes before a call at the end of `node`, and the rest of `node`."""
        match node:
            case Sequence((*head, last)) if (ends := split(last))[0] is not NOTHING:
                return sequence([*head, ends[0]]), sequence([*head, ends[1]])
            case Choice(alternatives) if alternatives:
                again, done = zip(*[split(alternative) for alternative in alternatives], strict=True)
                return choice(again), choice(done)
            case Repeat(body, 0, 1):
                before, rest = split(body)
                return before, repeat(rest, 0, 1)
        return (EMPTY, NOTHING) if node is rule else (NOTHING, node)

    again, done = split(rule.body or NOTHING)
    return rule.body or NOTHING if again is NOTHING else sequence([repeat(again), done])
