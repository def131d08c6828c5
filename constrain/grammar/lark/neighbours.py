"""Which terminals can begin a grammar, and which can follow each other. Both may list too many."""

from collections import defaultdict

from constrain.grammar.build import children
from constrain.grammar.lark.terminals import Word
from constrain.grammar.lark.weave import Foreign, Touching, Wrapped
from constrain.grammar.nodes import Choice, Node, Repeat, Sequence


class Neighbours:
    """`first` and `follow` hold sets of `Word` and `Foreign` nodes, for every node of a grammar's rules."""

    def __init__(self, start: Node) -> None:
        self.first: dict[Node, set[Node]] = defaultdict(set)
        self.follow: dict[Node, set[Node]] = defaultdict(set)
        self._optional: set[Node] = set()
        nodes = _reachable(start)
        size = -1
        while size < (
            size := len(self._optional) + sum(map(len, [*self.first.values(), *self.follow.values()]))
        ):
            for node in [*reversed(nodes), *nodes]:
                self._update(node)

    def _update(self, node: Node) -> None:
        parts = _parts(node)
        if isinstance(node, Word | Foreign):
            self.first[node].add(node)
            is_optional = isinstance(node, Word) and node.may_be_empty
        elif isinstance(node, Sequence):
            is_optional = self._optional.issuperset(parts)
            first: set[Node] = set()
            after = self.follow[node]
            for part in reversed(parts):
                self.follow[part] |= after
                first, after = (
                    self.first[part] | (each if part in self._optional else set()) for each in (first, after)
                )
            self.first[node] |= first
        else:
            is_optional = not self._optional.isdisjoint(parts) or not (parts or isinstance(node, Choice))
            for part in parts:
                self.first[node] |= self.first[part]
                self.follow[part] |= self.follow[node]
            if isinstance(node, Repeat):
                is_optional |= node.low == 0
                self.follow[node.body] |= self.first[node] if node.high != 1 else set()
        if is_optional:
            self._optional.add(node)


def holders(start: Node, held: set[Node]) -> set[Node]:
    """These nodes, and all of the grammar's that lead to one of them."""
    parents: dict[Node, list[Node]] = defaultdict(list)
    for node in _reachable(start):
        for part in _parts(node):
            parents[part].append(node)
    found, waiting = set(held), list(held)
    for node in waiting:
        waiting += set(parents[node]) - found
        found.update(parents[node])
    return found


def _reachable(start: Node) -> list[Node]:
    nodes, seen = [start], {start}
    for node in nodes:
        nodes += [part for part in dict.fromkeys(_parts(node)) if part not in seen]
        seen.update(_parts(node))
    return nodes


def _parts(node: Node) -> tuple[Node, ...]:
    return (node.body,) if isinstance(node, Wrapped | Touching) else children(node)
