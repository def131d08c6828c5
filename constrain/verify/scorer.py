"""The exact-prefix scorer: the model's log-probabilities after given ids, from passes of its own.

It shares no cache with the run that it checks. On a stock model no later token is ever in a pass with an
earlier one, since under int8 they leak backwards.
"""

import random
from collections.abc import Callable, Generator, Sequence
from copy import copy
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray

from constrain.backends.base import Backend, Feed, Logits
from constrain.backends.common import check_finite
from constrain.decoding.records import Request
from constrain.decoding.scheduler import Job
from constrain.verify.batching import Check, Stopwatch

if TYPE_CHECKING:
    from constrain.verify.device_log_probs import DeviceLogProbs

LogProbs: TypeAlias = Union[NDArray[np.float64], "DeviceLogProbs"]
"""Either can be indexed by tokens. What goes over a whole vocabulary is done by the functions below."""

Among: TypeAlias = NDArray[np.bool_]
Ids: TypeAlias = tuple[int, ...]
Walk: TypeAlias = Generator[Ids, LogProbs, None]
"""Yields ids, and is sent the log-probabilities after them."""

IMPOSSIBLE = -1e9
"""The log-probability that stands for minus infinity, which neither JSON nor a subtraction can take."""


def log_probs(logits: Logits) -> LogProbs:
    if (tensor := getattr(logits, "for_statistics", None)) is not None:
        from constrain.verify.device_log_probs import DeviceLogProbs

        return DeviceLogProbs(tensor, IMPOSSIBLE)
    raw = logits.numpy()
    check_finite(top := float(raw.max()))
    # Exponentials in float32 take a third of the time, and their sum is still right to about 1e-7.
    total = float(np.exp(raw - np.float32(top)).sum(dtype=np.float64))
    values: NDArray[np.float64] = np.subtract(raw, top + np.log(total), dtype=np.float64)
    return np.maximum(values, IMPOSSIBLE, out=values)


def same_logits(first: Logits, second: Logits) -> bool:
    left, right = (getattr(each, "for_statistics", None) for each in (first, second))
    if left is None or right is None:
        return np.array_equal(first.numpy(), second.numpy())
    return bool(left.equal(right))


def top_indexes(values: LogProbs, count: int, among: Among | None = None) -> NDArray[np.intp]:
    """The indexes of the `count` largest values, largest first. Ties go to the lowest index."""
    if not isinstance(values, np.ndarray):
        return values.top(count, among)
    if among is not None:
        tokens = np.flatnonzero(among)
        return tokens[top_indexes(values[tokens], count)]
    if count == 1 and len(values):
        return np.array([values.argmax()])
    floor = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    chosen = np.flatnonzero(values >= floor)
    return chosen[np.argsort(-values[chosen], kind="stable")[:count]]


def largest(values: LogProbs, among: Among) -> float:
    return float(values[among].max()) if isinstance(values, np.ndarray) else values.largest(among)


def mass(values: LogProbs, among: Among) -> float:
    return float(np.exp(values[among]).sum()) if isinstance(values, np.ndarray) else values.mass(among)


def relative_mass(values: LogProbs, candidates: Among) -> Callable[[Among], float]:
    """`mass` for parts of `candidates`, in units of the likeliest candidate, so that it cannot underflow."""
    top = largest(values, candidates)
    if not isinstance(values, np.ndarray):
        return lambda among: values.mass(among & candidates, top)
    weights = np.exp(np.where(candidates, values - top, -np.inf))
    return lambda among: float((weights if among is candidates else weights[among]).sum())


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
        return log_probs(self.logits(ids))

    def logits(self, ids: Ids) -> Logits:
        if not self._ids or ids[: len(self._ids)] != self._ids:
            self._start(self._prompt if self._prompt and ids[: len(self._prompt)] == self._prompt else ids)
        for token in ids[len(self._ids) :]:
            self._logits = self._stream.feed([token])
        self._ids = ids
        return self._logits

    def _start(self, prompt: Ids) -> None:
        self._stream, start = self._backend.stream(), 0
        for end in (*self._cuts(len(prompt)), len(prompt)):
            if end > start:
                self._logits, start = self._stream.feed(prompt[start:end]), end
        self._prompt = self._ids = prompt

    def prepare(self, wanted: Sequence[Ids]) -> Check[None]:
        """A stream evaluates ids only when they are asked for."""
        yield from ()

    def made_the_passes_of(self, feed: Feed) -> bool:
        return not feed.is_shifted and feed.cuts == tuple(range(len(self._prompt), len(self._ids) + 1))

    def fork(self) -> "Scorer":
        """A scorer that goes its own way from here."""
        other = copy(self)
        if self._ids:
            other._stream = self._stream.fork()
        return other


class BatchedScorer:
    """For an exact model. It takes several steps in one request, which a replica of the model answers.

    Its chunks and its batch mates thus differ from the run's, which must not change a bit.
    """

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._ready: dict[Ids, Logits] = {}

    def prepare(self, wanted: Sequence[Ids]) -> Check[None]:
        """Evaluate the ids that `logits` is about to be asked for."""
        self._ready = {}
        self._ready = yield from self._stopwatch.wait_for(_evaluate(wanted), for_scorer=True)

    def logits(self, ids: Ids) -> Logits:
        return self._ready[ids]

    def fork(self) -> "BatchedScorer":
        return BatchedScorer(self._stopwatch)


def _evaluate(wanted: Sequence[Ids]) -> Job[dict[Ids, Logits]]:
    """One request for each chain of ids that grow by one token."""
    found: dict[Ids, Logits] = {}
    left = dict.fromkeys(sorted(wanted, key=len))
    while left:
        chain = [left.popitem()[0]]
        while chain[-1][:-1] in left:
            chain.append(chain[-1][:-1])
            del left[chain[-1]]
        rows = yield Request(Feed(chain[0]), len(chain))
        found.update(zip(reversed(chain), rows or (), strict=True))
    return found


class SharedScorer:
    """Answers a `Walk` from the scorer's passes over a run while their ids agree, and then from a fork."""

    def __init__(self, scorer: Scorer | BatchedScorer, walk: Walk) -> None:
        self._scorer, self._walk = scorer, walk
        self._wanted = next(walk, None)
        self._has_forked = False

    def before_scoring(self, ids: Ids) -> None:
        if ids != self._wanted:
            self._fork_scorer()

    def after_scoring(self, values: LogProbs) -> None:
        if not self._has_forked:
            self._send(values)

    def finish(self) -> Check[None]:
        self._fork_scorer()
        while self._wanted is not None:
            yield from self._scorer.prepare([self._wanted])
            self._send(log_probs(self._scorer.logits(self._wanted)))

    def _fork_scorer(self) -> None:
        if not self._has_forked and self._wanted is not None:
            self._scorer = self._scorer.fork()
        self._has_forked = True

    def _send(self, values: LogProbs) -> None:
        try:
            self._wanted = self._walk.send(values)
        except StopIteration:
            self._wanted = None
