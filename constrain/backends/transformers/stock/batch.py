"""Rows decoded side by side. Each has a row of a KV buffer, and a call runs only the tokens that none has.

A long prefix that the first rows have in common is kept once for all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, zip_longest
from typing import NamedTuple

import torch

from constrain._sequences import common_length
from constrain.backends.base import Backend, Feed, Logits
from constrain.backends.common import RowByRow, check_count, check_feed, check_paths
from constrain.backends.transformers.stock.kv_buffer import KVBuffer, KVLayout, KVShape
from constrain.backends.transformers.stock.plan import Path, Plan, small_trees
from constrain.backends.transformers.stock.runner import Runner

_ALREADY_KNOWN = -1
"""In place of a token's number in a plan, for logits that a row has from the last call."""

_SHORTEST_PREFIX = 32


@dataclass(slots=True)
class _Row:
    index: int
    feed: Feed
    ids: list[int]
    logits: Logits | None = None
    """Those after the last id, once they are known."""


class _Match(NamedTuple):
    """A feed's first `length` ids are those of the row `source`, or else of the prefix. `rest` follows."""

    source: _Row | None
    length: int
    rest: list[int]


class PackedBatch:
    def __init__(self, backend: Backend, runner: Runner, layout: KVLayout) -> None:
        self._backend, self._runner = backend, runner
        self._kv = KVBuffer(layout)
        self._rows: list[_Row] = []
        self._prefix: list[int] = []

    def logits(self, feeds: Sequence[Feed]) -> list[Logits]:
        return [each[0] for each in self.logits_each(feeds, [1] * len(feeds))]

    def logits_each(self, feeds: Sequence[Feed], counts: Sequence[int]) -> list[list[Logits]]:
        for feed, wanted in zip(feeds, counts, strict=True):
            check_feed(feed, self._backend.context_size)
            check_count(feed, wanted)
        if any(feed.is_shifted for feed in feeds):
            return RowByRow(self._backend).logits_each(feeds, counts)
        with self._runner.working():
            plan, rows, numbers = self._plan(feeds, counts)
            return self._run(plan, rows, numbers, numbers)

    def branches(self, feeds: Sequence[Feed], paths: Sequence[Sequence[Path]]) -> list[list[Logits]]:
        for feed, tree in zip(feeds, paths, strict=True):
            check_paths(feed, tree, self._backend.context_size)
        if any(feed.is_shifted for feed in feeds):
            return RowByRow(self._backend).branches(feeds, paths)
        results: list[list[Logits]] = [[] for _ in feeds]
        with self._runner.working():
            for trees in zip_longest(*map(small_trees, paths), fillvalue=()):
                plan, rows, tips = self._plan(feeds, [1] * len(feeds))
                ends = [
                    plan.add_tree(row.index, len(row.ids) - len(self._prefix), tree, tip[0])
                    for row, tree, tip in zip(rows, trees, tips, strict=True)
                ]
                for result, found in zip(results, self._run(plan, rows, tips, ends), strict=True):
                    result += found
        return results

    def _plan(self, feeds: Sequence[Feed], counts: Sequence[int]) -> tuple[Plan, list[_Row], list[list[int]]]:
        """The plan that completes these feeds, their rows, and the numbers of their last tokens."""
        # Should the pass fail, no row is left that refers to keys which were never written.
        old, self._rows = self._rows, []
        by_feed = {row.feed: row for row in old}
        if not old:
            self._prefill_prefix(feeds, counts)
        matches = [_longest_match(*each, by_feed, self._prefix) for each in zip(feeds, counts, strict=True)]
        if too_short := [match.length for match in matches if match.length < len(self._prefix)]:
            self._shorten_prefix(min(too_short), old)
            matches = [
                _longest_match(*each, by_feed, self._prefix) for each in zip(feeds, counts, strict=True)
            ]
        rows = self._assign_rows(feeds, matches)
        plan, numbers = Plan(), []
        for row, (source, length, rest), wanted in zip(rows, matches, counts, strict=True):
            origin = (source.index if source else None, length)
            run = plan.add_run(row.index, length - len(self._prefix), rest, origin)
            numbers.append(run[-wanted:] or [_ALREADY_KNOWN])
        return plan, rows, numbers

    def _prefill_prefix(self, feeds: Sequence[Feed], counts: Sequence[int]) -> None:
        """Start afresh, and evaluate what the feeds have in common if that is worth a pass."""
        layout = self._kv.layout
        self._kv, self._prefix = KVBuffer(layout), []
        suits = all(map(_gains_by_a_prefix, layout.members)) and not any(layout.windows)
        if len(feeds) < 2 or not suits or not self._runner.has_plain_attention:
            return
        heads = [feed.ids[:-wanted] for feed, wanted in zip(feeds, counts, strict=True)]
        ids = list(heads[0][: common_length(min(heads), max(heads))])
        if len(ids) >= _SHORTEST_PREFIX:
            plan, kv = Plan(), KVBuffer(layout)
            plan.add_run(0, 0, ids, None)
            plan.run(self._runner, kv, [])
            self._kv, self._prefix = KVBuffer(layout, kv.view(0, len(ids))), ids

    def _shorten_prefix(self, length: int, rows: Sequence[_Row]) -> None:
        """A feed shares only `length` ids of the prefix, so the rest of it goes into each row."""
        old = self._kv
        kv = KVBuffer(old.layout, [part[:, :, :length] for part in old.prefix])
        kv.reserve(old.rows, max(len(row.ids) for row in rows) - length)
        for row in rows:
            kv.write([part[:, :, length:] for part in old.prefix], 0, row.index)
            kv.write(old.view(0, len(row.ids) - old.offset, row.index), old.offset - length, row.index)
        self._kv, self._prefix = kv, self._prefix[:length]

    def _assign_rows(self, feeds: Sequence[Feed], matches: Sequence[_Match]) -> list[_Row]:
        """When several feeds continue one row, the longest match reuses it, and the others copy its keys."""
        kv, offset = self._kv, len(self._prefix)
        by_length = sorted(matches, key=lambda match: match.length)
        reused = {match.source.index: match for match in by_length if match.source}
        free = (index for index in count() if index not in reused)
        indexes = [
            match.source.index if match.source and reused[match.source.index] is match else next(free)
            for match in matches
        ]
        kv.reserve(max(indexes, default=0) + 1, max(map(len, feeds), default=0) - offset)
        rows = []
        for index, feed, (source, length, rest) in zip(indexes, feeds, matches, strict=True):
            # No feed copies more of a row than the one that reuses it keeps.
            kv.clear_row(index, length - offset)
            if source and source.index != index and length > offset:
                kv.write(kv.view(0, length - offset, source.index), 0, index)
            ids = (source.ids if source else self._prefix)[:length] + rest
            rows.append(_Row(index, feed, ids, source.logits if source and not rest else None))
        return rows

    def _run(
        self, plan: Plan, rows: list[_Row], tips: list[list[int]], wanted: list[list[int]]
    ) -> list[list[Logits]]:
        """The logits of each row's `wanted` tokens. `tips` end in the number of each row's last token."""
        found = plan.run(self._runner, self._kv, [*chain(*tips, *wanted)])
        results = []
        for row, tip, numbers in zip(rows, tips, wanted, strict=True):
            last = row.logits = row.logits or found[tip[-1]]
            results.append([found.get(number, last) for number in numbers])
        self._rows = rows
        return results


def _gains_by_a_prefix(shape: KVShape) -> bool:
    """Attention in two parts converts 16-bit keys to float32. Only a GPU's scarce memory is worth that."""
    return shape.dtype == torch.float32 or shape.device.type != "cpu"


def _longest_match(feed: Feed, wanted: int, rows: dict[Feed, _Row], prefix: list[int]) -> _Match:
    """What the rows have of `feed`. Its last `wanted` ids are run anyway, unless their logits are known."""
    if wanted == 1 and feed in rows:
        return _Match(rows[feed], len(feed), [])
    if feed.parent in rows:
        return _Match(rows[feed.parent], len(feed.parent), list(feed.last))
    shortest = min(map(len, rows), default=len(feed))
    passes, ancestor = [], feed
    while ancestor.parent is not None and len(ancestor) > shortest:
        passes.append(ancestor.last)
        ancestor = ancestor.parent
        if ancestor in rows:
            return _Match(rows[ancestor], len(ancestor), [*chain(*reversed(passes))])
    ids = list(feed.ids)
    known, start = ids[:-wanted], len(prefix)
    if not rows or known[:start] != prefix:
        length = common_length(prefix, known)
        return _Match(None, length, ids[length:])
    alike = [row for row in rows.values() if row.ids[start : start + 1] == known[start : start + 1]]
    lengths = [(common_length(row.ids, known), row) for row in alike]
    length, source = max(lengths, key=lambda pair: pair[0], default=(start, None))
    return _Match(source, length, ids[length:])
