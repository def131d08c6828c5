"""Best-first search for the likeliest answer, where an answer's probability is a sum over token paths.

All probability that can still become an answer lies in open branches. So a text can have no more than it has
been given, plus the open branches that it begins with. The search ends when that rules out all texts but one.
"""

import math
from collections.abc import Iterator, Sequence
from heapq import nlargest
from operator import attrgetter

import numpy as np

from constrain.backends.base import Logits
from constrain.decoding.records import DecodeGenerator, Path
from constrain.decoding.search.tree import ROOT, Branch, TokenTree, add_to

_WIDTH = 8
"""How many open branches share a pass."""

_LIKE_THE_DIVE = 1.0
"""A branch more than so many nats below the dive waits, since the dive's answer will probably rule it out."""

_LOG_PROB = attrgetter("log_prob")


class BestFirst:
    def __init__(self, tree: TokenTree) -> None:
        self._tree = tree
        self._open: dict[Path, Branch] = {(): ROOT}
        self._evaluated: set[Path] = set()
        self._dive: Branch | None = ROOT
        """The tip of the path that always takes the likeliest branch, which soon finds an answer to beat."""

        self.found: dict[bytes, float] = {}
        """A lower bound on the log-probability of each answer."""

    def run(self, max_nodes: float = math.inf) -> DecodeGenerator[bool]:
        """Whether the likeliest answer was proved so. The dive and drafts do not count as nodes."""
        while contenders := self._contenders():
            if self._dive and self._dive.log_prob <= max(self.found.values(), default=-math.inf):
                self._dive = None
            dive = self._dive
            floor = dive.log_prob - _LIKE_THE_DIVE if dive else -math.inf
            others = [each for each in contenders if each.log_prob > floor and each is not dive]
            chosen = nlargest(int(min(_WIDTH, max_nodes)), others, _LOG_PROB)
            max_nodes -= len(chosen)
            if not (chosen or dive):
                return False
            yield from self._expand([*chosen, dive] if dive else chosen)
        return bool(self.found)

    def upper_bound(self, text: bytes) -> float:
        """The greatest log-probability that `text` can have."""
        shares = [each.log_prob for each in self._open.values() if text.startswith(each.text)]
        return float(np.logaddexp.reduce([self.found.get(text, -math.inf), *shares]))

    def _expand(self, branches: Sequence[Branch]) -> DecodeGenerator[None]:
        nodes = {each.path for each in branches if each.path is not None}
        drafts = {draft for path in nodes - self._evaluated for draft in self._tree.drafts(path)}
        paths = sorted(nodes | drafts)
        # Parents come first, so a draft has been opened by the time that its logits are read.
        for path, logits in zip(paths, (yield from self._tree.evaluate(paths)), strict=True):
            if path in self._open:
                self._divide(path, logits)

    def _divide(self, path: Path, logits: Logits) -> None:
        self._evaluated.add(path)
        branches = [each for each in self._tree.branches(path, logits) if each.log_prob > -math.inf]
        if self._open.pop(path) is self._dive:
            self._dive = max((each for each in branches if each.path != path), key=_LOG_PROB, default=None)
        for branch in branches:
            if branch.path is None:
                add_to(self.found, branch.text, branch.log_prob)
            else:
                self._open[branch.path] = branch

    def _contenders(self) -> list[Branch]:
        """The open branches that could help another text to draw level with the best."""
        if not self.found:
            return list(self._open.values())
        best = max(self.found, key=self.found.__getitem__)
        contested: set[bytes] = set()
        for text, prefixes, open_mass in self._open_before_each_text():
            # Where the best answer's own branches are open, a longer text could get them.
            given = -math.inf if text == best else self.found.get(text, -math.inf)
            if np.logaddexp(open_mass, given) >= self.found[best]:
                contested.update(prefixes)
        return [each for each in self._open.values() if each.text in contested]

    def _open_before_each_text(self) -> Iterator[tuple[bytes, list[bytes], float]]:
        """Each text that is open or found, its prefixes among those, and the open probability on them."""
        masses: dict[bytes, float] = {}
        for branch in self._open.values():
            add_to(masses, branch.text, branch.log_prob)
        prefixes: list[bytes] = []
        totals = [-math.inf]
        for text in sorted({*masses, *self.found}):
            while prefixes and not text.startswith(prefixes[-1]):
                del prefixes[-1], totals[-1]
            prefixes.append(text)
            totals.append(np.logaddexp(totals[-1], masses.get(text, -math.inf)))
            yield text, prefixes, totals[-1]
