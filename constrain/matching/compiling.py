"""Compiles grammars for one vocabulary, and keeps the latest ones so that their matchers share a parser."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from constrain._arguments import shown
from constrain.errors import UnsatisfiableError, VocabularyError
from constrain.grammar.automata import PATTERNS_OF_ALL_BYTES
from constrain.grammar.nodes import Marked, Node
from constrain.grammar.patterns import PatternCache
from constrain.matching.lowering import Lowering
from constrain.native import _engine

_GRAMMARS_KEPT = 16


class Compiled(NamedTuple):
    grammar: _engine.Grammar
    marked: list[Marked]
    mark_of: dict[Marked, int]


class Compiler:
    """`special_ids` maps spellings to tokens; with None, a special token matches its spelling as text."""

    def __init__(self, patterns: PatternCache, special_ids: Mapping[bytes, int] | None) -> None:
        self._patterns = patterns
        self._special_ids = special_ids
        self._lock = threading.Lock()
        self._recent: OrderedDict[Node, Compiled] = OrderedDict()
        self._recent_arena = patterns.latest

    def compile(self, root: Node) -> Compiled:
        patterns = self._patterns.with_room()
        with self._lock:
            if patterns is not self._recent_arena:
                # Or else these grammars would keep a full arena alive.
                self._recent, self._recent_arena = OrderedDict(), patterns
            recent = self._recent
            if root in recent:
                recent.move_to_end(root)
                return recent[root]
        lowering = Lowering(root, patterns, self._find_special)
        if not lowering.grammar.finish():
            raise _why_nothing_matches(root)
        mark_of = {node: 2 * index for index, node in enumerate(lowering.marked)}
        compiled = Compiled(lowering.grammar, lowering.marked, mark_of)
        with self._lock:
            recent[root] = compiled
            if len(recent) > _GRAMMARS_KEPT:
                recent.popitem(last=False)
        return compiled

    def _find_special(self, spelling: bytes) -> int | None:
        if self._special_ids is None:
            return None
        if spelling not in self._special_ids:
            raise VocabularyError(
                f"{shown(spelling.decode(errors='replace'))} is not a special token of this model"
            )
        return self._special_ids[spelling]


def _why_nothing_matches(root: Node) -> Exception:
    if Lowering(root, PATTERNS_OF_ALL_BYTES.with_room(), lambda spelling: None).grammar.finish():
        return VocabularyError("the vocabulary has no tokens for the bytes that the constraint needs")
    return UnsatisfiableError("no text satisfies the constraint")
