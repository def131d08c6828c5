"""From logits and a mask to a token. The mask comes first, ties go to the lowest id, and what has probability
zero is never drawn."""

from collections.abc import Iterable
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrain.backends.base import Logits
from constrain.decoding.masks import unpack
from constrain.decoding.records import Entry, Mask, Trace
from constrain.decoding.settings import Sampling
from constrain.decoding.tape import Tape
from constrain.errors import NumericsError, UsageError, VocabularyError
from constrain.matching import Vocabulary

Values = NDArray[np.float64]


class Pick(NamedTuple):
    token: int
    log_prob: float | None
    trace: Trace | None = None


def uniform(seed: int, position: int, lap: int) -> float:
    """A number in [0, 1) that is a function of its arguments, on every platform and in every release."""
    digest = blake2b(f"{seed} {position} {lap}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def draw(probabilities: Values, number: float) -> int:
    """The token in whose share of [0, 1) `number` falls."""
    possible = np.flatnonzero(probabilities > 0)
    totals = np.cumsum(probabilities[possible])
    index = int(np.searchsorted(totals, number * totals[-1], side="right"))
    return int(possible[min(index, len(possible) - 1)])


class Sampler:
    """Picks the tokens of one run."""

    def __init__(self, vocabulary: Vocabulary, sampling: Sampling, drawn: tuple[int, int]) -> None:
        for token, _ in sampling.logit_bias:
            if token >= vocabulary.size:
                raise UsageError(
                    f"logit_bias names token {token}, but the model has {vocabulary.size:,} tokens"
                )
        self._vocabulary = vocabulary
        self._sampling = sampling
        self.drawn = drawn

    def pick(self, logits: Logits, mask: Mask, tape: Tape, temperature: float, top_p: float = 1.0) -> Pick:
        """The token that follows `tape`."""
        sampling = self._sampling
        best = logits.best(mask)
        if best is None and mask.any():
            raise NumericsError("the model gives probability zero to every token that is allowed")
        if best is None:
            raise VocabularyError("none of the model's tokens can continue the text")
        if not (temperature or sampling.penalises or sampling.logit_bias or sampling.trace):
            return Pick(*best)
        raw = logits.numpy().astype(np.float64)
        masked = np.where(unpack(mask, len(raw)), raw, -np.inf)
        penalised = _penalised(masked, reversed(tape), sampling)
        if temperature:
            with np.errstate(over="ignore"):
                scaled = (penalised - penalised.max()) / temperature
            final = _truncated(scaled, sampling.top_k, top_p, sampling.min_p)
            token = draw(_softmax(final), self._next_number(len(tape)))
        else:
            token = int(penalised.argmax())
            final = np.where(np.arange(len(raw)) == token, 0.0, -np.inf)
        trace = None
        if sampling.trace:
            truncated = np.where(np.isneginf(final), -np.inf, penalised) if temperature else penalised
            stages = {
                "raw": raw,
                "mask": masked,
                "penalties": penalised,
                "truncation": truncated,
                "final": final,
            }
            trace = self._trace(stages, token)
        return Pick(token, float(logits.log_probs([token])[0]), trace)

    def _next_number(self, position: int) -> float:
        # After a stop or an end, a position comes up again. Its old number would repeat the old outcome.
        last, lap = self.drawn
        self.drawn = (position, lap + (position <= last))
        return uniform(self._sampling.seed, *self.drawn)

    def _trace(self, stages: dict[str, Values], pick: int) -> Trace:
        leaders = {pick}.union(
            *(_leading(values, self._sampling.trace).tolist() for values in stages.values())
        )
        shown = sorted(leaders, key=lambda token: (-stages["raw"][token], token))
        spellings = self._vocabulary.tokens
        texts = [
            spellings[token].decode(errors="backslashreplace") if token < len(spellings) else ""
            for token in shown
        ]
        columns = {
            name: tuple(map(Entry, shown, texts, values[shown].tolist(), _softmax(values)[shown].tolist()))
            for name, values in stages.items()
        }
        return Trace(columns, pick)


def _softmax(values: Values) -> Values:
    # After a mask or a truncation few tokens are left, and `exp` is slow on -inf.
    weights: Values = np.exp(values - values.max(), out=np.zeros_like(values), where=values > -np.inf)
    weights /= weights.sum()
    return weights


def _leading(values: Values, count: int) -> NDArray[np.intp]:
    """The best `count` tokens that are not ruled out, best first."""
    floor = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    tokens = np.flatnonzero((values >= floor) & (values > -np.inf))
    return tokens[np.argsort(-values[tokens], kind="stable")][:count]


def _penalised(values: Values, latest_first: Iterable[int], sampling: Sampling) -> Values:
    values = values.copy()
    for token, amount in sampling.logit_bias:
        values[token] += amount
    if sampling.penalises:
        recent = np.fromiter(islice(latest_first, sampling.repetition_window), np.intp)
        tokens, counts = np.unique(recent, return_counts=True)
        seen, factor = values[tokens], sampling.repetition_penalty
        seen = np.where(seen > 0, seen / factor, seen * factor)
        values[tokens] = seen - sampling.presence_penalty - counts * sampling.frequency_penalty
    return values


def _truncated(values: Values, top_k: int, top_p: float, min_p: float) -> Values:
    """`values`, whose largest is 0, with -inf for the tokens that top-k, top-p and min-p remove."""
    if top_k or top_p < 1:
        tokens = _nucleus(values, top_k, top_p)
        kept = np.full_like(values, -np.inf)
        kept[tokens] = values[tokens]
        values = kept
    return np.where(values >= np.log(min_p), values, -np.inf) if min_p else values


def _nucleus(values: Values, top_k: int, top_p: float) -> NDArray[np.intp]:
    """The fewest leading tokens that hold `top_p` of the probability of the best `top_k`."""
    # The nucleus is mostly small, and sorting a whole vocabulary would take longer than all other stages.
    tokens = _leading(values, top_k or 256)
    if top_p == 1:
        return tokens
    wanted = top_p * np.exp(values[tokens] if top_k else values).sum()
    count = len(tokens)
    while not top_k and count < len(values) and np.exp(values[tokens]).sum() < wanted:
        count *= 8
        tokens = _leading(values, count)
    return tokens[: np.searchsorted(np.cumsum(np.exp(values[tokens])), wanted) + 1]
