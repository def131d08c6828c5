"""The punctuation of JSON under one whitespace setting.

Whitespace is the front of the terminal that follows it. As a terminal of its own it could end inside every
token that starts with a space, which is nearly half of a vocabulary.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from constrain._arguments import shown
from constrain.errors import UsageError
from constrain.grammar import automata
from constrain.grammar.build import sequence
from constrain.grammar.nodes import EMPTY, Chars, Intersection, Literal, Node, Repeat, Terminal
from constrain.grammar.regex import read_regex

# Enough for a line break and fifteen levels of indentation. Without a bound, a model can loop.
LONGEST_WHITESPACE = 64

_BLANK = Chars(((0x09, 0x0A), (0x0D, 0x0D), (0x20, 0x20)))


@dataclass(frozen=True, eq=False, slots=True)
class Openers:
    """The terminals that a value can start with."""

    space: Node
    quote: Node
    brace: Node
    bracket: Node


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    inner: Openers
    comma: Node
    colon: Node
    closing_brace: Node
    closing_bracket: Node
    ordered: bool
    plain_numbers: bool
    fixed_separators: tuple[str, str]
    """The comma and the colon inside values that must have one spelling."""
    is_fixed: bool
    """Whether those are the only ones anyway, and keys keep their order."""


@lru_cache(maxsize=2048)
def with_space(space: Node, body: Node) -> Node:
    return Terminal(sequence((space, body)))


def _openers(space: Node) -> Openers:
    return Openers(space, *(with_space(space, Literal(mark)) for mark in (b'"', b"{", b"[")))


OUTERMOST = _openers(EMPTY)


def choose_layout(
    flexible: object, pattern: object, separators: object, key_order: object, numbers: object
) -> Layout:
    """Check the arguments of `compile_schema` that say how JSON is written."""
    if not isinstance(key_order, str) or key_order not in ("declared", "any"):
        raise UsageError(f"key_order must be 'declared' or 'any', not {shown(key_order)}")
    if not isinstance(numbers, str) or numbers not in ("plain", "any"):
        raise UsageError(f"numbers must be 'plain' or 'any', not {shown(numbers)}")
    if not isinstance(flexible, bool):
        raise UsageError(f"whitespace_flexible must be True or False, not {shown(flexible)}")
    if pattern is not None and not isinstance(pattern, str):
        raise UsageError(f"whitespace_pattern must be a regex, not {type(pattern).__name__}")
    if separators is None:
        separators = (",", ":") if flexible or pattern is not None else (", ", ": ")
    elif not _are_separators(separators):
        raise UsageError(
            f"separators must be a comma and a colon, with only whitespace around: not {shown(separators)}"
        )
    assert isinstance(separators, list | tuple)
    return _layout(
        flexible, pattern, separators[0], separators[1], key_order == "declared", numbers == "plain"
    )


def _are_separators(separators: object) -> bool:
    return (
        isinstance(separators, list | tuple)
        and len(separators) == 2
        and all(
            isinstance(text, str) and re.fullmatch(f"[ \t\r\n]*{mark}[ \t\r\n]*", text)
            for text, mark in zip(separators, ",:", strict=True)
        )
    )


@lru_cache(maxsize=64)
def _layout(
    flexible: bool, pattern: str | None, comma: str, colon: str, ordered: bool, plain_numbers: bool
) -> Layout:
    space: Node = Repeat(_BLANK, 0, LONGEST_WHITESPACE) if flexible else EMPTY
    if pattern:
        blanks = Intersection((read_regex(pattern), Repeat(_BLANK, 1)))
        if automata.is_empty(blanks):
            raise UsageError(
                f"whitespace_pattern {shown(pattern)} matches no run of spaces, tabs and line breaks"
            )
        space = Repeat(blanks, 0, 1)
    elif pattern is not None:
        space = EMPTY
    marks = [with_space(space, Literal(mark.encode())) for mark in (comma, colon, "}", "]")]
    fixed = (", ", ": ") if (comma, colon) == (",", ":") and automata.matches(space, b" ") else (comma, colon)
    is_fixed = ordered and space is EMPTY
    return Layout(
        _openers(space), marks[0], marks[1], marks[2], marks[3], ordered, plain_numbers, fixed, is_fixed
    )
