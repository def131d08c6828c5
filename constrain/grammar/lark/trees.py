"""Parse trees where lark's own parser cannot serve, made from the spans of a second, marked grammar."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from lark import Token, Tree
from lark.load_grammar import Grammar

from constrain.errors import MatchError
from constrain.grammar.lark.terminals import counts_of
from constrain.grammar.lark.weave import Wrapped
from constrain.grammar.nodes import EMPTY, Choice, Marked, Node, Repeat, Rule, Sequence

_MOST_COMBINATIONS = 20_000


class Matcher(Protocol):
    """What is needed of a matcher, which this package cannot import."""

    @property
    def can_end(self) -> bool: ...

    def accept_bytes(self, data: bytes) -> bool: ...

    def spans(self) -> Iterable[tuple[Marked, int, int]]: ...


class _Branch(NamedTuple):
    name: str
    inline_single: bool


class _Leaf(NamedTuple):
    kind: str


class _Absent(NamedTuple):
    """Lark puts a None in the tree for each child that a missing `[...]` would have had."""

    children: int


# Spans are reported as they close, so this empty one tells where the children of a branch begin.
_OPENING = Marked(EMPTY, "opening")


def branch(body: Node, name: str, inline_single: bool) -> Node:
    return Wrapped(body, lambda node: Marked(Sequence((_OPENING, node)), _Branch(name, inline_single)))


def leaf(body: Node, kind: str) -> Node:
    return Wrapped(body, lambda node: Marked(node, _Leaf(kind)))


def maybe(body: Node) -> Node:
    return Choice((body, Wrapped(EMPTY, lambda node: Marked(node, _Absent(_children(body))))))


def _children(node: Node) -> int:
    match node:
        case Wrapped(body):
            return int(body is not EMPTY)
        case Rule():
            return int(not node.name.startswith("_"))
        case Sequence(parts):
            return sum([_children(part) for part in parts])
        case Choice(alternatives):
            return max([_children(alternative) for alternative in alternatives], default=0)
        case Repeat(body, _, high):
            return _children(body) * (high or 0)
    return 0


def too_large_for_lark(grammar: Grammar) -> bool:
    """Lark writes out every combination of the options in a rule."""
    return any(tree and _combinations(tree) > _MOST_COMBINATIONS for _, _, tree, _ in grammar.rule_defs)


def _combinations(tree: Tree[Any]) -> int:
    counts = [_combinations(child) for child in tree.children if isinstance(child, Tree)]
    if tree.data == "expr":
        low, high = counts_of(tree.children[1:])
        # From 50 rounds on, lark makes rules of them.
        total = (
            counts[0] + 1 if high is None or high >= 50 else sum(counts[0] ** n for n in range(low, high + 1))
        )
    elif tree.data in ("expansions", "maybe"):
        total = sum(counts) + (tree.data == "maybe")
    else:
        total = math.prod(counts)
    return min(int(total), _MOST_COMBINATIONS + 1)


def from_spans(matcher: Matcher, data: bytes, start: str) -> Any:
    if not (matcher.accept_bytes(data) and matcher.can_end):
        raise MatchError("the text does not match the grammar, so it has no parse tree")
    levels: list[list[Any]] = [[]]
    for node, first, end in matcher.spans():
        match node.label:
            case _Leaf(kind):
                levels[-1].append(Token(kind, data[first:end].decode()))
            case _Absent(children):
                levels[-1] += [None] * children
            case _Branch(name, inline_single):
                inner = levels.pop()
                levels[-1].append(inner[0] if inline_single and len(inner) == 1 else Tree(name, inner))
            case _ if node is _OPENING:
                levels.append([])
    return Tree(start, levels[0]) if start.startswith("_") else levels[0][0]
