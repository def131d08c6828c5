"""The named sets of characters. The large ones are read off `re` and `regex` on first use, and kept."""

import re
import string
from functools import cache, lru_cache
from typing import Any

from constrain.grammar.ranges import LAST_CODE_POINT, Ranges, merged, of_text


def _spans(text: str) -> Ranges:
    """Ranges from their first and last characters, written in pairs."""
    return merged(zip(map(ord, text[::2]), map(ord, text[1::2]), strict=True))


POSIX_CLASSES = {
    "alnum": _spans("09AZaz"),
    "alpha": _spans("AZaz"),
    "ascii": _spans("\0\x7f"),
    "blank": of_text(" \t"),
    "cntrl": _spans("\0\x1f\x7f\x7f"),
    "digit": _spans("09"),
    "graph": _spans("!~"),
    "lower": _spans("az"),
    "print": _spans(" ~"),
    "punct": _spans("!/:@[`{~"),
    "space": _spans("\t\r  "),
    "upper": _spans("AZ"),
    "word": _spans("09AZ__az"),
    "xdigit": _spans("09AFaf"),
}
ASCII_SHORTHANDS = {"d": POSIX_CLASSES["digit"], "s": POSIX_CLASSES["space"], "w": POSIX_CLASSES["word"]}
ECMASCRIPT_LINE_ENDS = of_text("\n\r\u2028\u2029")
ECMASCRIPT_SHORTHANDS = ASCII_SHORTHANDS | {
    "s": merged(_spans("\t\r\u2000\u200a") + of_text(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"))
}

# No character from here on has another case.
_END_OF_CASES = 0x1F000
# The other code points are surrogates, unassigned or for private use: none is a letter, mark, digit or space.
_ASSIGNED = (range(0xD800), range(0xF900, 0x40000), range(0xE0000, 0xE1000))


def _characters(block: range) -> str:
    import numpy

    return numpy.arange(block.start, block.stop, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _runs(pattern: Any, blocks: tuple[range, ...] = _ASSIGNED) -> Ranges:
    return tuple(
        (block[run.start()], block[run.end() - 1])
        for block in blocks
        for run in pattern.finditer(_characters(block))
    )


@cache
def unicode_shorthand(letter: str) -> Ranges:
    r"""What `\d`, `\s` or `\w` means to this interpreter's `re`."""
    return _runs(re.compile(rf"\{letter}+"))


@cache
def rust_shorthand(letter: str) -> Ranges:
    """The same by Unicode's own standard: a word has its marks, such as accents and vowel signs."""
    import regex

    return _runs(regex.compile({"d": r"\d+", "s": r"\p{White_Space}+", "w": r"\w+"}[letter]))


@lru_cache(maxsize=256)
def unicode_property(name: str) -> Ranges | None:
    """A general category, script or binary property; None if there is no such thing."""
    import regex

    if not re.fullmatch(r"[\w &.=:-]+", name, re.ASCII):
        return None
    try:
        return _runs(regex.compile(rf"\p{{{name}}}+"), (range(LAST_CODE_POINT + 1),))
    except (regex.error, ValueError, OverflowError):
        return None


@cache
def _cased_blocks() -> str:
    text = _characters(range(_END_OF_CASES))
    blocks = (text[start : start + 32] for start in range(0, len(text), 32))
    return "".join(block for block in blocks if block.lower() != block or block.upper() != block)


@lru_cache(maxsize=1024)
def with_other_cases(ranges: Ranges, only_ascii: bool) -> Ranges:
    """The set as `re.IGNORECASE` widens it."""
    if not ranges:
        return ranges
    members = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    pattern = re.compile(f"[{members}]", re.IGNORECASE | (re.ASCII if only_ascii else 0))
    candidates = string.ascii_letters if only_ascii else _cased_blocks()
    return merged(ranges + of_text("".join(pattern.findall(candidates))))
