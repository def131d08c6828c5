"""Questions about a regular subtree, answered by the native automata. No vocabulary is needed."""

from constrain.grammar.lowering import scratch_pattern
from constrain.grammar.nodes import Node


def is_empty(node: Node) -> bool:
    """Whether no text matches."""
    arena, pattern = scratch_pattern(node)
    return not arena.is_live(pattern)


def matches(node: Node, data: bytes) -> bool:
    """Whether all of `data` matches."""
    arena, pattern = scratch_pattern(node)
    return arena.matches(pattern, data)


def list_texts(node: Node, at_most: int) -> list[bytes] | None:
    """Every text that matches, sorted, or None if there are more than `at_most`."""
    arena, pattern = scratch_pattern(node)
    return arena.list_texts(pattern, at_most)
