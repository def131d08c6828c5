"""The verbs of guidance 0.1 that 0.3 dropped. Here they work on whole characters, not only on ASCII."""

import re
from collections.abc import Iterable
from typing import NoReturn

from constrain.dsl.values import Grammar
from constrain.dsl.verbs import select
from constrain.errors import GrammarError, UsageError
from constrain.grammar import nodes, ranges


def any_char() -> Grammar:
    """Any one character."""
    return Grammar(nodes.ANY_CHAR)


def any_char_but(forbidden: Iterable[str]) -> Grammar:
    """Any one character that is not among these."""
    return Grammar(nodes.Chars(ranges.complement(ranges.merged(_range(each, each) for each in forbidden))))


def char_range(low: str, high: str) -> Grammar:
    """One character from `low` to `high`."""
    return Grammar(nodes.Chars((_range(low, high),)))


def char_set(def_string: str) -> Grammar:
    """One character of a set such as `a-z_`. A backslash makes the next character plain."""
    if not isinstance(def_string, str) or not def_string:
        raise GrammarError(f"char_set takes a string of at least one character, not {def_string!r:.40}")
    items = re.findall(r"\\(.)|(.)(?:-(.))?", def_string, re.DOTALL)
    spans = (_range(escaped or low, escaped or high or low) for escaped, low, high in items)
    return Grammar(nodes.Chars(ranges.merged(spans)))


def byte_range(low: bytes, high: bytes) -> Grammar:
    """One byte from `low` to `high`."""
    if not all(isinstance(end, bytes) and len(end) == 1 for end in (low, high)) or low > high:
        raise GrammarError(f"byte_range takes two single bytes in order, not {low!r:.20} and {high!r:.20}")
    return Grammar(nodes.ByteRange(low[0], high[0]))


def prefix_tree(strings: Iterable[str], partial_matches: bool = False) -> Grammar:
    """One of the strings or, with `partial_matches`, the beginning of one."""
    options = list(strings)
    if partial_matches:
        options = [option[:end] for option in options for end in range(len(option) + 1)]
    return select(options or [""])


def commit_point(value: object, hidden: bool = False) -> NoReturn:
    """Refused: every parse is kept open."""
    raise UsageError("commit_point is not supported: end the text with gen(stop=...) or gen(suffix=...)")


def _range(low: str, high: str) -> tuple[int, int]:
    if not all(isinstance(end, str) and len(end) == 1 for end in (low, high)) or low > high:
        raise GrammarError(f"a range takes two single characters in order, not {low!r:.20} and {high!r:.20}")
    return ord(low), ord(high)
