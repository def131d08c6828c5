"""The verbs of guidance 0.1 that 0.3 dropped. Here they work on whole characters, not only on ASCII."""

import re
from collections.abc import Iterable
from typing import NoReturn

from constrain._arguments import check_list, shown
from constrain.dsl.values.grammars import Grammar
from constrain.dsl.verbs.combinators import select
from constrain.errors import GrammarError, UsageError
from constrain.grammar import nodes, ranges


def any_char() -> Grammar:
    """Any one character."""
    return Grammar(nodes.ANY_CHAR)


def any_char_but(forbidden: Iterable[str]) -> Grammar:
    """Any one character that is not among these."""
    characters = check_list("forbidden", forbidden)
    for each in characters:
        if not isinstance(each, str) or len(each) != 1:
            raise GrammarError(f"any_char_but takes single characters, not {shown(each)}")
    return Grammar(nodes.Chars(ranges.complement(ranges.merged(_range(each, each) for each in characters))))


def char_range(low: str, high: str) -> Grammar:
    """One character from `low` to `high`."""
    return Grammar(nodes.Chars((_range(low, high),)))


def char_set(def_string: str) -> Grammar:
    """One character of a set such as `a-z_`. A backslash makes the next character plain."""
    if not isinstance(def_string, str) or not def_string:
        raise GrammarError(f"char_set takes a string of at least one character, not {shown(def_string)}")
    items = re.findall(r"\\(.)|(.)(?:-(.))?", def_string, re.DOTALL)
    spans = (_range(escaped or low, escaped or high or low) for escaped, low, high in items)
    return Grammar(nodes.Chars(ranges.merged(spans)))


def byte_range(low: bytes, high: bytes) -> Grammar:
    """One byte from `low` to `high`."""
    if not all(isinstance(end, bytes) and len(end) == 1 for end in (low, high)) or low > high:
        raise GrammarError(
            f"byte_range takes two single bytes in order, not {shown(low, 20)} and {shown(high, 20)}"
        )
    return Grammar(nodes.ByteRange(low[0], high[0]))


def prefix_tree(strings: Iterable[str], partial_matches: bool = False) -> Grammar:
    """One of the strings or, with `partial_matches`, the beginning of one."""
    options = check_list("strings", strings)
    if partial_matches:
        if not all(isinstance(option, str) for option in options):
            raise UsageError("with partial_matches, prefix_tree takes only strings")
        options = [option[:end] for option in options for end in range(len(option) + 1)]
    return select(options or [""])


def commit_point(value: object, hidden: bool = False) -> NoReturn:
    """Refused: every parse is kept open."""
    raise UsageError("commit_point is not supported: end the text with gen(stop=...) or gen(suffix=...)")


def _range(low: str, high: str) -> tuple[int, int]:
    if not all(isinstance(end, str) and len(end) == 1 for end in (low, high)) or low > high:
        raise GrammarError(
            f"a range takes two single characters in order, not {shown(low, 20)} and {shown(high, 20)}"
        )
    return ord(low), ord(high)
