"""A quick proof that a greedy regex, given a text that it can match in full, does so as its first way.

It holds where the next character settles every choice. It spares most terminals an automaton, in which
counted repeats and long lists of words would be costly.
"""

from itertools import combinations, pairwise

from constrain.grammar import automata
from constrain.grammar.budget import Budget
from constrain.grammar.nodes import (
    ANY_CHAR,
    ANY_TEXT,
    Chars,
    Choice,
    Intersection,
    Literal,
    Node,
    Repeat,
    Sequence,
)
from constrain.grammar.ranges import Ranges, meet, merged, of_text
from constrain.grammar.regex.syntax import Shapes

_MOST_COMPARED = 8


def is_deterministic(regex: Node, shapes: Shapes, budget: Budget) -> bool:
    """False means only that there is no such proof. `regex` has no lazy repeat and no lookaround."""
    return _Proof(shapes, budget).holds(regex, ())


class _Proof:
    def __init__(self, shapes: Shapes, budget: Budget) -> None:
        self._shapes = shapes
        self._budget = budget
        self._firsts: dict[Node, Ranges] = {}

    def holds(self, node: Node, after: Ranges) -> bool:
        """`after` has the characters that the rest of the regex can begin with."""
        self._budget.spend(1)
        shape = self._shapes.of(node)
        if shape.shortest == shape.longest:
            return True
        match node:
            case Sequence(parts):
                for part in reversed(parts):
                    if not self.holds(part, after):
                        return False
                    after = self._first_with(part, after)
                return True
            case Choice() if words := _words(node):
                return _longest_word_wins(words, bool(after))
            case Choice(alternatives):
                return False not in [self.holds(other, after) for other in alternatives] and (
                    self._begin_apart(alternatives, after)
                    or (not after and (self._longest_first(alternatives) or _none_shadowed(alternatives)))
                )
            case Repeat(body, low, high):
                if not self._shapes.of(body).shortest or (low != high and meet(self._first(body), after)):
                    return False
                return self.holds(body, after if high == 1 else merged(self._first(body) + after))
        return False

    def _begin_apart(self, alternatives: tuple[Node, ...], after: Ranges) -> bool:
        if not all(self._shapes.of(alternative).shortest for alternative in alternatives[:-1]):
            return False
        firsts = sorted(span for other in alternatives for span in self._first_with(other, after))
        return all(lower[1] < higher[0] for lower, higher in pairwise(firsts))

    def _longest_first(self, alternatives: tuple[Node, ...]) -> bool:
        shapes = [self._shapes.of(alternative) for alternative in alternatives]
        return all(first.shortest >= second.longest for first, second in pairwise(shapes))

    def _first_with(self, node: Node, after: Ranges) -> Ranges:
        return self._first(node) if self._shapes.of(node).shortest else merged(self._first(node) + after)

    def _first(self, node: Node) -> Ranges:
        if node not in self._firsts:
            first: Ranges = ()
            match node:
                case Literal(data):
                    first = of_text(data.decode()[:1])
                case Chars(ranges):
                    first = ranges
                case Sequence(parts):
                    for part in reversed(parts):
                        first = self._first_with(part, first)
                case Choice(alternatives):
                    first = merged([span for other in alternatives for span in self._first(other)])
                case Repeat(body):
                    first = self._first(body)
            self._firsts[node] = first
        return self._firsts[node]


def _none_shadowed(alternatives: tuple[Node, ...]) -> bool:
    """Whether no alternative matches just the beginning of a later one's text, as in `0x[0-9]+|[0-9]+`."""
    return len(alternatives) <= _MOST_COMPARED and all(
        automata.is_empty(Intersection((later, Sequence((earlier, ANY_CHAR, ANY_TEXT)))))
        for earlier, later in combinations(alternatives, 2)
    )


def _words(node: Node) -> list[bytes]:
    """The words of a choice, and of the choices in it, in order; none if it holds anything else."""
    words, stack, seen = [], [node], set()
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, Choice):
            stack += reversed(node.alternatives)
        elif isinstance(node, Literal):
            words.append(node.data)
        else:
            return []
    return list(dict.fromkeys(words))


def _longest_word_wins(words: list[bytes], more_follows: bool) -> bool:
    rank = {word: index for index, word in enumerate(words)}
    lengths = {len(word) for word in words}
    return not any(
        word[:length] in rank and (more_follows or rank[word[:length]] < rank[word])
        for word in words
        for length in lengths
        if length < len(word)
    )
