"""A distribution small enough to store: its likeliest tokens, and the rest lumped into one.

Lumping tokens together can only lower a KL divergence, so those computed here are lower bounds.
"""

import math

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from constrain.verify.scorer import LogProbs, mass, top_indexes

_LONGEST_HEAD = 1024
_LIGHTEST_TAIL = 1e-5
_LEAST = 1e-300


class Packed(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class TopKLogProbs(Packed):
    """The likeliest tokens of a distribution, and the weight of the rest."""

    tokens: bytes
    values: bytes
    tail: float | None
    """None if the distribution is over its head alone."""

    @classmethod
    def of(cls, values: LogProbs, among: NDArray[np.bool_] | None = None) -> "TopKLogProbs":
        """The distribution over all the tokens, or over those `among`, renormalised."""
        head = top_indexes(values, _LONGEST_HEAD, among)
        if among is None:
            head = head[: 1 + np.searchsorted(np.cumsum(np.exp(values[head])), 1 - _LIGHTEST_TAIL)]
        tail = _tail(values, head) if among is None else None
        return cls(
            tokens=head.astype("<i4").tobytes(), values=values[head].astype("<f4").tobytes(), tail=tail
        )

    def leading(self, count: int) -> list[int]:
        """Up to this many of the likeliest tokens, best first."""
        tokens: list[int] = np.frombuffer(self.tokens, "<i4")[:count].tolist()
        return tokens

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
    rest = np.ones(len(values), np.bool_)
    rest[head] = False
    return max(_LEAST, mass(values, rest))
