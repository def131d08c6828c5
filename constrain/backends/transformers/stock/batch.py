"""Rows decoded side by side. Each has a row of slots, and a call runs only the tokens that none has yet.

A long prefix that the first rows have in common is the *base*, whose keys are kept once for all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, zip_longest

import torch

from constrain._sequences import common_length
from constrain.backends.base import Backend, Feed, Logits
from constrain.backends.common import RowByRow, check_count, check_feed, check_paths
from constrain.backends.transformers.stock.plan import Path, Plan, small_trees
from constrain.backends.transformers.stock.runner import Runner
from constrain.backends.transformers.stock.slots import Kind, Layout, Slots

_ALREADY_KNOWN = -1
_SHORTEST_BASE = 32


@dataclass(slots=True)
class _Row:
    index: int
    feed: Feed
    ids: list[int]
    logits: Logits | None = None
    """Those after the last id, once they are known."""


@dataclass(slots=True)
class _Claim:
    """A feed's first `shared` ids are those of the row `source`, or else of the base. `rest` follows."""

    source: _Row | None
    shared: int
    rest: list[int]


class PackedBatch:
    def __init__(self, backend: Backend, runner: Runner, layout: Layout) -> None:
        self._backend, self._runner = backend, runner
        self._slots = Slots(layout)
        self._rows: list[_Row] = []
        self._base: list[int] = []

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
                    plan.add_tree(row.index, len(row.ids) - len(self._base), tree, tip[0])
                    for row, tree, tip in zip(rows, trees, tips, strict=True)
                ]
                for result, found in zip(results, self._run(plan, rows, tips, ends), strict=True):
                    result += found
        return results

    def _plan(self, feeds: Sequence[Feed], counts: Sequence[int]) -> tuple[Plan, list[_Row], list[list[int]]]:
        """The rows for these feeds, the plan that completes them, and the numbers of their last tokens."""
        # Should the pass fail, no row is left that claims keys which were never written.
        old, self._rows = self._rows, []
        by_feed = {row.feed: row for row in old}
        if not old:
            self._lay_base(feeds, counts)
        claims = [_claim(*each, by_feed, self._base) for each in zip(feeds, counts, strict=True)]
        if too_short := [claim.shared for claim in claims if claim.shared < len(self._base)]:
            self._shorten_base(min(too_short), old)
            claims = [_claim(*each, by_feed, self._base) for each in zip(feeds, counts, strict=True)]
        rows = self._seat(feeds, claims)
        plan, numbers = Plan(), []
        for row, claim, wanted in zip(rows, claims, counts, strict=True):
            origin = (claim.source.index if claim.source else None, claim.shared)
            run = plan.add_run(row.index, claim.shared - len(self._base), claim.rest, origin)
            numbers.append(run[-wanted:] or [_ALREADY_KNOWN])
        return plan, rows, numbers

    def _lay_base(self, feeds: Sequence[Feed], counts: Sequence[int]) -> None:
        """Start afresh, and evaluate what the feeds have in common if that is worth a pass."""
        layout = self._slots.layout
        self._slots, self._base = Slots(layout), []
        suits = all(map(_gains_by_a_base, layout.members)) and not any(layout.windows)
        if len(feeds) < 2 or not suits or not self._runner.has_plain_attention:
            return
        heads = [feed.ids[:-wanted] for feed, wanted in zip(feeds, counts, strict=True)]
        ids = list(heads[0][: common_length(min(heads), max(heads))])
        if len(ids) >= _SHORTEST_BASE:
            plan, slots = Plan(), Slots(layout)
            plan.add_run(0, 0, ids, None)
            plan.run(self._runner, slots, [])
            self._slots, self._base = Slots(layout, slots.view(0, len(ids))), ids

    def _shorten_base(self, length: int, rows: Sequence[_Row]) -> None:
        """A feed shares only `length` ids of the base, so the rest of it goes into each row."""
        old = self._slots
        slots = Slots(old.layout, [part[:, :, :length] for part in old.base])
        slots.reserve(old.rows, max(len(row.ids) for row in rows) - length)
        for row in rows:
            slots.write([part[:, :, length:] for part in old.base], 0, row.index)
            slots.write(old.view(0, len(row.ids) - old.offset, row.index), old.offset - length, row.index)
        self._slots, self._base = slots, self._base[:length]

    def _seat(self, feeds: Sequence[Feed], claims: Sequence[_Claim]) -> list[_Row]:
        """Give each feed a row of slots: its source's if it shares the most with it, else a copy of that."""
        heirs: dict[int, _Claim] = {}
        for claim in sorted(claims, key=lambda claim: claim.shared):
            if claim.source:
                heirs[claim.source.index] = claim
        movers = [claim for claim in claims if not claim.source or heirs[claim.source.index] is not claim]
        free = (index for index in count() if index not in heirs)
        seats = {id(claim): next(free) for claim in movers}
        slots, offset = self._slots, len(self._base)
        slots.reserve(max([*heirs, *seats.values()], default=0) + 1, max(map(len, feeds), default=0) - offset)
        ids = {}
        for claim in movers:
            ids[id(claim)] = (claim.source.ids if claim.source else self._base)[: claim.shared]
            slots.clear_row(seats[id(claim)], claim.shared - offset)
            if claim.source and claim.shared > offset:
                slots.write(slots.view(0, claim.shared - offset, claim.source.index), 0, seats[id(claim)])
        for index, claim in heirs.items():
            assert claim.source is not None
            seats[id(claim)], ids[id(claim)] = index, claim.source.ids
            if claim.shared < len(claim.source.ids):
                del claim.source.ids[claim.shared :]
                slots.clear_row(index, claim.shared - offset)
        rows = []
        for feed, claim in zip(feeds, claims, strict=True):
            ids[id(claim)] += claim.rest
            known = claim.source.logits if claim.source and not claim.rest else None
            rows.append(_Row(seats[id(claim)], feed, ids[id(claim)], known))
        return rows

    def _run(
        self, plan: Plan, rows: list[_Row], tips: list[list[int]], wanted: list[list[int]]
    ) -> list[list[Logits]]:
        found = plan.run(self._runner, self._slots, [*chain(*tips, *wanted)])
        results = []
        for row, tip, numbers in zip(rows, tips, wanted, strict=True):
            last = row.logits = row.logits or found[tip[-1]]
            results.append([found.get(number, last) for number in numbers])
        self._rows = rows
        return results


def _gains_by_a_base(kind: Kind) -> bool:
    """Attention in two parts converts 16-bit keys to float32. Only a GPU's scarce memory is worth that."""
    return kind.dtype == torch.float32 or kind.device.type != "cpu"


def _claim(feed: Feed, wanted: int, rows: dict[Feed, _Row], base: list[int]) -> _Claim:
    """What the rows have of `feed`. Its last `wanted` ids are run anyway, unless their logits are known."""
    if wanted == 1 and feed in rows:
        return _Claim(rows[feed], len(feed), [])
    if feed.parent in rows:
        return _Claim(rows[feed.parent], len(feed.parent), list(feed.last))
    shortest = min(map(len, rows), default=len(feed))
    passes, ancestor = [], feed
    while ancestor.parent is not None and len(ancestor) > shortest:
        passes.append(ancestor.last)
        ancestor = ancestor.parent
        if ancestor in rows:
            return _Claim(rows[ancestor], len(ancestor), [*chain(*reversed(passes))])
    ids = list(feed.ids)
    known = ids[:-wanted]
    if not rows or known[: len(base)] != base:
        shared = common_length(base, known)
        return _Claim(None, shared, ids[shared:])
    rest = known[len(base) :]
    alike = [row for row in rows.values() if [row.ids[len(base)]] == rest[:1]]
    shares = [(common_length(row.ids[len(base) :], rest), row) for row in alike]
    more, source = max(shares, key=lambda share: share[0], default=(0, None))
    return _Claim(source, len(base) + more, ids[len(base) + more :])
