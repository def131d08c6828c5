"""Which tokens are valid at one step, found by stepping their bytes. No mask is ever filled here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from constrain.decoding import Gen
from constrain.matching import Matcher, Vocabulary
from constrain.verify.records import ScoredToken
from constrain.verify.scorer import (
    IMPOSSIBLE,
    Among,
    Ids,
    LogProbs,
    largest,
    mass,
    relative_mass,
    top_indexes,
)

_FIRST_BATCH = 256
_TOLERANCE = 1e-3
"""The search ends when the undecided tokens weigh less than this share of the valid ones."""

_BYTES = [bytes([byte]) for byte in range(256)]
_first_bytes_by_vocabulary: WeakKeyDictionary[Vocabulary, NDArray[np.intp]] = WeakKeyDictionary()


def _first_bytes(vocabulary: Vocabulary) -> NDArray[np.intp]:
    """The first byte of each ordinary token, and 256 for the other ids."""
    if (first := _first_bytes_by_vocabulary.get(vocabulary)) is None:
        first = np.full(vocabulary.size, 256, np.intp)
        first[: len(vocabulary.tokens)] = [token[0] if token else 256 for token in vocabulary.tokens]
        first[list(vocabulary.special_ids)] = 256
        _first_bytes_by_vocabulary[vocabulary] = first
    return first


def _is_masked_end(matcher: Matcher) -> bool:
    """Whether a gen with forbidden text may end here. Only a special token ends it."""
    labels = (boundary.node.label for boundary in matcher.boundaries() if boundary.closing)
    return any(isinstance(label, Gen) and label.masks_at_end for label in labels)


def may_end_at(matcher: Matcher, *, claimed: bool) -> bool:
    """Whether any token ends the text here. The run's claim counts only inside a larger grammar."""
    if matcher.can_end and not _is_masked_end(matcher):
        return True
    return claimed and (matcher.can_end or any(boundary.closing for boundary in matcher.boundaries()))


def accept_text(matcher: Matcher, text: bytes, ids: Ids) -> bool:
    """Take `text`. It is what `ids` end with, and they show where in it a special token stands."""
    vocabulary, parts = matcher.vocabulary, list[bytes | int]()
    start = end = len(text)
    for token in reversed(ids):
        size = len(vocabulary.tokens[token])
        if (start := start - size) < 0:
            break
        if token in vocabulary.special_ids and size:
            parts += [text[start + size : end], token]
            end = start
    return all(
        matcher.accept_bytes(part) if isinstance(part, bytes) else matcher.accept(part)
        for part in (text[:end], *reversed(parts))
    )


@dataclass(frozen=True, slots=True)
class Ranking:
    """One distribution, seen through the constraint."""

    free_top: ScoredToken
    top_valid: ScoredToken
    runner_up: ScoredToken | None
    margin: float | None
    valid_mass: float


class Position:
    """A place in a constraint.

    While the prompt is being healed, the `candidates` are its `own` token and those that run past `prefix`,
    the rest of the prompt. A candidate is `valid` if it continues the constraint or, where that `may_end`,
    always. Tokens are `decided` best first, and a refusal also decides every token that begins with the
    refused bytes.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        matchers: Sequence[Matcher],
        *,
        may_end: bool,
        prefix: bytes = b"",
        own: int | None = None,
    ) -> None:
        """A token continues the constraint if either of the one or two `matchers` takes it."""
        self.vocabulary, self._matchers = vocabulary, matchers
        self.may_end, self.prefix, self.own = may_end, prefix, own
        self.text = matchers[0].text
        self.candidates = np.zeros(vocabulary.size, np.bool_)
        if prefix:
            longer = [
                token for token in vocabulary.starting_with(prefix) if vocabulary.tokens[token] != prefix
            ]
            self.candidates[longer if own is None else [*longer, own]] = True
        else:
            self.candidates[: len(vocabulary.tokens)] = True
        self.decided = ~self.candidates
        self._continues = np.zeros_like(self.candidates)
        if not prefix:
            # Most refusals come at the first byte, so those are made all at once.
            refused = [not self._viable(byte) for byte in _BYTES]
            self.decided |= np.array([*refused, False])[_first_bytes(vocabulary)]

    @property
    def valid(self) -> NDArray[np.bool_]:
        """The tokens known so far to be valid."""
        return self.candidates if self.may_end else self._continues

    @property
    def forced(self) -> bool:
        """Whether the next byte is decided, and no valid token known so far goes past the decided bytes."""
        decided = b"" if self.may_end or self.prefix else self._matchers[0].forced_bytes()
        tokens = self.vocabulary.tokens
        return bool(decided) and all(
            len(tokens[token]) <= len(decided) for token in np.flatnonzero(self.valid)
        )

    def admits(self, data: bytes) -> bool:
        return self._viable(data) == len(data)

    def data(self, token: int) -> bytes:
        """What the token adds to the text."""
        return self.vocabulary.tokens[token][len(self.prefix) :]

    def is_valid(self, token: int) -> bool:
        self._decide(token)
        return bool(self.valid[token])

    def _decide(self, token: int) -> None:
        if self.decided[token]:
            return
        self.decided[token] = True
        data = self.data(token)
        if token == self.own or any(self._takes(matcher, token, data) for matcher in self._matchers):
            self._continues[token] = not (self.may_end and token in self.vocabulary.eos_ids)
        elif not data:
            self.candidates[token] = False
        elif token not in self.vocabulary.special_ids and (viable := self._viable(data)) < len(data):
            self.decided[self.vocabulary.starting_with(self.prefix + data[: viable + 1])] = True

    def _takes(self, matcher: Matcher, token: int, data: bytes) -> bool:
        if self.prefix:
            return matcher.viable_length(data) == len(data)
        return matcher.allows(token) or (
            bool(data) and token in self.vocabulary.special_ids and _is_masked_end(matcher)
        )

    def _viable(self, data: bytes) -> int:
        viable = self._matchers[0].viable_length(data)
        return max(viable, self._matchers[1].viable_length(data)) if len(self._matchers) > 1 else viable

    def token(self, token: int, values: LogProbs) -> ScoredToken:
        tokens = self.vocabulary.tokens
        text = tokens[token].decode(errors="backslashreplace") if token < len(tokens) else ""
        ends = (
            self.may_end and self.is_valid(token) and not self._continues[token] and not self._has_head(token)
        )
        return ScoredToken(id=token, text=text, log_prob=float(values[token]), ends=ends)

    def _has_head(self, token: int) -> bool:
        """Whether the start of a token that does not continue would still be kept, as `2` is of `2,`."""
        if token in self.vocabulary.special_ids:
            return False
        data, matcher = self.data(token), self._matchers[0].fork()
        return any(
            matcher.accept_bytes(data[end : end + 1]) and matcher.can_end
            for end in range(matcher.viable_length(data))
        )

    def rank(self, values: LogProbs) -> Ranking:
        # The search may take candidates away, which still count in the whole.
        candidates = self.candidates.copy()
        weigh = relative_mass(values, candidates)
        self._search(values, weigh)

        def leading(count: int, among: Among) -> list[ScoredToken]:
            return [self.token(token, values) for token in top_indexes(values, count, among).tolist()]

        best = leading(2, self.valid)
        if len(best) == 2 and best[0].ends and best[1].ends:
            best[1:] = leading(1, self._continues)
        has_rival = len(best) == 2 and best[1].log_prob > IMPOSSIBLE
        return Ranking(
            free_top=leading(1, self.candidates)[0],
            top_valid=best[0],
            runner_up=best[1] if has_rival else None,
            margin=best[0].log_prob - best[1].log_prob if has_rival else None,
            valid_mass=weigh(self.valid) / weigh(candidates),
        )

    def share(self, pick: ScoredToken, values: LogProbs) -> float:
        """The probability of a pick's choice among the valid ones. All tokens that end the text are one."""
        valid = mass(values, self.valid)
        chosen = valid - mass(values, self._continues) if pick.ends else pick.probability
        return max(0.0, float(chosen / valid)) if valid else 1.0

    def _search(self, values: LogProbs, weigh: Callable[[Among], float]) -> None:
        """Decide tokens until the two best that continue are known, and nearly all of their mass."""
        size = _FIRST_BATCH
        while (undecided := ~self.decided).any():
            found = top_indexes(values, 2, self._continues)
            has_best = len(found) == 2 and values[found[1]] > largest(values, undecided)
            if has_best and weigh(undecided) <= _TOLERANCE * weigh(self.valid):
                return
            for token in top_indexes(values, size, undecided).tolist():
                self._decide(token)
            size *= 2
