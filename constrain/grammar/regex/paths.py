"""The way back from an automaton to a tree.

Each state's tree ends in the shared trees of the states after it, so an automaton without loops, such as an
unrolled count, keeps its size. Only within a loop are states eliminated, which can multiply the size.
"""

import heapq
from collections import defaultdict

from constrain.grammar.budget import Budget
from constrain.grammar.build import choice, repeat, sequence
from constrain.grammar.nodes import EMPTY, NOTHING, Node

_ENTRY, _EXIT = -1, -2


def paths(edges: dict[tuple[int, int], Node], ends: list[int], budget: Budget) -> Node:
    """The texts along all paths from state 0 to one of `ends`."""
    after: dict[int, dict[int, Node]] = defaultdict(dict)
    for (source, target), node in edges.items():
        after[source][target] = node
    components = _components(after)
    component_of = {state: index for index, states in enumerate(components) for state in states}
    entries = {0} | {to for source, to in edges if component_of.get(source) != component_of.get(to)}
    ending = set(ends)
    trees: dict[int, Node] = {}
    for states in components:
        exits = {
            state: choice(
                [sequence([node, trees[to]]) for to, node in after[state].items() if to in trees]
                + [EMPTY] * (state in ending)
            )
            for state in states
        }
        trees |= {entry: _through(entry, exits, after, budget) for entry in states if entry in entries}
    return trees[0]


def _components(after: dict[int, dict[int, Node]]) -> list[list[int]]:
    """The strongly connected components that state 0 reaches, each after all that it leads to."""
    components: list[list[int]] = []
    unplaced, position, roots = [0], {0: 0}, [0]
    placed: set[int] = set()
    stack = [(0, iter(after[0]))]
    while stack:
        state, targets = stack[-1]
        target = next(targets, None)
        if target is None:
            stack.pop()
            if roots[-1] == position[state]:
                components.append(unplaced[roots.pop() :])
                del unplaced[position[state] :]
                placed.update(components[-1])
        elif target not in position:
            position[target] = len(unplaced)
            roots.append(len(unplaced))
            unplaced.append(target)
            stack.append((target, iter(after[target])))
        elif target not in placed:
            while roots[-1] > position[target]:
                roots.pop()
    return components


def _through(entry: int, exits: dict[int, Node], after: dict[int, dict[int, Node]], budget: Budget) -> Node:
    """The texts from `entry` through its component and out of it. States are removed cheapest first."""
    graph = _Graph(budget)
    graph.connect(_ENTRY, entry, EMPTY, 1)
    for state, way_out in exits.items():
        for target, node in [*after[state].items(), (_EXIT, way_out)]:
            if target in exits or (target == _EXIT and node is not NOTHING):
                graph.connect(state, target, node, 1)
    queue = sorted((graph.cost(state), -state) for state in exits)
    while queue:
        cost, negated = heapq.heappop(queue)
        if graph.cost(-negated) > cost:
            heapq.heappush(queue, (graph.cost(-negated), negated))
        else:
            graph.remove(-negated)
    return graph.after[_ENTRY].get(_EXIT, (NOTHING, 0))[0]


class _Graph:
    """Edges that each hold a tree and its size when written out."""

    def __init__(self, budget: Budget) -> None:
        self.after: dict[int, dict[int, tuple[Node, int]]] = defaultdict(dict)
        self.before: dict[int, set[int]] = defaultdict(set)
        self._budget = budget

    def connect(self, source: int, target: int, node: Node, size: int) -> None:
        if target in self.after[source]:
            other, other_size = self.after[source][target]
            node, size = choice([other, node]), size + other_size
        self.after[source][target] = (node, size)
        self.before[target].add(source)

    def cost(self, state: int) -> int:
        """How much removing `state` adds to the total size."""
        into = [self.after[source][state][1] for source in self.before[state] if source != state]
        out = [size for target, (_, size) in self.after[state].items() if target != state]
        loop = self.after[state].get(state, (EMPTY, 0))[1]
        return sum(into) * (len(out) - 1) + sum(out) * (len(into) - 1) + loop * (len(into) * len(out) - 1)

    def remove(self, state: int) -> None:
        self._budget.spend(max(self.cost(state), 1))
        out = self.after.pop(state)
        loop, loop_size = out.pop(state, (EMPTY, 0))
        star = repeat(loop)
        for target in out:
            self.before[target].discard(state)
        for source in sorted(self.before.pop(state) - {state}):
            head, head_size = self.after[source].pop(state)
            for target, (tail, tail_size) in out.items():
                self.connect(source, target, sequence([head, star, tail]), head_size + loop_size + tail_size)
