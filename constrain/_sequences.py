"""The common prefix of two sequences."""

import operator
from collections.abc import Sequence
from itertools import takewhile


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    return sum(takewhile(bool, map(operator.eq, left, right)))
