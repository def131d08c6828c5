"""A run on the model's own kind of cache, as plain `generate` makes it, and a prefix cache of such runs."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from constrain.backends.base import Feed, Logits
from constrain.backends.common import check_length
from constrain.backends.transformers.logits import split_logits
from constrain.backends.transformers.stock.kv_buffer import holds_only_keys
from constrain.backends.transformers.stock.runner import Runner
from constrain.errors import ModelError


class StockStream:
    def __init__(self, runner: Runner, context_size: int | None) -> None:
        self._runner, self._context_size = runner, context_size
        self.cache: Any = None
        self._length = 0

    def feed(self, ids: Sequence[int]) -> Logits:
        return self.run(ids, 1)[0]

    def feed_each(self, ids: Sequence[int]) -> list[Logits]:
        return self.run(ids, len(ids))

    def run(self, ids: Sequence[int], count: int) -> list[Logits]:
        """One pass, and the logits after its last `count` ids."""
        check_length(self._length + len(ids), self._context_size)
        if self._runner.one_at_a_time and self._length and len(ids) > 1:
            return [self.feed([id_]) for id_ in ids][-count:]
        rows = range(len(ids) - count, len(ids))
        with self._runner.working():
            logits, self.cache = self._runner.forward([int(id_) for id_ in ids], self.cache, rows)
            if self.cache is None:
                raise ModelError("the model keeps no cache between passes, which decoding needs")
            self._length += len(ids)
            return split_logits(logits)

    def fork(self) -> "StockStream":
        twin = copy.copy(self)
        with self._runner.working():
            if holds_only_keys(self.cache):
                # These layers replace their tensors and never write into them, so both can share.
                twin.cache = copy.copy(self.cache)
                twin.cache.layers = [copy.copy(layer) for layer in self.cache.layers]
            else:
                twin.cache = copy.deepcopy(self.cache)
        return twin

    def forgets_state(self) -> bool:
        """Whether a pass of several tokens ignores the state before it, as some recurrent layers do.

        It fills the state with NaN, which reaches the logits of any model that reads the state.
        """
        for name in ("conv_states", "recurrent_states"):
            twin = self.fork()
            states = [getattr(layer, name, None) for layer in getattr(twin.cache, "layers", ())]
            poisoned = [state.fill_(torch.nan) for state in _tensors(states, depth=2)]
            if poisoned and np.isfinite(twin.feed([self._runner.probe_token] * 2).numpy()).all():
                return True
        return False


class SnapshotCache:
    """The prefix cache of a model whose state cannot be cut back, such as one with recurrent layers.

    It keeps the state after each pass of several tokens and at the tip of each conversation. Any other
    is reached from the last one before it by the feed's own passes, which gives the same bits.
    """

    def __init__(self, runner: Runner, budget: int) -> None:
        self._runner, self._budget = runner, budget
        self._snapshots: OrderedDict[Feed, tuple[StockStream, int]] = OrderedDict()
        self.held_bytes = 0

    def logits(self, feed: Feed, count: int) -> list[Logits]:
        pending: list[Feed] = []
        while feed.parent is not None and (not pending or feed not in self._snapshots):
            pending.append(feed)
            feed = feed.parent
        stream = self._take(feed) if feed in self._snapshots else StockStream(self._runner, None)
        for child in reversed(pending):
            if len(feed.last) > 1:
                self._keep(feed, stream.fork())
            feed, logits = child, stream.run(child.last, count if child is pending[0] else 1)
        self._keep(feed, stream)
        return logits

    def _take(self, feed: Feed) -> StockStream:
        stream, size = self._snapshots.pop(feed)
        self.held_bytes -= size
        return stream

    def _keep(self, feed: Feed, stream: StockStream) -> None:
        if feed in self._snapshots:
            self._take(feed)
        while self.held_bytes > self._budget:
            self._take(next(iter(self._snapshots)))
        size = sum(tensor.untyped_storage().nbytes() for tensor in _tensors(stream.cache, depth=4))
        self._snapshots[feed] = stream, size
        self.held_bytes += size


def _tensors(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        value = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part, depth - 1)
