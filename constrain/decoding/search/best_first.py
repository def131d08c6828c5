"""Best-first search for the likeliest answer, where an answer's probability is a sum over token paths.

All probability that can still become an answer lies in open branches. So a text can have no more than it has
been given, plus the open branches that it begins with. The search ends when that rules out all texts but one.

The likeliest open branches are short ones, and a search that only took those would seldom reach an answer. So
each starts a rollout, which follows its likeliest token until it ends or falls below the best answer.
"""

import math
from collections.abc import Iterator, Sequence
from heapq import nlargest
from operator import attrgetter

import numpy as np

from constrain.backends.base import Logits
from constrain.decoding.records import Path
from constrain.decoding.scheduler import Job
from constrain.decoding.search.tree import ROOT, Branch, TokenTree, add_to

_MOST_ROLLOUTS = 8
_NODES_PER_ROLLOUT = 16
"""A small budget goes to few rollouts at a time, so that they can reach an answer."""

_NEAR = 1.0
"""Until there is an answer, a branch waits if it is more than so many nats below the leading rollout."""

_LOG_PROB = attrgetter("log_prob")


class BestFirst:
    def __init__(self, tree: TokenTree) -> None:
        self._tree = tree
        self._open: dict[Path, Branch] = {(): ROOT}
        self._evaluated: set[Path] = set()
        self._rollouts = {ROOT}
        self._any_rollout_ended = False
        self.found: dict[bytes, float] = {}
        """A lower bound on the log-probability of each answer."""

    def run(self, max_nodes: float = math.inf) -> Job[bool]:
        """Whether the best answer was proved so. Drafts and the first rollout are not counted."""
        width = int(min(_MOST_ROLLOUTS, 1 + max_nodes / _NODES_PER_ROLLOUT))
        while contenders := self._contenders():
            best = max(self.found.values(), default=-math.inf)
            rollouts = sorted((each for each in self._rollouts if each.log_prob > best), reverse=True)
            uncounted = int(bool(rollouts) and not (self.found or self._any_rollout_ended))
            floor = rollouts[0].log_prob - _NEAR if uncounted else -math.inf
            wanted = dict.fromkeys([*rollouts, *nlargest(width, contenders, _LOG_PROB)])
            count = int(min(width, max_nodes + uncounted))
            chosen = [each for each in wanted if each.log_prob > floor][:count]
            if not chosen:
                return False
            max_nodes -= len(chosen) - uncounted
            self._rollouts = set(chosen)
            yield from self._expand(chosen)
        return bool(self.found)

    def upper_bound(self, text: bytes) -> float:
        """The greatest log-probability that `text` can have."""
        shares = [each.log_prob for each in self._open.values() if text.startswith(each.text)]
        return float(np.logaddexp.reduce([self.found.get(text, -math.inf), *shares]))

    def _expand(self, branches: Sequence[Branch]) -> Job[None]:
        nodes = {each.path for each in branches if each.path is not None}
        drafts = {draft for path in nodes - self._evaluated for draft in self._tree.drafts(path)}
        paths = sorted(nodes | drafts)
        # Parents come first, so a draft has been opened by the time that its logits are read.
        for path, logits in zip(paths, (yield from self._tree.evaluate(paths)), strict=True):
            if path in self._open:
                self._split_mass(path, logits)

    def _split_mass(self, path: Path, logits: Logits) -> None:
        self._evaluated.add(path)
        branches = [each for each in self._tree.branches(path, logits) if each.log_prob > -math.inf]
        if (parent := self._open.pop(path)) in self._rollouts:
            self._rollouts.remove(parent)
            onward = nlargest(1, (each for each in branches if each.path != path), _LOG_PROB)
            self._rollouts.update(onward)
            self._any_rollout_ended |= not onward
        for branch in branches:
            if branch.path is None:
                add_to(self.found, branch.text, branch.log_prob)
            else:
                self._open[branch.path] = branch

    def _contenders(self) -> list[Branch]:
        """Open branches that could help another text to draw level with the best; none if there are none."""
        most = max(self.found.values(), default=-math.inf)
        # Adding up the branches is slow, and not needed while one could win alone.
        if (strong := [each for each in self._open.values() if each.log_prob > most]) or not self.found:
            return strong
        best = max(self.found, key=self.found.__getitem__)
        contested: set[bytes] = set()
        for text, prefixes, open_mass in self._open_before_each_text():
            # Where the best answer's own branches are open, a longer text could get them.
            given = -math.inf if text == best else self.found.get(text, -math.inf)
            if np.logaddexp(open_mass, given) >= most:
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
