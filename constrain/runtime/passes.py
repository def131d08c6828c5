"""Lays the tokens that many sequences lack out into forward passes, so that a shared token is run once."""

from bisect import bisect_left
from collections.abc import Iterator

from constrain.runtime.kernels.interface import PAGE_SIZE, Batch, PageData
from constrain.runtime.kv_pool import BlockTable, Ids, KVPool, Page

TOKENS_PER_PASS = 256
"""On the CPU more would be no faster, take more memory, and keep an interrupt waiting."""


class Plan:
    """Tokens in an order in which each comes after all that it sees, so the list can be cut anywhere."""

    def __init__(self, pool: KVPool, tokens_per_pass: int | None = None) -> None:
        self._pool, self._tokens_per_pass = pool, tokens_per_pass or TOKENS_PER_PASS
        self._tokens: list[tuple[int, int, int]] = []
        """Each with its position, and the start of its block table in `_pages`."""

        self._pages: list[PageData] = []
        self._numbers: dict[tuple[Page, int], int] = {}
        """Which of `_tokens` fills a slot of a page."""

        self._copies: dict[int, tuple[PageData, PageData, int]] = {}
        """By the number of the first token that needs the copy."""

        self.tables: list[BlockTable] = []
        self.wanted: set[int] = set()
        self.new_pages = 0

    def add(self, ids: Ids, count: int) -> list[int]:
        """Add a sequence. Returns the numbers of its last `count` tokens, whose logits are wanted."""
        table, known, source = self._pool.insert(ids)
        self.tables.append(table)
        self.new_pages += len(table) - -(-known // PAGE_SIZE) + (source is not None)
        if source is not None:
            self._copy(source, table[known // PAGE_SIZE], known % PAGE_SIZE)
        start, numbers = len(self._pages), []
        self._pages += [page.data for page in table]
        # Logits are not kept, so a wanted token is run even if its keys are there. It stores the same again.
        for position in range(min(known, len(ids) - count), len(ids)):
            slot = table[position // PAGE_SIZE], position % PAGE_SIZE
            numbers.append(self._numbers.setdefault(slot, len(self._tokens)))
            if numbers[-1] == len(self._tokens):
                self._tokens.append((ids[position], position, start))
        self.wanted.update(wanted := numbers[len(numbers) - count :])
        return wanted

    def _copy(self, source: Page, target: Page, count: int) -> None:
        self._copies[len(self._tokens)] = source.data, target.data, count
        for slot in range(count):
            if (source, slot) in self._numbers:
                self._numbers[target, slot] = self._numbers[source, slot]

    def batches(self) -> Iterator[Batch]:
        """Passes of about equal length. Their logits are those of `wanted`, in ascending order."""
        wanted, total = sorted(self.wanted), len(self._tokens)
        count = -(-total // self._tokens_per_pass)
        for index in range(count):
            start, stop = total * index // count, total * (index + 1) // count
            ids, positions, tables = zip(*self._tokens[start:stop], strict=True)
            copies = [copy for number, copy in self._copies.items() if start <= number < stop]
            here = wanted[bisect_left(wanted, start) : bisect_left(wanted, stop)]
            yield Batch(ids, positions, tables, self._pages, copies, [number - start for number in here])
