"""Keeps data as text on its way through a chat template.

Where data spells a special token, the first character of the spelling is replaced by an escape. The template
then cannot take it for a marker, and the escapes in its output show which spellings are only text.
"""

import re
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from constrain.matching import Vocabulary

# Unicode sets these code points aside for programs. Data that holds the first is escaped like the rest.
_ESCAPE, _END = "\ufdd0", "\ufdd1"
# A template may write data as JSON in ASCII.
_ESCAPED = re.compile(rf"{_ESCAPE}([0-9]{{1,7}}){_END}|\\ufdd0([0-9]{{1,7}})\\ufdd1")

HOLE = _ESCAPE + _END
"""Stands for content that is yet to be written. No escaped data holds it."""

_spellings: WeakKeyDictionary[Vocabulary, re.Pattern[str]] = WeakKeyDictionary()


def special_spellings(vocabulary: Vocabulary) -> re.Pattern[str]:
    """A pattern for the spelling of any special token, the longest first."""
    if (pattern := _spellings.get(vocabulary)) is None:
        tokens = vocabulary.tokens
        texts = {tokens[token].decode(errors="ignore") for token in vocabulary.special_ids} - {""}
        ordered = sorted(texts, key=lambda text: (-len(text), text))
        pattern = _spellings[vocabulary] = re.compile("|".join(map(re.escape, ordered)) or "(?!)")
    return pattern


def end_spellings(vocabulary: Vocabulary) -> list[str]:
    """The spellings of the tokens that end a turn."""
    spellings = (vocabulary.tokens[token] for token in vocabulary.eos_ids if token < len(vocabulary.tokens))
    return [text for spelling in spellings if (text := spelling.decode(errors="ignore"))]


def escape(data: Any, vocabulary: Vocabulary) -> Any:
    """JSON data with every string in it escaped, keys too."""
    risky = re.compile(rf"{_ESCAPE}|\\ufdd0|{special_spellings(vocabulary).pattern}")

    def escaped(text: str) -> str:
        parts, start = [], 0
        # Spellings may overlap, so the search goes on from inside the last one.
        while match := risky.search(text, start):
            parts += [text[start : match.start()], f"{_ESCAPE}{ord(match[0][0])}{_END}"]
            start = match.start() + 1
        return "".join(parts) + text[start:]

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return escaped(value)
        if isinstance(value, dict):
            return {walk(key): walk(item) for key, item in value.items()}
        return [walk(item) for item in value] if isinstance(value, list | tuple) else value

    return walk(data)


def unescape(text: str) -> Iterator[tuple[str, bool]]:
    """The pieces of a template's output, each with whether it may hold special tokens."""
    start = 0
    for match in _ESCAPED.finditer(text):
        yield text[start : match.start()], True
        yield chr(min(int(match[1] or match[2]), 0x10FFFF)), False
        start = match.end()
    yield text[start:], True
