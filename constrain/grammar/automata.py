"""Questions about a regular subtree, answered by the native automata. No vocabulary is needed."""

from constrain.grammar.nodes import Choice, Members, Node, Repeat, Rule, Sequence
from constrain.grammar.patterns import PatternCache
from constrain.native import _engine

_ALL_BYTES = _engine.Vocabulary([bytes([byte]) for byte in range(256)], [], [], 256)
PATTERNS_OF_ALL_BYTES = PatternCache(_ALL_BYTES, budget=64 << 20)


def is_empty(node: Node) -> bool:
    """Whether no text matches."""
    patterns = PATTERNS_OF_ALL_BYTES.with_room()
    return not patterns.engine.is_live(patterns.add(node))


def is_productive(root: Node, doubtful: set[Node]) -> bool:
    """False only if no text matches. Of the terminals, only the `doubtful` ones are searched."""
    productive: set[Node] = set()
    tried: set[Node] = set()

    def holds(node: Node | None) -> bool:
        if node is None or node in productive:
            return True
        if type(node) not in (Sequence, Members, Choice, Repeat, Rule):
            return node not in doubtful or not is_empty(node)
        if node in tried:
            return False
        tried.add(node)
        if type(node) is Sequence:
            found = all(holds(part) for part in node.parts)
        elif type(node) is Members:
            found = all(holds(member.value) for member in node.named if member.required)
        elif type(node) is Choice:
            found = any(holds(alternative) for alternative in node.alternatives)
        else:
            assert isinstance(node, Repeat | Rule)
            found = (type(node) is Repeat and node.low == 0) or holds(node.body)
        if found:
            productive.add(node)
        return found

    # A part that was given up while its own rule was being tried gets another try.
    known = -1
    while known < len(productive):
        known = len(productive)
        tried.clear()
        if holds(root):
            return True
    return False


def matches(node: Node, data: bytes) -> bool:
    """Whether all of `data` matches."""
    patterns = PATTERNS_OF_ALL_BYTES.with_room()
    return patterns.engine.matches(patterns.add(node), data)


def list_texts(node: Node, at_most: int) -> list[bytes] | None:
    """Every text that matches, sorted, or None if there are more than `at_most`."""
    patterns = PATTERNS_OF_ALL_BYTES.with_room()
    return patterns.engine.list_texts(patterns.add(node), at_most)
