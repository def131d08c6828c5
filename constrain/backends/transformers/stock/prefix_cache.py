"""The prefix cache: a tree with a node for each pass that has been run, or for each token in exact mode.

A node's keys are a function of the passes that lead to it, so finding one equals computing it. One path from
the root is active: its keys lie in the KV buffer that the model reads. The keys of other nodes are stored
within a budget, and the least recently used go first.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import torch

from constrain.backends.base import Feed, Logits, Shift
from constrain.backends.transformers.logits import split_logits
from constrain.backends.transformers.stock.kv_buffer import (
    Block,
    BufferCache,
    KVBuffer,
    KVLayout,
    block_bytes,
)
from constrain.backends.transformers.stock.rotary import Rotary
from constrain.backends.transformers.stock.runner import Runner

Edge = tuple[int, ...] | bytes
"""The ids of a pass, or the key of a feed that ends in a shift."""


@dataclass(slots=True, eq=False)
class _Node:
    parent: "_Node | None"
    edge: Edge
    start: int
    end: int
    depth: int
    children: dict[Edge, "_Node"] = field(default_factory=dict)
    feeds: list[bytes] = field(default_factory=list)
    """The keys of the feeds that are known to end here."""

    block: Block = field(default_factory=list)
    """The keys and values while the node is not active. A shift always keeps its own, as first computed."""

    moved: torch.Tensor | None = None
    """For a shift, which holds the whole context and hangs from the root: how far each position has moved."""


class PrefixCache:
    def __init__(self, runner: Runner, layout: KVLayout, rotary: Rotary, budget: int) -> None:
        self._runner, self._layout, self._rotary, self._budget = runner, layout, rotary, budget
        self._exact = runner.exact
        self._reset()

    def _reset(self) -> None:
        self.kv = KVBuffer(self._layout)
        self._cache = BufferCache(self.kv)
        self._active = [_Node(None, (), 0, 0, 0)]
        self._nodes = {Feed().key: self._active[0]}
        # A node leaves the active path before its parent does, so the oldest is always a leaf.
        self._stored: OrderedDict[_Node, None] = OrderedDict()
        self.held_bytes = 0

    def logits(self, feed: Feed, count: int) -> list[Logits]:
        """Logits are not kept here, so the pass of the last `count` ids is always run."""
        assert feed.parent is not None
        with self._reset_on_failure():
            node, pending = self._seek(feed.parent)
            node, logits = self._extend(node, [*pending, *self._edges(feed.last)], count)
            self._index(node, feed)
        return split_logits(logits)

    def load(self, feed: Feed) -> None:
        """Put the keys of `feed` into row 0 of `kv`. The positions after them are free to write on."""
        with self._reset_on_failure():
            node, _ = self._extend(*self._seek(feed), 0)
            self._index(node, feed)
            self._activate(node)

    @contextmanager
    def _reset_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # An interrupt or a lack of memory may have left a move half done.
            self._reset()
            raise

    def _edges(self, ids: Sequence[int]) -> list[tuple[int, ...]]:
        return [(id_,) for id_ in ids] if self._exact else [tuple(ids)]

    def _seek(self, feed: Feed) -> tuple[_Node, list[tuple[int, ...]]]:
        """A node on the way to `feed`, and the edges left to go. Exact mode runs those in one pass."""
        unknown = []
        while feed.parent is not None and feed.key not in self._nodes:
            unknown.append(feed)
            feed = feed.parent
        node = self._nodes[feed.key]
        pending: list[tuple[int, ...]] = []
        for feed in reversed(unknown):
            if isinstance(feed.last, Shift):
                self._activate(self._extend(node, pending, 0)[0])
                node, pending = self._shift(feed, feed.last), []
            elif self._exact:
                pending += self._edges(feed.last)
            else:
                node, _ = self._extend(node, self._edges(feed.last), 0)
                self._index(node, feed)
        return node, pending

    def _extend(self, node: _Node, edges: list[tuple[int, ...]], count: int) -> tuple[_Node, torch.Tensor]:
        """The node at the end of `edges`, and the logits after their last `count` ids."""

        def run(start: int, ids: list[int]) -> torch.Tensor:
            return self._runner.forward_in_buffer(ids, self._cache, start, count)

        return self._follow(node, edges, run, count)

    def _follow(
        self,
        node: _Node,
        edges: list[tuple[int, ...]],
        fill: Callable[[int, list[int]], torch.Tensor],
        refilled: int,
    ) -> tuple[_Node, torch.Tensor]:
        """Go down `edges`. `fill` writes the keys of those not in the tree, and of the last `refilled`."""
        known = 0
        while known < len(edges) - refilled and edges[known] in node.children:
            node = node.children[edges[known]]
            known += 1
        if known == len(edges):
            return node, torch.empty(0)
        self._activate(node)
        result = fill(node.end, list(chain.from_iterable(edges[known:])))
        for edge in edges[known:]:
            if edge in node.children:
                self._unstore(node.children[edge])
            else:
                node.children[edge] = _Node(node, edge, node.end, node.end + len(edge), node.depth + 1)
            node = node.children[edge]
            node.block = []
            self._active.append(node)
        return node, result

    def _index(self, node: _Node, feed: Feed) -> None:
        if feed.key not in self._nodes:
            self._nodes[feed.key] = node
            node.feeds.append(feed.key)

    def _activate(self, node: _Node) -> None:
        """Make `node` the end of the active path."""
        activated = []
        while node.depth >= len(self._active) or self._active[node.depth] is not node:
            assert node.parent is not None
            self._unstore(node)
            activated.append(node)
            node = node.parent
        while self._active[-1] is not node:
            self._store(self._active.pop())
        for node in reversed(activated):
            self.kv.write(node.block, node.start)
            if node.moved is None:
                node.block = []
            else:
                self._rotary.move_back(self.kv, node.moved)
            self._active.append(node)

    def _unstore(self, node: _Node) -> None:
        if node in self._stored:
            del self._stored[node]
            self.held_bytes -= block_bytes(node.block)

    def _store(self, node: _Node) -> None:
        node.block = node.block or self.kv.read(node.start, node.end)
        self._stored[node] = None
        self.held_bytes += block_bytes(node.block)
        while self.held_bytes > self._budget:
            oldest = next(iter(self._stored))
            assert oldest.parent is not None
            self._unstore(oldest)
            del oldest.parent.children[oldest.edge]
            for key in oldest.feeds:
                del self._nodes[key]

    def unrotated(self) -> tuple[Block, torch.Tensor]:
        """A copy of the active keys and values as first computed, and how far each position has moved."""
        length = self._active[-1].end
        block, moved = self.kv.read(0, length), torch.zeros(length, dtype=torch.long)
        first = self._active[min(1, len(self._active) - 1)]
        if first.moved is not None:
            moved[: first.end] = first.moved
            for part, original in zip(block, first.block, strict=True):
                part[:, :, : first.end] = original
        return block, moved

    def _shift(self, feed: Feed, shift: Shift) -> _Node:
        block, moved = self.unrotated()
        moved[shift.head :] += shift.dropped
        kept = [*range(shift.head), *range(shift.head + shift.dropped, len(moved))]
        return self._add_shift(feed, [part[:, :, kept] for part in block], moved[kept])

    def _add_shift(self, feed: Feed, block: Block, moved: torch.Tensor) -> _Node:
        root = self._active[0]
        node = root.children[feed.key] = _Node(root, feed.key, 0, len(feed), 1, block=block, moved=moved)
        self._index(node, feed)
        self._activate(node)
        return node

    def restore(self, feed: Feed, block: Block, moved: torch.Tensor) -> None:
        """Add the nodes of `feed`, given what `unrotated` gave for it."""

        def copy(start: int, ids: list[int]) -> torch.Tensor:
            self.kv.write([part[:, :, start : start + len(ids)] for part in block], start)
            return torch.empty(0)

        passes = []
        while feed.parent is not None and not isinstance(feed.last, Shift):
            passes.append(feed)
            feed = feed.parent
        with self._reset_on_failure():
            if feed.key not in self._nodes:
                self._add_shift(feed, [part[:, :, : len(feed)].clone() for part in block], moved[: len(feed)])
            node = self._nodes[feed.key]
            for feed in reversed(passes):
                node, _ = self._follow(node, self._edges(feed.last), copy, refilled=0)
                self._index(node, feed)
