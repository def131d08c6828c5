"""From logits and a mask to a token.

The mask comes first, ties go to the lowest id, and what has probability zero is never drawn. On a GPU,
`backends.transformers.logits` repeats the stages from the temperature on.
"""

import sys
from collections.abc import Iterable
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrain._arguments import shown
from constrain.backends.base import Draw, Logits
from constrain.backends.common import tokens_of
from constrain.decoding.prompt.token_buffer import TokenBuffer
from constrain.decoding.records import Entry, Mask, Trace
from constrain.decoding.settings import Sampling
from constrain.errors import NumericsError, UsageError, VocabularyError
from constrain.matching import Vocabulary

Values = NDArray[np.float64]
Indices = NDArray[np.intp]


class Pick(NamedTuple):
    token: int
    log_prob: float | None
    trace: Trace | None = None


def uniform(seed: int, position: int, revisits: int) -> float:
    """A number in [0, 1) that is a function of its arguments, on every platform and in every release."""
    digest = blake2b(f"{seed} {position} {revisits}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def draw(probabilities: Values, number: float) -> int:
    """The token in whose share of [0, 1) `number` falls."""
    possible = np.flatnonzero(probabilities > 0)
    totals = np.cumsum(probabilities[possible])
    index = int(np.searchsorted(totals, number * totals[-1], side="right"))
    return int(possible[min(index, len(possible) - 1)])


class Sampler:
    """Picks the tokens of one run."""

    def __init__(self, vocabulary: Vocabulary, sampling: Sampling, rng_position: tuple[int, int]) -> None:
        for token, _ in sampling.logit_bias:
            if token >= vocabulary.size:
                raise UsageError(
                    f"logit_bias names token {shown(token)}, but the model has {vocabulary.size:,} tokens"
                )
        self._vocabulary = vocabulary
        self._sampling = sampling
        self.rng_position = rng_position

    def needs_all_logits(self, temperature: float) -> bool:
        return bool(temperature or self._sampling.changes_logits or self._sampling.trace)

    def next_draw(self, position: int, temperature: float, top_p: float) -> Draw | None:
        """What a device needs to sample the next token itself. It knows no bias, penalty or trace."""
        if not temperature or self.needs_all_logits(0.0):
            return None
        sampling = self._sampling
        number = uniform(sampling.seed, *self._next_place(position))
        return Draw(number, temperature, sampling.top_k, top_p, sampling.min_p)

    def pick(
        self, logits: Logits, mask: Mask, buffer: TokenBuffer, temperature: float, top_p: float = 1.0
    ) -> Pick:
        """The token that follows `buffer`."""
        sampling = self._sampling
        best = logits.best(mask)
        if best is None and mask.any():
            raise NumericsError("the model gives probability zero to every token that is allowed")
        if best is None:
            raise VocabularyError("none of the model's tokens can continue the text")
        if not self.needs_all_logits(temperature):
            return Pick(*best)
        if (on_device := getattr(logits, "drawn", None)) is not None:
            self.rng_position = self._next_place(len(buffer))
            return Pick(on_device, float(logits.log_probs([on_device])[0]))
        raw = logits.numpy()
        # The stages work on the tokens that are left, which ascend.
        tokens = tokens_of(mask, len(raw))
        masked = raw[tokens].astype(np.float64)
        penalised = _penalised(tokens, masked, reversed(buffer), sampling)
        top = int(penalised.argmax())
        if not np.isfinite(penalised[top]):
            raise NumericsError("logit_bias or a penalty is so large that the logits overflow")
        kept, final, index = np.array([top]), np.zeros(1), 0
        if temperature:
            with np.errstate(over="ignore"):
                scaled = (penalised - penalised[top]) / temperature
            kept = _truncated(scaled, sampling.top_k, top_p, sampling.min_p)
            final = scaled[kept]
            index = draw(_softmax(final), self.next_number(len(buffer)))
        token, trace = int(tokens[kept[index]]), None
        if sampling.trace:
            stages = {
                "mask": (tokens, masked),
                "penalties": (tokens, penalised),
                "truncation": (tokens[kept], penalised[kept]) if temperature else (tokens, penalised),
                "final": (tokens[kept], final),
            }
            spread = {name: _spread(ids, values, len(raw)) for name, (ids, values) in stages.items()}
            trace = self._trace({"raw": raw.astype(np.float64), **spread}, token)
        return Pick(token, float(logits.log_probs([token])[0]), trace)

    def next_number(self, position: int) -> float:
        self.rng_position = self._next_place(position)
        return uniform(self._sampling.seed, *self.rng_position)

    def _next_place(self, position: int) -> tuple[int, int]:
        # After a stop or an end, a position comes up again. Its old number would repeat the old outcome.
        last, revisits = self.rng_position
        return position, revisits + (position <= last)

    def _trace(self, stages: dict[str, Values], pick: int) -> Trace:
        leaders = {pick}.union(
            *(leading(values, self._sampling.trace).tolist() for values in stages.values())
        )
        listed = sorted(leaders, key=lambda token: (-stages["raw"][token], token))
        spellings = self._vocabulary.tokens
        texts = [
            spellings[token].decode(errors="backslashreplace") if token < len(spellings) else ""
            for token in listed
        ]
        columns = {
            name: tuple(map(Entry, listed, texts, values[listed].tolist(), _softmax(values)[listed].tolist()))
            for name, values in stages.items()
        }
        return Trace(columns, pick)


def _spread(tokens: Indices, values: Values, size: int) -> Values:
    spread = np.full(size, -np.inf)
    spread[tokens] = values
    return spread


def _softmax(values: Values) -> Values:
    weights: Values = np.exp(values - values.max())
    weights /= weights.sum()
    return weights


def leading(values: Values, count: int) -> Indices:
    """The best `count` tokens that are not ruled out, best first."""
    floor = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    tokens = np.flatnonzero((values >= floor) & (values > -np.inf))
    return tokens[np.argsort(-values[tokens], kind="stable")][:count]


def _penalised(tokens: Indices, values: Values, latest_first: Iterable[int], sampling: Sampling) -> Values:
    if not sampling.changes_logits:
        return values
    values = _spread(tokens, values, int(tokens[-1]) + 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for token, amount in sampling.logit_bias:
            if token < len(values):
                values[token] += amount
        if sampling.penalises:
            window = sampling.repetition_window
            recent = np.fromiter(islice(latest_first, window and min(window, sys.maxsize)), np.intp)
            repeated, counts = np.unique(recent[recent < len(values)], return_counts=True)
            seen, factor = values[repeated], sampling.repetition_penalty
            seen = np.where(seen > 0, seen / factor, seen * factor)
            values[repeated] = seen - sampling.presence_penalty - counts * sampling.frequency_penalty
    return values[tokens]


def _truncated(values: Values, top_k: int, top_p: float, min_p: float) -> Indices:
    """The places in `values`, whose largest is 0, that top-k, top-p and min-p keep, ascending."""
    kept = np.sort(leading(values, top_k)) if top_k else np.flatnonzero(values > -np.inf)
    if top_p < 1:
        kept = kept[_nucleus(values[kept], top_p)]
    return kept[values[kept] >= np.log(min_p)] if min_p else kept


def _nucleus(values: Values, top_p: float) -> NDArray[np.bool_]:
    """The fewest leading values that hold `top_p` of the probability. Of equal ones, the first count."""
    total = np.exp(values).sum()
    # Those below this floor hold less than the rest together, and need not be sorted.
    floor = np.log((1 - top_p) * total / (2 * len(values)))
    ranked = np.sort(values[values >= floor])[::-1]
    count = min(int(np.searchsorted(np.cumsum(np.exp(ranked)), top_p * total)) + 1, len(ranked))
    inside: NDArray[np.bool_] = values > ranked[count - 1]
    inside[np.flatnonzero(values == ranked[count - 1])[: count - np.count_nonzero(inside)]] = True
    return inside
