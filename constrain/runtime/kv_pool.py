"""The KV pool: pages of keys and values, in a tree by the tokens that lead to them.

A page's contents depend on those tokens alone, so any sequence that begins alike can use it, and dropping a
page can never change a result. Pages that nobody holds are kept within a budget, the latest used longest.
"""

import weakref
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from constrain._sequences import common_length
from constrain.runtime.kernels.interface import PAGE_SIZE, Kernels, PageData

Ids = tuple[int, ...]
_TOKENS = attrgetter("tokens")


class Unshifted(NamedTuple):
    """The keys of a shifted context as first computed, and how far each position has moved since."""

    keys: Tensor
    moved: Tensor


@dataclass(eq=False, slots=True)
class Page:
    data: PageData
    tokens: Ids
    children: list["Page"] = field(default_factory=list)
    """Sorted by their tokens. None of those is the beginning of another's."""

    holds: int = 0
    unshifted: Unshifted | None = None
    """Only the first page of a shifted context has this."""


BlockTable = list[Page]


class Insertion(NamedTuple):
    table: BlockTable
    known: int
    """How many of the ids were in the pool before."""

    source: Page | None
    """Where the known ids end inside a new page: the page from which their keys must be copied."""


class KVPool:
    """For one thread at a time."""

    def __init__(self, kernels: Kernels, budget: int) -> None:
        self._kernels, self._budget = kernels, budget
        self.clear()

    def clear(self) -> None:
        self._first_pages: list[Page] = []
        self._held: dict[weakref.ref[object], list[BlockTable]] = {}
        # Each with the list that it stands in. A page is released before its parent, so the oldest is a leaf.
        self._idle: OrderedDict[Page, list[Page]] = OrderedDict()
        self.idle_bytes = 0

    def contains(self, ids: Ids) -> bool:
        siblings = self._first_pages
        for start in range(0, len(ids), PAGE_SIZE):
            tokens = ids[start : start + PAGE_SIZE]
            page, shared = _closest(siblings, tokens)
            if page is None or shared < len(tokens):
                return False
            siblings = page.children
        return True

    def insert(self, ids: Ids) -> Insertion:
        """Find or add pages for `ids`. The caller must fill what is new and hold the table, or `clear`."""
        table, known, source, siblings = [], 0, None, self._first_pages
        for start in range(0, len(ids), PAGE_SIZE):
            tokens = ids[start : start + PAGE_SIZE]
            page, shared = _closest(siblings, tokens)
            known += shared
            if page is None or shared < min(len(tokens), len(page.tokens)):
                source = page or source
                page = Page(self._kernels.new_page(), tokens, unshifted=page.unshifted if page else None)
                insort(siblings, page, key=_TOKENS)
            elif shared < len(tokens):
                page.tokens = tokens
            table.append(page)
            siblings = page.children
        return Insertion(table, known, source)

    def hold(self, owner: object, tables: list[BlockTable]) -> None:
        """Keep these pages, in place of the owner's earlier ones, for as long as the owner lives."""
        for table in tables:
            for page in table:
                page.holds += 1
                if self._idle.pop(page, None) is not None:
                    self.idle_bytes -= self._size(page)
        key = weakref.ref(owner)
        for holder in [each for each in self._held if each() is None or each == key]:
            self._release(self._held.pop(holder))
        self._held[key] = tables
        self.trim(self._budget)

    def trim(self, budget: int) -> None:
        while self.idle_bytes > budget:
            page, siblings = self._idle.popitem(last=False)
            del siblings[bisect_left(siblings, page.tokens, key=_TOKENS)]
            self.idle_bytes -= self._size(page)

    def _release(self, tables: Iterable[BlockTable]) -> None:
        for table in tables:
            for index in reversed(range(len(table))):
                page = table[index]
                page.holds -= 1
                if not page.holds:
                    self._idle[page] = table[index - 1].children if index else self._first_pages
                    self.idle_bytes += self._size(page)

    def _size(self, page: Page) -> int:
        return self._kernels.page_bytes + (page.unshifted.keys.nbytes if page.unshifted else 0)


def _closest(siblings: list[Page], tokens: Ids) -> tuple[Page | None, int]:
    """The page that shares the most with the beginning of `tokens`, if any shares a token, and how many."""
    at = bisect_left(siblings, tokens, key=_TOKENS)
    if at < len(siblings) and siblings[at].tokens == tokens:
        return siblings[at], len(tokens)
    neighbours = [(page, common_length(page.tokens, tokens)) for page in siblings[max(at - 1, 0) : at + 1]]
    return max([(None, 0), *neighbours], key=lambda neighbour: neighbour[1])
