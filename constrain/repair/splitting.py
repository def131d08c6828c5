"""Splits the cases into those that a step learns from, those that judge it, and those that only test."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from constrain._arguments import shown
from constrain.audit.cases.case import Case
from constrain.errors import CaseError, UsageError

FEWEST_IN_A_PART = 10


class Parts(NamedTuple):
    calibration: list[Case]
    validation: list[Case]
    test: list[Case]


def split_cases(cases: Sequence[Case], shares: Sequence[float], seed: int) -> Parts:
    """A question that is asked twice is used once, since it must not stand in two parts."""
    is_three = isinstance(shares, list | tuple) and len(shares) == 3
    if not is_three or not all(type(each) in (int, float) and 0 < each < 1e15 for each in shares):
        raise UsageError(f"split must be three positive numbers, such as 2,1,1, not {shown(shares)}")
    distinct: dict[bytes, Case] = {}
    for case in cases:
        row = case.row and {name: cell for name, cell in case.row.items() if name != "id"}
        question = case.model_copy(update={"row": row}).digest(question_only=True)
        distinct.setdefault(hashlib.sha256(f"{seed} {question}".encode()).digest(), case)
    order = [distinct[key] for key in sorted(distinct)]
    first, second = (round(len(order) * sum(shares[:end]) / sum(shares)) for end in (1, 2))
    parts = Parts(order[:first], order[first:second], order[second:])
    if min(map(len, parts)) < FEWEST_IN_A_PART:
        needed = math.ceil(min(FEWEST_IN_A_PART * sum(shares) / min(shares), 1e15))
        raise CaseError(
            f"too few cases to repair on: {len(order):,} are distinct, and this split needs {needed:,}; "
            "several hundred are better"
        )
    return parts
