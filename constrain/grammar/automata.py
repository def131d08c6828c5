"""Questions about a regular subtree, answered by the native automata. No vocabulary is needed."""

from constrain.grammar.nodes import Node
from constrain.grammar.patterns import PatternCache
from constrain.native import _engine

_ALL_BYTES = _engine.Vocabulary([bytes([byte]) for byte in range(256)], [], [], 256)
PATTERNS_OF_ALL_BYTES = PatternCache(_ALL_BYTES, budget=64 << 20)


def is_empty(node: Node) -> bool:
    """Whether no text matches."""
    patterns = PATTERNS_OF_ALL_BYTES.with_room()
    return not patterns.engine.is_live(patterns.add(node))


def matches(node: Node, data: bytes) -> bool:
    """Whether all of `data` matches."""
    patterns = PATTERNS_OF_ALL_BYTES.with_room()
    return patterns.engine.matches(patterns.add(node), data)


def list_texts(node: Node, at_most: int) -> list[bytes] | None:
    """Every text that matches, sorted, or None if there are more than `at_most`."""
    patterns = PATTERNS_OF_ALL_BYTES.with_room()
    return patterns.engine.list_texts(patterns.add(node), at_most)
