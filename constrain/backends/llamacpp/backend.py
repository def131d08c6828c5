"""A GGUF file as a `Backend`. Conversations and streams take turns in one context, through snapshots."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from constrain.backends.base import Batch, Feed, Logits, Stream
from constrain.backends.common import RowByRow, check_count, check_feed, check_paths, check_size, hash_tokens
from constrain.backends.llamacpp import loading
from constrain.backends.llamacpp.context import Context, Snapshot, common_start
from constrain.backends.llamacpp.tokenizer import LlamaCppTokenizer, read_vocabulary
from constrain.errors import ModelError, StateError, UsageError

_LOGITS_SHARE = 8
"""One part in this many of `cache_bytes` is for logits."""
_WORTH_KEEPING = 64
"""A snapshot copies the whole context, which pays once this share of it would else be evaluated again."""


class LlamaCppBackend:
    """A GGUF file, run by llama-cpp-python.

    Args:
        n_ctx: The context in tokens. By default the model's own, up to 4,096. 0 is the model's own in full.
        n_gpu_layers: How many layers run on the GPU. -1 is all of them.
        chat_template: Jinja text to use in place of the file's.
        cache_bytes: What may be kept of other conversations than the one in use.
        options: Keywords of `llama_cpp.Llama`, such as `n_threads`.
    """

    exact = False
    can_shift = False

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        n_ctx: int | None = None,
        n_gpu_layers: int = 0,
        chat_template: str | None = None,
        cache_bytes: int = 1 << 30,
        **options: Any,
    ) -> None:
        size = check_size("n_ctx", loading.DEFAULT_CONTEXT if n_ctx is None else n_ctx, 0)
        n_gpu_layers = check_size("n_gpu_layers", n_gpu_layers, -1)
        self._cache_bytes = check_size("cache_bytes", cache_bytes, 0)
        path = loading.checked_path(model)
        self._llama = llama = loading.load(path, {"n_ctx": size, "n_gpu_layers": n_gpu_layers, **options})
        self.context_size: int = n_ctx or min(
            llama.n_ctx(), loading.library().llama_model_n_ctx_train(llama.model)
        )
        self.vocabulary = read_vocabulary(llama)
        self.tokenizer = LlamaCppTokenizer(llama, self.vocabulary, chat_template)
        self.identity = loading.identify(path, llama, hash_tokens(self.vocabulary.tokens))
        self._context = Context(llama)
        self.counters = self._context.counters
        self._snapshots: OrderedDict[Feed, Snapshot] = OrderedDict()
        self._logits: OrderedDict[bytes, Logits] = OrderedDict()
        self._streamer: weakref.ref[_Stream] | None = None
        """The stream whose tokens the context holds, if they are a stream's."""
        self._lock = threading.RLock()

    def logits(self, feed: Feed) -> Logits:
        with self._lock:
            found = self._logits.pop(feed.key, None) or self._evaluate(feed, 1)[0]
            self._logits[feed.key] = found
            while 4 * self.vocabulary.size * len(self._logits) > self._cache_bytes // _LOGITS_SHARE:
                self._logits.popitem(last=False)
            return found

    def logits_each(self, feed: Feed, count: int) -> list[Logits]:
        return [self.logits(feed)] if count == 1 else self._evaluate(feed, count)

    def branches(self, feed: Feed, paths: Sequence[Sequence[int]]) -> Iterator[Logits]:
        check_paths(feed, paths, self.context_size)
        return (self.logits(feed.then_each(path)) for path in paths)

    def batch(self) -> Batch:
        return RowByRow(self)

    def stream(self) -> Stream:
        return _Stream(self, Feed(), None)

    def export_cache(self, feed: Feed) -> dict[str, NDArray[Any]]:
        """Nothing: llama.cpp's state has no stable form, and evaluating again gives the same bits."""
        return {}

    def import_cache(self, feed: Feed, arrays: Mapping[str, NDArray[Any]]) -> None:
        if arrays:
            raise StateError("the saved cache is not from llama.cpp")

    def clear_cache(self) -> None:
        with self._lock:
            self._snapshots.clear()
            self._logits.clear()
            if self._streamer is None and self._llama is not None:
                self._context.clear()

    def close(self) -> None:
        with self._lock:
            self.clear_cache()
            self.tokenizer.close()
            if self._llama is not None:
                self._llama.close()
                self._llama = None

    def _check(self, feed: Feed, count: int) -> None:
        if self._llama is None:
            raise ModelError("the model has been closed")
        if feed.is_shifted:
            raise UsageError('llama.cpp\'s cache is not shifted here; use on_overflow="recompute"')
        check_feed(feed, self.context_size)
        check_count(feed, count)

    def _evaluate(self, feed: Feed, count: int) -> list[Logits]:
        with self._lock:
            self._check(feed, count)
            if self._streamer is not None:
                self._vacate()
            held, wanted = self._context.feed, feed.parent or Feed()
            if held != wanted:
                best = max(self._snapshots, key=lambda kept: len(common_start(kept, wanted)), default=Feed())
                shared = len(common_start(held, wanted))
                snapshot = self._snapshots[best] if len(common_start(best, wanted)) > shared else None
                if (len(held) - shared) * _WORTH_KEEPING >= len(held):
                    self._keep()
                if snapshot is not None:
                    self._context.restore(snapshot)
            return self._context.evaluate(feed, count)

    def _keep(self) -> None:
        """Put the context's conversation away, in place of its own earlier snapshots."""
        held = self._context.feed
        if not len(held) or not self._cache_bytes:
            return
        for kept in [kept for kept in self._snapshots if common_start(kept, held) == kept]:
            del self._snapshots[kept]
        self._snapshots[held] = self._context.snapshot()
        budget = self._cache_bytes - self._cache_bytes // _LOGITS_SHARE
        while sum(len(snapshot.data) for snapshot in self._snapshots.values()) > budget:
            self._snapshots.popitem(last=False)

    def _vacate(self) -> None:
        if self._streamer is None:
            self._keep()
        elif (stream := self._streamer()) is not None:
            stream.snapshot = self._context.snapshot()
        self._streamer = None
        self._context.clear()

    def _evaluate_for(self, stream: "_Stream", feed: Feed, count: int) -> list[Logits]:
        with self._lock:
            self._check(feed, count)
            if not self._holds(stream):
                self._vacate()
                self._streamer = weakref.ref(stream)
                if stream.snapshot is not None:
                    self._context.restore(stream.snapshot)
            return self._context.evaluate(feed, count)

    def _snapshot_of(self, stream: "_Stream") -> Snapshot | None:
        with self._lock:
            return self._context.snapshot() if self._holds(stream) else stream.snapshot

    def _holds(self, stream: "_Stream") -> bool:
        return self._llama is not None and self._streamer is not None and self._streamer() is stream


class _Stream:
    def __init__(self, backend: LlamaCppBackend, feed: Feed, snapshot: Snapshot | None) -> None:
        self._backend, self._feed, self.snapshot = backend, feed, snapshot

    def feed(self, ids: Sequence[int]) -> Logits:
        return self._run(ids, 1)[0]

    def feed_each(self, ids: Sequence[int]) -> list[Logits]:
        return self._run(ids, len(ids))

    def fork(self) -> Stream:
        return _Stream(self._backend, self._feed, self._backend._snapshot_of(self))

    def _run(self, ids: Sequence[int], count: int) -> list[Logits]:
        if not len(ids):
            raise UsageError("a pass needs one or more token ids")
        feed = self._feed.then(ids)
        logits = self._backend._evaluate_for(self, feed, count)
        self._feed = feed
        return logits
