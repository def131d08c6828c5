"""Rates with 95% confidence intervals, the paired test between two precisions, and spreads."""

import math
from collections.abc import Sequence

import numpy as np

from constrain.audit.records import Difference, Rate, Spread

SIGNIFICANT = 0.05
_Z = 1.959963984540054


def rate(count: int, total: int) -> Rate:
    """`count` of `total` with Wilson's interval, which stays honest at 0 and at `total`."""
    if total == 0:
        return Rate(count=0, total=0, low=0.0, high=1.0)
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return Rate(count=count, total=total, low=max(0.0, centre - half), high=min(1.0, centre + half))


def difference(gained: int, lost: int, total: int) -> Difference:
    """The change in accuracy over paired cases: Bonett and Price's interval, and McNemar's exact test."""
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    flips = gained + lost
    ways = tail = 1
    for fewer in range(min(gained, lost)):
        ways = ways * (flips - fewer) // (fewer + 1)
        tail += ways
    return Difference(
        gained=gained,
        lost=lost,
        total=total,
        low=max(-1.0, up - down - half),
        high=min(1.0, up - down + half),
        p_value=min(1.0, 2 * tail / (1 << flips)),
    )


def spread(values: Sequence[float]) -> Spread | None:
    if not len(values):
        return None
    least, p10, median, p90, p99, most = np.percentile(np.asarray(values), [0, 10, 50, 90, 99, 100]).tolist()
    mean = math.fsum(values) / len(values)
    return Spread(count=len(values), mean=mean, min=least, p10=p10, median=median, p90=p90, p99=p99, max=most)


def interval(rate: Rate) -> str:
    digits = 1 if rate.high - rate.low < 0.05 else 0
    return f"{100 * rate.low:.{digits}f}-{100 * rate.high:.{digits}f}%"
