"""Rates with 95% confidence intervals, the paired test between two precisions, and spreads."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from constrain.audit.records import Difference, Rate, Spread

SIGNIFICANT = 0.05
_Z = 1.959963984540054
_STAKES = np.array([0.95, 0.7, 0.4, 0.2, 0.1, 0.04, 0.015])
"""The betting fractions of `anytime_bounds`. Its wealth is the mean of the wealth under each."""


def rate(count: int, total: int) -> Rate:
    """`count` of `total` with Wilson's interval, which keeps a width at 0 and at `total`."""
    if total == 0:
        return Rate(count=0, total=0, low=0.0, high=1.0)
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return Rate(count=count, total=total, low=max(0.0, centre - half), high=min(1.0, centre + half))


def paired_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """Bonett and Price's interval for the change in accuracy over paired cases."""
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)


def difference(gained: int, lost: int, total: int) -> Difference:
    """The change in accuracy over paired cases, with McNemar's exact test."""
    flips, ways, tail = gained + lost, 1, 1
    for fewer in range(min(gained, lost)):
        ways = ways * (flips - fewer) // (fewer + 1)
        tail += ways
    low, high = paired_interval(gained, lost, total)
    p_value = min(1.0, 2 * tail / (1 << flips))
    return Difference(gained=gained, lost=lost, total=total, low=low, high=high, p_value=p_value)


def anytime_bounds(counts: Mapping[int, int]) -> tuple[float, float]:
    """A 95% confidence sequence for a mean, from how often each possible value was seen.

    It holds however often one looks. A mean is ruled out once a gambler who bets against it has multiplied
    his money by 40. If it is the true mean the game is fair, and by Ville's inequality that happens with a
    probability of at most 2.5%.
    """
    values, times = np.array(list(counts), float), np.array(list(counts.values()))
    return -_upper_bound(-values, times), _upper_bound(values, times)


def _upper_bound(values: NDArray[np.float64], times: NDArray[np.int64]) -> float:
    low, most = float(values.min()), float(values.max())
    high = most
    for _ in range(24):
        mean = (low + high) / 2
        log_wealth = np.log1p(_STAKES[:, None] * (mean - values) / (most - mean)) @ times
        is_ruled_out = np.logaddexp.reduce(log_wealth) - math.log(len(_STAKES)) >= math.log(2 / SIGNIFICANT)
        low, high = (low, mean) if is_ruled_out else (mean, high)
    return high


def spread(values: Sequence[float]) -> Spread | None:
    if not len(values):
        return None
    least, p10, median, p90, p99, most = np.percentile(np.asarray(values), [0, 10, 50, 90, 99, 100]).tolist()
    mean = math.fsum(values) / len(values)
    return Spread(count=len(values), mean=mean, min=least, p10=p10, median=median, p90=p90, p99=p99, max=most)


def interval(rate: Rate) -> str:
    digits = 1 if rate.high - rate.low < 0.05 else 0
    return f"{100 * rate.low:.{digits}f}-{100 * rate.high:.{digits}f}%"
