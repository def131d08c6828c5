"""Sets of characters, as sorted, disjoint and inclusive ranges of code points."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise

Ranges = tuple[tuple[int, int], ...]

LAST_CODE_POINT = 0x10FFFF


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The union of ranges that come in any order."""
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if not result or low > result[-1][1] + 1:
            result.append((low, high))
        elif high > result[-1][1]:
            result[-1] = (result[-1][0], high)
    return tuple(result)


def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), LAST_CODE_POINT]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def without(ranges: Ranges, excluded: Ranges) -> Ranges:
    return complement(merged(complement(ranges) + excluded))


def overlap(first: Ranges, second: Ranges) -> Ranges:
    return without(first, complement(second))


def of_text(text: str) -> Ranges:
    """The characters that occur in `text`."""
    return merged((ord(char), ord(char)) for char in text)


def meet(first: Ranges, second: Ranges) -> bool:
    """Whether the sets share a character."""
    few, many = sorted((first, second), key=len)
    for low, high in few:
        index = bisect_left(many, (high + 1,))
        if index and many[index - 1][1] >= low:
            return True
    return False


def partition(sets: list[Ranges]) -> dict[int, Ranges]:
    """The classes of characters that no set tells apart, lowest first. Bit i of a key stands for set i."""
    toggles = {0: 0, LAST_CODE_POINT + 1: 0}
    for index, ranges in enumerate(sets):
        for low, high in ranges:
            for edge in (low, high + 1):
                # Surrogates are in no text, so they may go with the character before them.
                edge = 0xE000 if 0xD800 <= edge < 0xE000 else edge
                toggles[edge] = toggles.get(edge, 0) ^ 1 << index
    classes: dict[int, list[tuple[int, int]]] = {}
    members = 0
    for low, end in pairwise(sorted(toggles)):
        members ^= toggles[low]
        classes.setdefault(members, []).append((low, end - 1))
    return {members: merged(ranges) for members, ranges in classes.items()}
