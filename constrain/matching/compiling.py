"""Compiles grammars for one vocabulary, and keeps the latest ones so that their matchers share a parser."""

from functools import lru_cache, partial
from typing import NamedTuple

from constrain.errors import UnsatisfiableError, VocabularyError
from constrain.grammar.automata import PATTERNS_OF_ALL_BYTES
from constrain.grammar.nodes import ANY_CHAR, Marked, Node
from constrain.grammar.patterns import PatternCache, Patterns
from constrain.matching.lowering import Lowering, Resolve
from constrain.native import _engine

_GRAMMARS_KEPT = 16


class Compiled(NamedTuple):
    grammar: _engine.Grammar
    marked: list[Marked]
    mark_of: dict[Marked, int]


class Compiler:
    """It holds no lock, so that a fork cannot leave one held. Two threads may compile one grammar twice."""

    def __init__(self, patterns: PatternCache, resolve: Resolve) -> None:
        self._patterns = patterns
        # Only the latest arena's grammars are kept, or they would keep a full arena alive.
        self._in_arena = lru_cache(1)(
            lambda arena: lru_cache(_GRAMMARS_KEPT)(partial(_compile, arena, resolve))
        )

    def compile(self, root: Node) -> Compiled:
        return self._in_arena(self._patterns.with_room())(root)


def _compile(patterns: Patterns, resolve: Resolve, root: Node) -> Compiled:
    lowering = Lowering(root, patterns, resolve)
    if lowering.grammar.finish():
        mark_of = {node: 2 * index for index, node in enumerate(lowering.marked)}
        return Compiled(lowering.grammar, lowering.marked, mark_of)
    if Lowering(root, PATTERNS_OF_ALL_BYTES.with_room(), lambda tokens: ANY_CHAR).grammar.finish():
        raise VocabularyError("the vocabulary has no tokens for the bytes that the constraint needs")
    raise UnsatisfiableError("no text satisfies the constraint")
