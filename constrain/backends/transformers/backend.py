"""A transformers model as a `Backend`."""

import gc
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray

from constrain._arguments import shown
from constrain.backends.base import Batch, Counters, Feed, Identity, Logits, Stream
from constrain.backends.common import (
    RowByRow,
    check_count,
    check_feed,
    check_length,
    check_paths,
    check_size,
    hash_tokens,
)
from constrain.backends.precisions import check_precision
from constrain.backends.transformers import describing, loading, saving
from constrain.backends.transformers.batch import PackedBatch
from constrain.backends.transformers.int8 import prepare_int8
from constrain.backends.transformers.packing import can_pack
from constrain.backends.transformers.plan import Path, Plan, small_trees
from constrain.backends.transformers.prefix_cache import PrefixCache
from constrain.backends.transformers.rotary import Rotary
from constrain.backends.transformers.runner import Runner
from constrain.backends.transformers.slots import Layout, Slots, holds_only_keys
from constrain.backends.transformers.stream import ModelStream, SnapshotCache
from constrain.backends.transformers.tokenizer import TransformersTokenizer
from constrain.errors import UsageError

_LOGITS_SHARE = 8
"""One part in this many of `cache_bytes` is for logits."""


class TransformersBackend:
    """A causal language model, given by name or folder or already loaded.

    Args:
        precision: One of `PRECISIONS`. By default fp32 on the CPU, and the checkpoint's own on a GPU.
        exact: Make the logits depend on the ids alone.
        int8_threshold: The size from which LLM.int8 treats a feature as an outlier. The default is 6.
        chat_template: Jinja text to use in place of the tokenizer's.
        cache_bytes: What the prefix cache may keep beside the conversation in use.
        context_size: A limit below the model's own.
        options: `device`, or anything that `from_pretrained` takes, such as `revision` or `device_map`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        precision: str | None = None,
        exact: bool = False,
        int8_threshold: float | None = None,
        chat_template: str | None = None,
        cache_bytes: int = 1 << 30,
        context_size: int | None = None,
        **options: Any,
    ) -> None:
        if precision is not None:
            check_precision(precision)
        if not isinstance(exact, bool):
            raise UsageError(f"exact must be True or False, not {shown(exact)}")
        if not isinstance(chat_template, str | None):
            raise UsageError(f"chat_template must be Jinja text, not {type(chat_template).__name__}")
        loading.check_threshold(int8_threshold, precision)
        check_size("cache_bytes", cache_bytes, 0)
        check_size("context_size", 2 if context_size is None else context_size, 2)
        model, self.hf_tokenizer = loading.load(model, tokenizer, precision, int8_threshold, options)
        self.context_size = describing.context_size_of(model, context_size)
        if describing.precision_of(model) == "int8":
            prepare_int8()
        self._runner = Runner(model, exact)
        with self._runner.working(), self._runner.probing():
            probe, ids = (
                ModelStream(self._runner, None),
                [self._runner.probe_token, self._runner.probe_token + 1],
            )
            logits = probe.feed(ids).numpy()
            self._layout = Layout(probe.cache) if holds_only_keys(probe.cache) else None
            if self._layout:
                self._runner.try_lean_pass(self._layout, ids, logits)
            else:
                self._runner.one_at_a_time = probe.forgets_state()
        self.vocabulary = describing.vocabulary_of(model, self.hf_tokenizer, len(logits))
        self.tokenizer = TransformersTokenizer(self.hf_tokenizer, self.vocabulary, chat_template)
        self._rotary = Rotary(self._runner, self.context_size)
        self._cache_bytes = cache_bytes
        self._caches: dict[bool, PrefixCache | SnapshotCache] = {}
        self._logits: OrderedDict[tuple[bytes, int], list[Logits]] = OrderedDict()
        self._logits_bytes = 0

    uses_runtime = False

    @property
    def model(self) -> Any:
        return self._runner.model

    @cached_property
    def identity(self) -> Identity:
        return describing.identify(self.model, hash_tokens(self.vocabulary.tokens))

    @property
    def counters(self) -> Counters:
        return self._runner.counters

    @property
    def exact(self) -> bool:
        return self._runner.exact

    @property
    def can_shift(self) -> bool:
        with self._runner.working():
            return self._layout is not None and self._rotary.turns is not None

    @property
    def cached_bytes(self) -> int:
        """What the prefix cache holds now beside the conversation in use."""
        return self._logits_bytes + sum(cache.held_bytes for cache in list(self._caches.values()))

    @cached_property
    def _can_pack(self) -> bool:
        with self._runner.working():
            return self._layout is not None and can_pack(self._runner, Slots(self._layout))

    def _cache(self) -> PrefixCache | SnapshotCache:
        """The cache of the present mode, which `with exact(model)` changes under a stock backend."""
        if (exact := self.exact) not in self._caches:
            self._drop_caches()
            budget = self._cache_bytes - self._cache_bytes // _LOGITS_SHARE
            if self._layout is None:
                self._caches[exact] = SnapshotCache(self._runner, budget)
            else:
                self._caches[exact] = PrefixCache(self._runner, self._layout, self._rotary, budget)
        return self._caches[exact]

    def _tree(self) -> PrefixCache:
        cache = self._cache()
        assert isinstance(cache, PrefixCache)
        return cache

    def logits(self, feed: Feed) -> Logits:
        return self.logits_each(feed, 1)[0]

    def logits_each(self, feed: Feed, count: int) -> list[Logits]:
        check_feed(feed, self.context_size)
        self._check(feed)
        check_count(feed, count)
        with self._runner.working():
            cache, key = self._cache(), (feed.key, count)
            if key not in self._logits:
                self._logits[key] = cache.logits(feed, count)
                self._logits_bytes += 4 * count * self.vocabulary.size
            self._logits.move_to_end(key)
            found = self._logits[key]
            while self._logits_bytes > self._cache_bytes // _LOGITS_SHARE:
                self._logits_bytes -= 4 * len(self._logits.popitem(last=False)[1]) * self.vocabulary.size
            return list(found)

    def _check(self, feed: Feed) -> None:
        check_length(len(feed), self.context_size)
        if feed.is_shifted and not self.can_shift:
            raise UsageError('this model\'s cache cannot be shifted; use on_overflow="recompute"')

    def branches(self, feed: Feed, paths: Sequence[Path]) -> Iterator[Logits]:
        self._check(feed)
        check_paths(feed, paths, self.context_size)
        if not self._can_pack:
            return (self.logits(_token_by_token(feed, path)) for path in paths)
        return (logits for tree in small_trees(paths) for logits in self._run_tree(feed, tree))

    def _run_tree(self, feed: Feed, paths: Sequence[Path]) -> list[Logits]:
        plan, root = Plan(), -1
        ends = plan.add_tree(0, len(feed), paths, root)
        with self._runner.working():
            found = {root: self.logits(feed)} if root in ends else {}
            cache = self._tree()
            cache.load(feed)
            found |= plan.run(self._runner, cache.slots, ends)
        return [found[end] for end in ends]

    def batch(self) -> Batch:
        if self._layout is None or not self._can_pack:
            return RowByRow(self)
        return PackedBatch(self, self._runner, self._layout)

    def stream(self) -> Stream:
        return ModelStream(self._runner, self.context_size)

    def replica(self) -> "TransformersBackend":
        """A backend on the same weights and counters, with a cache of its own."""
        replica = copy(self)
        replica._caches, replica._logits, replica._logits_bytes = {}, OrderedDict(), 0
        return replica

    def export_cache(self, feed: Feed) -> dict[str, NDArray[Any]]:
        if self._layout is None or not len(feed):
            return {}
        self._check(feed)
        with self._runner.working():
            cache = self._tree()
            cache.load(feed)
            return saving.to_arrays(feed, self.exact, self._layout, *cache.originals())

    def import_cache(self, feed: Feed, arrays: Mapping[str, NDArray[Any]]) -> None:
        if self._layout is None or not arrays:
            return
        self._check(feed)
        with self._runner.working():
            self._tree().restore(feed, *saving.from_arrays(feed, self.exact, self._layout, arrays))

    def clear_cache(self) -> None:
        self.tokenizer.forget()
        self._drop_caches()

    def _drop_caches(self) -> None:
        with self._runner.lock:
            self._caches.clear()
            self._logits.clear()
            self._logits_bytes = 0

    def close(self) -> None:
        _ = self.identity  # Reports still ask for it.
        self.clear_cache()
        self._runner.close()
        gc.collect()
        torch.cuda.empty_cache()


def _token_by_token(feed: Feed, path: Path) -> Feed:
    """Passes of one token, so that paths which begin alike share them in the cache."""
    for id_ in path:
        feed = feed.then([id_])
    return feed
