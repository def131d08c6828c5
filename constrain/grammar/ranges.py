"""Sets of characters, as sorted, disjoint and inclusive ranges of code points."""

from collections.abc import Iterable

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


def holds(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def partition(sets: list[Ranges]) -> dict[int, Ranges]:
    """Split all characters into the classes that no set tells apart. Bit i of a key: the class is in set i."""
    toggles = {0: 0, 0xD800: 0, 0xE000: 0, LAST_CODE_POINT + 1: 0}
    for index, ranges in enumerate(sets):
        for low, high in ranges:
            toggles[low] = toggles.get(low, 0) ^ 1 << index
            toggles[high + 1] = toggles.get(high + 1, 0) ^ 1 << index
    classes: dict[int, list[tuple[int, int]]] = {}
    edges = sorted(toggles)
    members = 0
    for low, end in zip(edges, edges[1:], strict=False):
        members ^= toggles[low]
        if not 0xD800 <= low < 0xE000:  # surrogates are in no text
            classes.setdefault(members, []).append((low, end - 1))
    return {members: merged(ranges) for members, ranges in classes.items()}
