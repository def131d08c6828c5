"""What a checked run records of each step. These are part of `report.json`: see `audit/records.py`."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

_MOST = 10**15
"""No true figure is larger, and nothing overflows in rendering one that is not."""

Number = Annotated[
    float, Field(ge=-_MOST, le=_MOST), PlainSerializer(lambda value: float(f"{value:.6g}"), when_used="json")
]
Count = Annotated[int, Field(ge=0, le=_MOST)]
Kind = Literal["fault", "warning", "note"]


class Cause(StrEnum):
    """Why a pick is not what the model, left alone, would have written."""

    MASK = "mask"
    SAMPLER = "sampler"
    NUMERICS = "numerics"
    BOUNDARY = "boundary"
    STEERED = "steered"
    MYOPIA = "myopia"
    PRECISION = "precision"

    def kind(self, *, exact: bool = False) -> Kind:
        if self in (Cause.MASK, Cause.SAMPLER) or (self is Cause.NUMERICS and exact):
            return "fault"
        return "warning" if self in (Cause.NUMERICS, Cause.BOUNDARY) else "note"


class Record(BaseModel):
    # A limit makes pydantic read each string, and so refuse half of a surrogate pair.
    model_config = ConfigDict(allow_inf_nan=False, str_max_length=2**31 - 1)


class ScoredToken(Record):
    id: int
    text: str
    """Its bytes, with `\\xNN` for those that are not UTF-8."""

    log_prob: Annotated[Number, Field(le=0)]
    """In the scorer's own pass, before any mask."""

    ends: bool = False
    """It does not continue a constraint that may end, so choosing it means "end here"."""

    @property
    def probability(self) -> float:
        return math.exp(self.log_prob)

    @property
    def choice(self) -> int | None:
        """What choosing it decides. All the tokens that end the constraint decide the same."""
        return None if self.ends else self.id


class Flag(Record):
    cause: Cause
    kind: Kind
    step: int
    detail: str


class Probe(Record):
    """The worst that other chunkings of the same ids did to one step."""

    shift: Number
    """The largest move of a top-10 log-probability."""

    kl: Number
    flipped: bool
    """Whether another valid token came out on top."""


class ScoredStep(Record):
    """One pick of a constrained run, rescored."""

    pick: ScoredToken
    free_top: ScoredToken
    top_valid: ScoredToken
    margin: Number | None
    """How far `top_valid` leads the next valid choice. None if there is no other."""

    valid_mass: Number
    runner_up: ScoredToken | None = None
    forced: bool = False
    noise: Probe | None = None


def causes_of(flags: Sequence[Flag]) -> list[Cause]:
    """The causes of these flags, gravest first."""
    return [cause for cause in Cause if any(flag.cause is cause for flag in flags)]
