"""Lays the tokens of rows and trees out for packed passes, so that a token which several need is run once."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from constrain.backends.base import Logits
from constrain.backends.transformers.logits import split_logits
from constrain.backends.transformers.stock.kv_buffer import KVBuffer
from constrain.backends.transformers.stock.packing import Query, Write, run_packed
from constrain.backends.transformers.stock.runner import Runner

Path = Sequence[int]

_TOKENS_PER_PASS = 1024
_NODES_PER_TREE = 256


class Plan:
    """Tokens in an order in which each comes after all that it sees, so the list can be cut anywhere."""

    def __init__(self) -> None:
        self._queries: list[Query] = []
        self._writes: list[Write] = []
        self._tokens: dict[tuple[object, int], int] = {}

    def add_run(self, row: int, start: int, ids: Sequence[int], origin: object) -> list[int]:
        """Add `ids` to a row at `start`, and number them. Rows of one `origin` are equal up to there."""
        numbers, queries = [], self._queries
        for cell, id_ in enumerate(ids, start):
            number = self._tokens.setdefault((origin, id_), len(queries))
            if number == len(queries):
                queries.append(Query(id_, row, cell + 1))
            self._writes.append((number, row, cell))
            numbers.append(origin := number)
        return numbers

    def add_tree(self, row: int, trunk: int, paths: Sequence[Path], root: int) -> list[int]:
        """Add paths after the first `trunk` cells of a row. Returns their last tokens' numbers, or `root`."""
        first = len(self._queries)
        nodes: dict[tuple[int, int], int] = {}
        ends = []
        for path in paths:
            number = root
            for id_ in map(int, path):
                above = () if number == root else self._queries[number].branch
                number = nodes.setdefault((number, id_), len(self._queries))
                if number == len(self._queries):
                    cell = trunk + number - first
                    self._queries.append(Query(id_, row, trunk, (*above, cell)))
                    self._writes.append((number, row, cell))
            ends.append(number)
        return ends

    def run(self, runner: Runner, kv: KVBuffer, wanted: Sequence[int]) -> dict[int, Logits]:
        """The logits after each wanted token. Negative numbers are left out."""
        numbers, writes = sorted(set(wanted)), sorted(self._writes)
        # A row's cells are added in ascending order.
        if ends := {row: cell + 1 for _, row, cell in self._writes}:
            kv.reserve(max(ends) + 1, max(ends.values()))
        for row, end in ends.items():
            kv.note_filled(row, end)
        results: dict[int, Logits] = {}
        for start in range(0, len(self._queries), _TOKENS_PER_PASS):
            stop = start + _TOKENS_PER_PASS
            here = numbers[bisect_left(numbers, start) : bisect_left(numbers, stop)]
            due = writes[bisect_left(writes, (start,)) : bisect_left(writes, (stop,))]
            if start:
                due = [(token - start, row, cell) for token, row, cell in due]
            logits = run_packed(runner, kv, self._queries[start:stop], due, [n - start for n in here])
            results.update(zip(here, split_logits(logits), strict=True))
        return results


def small_trees(paths: Sequence[Path]) -> Iterator[Sequence[Path]]:
    """The paths in order, in runs whose tree is small enough for one pass."""
    nodes: dict[tuple[int, int], int] = {}
    start = 0
    for end, path in enumerate(paths, 1):
        node = -1
        for id_ in path:
            node = nodes.setdefault((node, id_), len(nodes))
        if len(nodes) >= _NODES_PER_TREE or end == len(paths):
            yield paths[start:end]
            nodes, start = {}, end
