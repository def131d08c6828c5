"""What a terminal needs to know about the text before it, as one of a few numbered contexts.

A context says which lookbehinds the last character satisfies, and what earlier terminals still ask of the
text to come. Context 0 is the start of the text. A grammar without lookarounds or `%ignore` has no other.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from constrain.grammar.budget import Budget
from constrain.grammar.build import bottom_up, choice
from constrain.grammar.lark.terminals import Word
from constrain.grammar.nodes import Chars, Choice, Difference, Intersection, Literal, Node, Repeat, Sequence
from constrain.grammar.ranges import Ranges, complement, meet, partition
from constrain.grammar.regex.dfa import Dfa
from constrain.grammar.regex.lexeme import Follow, Precede
from constrain.grammar.regex.unicode import unicode_shorthand


class _Context(NamedTuple):
    satisfied: int
    """Bit i is set if the last character satisfies the i-th `Precede`."""

    pending: frozenset[Follow]


class Contexts:
    def __init__(self, words: Iterable[Word], whole_words: bool, budget: Budget) -> None:
        self._budget = budget
        precedes = [variant.precede for word in words for variant in word.variants if variant.precede]
        self._word_gap: tuple[Precede, Follow] | None = None
        if whole_words:
            letters = unicode_shorthand("w")
            no_letter = Follow.unless_next([complement(letters), letters], [False, True])
            self._word_gap = Precede(letters, False), no_letter
            precedes.append(self._word_gap[0])
        self._bits = {precede: 1 << index for index, precede in enumerate(dict.fromkeys(precedes))}
        classes = partition([precede.ranges for precede in self._bits])
        self._satisfied_by = list(classes)
        last_class = list(range(1, len(classes) + 1))
        self._last_char = _Splitter(list(classes.values()), [last_class] * (len(classes) + 1), budget)
        self._splitters: dict[Follow, _Splitter] = {}
        self._numbers: dict[_Context, int] = {}
        self._contexts: list[_Context] = []
        self._number(sum(bit for precede, bit in self._bits.items() if precede.start), [])

    def _number(self, satisfied: int, pending: Iterable[Follow]) -> int:
        context = _Context(satisfied, frozenset(pending))
        if context not in self._numbers:
            self._numbers[context] = len(self._contexts)
            self._contexts.append(context)
        return self._numbers[context]

    def _pending(self, context: int) -> list[Follow]:
        satisfied, pending = self._contexts[context]
        if self._word_gap and satisfied & self._bits[self._word_gap[0]]:
            pending |= {self._word_gap[1]}
        return sorted(pending, key=hash)

    def _splitter(self, follow: Follow) -> "_Splitter":
        if follow not in self._splitters:
            self._splitters[follow] = _Splitter(follow.dfa.classes, follow.dfa.rows, self._budget)
        return self._splitters[follow]

    def may_end(self, context: int) -> bool:
        return all(follow.dfa.labels[0] for follow in self._pending(context))

    def welcomes(self, context: int, first: Node) -> bool:
        """Whether any text may follow that begins with a text of `first`."""
        return all(
            follow.rest(state).always
            for follow in self._pending(context)
            for state in self._splitter(follow).split(first)
        )

    def moves(self, word: Word, context: int) -> dict[int, Node]:
        """The texts of `word` that may stand in `context`, by the context that they leave."""
        satisfied = self._contexts[context].satisfied
        texts: dict[int, list[Node]] = defaultdict(list)
        for body, precede, own in word.variants:
            if precede and not satisfied & self._bits[precede]:
                continue
            pieces: list[tuple[Node, list[Follow]]] = [(body, [own] if own else [])]
            for follow in self._pending(context):
                pieces = [
                    (part, asked if rest.always else [*asked, rest])
                    for piece, asked in pieces
                    for state, part in self._splitter(follow).split(piece).items()
                    if not (rest := follow.rest(state)).never
                ]
            for piece, asked in pieces:
                self._budget.spend(1)
                for state, part in (self._last_char.split(piece) if self._bits else {0: piece}).items():
                    left = self._satisfied_by[state - 1] if state else satisfied
                    texts[self._number(left, asked)].append(part)
        return {target: choice(parts) for target, parts in texts.items()}


class _Splitter:
    """Sorts the texts of a tree by the state in which they leave an automaton."""

    def __init__(self, classes: list[Ranges], rows: list[list[int]], budget: Budget) -> None:
        self._dfa = Dfa(classes, rows, list(range(len(rows))))
        self._edges = [self._dfa.edges(state) for state in self._dfa.labels]
        self._budget = budget
        self._texts: dict[int, Node] = {}
        self._parts: dict[Node, dict[int, Node]] = {}
        self._reached: dict[Node, list[set[int]]] = {}

    def split(self, node: Node) -> dict[int, Node]:
        """A tree whose texts all end in one state is kept as it is. Some parts may match nothing."""
        if node not in self._parts:
            states = sorted(self._reach(node))
            self._parts[node] = {
                state: node if len(states) == 1 else Intersection((node, self._leading_to(state)))
                for state in states
            }
        return self._parts[node]

    def _leading_to(self, state: int) -> Node:
        if state not in self._texts:
            self._texts[state] = self._dfa.texts(state, self._budget)
        return self._texts[state]

    def _reach(self, root: Node) -> set[int]:
        """All states that a text of `root` leads to from the start, and perhaps more."""
        for node in bottom_up(root, self._reached):
            self._reached[node] = [self._walk(node, {state}) for state in self._dfa.labels]
        return self._reached[root][0]

    def _after(self, node: Node, states: set[int]) -> set[int]:
        return {target for state in states for target in self._reached[node][state]}

    def _after_char(self, ranges: Ranges, states: set[int]) -> set[int]:
        return {
            target for state in states for target, edge in self._edges[state].items() if meet(ranges, edge)
        }

    def _walk(self, node: Node, states: set[int]) -> set[int]:
        match node:
            case Literal(data):
                for code in map(ord, data.decode()):
                    states = self._after_char(((code, code),), states)
            case Chars(ranges):
                states = self._after_char(ranges, states)
            case Sequence(parts):
                for part in parts:
                    states = self._after(part, states)
            case Choice(alternatives):
                states = {target for other in alternatives for target in self._after(other, states)}
            case Repeat(body, low, high):
                states = self._after(body, states) | (set() if low else states)
                while high != 1 and not (more := self._after(body, states)) <= states:
                    states = states | more
            case Intersection((base, *_)) | Difference(base):
                states = self._after(base, states)
            case _:
                states = set(self._dfa.labels)
        return states
