"""Logits from transformers' own forward pass. They depend on the cuts of a feed, unless the hooks are on."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray

from constrain.backends.base import Backend, Batch, Counters, Feed, Logits, Stream
from constrain.backends.common import RowByRow
from constrain.backends.transformers import saving
from constrain.backends.transformers.stock.batch import PackedBatch
from constrain.backends.transformers.stock.kv_buffer import KVBuffer, KVLayout, holds_only_keys
from constrain.backends.transformers.stock.packing import can_pack
from constrain.backends.transformers.stock.plan import Path, Plan
from constrain.backends.transformers.stock.prefix_cache import PrefixCache
from constrain.backends.transformers.stock.rotary import Rotary
from constrain.backends.transformers.stock.runner import Runner
from constrain.backends.transformers.stock.stream import SnapshotCache, StockStream


class StockEngine:
    def __init__(
        self, model: Any, exact: bool, context_size: int | None, budget: int, counters: Counters
    ) -> None:
        self._runner = runner = Runner(model, exact, counters)
        self._context_size, self._budget, self.lock = context_size, budget, runner.lock
        with runner.working(), runner.probing():
            probe = StockStream(runner, None)
            self.width = len(probe.feed([runner.probe_token, runner.probe_token + 1]).numpy())
            self._layout = KVLayout(probe.cache) if holds_only_keys(probe.cache) else None
            runner.one_at_a_time = self._layout is None and probe.forgets_state()
        self._rotary = Rotary(runner, context_size)
        self._caches: dict[bool, PrefixCache | SnapshotCache] = {}

    @property
    def exact(self) -> bool:
        return self._runner.exact

    @property
    def can_shift(self) -> bool:
        with self._runner.working():
            return self._layout is not None and self._rotary.rotations is not None

    @property
    def cached_bytes(self) -> int:
        return sum(cache.held_bytes for cache in list(self._caches.values()))

    @cached_property
    def can_pack(self) -> bool:
        """Whether several rows, or a tree, can share a pass."""
        with self._runner.working():
            return self._layout is not None and can_pack(self._runner, KVBuffer(self._layout))

    def _cache(self) -> PrefixCache | SnapshotCache:
        """The cache of the present mode, which `with exact(model)` changes under a stock backend."""
        if (exact := self.exact) not in self._caches:
            if self._layout is None:
                self._caches = {exact: SnapshotCache(self._runner, self._budget)}
            else:
                self._caches = {exact: PrefixCache(self._runner, self._layout, self._rotary, self._budget)}
        return self._caches[exact]

    def _prefix_cache(self) -> PrefixCache:
        cache = self._cache()
        assert isinstance(cache, PrefixCache)
        return cache

    def logits(self, feed: Feed, count: int) -> list[Logits]:
        with self._runner.working():
            return self._cache().logits(feed, count)

    def tree(self, feed: Feed, paths: Sequence[Path]) -> list[Logits]:
        plan = Plan()
        ends = plan.add_tree(0, len(feed), paths, root=-1)
        with self._runner.working():
            cache = self._prefix_cache()
            cache.load(feed)
            found = plan.run(self._runner, cache.kv, ends)
        return [found[end] for end in ends]

    def batch(self, backend: Backend) -> Batch:
        if self._layout is None or not self.can_pack:
            return RowByRow(backend)
        return PackedBatch(backend, self._runner, self._layout)

    def stream(self) -> Stream:
        return StockStream(self._runner, self._context_size)

    def export_cache(self, feed: Feed) -> dict[str, NDArray[Any]]:
        if self._layout is None:
            return {}
        with self._runner.working():
            cache = self._prefix_cache()
            cache.load(feed)
            block, moved = cache.unrotated()
            return saving.to_arrays(feed, self.exact, self._layout.by_layer(block), moved)

    def import_cache(self, feed: Feed, arrays: Mapping[str, NDArray[Any]]) -> None:
        if self._layout is None:
            return
        with self._runner.working():
            shapes = self._layout.members
            block = [
                torch.empty(members, shape.heads, len(feed), shape.features, dtype=shape.dtype)
                for shape, members in shapes.items()
            ]
            moved = saving.from_arrays(feed, self.exact, arrays, self._layout.by_layer(block))
            placed = [part.to(shape.device) for part, shape in zip(block, shapes, strict=True)]
            self._prefix_cache().restore(feed, placed, moved)

    def replica(self) -> "StockEngine":
        other = copy(self)
        other._caches = {}
        return other

    def clear_cache(self) -> None:
        self._caches = {}

    def close(self) -> None:
        self.clear_cache()
        self._runner.close()
