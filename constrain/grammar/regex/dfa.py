"""Small deterministic automata over classes of characters."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Generic, TypeVar

from constrain.grammar.budget import Budget
from constrain.grammar.build import chars
from constrain.grammar.nodes import Node
from constrain.grammar.ranges import Ranges, merged
from constrain.grammar.regex.paths import paths

State = TypeVar("State", bound=Hashable)
Label = TypeVar("Label", bound=Hashable)


@dataclass(frozen=True)
class Dfa(Generic[Label]):
    """State 0 is the start, and `rows[state][i]` is the state after a character of `classes[i]`."""

    classes: list[Ranges]
    rows: list[list[int]]
    labels: list[Label]

    def edges(self, state: int) -> dict[int, Ranges]:
        """The characters that lead from `state` to each other state, in the order of their lowest."""
        by_target: dict[int, tuple[int, ...]] = defaultdict(tuple)
        for index, target in enumerate(self.rows[state]):
            by_target[target] += (index,)
        return {target: self._union(indexes) for target, indexes in by_target.items()}

    @cached_property
    def _union(self) -> Callable[[tuple[int, ...]], Ranges]:
        """The characters of some classes. A class such as `\\w` has hundreds of ranges, in every state."""
        classes = self.classes
        return cache(lambda indexes: merged([span for index in indexes for span in classes[index]]))

    def minimal(self) -> "Dfa[Label]":
        block_of = _equivalent_states(self.rows, self.labels)
        member = {block: state for state, block in enumerate(block_of)}
        return explore(
            self.classes,
            block_of[0],
            lambda block, index: block_of[self.rows[member[block]][index]],
            lambda block: self.labels[member[block]],
        )

    def example(self, label: Label) -> str | None:
        """A shortest text that ends in a state with this label."""
        texts = {0: ""}
        for state, row in enumerate(self.rows):
            if self.labels[state] == label:
                return texts[state]
            for ranges, target in zip(self.classes, row, strict=True):
                if target not in texts:
                    texts[target] = texts[state] + chr(ranges[0][0])
        return None

    def texts(self, label: Label, budget: Budget) -> Node:
        """The texts that end in a state with this label."""
        dfa = Dfa(self.classes, self.rows, [other == label for other in self.labels]).minimal()
        edges = {
            (state, target): chars(ranges)
            for state in range(len(dfa.rows))
            for target, ranges in dfa.edges(state).items()
        }
        return paths(edges, [state for state, accepts in enumerate(dfa.labels) if accepts], budget)


def explore(
    classes: list[Ranges],
    start: State,
    step: Callable[[State, int], State],
    label: Callable[[State], Label],
    watch: Callable[[list[int]], None] | None = None,
) -> Dfa[Label]:
    """The automaton of all states that `step` reaches, numbered breadth first.

    `watch` is told how many states lie within each distance of the start, whenever one more is known.
    """
    numbers = {start: 0}
    states = [start]
    rows: list[list[int]] = []
    reached = [0]
    for state in states:
        if watch and len(rows) == reached[-1]:
            reached.append(len(states))
            watch(reached)
        row = []
        for index in range(len(classes)):
            target = step(state, index)
            row.append(numbers.setdefault(target, len(states)))
            if row[-1] == len(states):
                states.append(target)
        rows.append(row)
    return Dfa(classes, rows, [label(state) for state in states])


def _equivalent_states(rows: list[list[int]], labels: list[Label]) -> list[int]:
    """A block number for each state, by Hopcroft's refinement."""
    sources: list[list[tuple[int, int]]] = [[] for _ in rows]
    for state, row in enumerate(rows):
        for index, target in enumerate(row):
            sources[target].append((state, index))
    numbers: dict[Label, int] = {}
    block_of = [numbers.setdefault(label, len(numbers)) for label in labels]
    blocks: list[set[int]] = [set() for _ in numbers]
    for state, block in enumerate(block_of):
        blocks[block].add(state)
    splitters = list(range(len(blocks)))
    while splitters:
        entering: dict[int, list[int]] = defaultdict(list)
        for target in blocks[splitters.pop()]:
            for state, index in sources[target]:
                entering[index].append(state)
        for states in entering.values():
            splitters += _split(blocks, block_of, states)
    return block_of


def _split(blocks: list[set[int]], block_of: list[int], states: list[int]) -> range:
    """Part `states` from the rest of their blocks. The smaller halves become the new blocks."""
    touched: dict[int, set[int]] = defaultdict(set)
    for state in states:
        touched[block_of[state]].add(state)
    first_new = len(blocks)
    for block, inside in touched.items():
        if len(inside) < len(blocks[block]):
            smaller = inside if 2 * len(inside) <= len(blocks[block]) else blocks[block] - inside
            blocks[block] -= smaller
            for state in smaller:
                block_of[state] = len(blocks)
            blocks.append(smaller)
    return range(first_new, len(blocks))
