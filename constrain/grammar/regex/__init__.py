"""Regular expressions, read into regular trees of whole characters.

The trees hold only `Literal`, `Chars`, `Sequence`, `Choice`, `Repeat`, `Intersection` and `Difference`.
"""

import re
from functools import lru_cache

from constrain._arguments import shown
from constrain.errors import UsageError
from constrain.grammar.build import choice, parts_of, sequence
from constrain.grammar.depth import deeply
from constrain.grammar.nodes import ANY_TEXT, Node
from constrain.grammar.regex.lookarounds import without_lookarounds
from constrain.grammar.regex.parser import Parser
from constrain.grammar.regex.syntax import END, END_OF_LAST_LINE, START

__all__ = ["read_ecmascript", "read_regex"]

_KNOWN_FLAGS = int(re.ASCII | re.DOTALL | re.IGNORECASE | re.MULTILINE | re.UNICODE | re.VERBOSE)


def read_regex(pattern: str, *, flags: int = 0) -> Node:
    """The texts that `re.fullmatch(pattern, text, flags)` accepts."""
    if not isinstance(flags, int) or int(flags) & ~_KNOWN_FLAGS:
        raise UsageError(
            f"regex flags must be among re.A, re.I, re.M, re.S, re.U and re.X, not {shown(flags)}"
        )
    return _read(_checked(pattern), int(flags), False)


def read_ecmascript(pattern: str) -> Node:
    """The texts in which an ECMAScript search finds `pattern`, as in JSON Schema."""
    return _read(_checked(pattern), 0, True)


def _checked(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise UsageError(f"a regex must be a string, not {type(pattern).__name__}")
    return pattern


@lru_cache(maxsize=1024)
def _read(pattern: str, flags: int, search: bool) -> Node:
    return deeply(lambda: _tree(Parser(pattern, flags, ecmascript=search), search), "the regex")


def _tree(parser: Parser, search: bool) -> Node:
    """Anchors at the two ends, which are all that most patterns have, just take the place of free text."""
    alternatives = parser.alternatives()
    assertions = parser.assertions
    if not assertions:
        return sequence([ANY_TEXT, choice(alternatives), ANY_TEXT]) if search else choice(alternatives)
    free = [ANY_TEXT] if search else []
    trimmed = []
    for alternative in alternatives:
        parts = parts_of(alternative)
        starts = bool(parts) and parts[0] is START
        ends = bool(parts) and parts[-1] in (END, END_OF_LAST_LINE)
        assertions -= starts + ends
        middle = parts[starts : len(parts) - ends]
        trimmed.append(sequence([*([] if starts else free), *middle, *([] if ends else free)]))
    return without_lookarounds(choice(trimmed)) if assertions else choice(trimmed)
