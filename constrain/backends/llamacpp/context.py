"""llama.cpp's one context, and the feed that it holds.

It holds a single sequence, so a token's cell is its position. With the passes cut as the feed says, every
kernel then sees the shapes and the layout of a cold run, and gives its bits.
"""

import ctypes
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from constrain.backends.base import Counters, Feed, Logits
from constrain.backends.common import ArrayLogits, check_ids
from constrain.backends.llamacpp.loading import library
from constrain.errors import ModelError


class Snapshot(NamedTuple):
    feed: Feed
    data: "ctypes.Array[ctypes.c_uint8]"


def common_start(left: Feed, right: Feed) -> Feed:
    """The longest run of whole passes that both feeds begin with."""
    while left != right:
        longer, right = (left, right) if len(left) >= len(right) else (right, left)
        left = longer.parent or Feed()
    return left


class Context:
    """Not safe for threads."""

    def __init__(self, llama: Any) -> None:
        self._api, self._llama = library(), llama
        self._batch_size: int = self._api.llama_n_batch(llama.ctx)
        self._batch = self._api.llama_batch_init(self._batch_size, 0, 1)
        self._width: int = llama.n_vocab()
        self.feed = Feed()
        self.counters = Counters()

    def __del__(self) -> None:
        self._api.llama_batch_free(self._batch)

    def evaluate(self, feed: Feed, count: int) -> list[Logits]:
        """The logits after the last `count` ids. It runs the last pass, and any missing before it."""
        self._rewind(common_start(self.feed, feed.parent or Feed()))
        missing = [feed]
        while (parent := missing[-1].parent) is not None and len(parent) > len(self.feed):
            missing.append(parent)
        for step in missing:
            check_ids(step.last, self._width)
        for step in reversed(missing):
            logits = self._run(step, count if step is feed else 0)
        return logits

    def snapshot(self) -> Snapshot:
        data = (ctypes.c_uint8 * self._api.llama_state_seq_get_size(self._llama.ctx, 0))()
        self._api.llama_state_seq_get_data(self._llama.ctx, data, len(data), 0)
        return Snapshot(self.feed, data)

    def restore(self, snapshot: Snapshot) -> None:
        self.clear()
        if self._api.llama_state_seq_set_data(self._llama.ctx, snapshot.data, len(snapshot.data), 0):
            self.feed = snapshot.feed
        else:
            self.clear()

    def clear(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._llama.ctx), False)
        self.feed = Feed()

    def _rewind(self, start: Feed) -> None:
        memory = self._api.llama_get_memory(self._llama.ctx)
        if self._api.llama_memory_seq_pos_max(memory, 0) >= len(start):
            # A recurrent state cannot be wound back, nor can a sliding window that has let tokens go.
            is_whole = self._api.llama_memory_seq_pos_min(memory, 0) == 0
            if not (is_whole and self._api.llama_memory_seq_rm(memory, 0, len(start), -1)):
                self.clear()
                return
        self.feed = start

    def _run(self, feed: Feed, count: int) -> list[Logits]:
        """The last pass of `feed`. If it is cut short, the next `_rewind` removes what it left."""
        started, ids, logits = time.perf_counter(), feed.last, []
        for offset in range(0, len(ids), self._batch_size):
            position = len(self.feed) + offset
            logits += self._decode(ids[offset : offset + self._batch_size], position, len(feed) - count)
        self.feed = feed
        self.counters.seconds += time.perf_counter() - started
        self.counters.passes += 1
        self.counters.tokens += len(ids)
        return logits

    def _decode(self, ids: Sequence[int], position: int, first_wanted: int) -> list[Logits]:
        batch = self._batch
        batch.n_tokens = len(ids)
        for index, id_ in enumerate(ids):
            batch.token[index], batch.pos[index] = id_, position + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = position + index >= first_wanted
        if status := self._api.llama_decode(self._llama.ctx, batch):
            self.clear()
            raise ModelError(f"llama.cpp could not run the model: llama_decode returned {status}")
        wanted = range(max(first_wanted - position, 0), len(ids))
        rows = (self._api.llama_get_logits_ith(self._llama.ctx, index) for index in wanted)
        return [ArrayLogits(np.ctypeslib.as_array(row, (self._width,)).copy()) for row in rows]
