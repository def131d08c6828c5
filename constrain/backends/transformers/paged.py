"""Logits from the runtime. A feed's cuts mean nothing here, and all rows share one pool of keys."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import chain, islice
from typing import Any

import torch
from numpy.typing import NDArray

from constrain.backends.base import Backend, Counters, Feed, Logits, Shift
from constrain.backends.common import (
    check_count,
    check_feed,
    check_ids,
    check_length,
    check_paths,
)
from constrain.backends.transformers import saving
from constrain.backends.transformers.loading import model_errors
from constrain.backends.transformers.logits import logits_of
from constrain.errors import ModelError
from constrain.runtime.kv_pool import BlockTable, Ids
from constrain.runtime.runner import Evaluation, Runtime
from constrain.runtime.shifting import read_context, write_context

Path = Sequence[int]


class PagedEngine:
    exact = can_shift = can_pack = True

    def __init__(self, runtime: Runtime, context_size: int | None, budget: int, counters: Counters) -> None:
        self._runtime, self._budget, self._counters = runtime, budget, counters
        self.context_size, self.lock, self.width = context_size, runtime.lock, runtime.model.vocabulary_size

    @property
    def cached_bytes(self) -> int:
        return self._runtime.pool.idle_bytes if hasattr(self, "_runtime") else 0

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self.lock, model_errors("run the model"):
            if not hasattr(self, "_runtime"):
                raise ModelError("the model has been closed")
            with self._runtime.working():
                yield

    def evaluate(self, owner: object, rows: Sequence[tuple[Feed, Path, int]]) -> list[list[Logits]]:
        """For each row, the logits after so many of the last ids of its feed and its path."""
        contexts = {feed: _since_shift(feed) for feed in dict.fromkeys(feed for feed, _, _ in rows)}
        for ids in chain((ids for _, ids in contexts.values()), (path for _, path, _ in rows)):
            if len(ids):
                check_ids(ids, self.width)
        with self._working():
            holders = [self._load_shift(shift) for shift, _ in contexts.values() if len(shift)]
            whole = {feed: _placeholder_ids(shift) + ids for feed, (shift, ids) in contexts.items()}
            found = self._run(owner, [(whole[feed] + tuple(map(int, path)), n) for feed, path, n in rows])
            holders.clear()
        return [[logits_of(row) for row in each] for each in found.logits]

    def _run(self, owner: object, sequences: Sequence[tuple[Ids, int]]) -> Evaluation:
        with self._counters.timing():
            evaluation = self._runtime.evaluate(owner, sequences)
        self._counters.passes += evaluation.passes
        self._counters.tokens += evaluation.tokens
        return evaluation

    def _load_shift(self, feed: Feed) -> object:
        """Make sure that the pool has a feed that ends in a shift, for as long as the result lives."""
        holder, missing, model, pool = _Holder(), [], self._runtime.model, self._runtime.pool
        while len(feed) and not pool.contains(_placeholder_ids(feed)):
            assert feed.parent is not None
            shift, ids = _since_shift(feed.parent)
            missing.append((feed, _placeholder_ids(shift) + ids))
            feed = shift
        self._run(holder, [(_placeholder_ids(feed), 0)])
        for feed, before in reversed(missing):
            head, dropped = feed.last
            block, moved = read_context(model, self._table(holder, before), len(before))
            moved[head:] += dropped
            kept = [*range(head), *range(head + dropped, len(before))]
            pool.hold(
                holder,
                [write_context(model, pool, _placeholder_ids(feed), block[:, :, :, kept], moved[kept])],
            )
        return holder

    def _table(self, owner: object, ids: Ids) -> BlockTable:
        return self._run(owner, [(ids, 0)]).tables[0]

    def logits(self, feed: Feed, count: int) -> list[Logits]:
        return self.evaluate(self, [(feed, (), count)])[0]

    def tree(self, feed: Feed, paths: Sequence[Path]) -> list[Logits]:
        return list(chain.from_iterable(self.evaluate(self, [(feed, path, 1) for path in paths])))

    def batch(self, backend: Backend) -> "_PagedBatch":
        return _PagedBatch(self)

    def stream(self) -> "_PagedStream":
        return _PagedStream(self.replica(budget=0))

    def export_cache(self, feed: Feed) -> dict[str, NDArray[Any]]:
        shift, ids = _since_shift(feed)
        with self._working():
            self.evaluate(self, [(feed, (), 0)])
            block, moved = read_context(
                self._runtime.model, self._table(self, _placeholder_ids(shift) + ids), len(feed)
            )
        return saving.to_arrays(feed, True, block, moved)

    def import_cache(self, feed: Feed, arrays: Mapping[str, NDArray[Any]]) -> None:
        shift, ids = _since_shift(feed)
        with self._working():
            layers, heads, size, dtype = self._runtime.page_shape
            block = torch.empty(2, layers, heads, len(feed), size, dtype=dtype)
            moved, pool = saving.from_arrays(feed, True, arrays, block)[: len(shift)], self._runtime.pool
            pool.hold(
                self, [write_context(self._runtime.model, pool, _placeholder_ids(shift) + ids, block, moved)]
            )

    def replica(self, budget: int | None = None) -> "PagedEngine":
        with self._working():
            other = copy(self)
            other._runtime = self._runtime.with_new_pool(self._budget if budget is None else budget)
        return other

    def clear_cache(self) -> None:
        if hasattr(self, "_runtime"):
            self._runtime.pool.clear()

    def close(self) -> None:
        vars(self).pop("_runtime", None)


class _Holder:
    """Pages stay in the pool for as long as their holder lives."""


def _since_shift(feed: Feed) -> tuple[Feed, Ids]:
    """The feed up to its last shift, which is empty if it has none, and the ids after that."""
    passes = []
    while feed.parent is not None and not isinstance(feed.last, Shift):
        passes.append(feed.last)
        feed = feed.parent
    return feed, tuple(chain.from_iterable(reversed(passes)))


def _placeholder_ids(shift: Feed) -> Ids:
    """The pool's ids for shifted keys. Real ids would not do, as the keys depend on dropped tokens too."""
    return (-1 - int.from_bytes(shift.key), *[-1] * len(shift))[: len(shift)]


class _PagedBatch:
    def __init__(self, engine: PagedEngine) -> None:
        self._engine = engine

    def logits(self, feeds: Sequence[Feed]) -> list[Logits]:
        return [each[0] for each in self.logits_each(feeds, [1] * len(feeds))]

    def logits_each(self, feeds: Sequence[Feed], counts: Sequence[int]) -> list[list[Logits]]:
        rows = [(feed, (), count) for feed, count in zip(feeds, counts, strict=True)]
        for feed, _, count in rows:
            check_feed(feed, self._engine.context_size)
            check_count(feed, count)
        return self._engine.evaluate(self, rows)

    def branches(self, feeds: Sequence[Feed], paths: Sequence[Sequence[Path]]) -> list[list[Logits]]:
        rows: list[tuple[Feed, Path, int]] = []
        for feed, tree in zip(feeds, paths, strict=True):
            check_paths(feed, tree, self._engine.context_size)
            rows += [(feed, (), 0), *((feed, path, 1) for path in tree)]
        found = chain.from_iterable(self._engine.evaluate(self, rows))
        return [list(islice(found, len(tree))) for tree in paths]


class _PagedStream:
    """A stream and its forks share a pool of their own."""

    def __init__(self, engine: PagedEngine) -> None:
        self._engine, self._feed = engine, Feed()

    def feed(self, ids: Sequence[int]) -> Logits:
        return self._run(ids, 1)[0]

    def feed_each(self, ids: Sequence[int]) -> list[Logits]:
        return self._run(ids, len(ids))

    def _run(self, ids: Sequence[int], count: int) -> list[Logits]:
        check_length(len(self._feed) + len(ids), self._engine.context_size)
        check_ids(ids, self._engine.width)
        feed = self._feed.then(ids)
        [logits] = self._engine.evaluate(self, [(feed, (), count)])
        self._feed = feed
        return logits

    def fork(self) -> "_PagedStream":
        other = copy(self)
        self._engine.evaluate(other, [(self._feed, (), 0)])
        return other
