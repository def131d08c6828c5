"""The common prefix of two sequences."""

import operator
from collections.abc import Sequence
from itertools import takewhile


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    length = min(len(left), len(right))
    # Usually one continues the other, and comparing slices is much the quicker way to see that.
    if left[:length] == right[:length]:
        return length
    return sum(takewhile(bool, map(operator.eq, left, right)))
