"""Regular subtrees as patterns of the native arena."""

import os
import threading
import weakref

from constrain._limits import limits
from constrain.errors import GrammarError
from constrain.grammar import nodes
from constrain.grammar.nodes import Node
from constrain.native import _engine

_MOST_REPEATS = 2**32 - 2

# Roughly what a remembered node keeps alive on the Python side.
_BYTES_PER_NODE = 200


_ENGINES: weakref.WeakValueDictionary[int, _engine.Engine] = weakref.WeakValueDictionary()
_fork_lock = threading.Lock()
_locked_for_fork: list[_engine.Engine] = []


def _before_fork() -> None:
    """Wait until no thread is inside an engine, whose lock would else stay held in the child for ever."""
    _fork_lock.acquire()
    # Other threads run during each wait, and may make more engines.
    while others := [
        each for ref in _ENGINES.valuerefs() if (each := ref()) and each not in _locked_for_fork
    ]:
        for engine in others:
            engine.lock()
            _locked_for_fork.append(engine)


def _after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop().unlock()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def native_limits() -> tuple[int, int, int, int]:
    return limits.nesting, limits.ambiguity, limits.search_states, limits.grammar_bytes


def checked_counts(low: int, high: int | None) -> tuple[int, int | None]:
    """The counts in the engine's 32 bits. No text is long enough to reach a larger upper bound."""
    if low > _MOST_REPEATS:
        raise GrammarError(
            f"a count of at least {low:,} is more than the {_MOST_REPEATS:,} that can be enforced"
        )
    return low, None if high is None or high > _MOST_REPEATS else high


class Patterns:
    """One arena, and the pattern of each node that has been put into it."""

    def __init__(self, vocabulary: _engine.Vocabulary, split_budget: int) -> None:
        self.engine = _engine.Engine(vocabulary, native_limits(), split_budget)
        _ENGINES[id(self.engine)] = self.engine
        self._known: dict[Node, int] = {}

    def size_in_bytes(self) -> int:
        return self.engine.arena_bytes() + _BYTES_PER_NODE * len(self._known)

    def add(self, root: Node) -> int:
        """The pattern of a regular subtree. Children go first, from a stack, so depth costs no recursion."""
        known = self._known
        if (pattern := known.get(root)) is not None:
            return pattern
        pending = [root]
        while pending:
            node = pending[-1]
            children = _children(node)
            if missing := [child for child in children if child not in known]:
                pending += missing
            elif pending.pop() not in known:
                known[node] = self._build(node, [known[child] for child in children])
        return known[root]

    def _build(self, node: Node, children: list[int]) -> int:
        engine = self.engine
        match node:
            case nodes.Literal():
                return engine.literal(node.data)
            case nodes.Terminal():
                return children[0]
            case nodes.Sequence():
                return engine.sequence(children)
            case nodes.Choice():
                return engine.choice(children)
            case nodes.Repeat():
                return engine.repeat(children[0], *checked_counts(node.low, node.high))
            case nodes.Chars():
                return engine.chars(node.ranges)
            case nodes.Options():
                return engine.options(node.options)
            case nodes.Intersection():
                return engine.intersection(children)
            case nodes.Difference():
                return engine.difference(*children)
            case nodes.Length():
                return engine.length(children[0], *checked_counts(node.low, node.high), children[1])
            case nodes.Escapes():
                return engine.choice([engine.escape(option) for option in node.options])
            case nodes.ByteRange():
                return engine.byte_range(node.low, node.high)
            case nodes.Substring():
                return engine.substring(node.chunks)
            case nodes.DigitMultiple():
                return engine.digit_multiple(node.modulus)
        raise GrammarError(f"{type(node).__name__} is not regular, so it cannot be part of a terminal")


def _children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, (nodes.Sequence, nodes.Intersection)):
        return node.parts
    if isinstance(node, (nodes.Terminal, nodes.Repeat)):
        return (node.body,)
    if isinstance(node, nodes.Choice):
        return node.alternatives
    if isinstance(node, nodes.Difference):
        return node.base, node.excluded
    if isinstance(node, nodes.Length):
        return node.body, node.character
    return ()


class PatternCache:
    """The current arena of a vocabulary. A full one is replaced, and lives on only for the grammars in it."""

    def __init__(self, vocabulary: _engine.Vocabulary, budget: int) -> None:
        self._vocabulary = vocabulary
        self._half_budget = budget // 2
        self.latest = Patterns(vocabulary, self._half_budget)

    def with_room(self) -> Patterns:
        patterns = self.latest
        if patterns.size_in_bytes() > min(self._half_budget, limits.grammar_bytes // 2):
            patterns = self.latest = Patterns(self._vocabulary, self._half_budget)
        patterns.engine.set_limits(native_limits())
        return patterns
