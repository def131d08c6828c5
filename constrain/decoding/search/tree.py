"""What a search walks: the token paths that go on from a prompt. They begin at its first healing point."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrain.backends.base import Logits
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.encoding import spell
from constrain.decoding.prompt.healing import find_healing_points, healed_spelling
from constrain.decoding.prompt.overflow import Window, non_empty
from constrain.decoding.prompt.token_buffer import TokenState
from constrain.decoding.records import Path
from constrain.decoding.scheduler import Job
from constrain.decoding.settings import Settings


class Branch(NamedTuple):
    """Some probability, and a text that begins every answer which may get a part of it."""

    log_prob: float
    text: bytes
    path: Path | None
    """The node whose logits divide it further. None if it all belongs to the answer `text`."""


ROOT = Branch(0.0, b"", ())


class Found(NamedTuple):
    """The outcome of a search or of sampling."""

    log_probs: dict[bytes, float]
    """For each answer, likeliest first: a lower bound from a search, an estimate from particles."""

    proved: bool = False
    """Whether no valid text can be likelier than the first."""

    def proves(self, text: str) -> bool:
        """The first answer is passed over if the tokenizer's own split of it does not fit the budget."""
        return self.proved and text == next(iter(self.log_probs)).decode(errors="replace")


class TokenTree(ABC):
    def __init__(self, context: Context, state: TokenState, settings: Settings) -> None:
        self._backend, self._vocabulary = context.backend, context.backend.vocabulary
        self._window = Window(context.backend, settings)
        points = find_healing_points(self._vocabulary, state) if settings.heal else []
        self._own, self._tail = (points[0].own, points[0].prefix) if points else ((), b"")
        self._healing_points = {self._own[: len(self._own) - len(each.own)]: each for each in points}
        self._buffer = non_empty(context.backend, state.buffer)
        self._root = self._buffer.truncated(len(self._buffer) - len(self._own)).feed

    @abstractmethod
    def drafts(self, path: Path) -> list[Path]:
        """Later nodes that are worth evaluating in the same pass as `path`."""

    @abstractmethod
    def evaluate(self, paths: Sequence[Path]) -> Job[Iterable[Logits]]:
        """The logits after each of these sorted paths. The first call is for the root and its drafts."""

    @abstractmethod
    def branches(self, path: Path, logits: Logits) -> list[Branch]:
        """Where a node's probability goes, leaving out what cannot become an answer.

        A branch with the node's own path holds what has not been divided yet; another call does that.
        """

    def _spelled(self, path: Path) -> bytes:
        """The text of a path, which begins with the prompt's tail."""
        return b"".join([self._vocabulary.tokens[token] for token in path])

    def _spellings(self, text: bytes) -> list[Path]:
        """The tokenizer's split of `text`: after the prompt's own tokens, and from each healing point."""
        spellings = [(*self._own, *spell(self._backend, text))]
        for path, healing_point in self._healing_points.items():
            if healed := healed_spelling(self._backend, healing_point, text):
                spellings.append((*path, *healed))
        return spellings


def log_sum(values: Sequence[float] | NDArray[np.float64]) -> float:
    array = np.asarray(values)
    top = float(array.max(initial=-np.inf))
    return top if top == -math.inf else top + math.log(np.exp(array - top).sum())


def add_to(totals: dict[bytes, float], text: bytes, log_prob: float) -> None:
    totals[text] = float(np.logaddexp(totals[text], log_prob)) if text in totals else log_prob


def likeliest_first(totals: dict[bytes, float]) -> dict[bytes, float]:
    return dict(sorted(totals.items(), key=lambda item: (-item[1], item[0])))
