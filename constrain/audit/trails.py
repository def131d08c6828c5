"""What the reference leaves behind for the other precisions: its ids, and the head of each distribution.

Models are loaded one at a time, and whole distributions would take gigabytes. The tokens outside a head are
lumped into one, which can only lower KL.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from constrain.audit.records import Token
from constrain.audit.scorer import Ids, LogProbs, leading

_LONGEST_HEAD = 1024
_LIGHTEST_TAIL = 1e-5
_LEAST = 1e-300


class _Packed(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Sketch(_Packed):
    """The likeliest tokens of a distribution, and the weight of the rest."""

    tokens: bytes
    values: bytes
    tail: float | None
    """None if the distribution is over its head alone."""

    @classmethod
    def of(cls, values: LogProbs, among: NDArray[np.bool_] | None = None) -> "Sketch":
        """A sketch of all the tokens, or of those `among`, renormalised."""
        tokens = np.arange(len(values)) if among is None else np.flatnonzero(among)
        head = tokens[leading(values[tokens], _LONGEST_HEAD)]
        if among is None:
            head = head[: 1 + np.searchsorted(np.cumsum(np.exp(values[head])), 1 - _LIGHTEST_TAIL)]
        tail = _tail(values, head) if among is None else None
        return cls(
            tokens=head.astype("<i4").tobytes(), values=values[head].astype("<f4").tobytes(), tail=tail
        )

    def divergence(self, other: LogProbs) -> float:
        """KL(this distribution, `other`)."""
        head = np.frombuffer(self.tokens, "<i4")
        known = head < len(other)
        # Both sides are rounded alike, so that equal distributions give exactly 0.
        ours = np.frombuffer(self.values, "<f4")[known].astype(np.float64)
        theirs = other[head[known]].astype(np.float32).astype(np.float64)
        if self.tail is not None:
            ours, theirs = (
                np.append(ours, math.log(self.tail)),
                np.append(theirs, math.log(_tail(other, head[known]))),
            )
        ours, theirs = ours - np.logaddexp.reduce(ours), theirs - np.logaddexp.reduce(theirs)
        return max(0.0, float(np.exp(ours) @ (ours - theirs)))


def _tail(values: LogProbs, head: NDArray[np.integer]) -> float:
    return max(_LEAST, float(np.exp(np.delete(values, head)).sum()))


class Footprint(_Packed):
    """One step of the reference."""

    kept: int
    added: list[int]
    """Its ids are the first `kept` of the step before, and these."""

    spelled: bytes
    """The bytes of `added`, which show whether another model reads the ids alike."""

    text: bytes
    prefix: bytes
    own: int | None
    may_end: bool
    forced: bool
    top_valid: Token
    everything: Sketch
    valid: Sketch


class Trail(_Packed):
    steps: list[Footprint] = []

    def walk(self) -> Iterator[tuple[Ids, Footprint]]:
        ids: Ids = ()
        for step in self.steps:
            ids = (*ids[: step.kept], *step.added)
            yield ids, step
