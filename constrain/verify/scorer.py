"""The exact-prefix scorer: the model's log-probabilities after given ids, from passes of its own.

It shares no cache with the run that it checks, and no later token is ever in a pass with an earlier one,
since under int8 they leak backwards.
"""

import random
from collections.abc import Callable, Generator, Sequence
from copy import copy
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from constrain.backends.base import Backend, Logits
from constrain.backends.common import check_finite

LogProbs: TypeAlias = NDArray[np.float64]
Ids: TypeAlias = tuple[int, ...]
Walk: TypeAlias = Generator[Ids, LogProbs, None]
"""Yields ids, and is sent the log-probabilities after them."""

IMPOSSIBLE = -1e9
"""The log-probability that stands for minus infinity, which neither JSON nor a subtraction can take."""


def log_probs(logits: Logits) -> LogProbs:
    values = logits.numpy().astype(np.float64)
    check_finite(top := float(values.max()))
    values -= top
    values -= np.log(np.exp(values).sum())
    return np.maximum(values, IMPOSSIBLE)


def top_indexes(values: LogProbs, count: int) -> NDArray[np.intp]:
    """The indexes of the `count` largest values, largest first."""
    chosen = np.argpartition(-values, count)[:count] if count < len(values) else np.arange(len(values))
    return chosen[np.lexsort((chosen, -values[chosen]))]


def max_logprob_delta(first: LogProbs, second: LogProbs) -> float:
    """The largest move of one of the ten likeliest tokens."""
    top = top_indexes(first, 10)
    return float(np.abs(first[top] - second[top]).max())


def other_cuts(index: int) -> Callable[[int], Sequence[int]]:
    """The `index`th way to cut a prompt: in halves, before its last token, then at two seeded places."""

    def cuts(length: int) -> Sequence[int]:
        if index < 2:
            return [(length // 2, length - 1)[index]]
        return sorted(random.Random(index).choices(range(length), k=2))

    return cuts


class Scorer:
    """Feeds the prompt whole, as plain `generate` does, or at `cuts`; then a token at a time."""

    def __init__(self, backend: Backend, cuts: Callable[[int], Sequence[int]] = lambda length: ()) -> None:
        self._backend, self._cuts = backend, cuts
        self._prompt: Ids = ()
        self._ids: Ids = ()

    def at(self, ids: Ids) -> LogProbs:
        """The log-probabilities after `ids`. The ids of the first call are the prompt."""
        if not self._ids or ids[: len(self._ids)] != self._ids:
            self._start(self._prompt if self._prompt and ids[: len(self._prompt)] == self._prompt else ids)
        for token in ids[len(self._ids) :]:
            self._logits = self._stream.feed([token])
        self._ids = ids
        return log_probs(self._logits)

    def _start(self, prompt: Ids) -> None:
        self._stream, start = self._backend.stream(), 0
        for end in (*self._cuts(len(prompt)), len(prompt)):
            if end > start:
                self._logits, start = self._stream.feed(prompt[start:end]), end
        self._prompt = self._ids = prompt

    def fork(self) -> "Scorer":
        """A scorer that goes its own way from here."""
        other = copy(self)
        if self._ids:
            other._stream = self._stream.fork()
        return other


class Follower:
    """Serves a walk from the passes made for a run while it keeps to that run's ids, and then from a fork."""

    def __init__(self, scorer: Scorer, walk: Walk) -> None:
        self._scorer, self._walk = scorer, walk
        self._wanted = next(walk, None)
        self._parted = False

    def before_scoring(self, ids: Ids) -> None:
        if ids != self._wanted:
            self._part()

    def after_scoring(self, values: LogProbs) -> None:
        if not self._parted:
            self._send(values)

    def finish(self) -> None:
        self._part()
        while self._wanted is not None:
            self._send(self._scorer.at(self._wanted))

    def _part(self) -> None:
        if not self._parted and self._wanted is not None:
            self._scorer = self._scorer.fork()
        self._parted = True

    def _send(self, values: LogProbs) -> None:
        try:
            self._wanted = self._walk.send(values)
        except StopIteration:
            self._wanted = None
