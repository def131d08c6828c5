"""Rows decoded side by side. Each has a row of slots, and a call runs only the tokens that none has yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, zip_longest

from constrain.backends.base import Backend, Feed, Logits
from constrain.backends.common import RowByRow, check_count, check_feed, check_paths
from constrain.backends.transformers.plan import Path, Plan, small_trees
from constrain.backends.transformers.runner import Runner
from constrain.backends.transformers.slots import Layout, Slots

_ALREADY_KNOWN = -1


@dataclass(slots=True)
class _Row:
    index: int
    feed: Feed
    ids: list[int]
    logits: Logits | None = None
    """Those after the last id, once they are known."""


@dataclass(slots=True)
class _Claim:
    """A feed's first `shared` ids are those of the row `source`, and `rest` follows them."""

    source: _Row | None
    shared: int
    rest: list[int]


class PackedBatch:
    def __init__(self, backend: Backend, runner: Runner, layout: Layout) -> None:
        self._backend, self._runner = backend, runner
        self._slots = Slots(layout)
        self._rows: list[_Row] = []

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
                    plan.add_tree(row.index, len(row.ids), tree, tip[0])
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
        claims = [_claim(feed, wanted, by_feed) for feed, wanted in zip(feeds, counts, strict=True)]
        rows = self._seat(feeds, claims)
        plan, numbers = Plan(), []
        for row, claim, wanted in zip(rows, claims, counts, strict=True):
            origin = (claim.source.index if claim.source else None, claim.shared)
            numbers.append(
                plan.add_run(row.index, claim.shared, claim.rest, origin)[-wanted:] or [_ALREADY_KNOWN]
            )
        return plan, rows, numbers

    def _seat(self, feeds: Sequence[Feed], claims: Sequence[_Claim]) -> list[_Row]:
        """Give each feed a row of slots: its source's if it shares the most with it, else a copy of that."""
        heirs: dict[int, _Claim] = {}
        for claim in sorted(claims, key=lambda claim: claim.shared):
            if claim.source:
                heirs[claim.source.index] = claim
        movers = [claim for claim in claims if not claim.source or heirs[claim.source.index] is not claim]
        free = (index for index in count() if index not in heirs)
        seats = {id(claim): next(free) for claim in movers}
        used = self._slots.rows
        self._slots.reserve(max([*heirs, *seats.values()], default=0) + 1, max(map(len, feeds), default=0))
        ids = {}
        for claim in movers:
            ids[id(claim)] = claim.source.ids[: claim.shared] if claim.source else []
            if seats[id(claim)] < used:
                self._slots.clear_row(seats[id(claim)], claim.shared)
            if claim.source:
                self._slots.write(self._slots.view(0, claim.shared, claim.source.index), 0, seats[id(claim)])
        for index, claim in heirs.items():
            assert claim.source is not None
            seats[id(claim)], ids[id(claim)] = index, claim.source.ids
            if claim.shared < len(claim.source.ids):
                del claim.source.ids[claim.shared :]
                self._slots.clear_row(index, claim.shared)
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


def _claim(feed: Feed, wanted: int, rows: dict[Feed, _Row]) -> _Claim:
    """What the rows have of `feed`. Its last `wanted` ids are run anyway, unless their logits are known."""
    if wanted == 1 and feed in rows:
        return _Claim(rows[feed], len(feed), [])
    shortest = min(map(len, rows), default=len(feed))
    passes, ancestor = [], feed
    while ancestor.parent is not None and len(ancestor) > shortest:
        passes.append(ancestor.last)
        ancestor = ancestor.parent
        if ancestor in rows:
            return _Claim(rows[ancestor], len(ancestor), [*chain(*reversed(passes))])
    ids = feed.ids
    shares = [(min(_common_length(row.ids, ids), len(ids) - wanted), row) for row in rows.values()]
    shared, source = max(shares, key=lambda share: share[0], default=(0, None))
    return _Claim(source if shared else None, shared, list(ids[shared:]))


def _common_length(left: Sequence[int], right: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))
