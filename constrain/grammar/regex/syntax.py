"""The nodes that a parsed regex has on top of the grammar tree's, and measurements of such a tree."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from constrain.errors import GrammarError
from constrain.grammar.build import chars, choice, literal, repeat, sequence
from constrain.grammar.nodes import (
    ANY_CHAR,
    Choice,
    Difference,
    Intersection,
    Literal,
    Node,
    Repeat,
    Sequence,
    Substring,
)
from constrain.grammar.ranges import Ranges
from constrain.grammar.source import Source


class RegexError(GrammarError):
    """A fault at an offset of a pattern."""

    reason: str
    offset: int

    @classmethod
    def at(cls, reason: str, pattern: str, offset: int) -> "RegexError":
        start, end = max(0, offset - 30), offset + 30
        excerpt = "..." * (start > 0) + pattern[start:end] + "..." * (end < len(pattern))
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in excerpt)
        place = Source(pattern).place(offset).removeprefix("line 1, ")
        error = cls(f"regex /{shown}/, {place}: {reason}")
        error.reason, error.offset = reason, offset
        return error


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Look(Node):
    """A lookaround. Anchors and word boundaries are spelled with it too."""

    body: Node
    ahead: bool
    negated: bool


class Lazy(Repeat):
    """A repeat that prefers fewer rounds."""

    __slots__ = ()


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class WordBoundary(Choice):
    r"""The two ways to match `\b`, where words are made of the characters of `word`."""

    word: Ranges


START = Look(ANY_CHAR, ahead=False, negated=True)
END = Look(ANY_CHAR, ahead=True, negated=True)
END_OF_LAST_LINE = Look(sequence([repeat(literal("\n"), 0, 1), END]), ahead=True, negated=False)


def word_edge(word: Ranges, *edges: tuple[bool, bool]) -> Node:
    """A place that fits one of `edges`: is there a word character before it, and is there one after?"""
    char = chars(word)
    ways = tuple(
        Sequence((Look(char, False, not before), Look(char, True, not after))) for before, after in edges
    )
    return WordBoundary(ways, word) if {*edges} == {(False, True), (True, False)} else choice(ways)


class Shape(NamedTuple):
    """Bounds on the length of a match in characters, and what the regex uses at any depth."""

    shortest: int
    longest: float
    looks_ahead: bool = False
    looks_behind: bool = False
    lazy: bool = False

    @property
    def looks(self) -> bool:
        return self.looks_ahead or self.looks_behind


class Shapes(dict[Node, Shape]):
    """The shape of each node, measured on first use."""

    def of(self, node: Node) -> Shape:
        # Not `__missing__`, whose recursion would use up the C stack.
        if node not in self:
            self[node] = self._measure(node)
        return self[node]

    def _measure(self, node: Node) -> Shape:
        match node:
            case Literal(data):
                length = len(data.decode())
                return Shape(length, length)
            case Sequence(parts) if parts:
                shortest, longest, *uses = zip(*[self.of(part) for part in parts], strict=True)
                return Shape(sum(shortest), sum(longest), *map(any, uses))
            case Choice(parts) if parts:
                shortest, longest, *uses = zip(*[self.of(part) for part in parts], strict=True)
                return Shape(min(shortest), max(longest), *map(any, uses))
            case Repeat(body, low, high):
                inner = self.of(body)
                most = inner.longest and float(inner.longest) * (math.inf if high is None else high)
                lazy = inner.lazy or isinstance(node, Lazy)
                return inner._replace(shortest=inner.shortest * low, longest=most, lazy=lazy)
            case Look(body, ahead):
                inner = self.of(body)
                return Shape(0, 0, ahead or inner.looks_ahead, not ahead or inner.looks_behind, inner.lazy)
            case Intersection(parts):
                shortest, longest, *_ = zip(*[self.of(part) for part in parts], strict=True)
                return Shape(max(shortest), min(longest))
            case Difference(base):
                return self.of(base)
            case Substring():
                return Shape(0, math.inf)
        return Shape(1, 1)
