"""Fits the margin below which a call should go to the reference."""

import math
from collections.abc import Sequence

from constrain.audit.compare.statistics import rate
from constrain.repair.records import Margin

Call = tuple[float, bool]
"""A case's least margin, and whether its answer is not the reference's."""

_STEPS_A_NAT = 1000


def fit_threshold(calls: Sequence[Call], wanted_rate: float) -> float | None:
    """The least threshold for which (changed answers that pass + 1) / (calls + 1) is within the rate.

    This is conformal risk control (Angelopoulos et al., 2022): the two ones stand for the next call, whose
    chance of a changed answer is then at most the rate.
    """
    may_pass = math.floor(round(wanted_rate * (len(calls) + 1), 9)) - 1
    changed = sorted((margin for margin, is_changed in calls if is_changed), reverse=True)
    if may_pass < 0 or math.inf in changed[may_pass:]:
        return None
    if len(changed) <= may_pass or changed[may_pass] < 0:
        return 0.0
    return (math.floor(changed[may_pass] * _STEPS_A_NAT) + 1) / _STEPS_A_NAT


def check_threshold(calls: Sequence[Call], threshold: float) -> Margin:
    passing = [is_changed for margin, is_changed in calls if margin >= threshold]
    return Margin(
        threshold=threshold,
        deferred=rate(len(calls) - len(passing), len(calls)),
        changed=rate(sum(passing), len(calls)),
    )
