"""Strings, null, true and false as JSON spells them.

Wherever a string is compared or matched, each character has the one spelling that `json.dumps` gives it
without `ensure_ascii`. That is a prefix code, so respelling commutes with intersection and difference, and no
escape can slip a key past the check for its name.
"""

import json
from functools import lru_cache
from json.encoder import encode_basestring

from constrain.grammar.nodes import (
    Chars,
    Choice,
    Difference,
    Escapes,
    Intersection,
    Length,
    Literal,
    Node,
    Options,
    Repeat,
    Sequence,
    Terminal,
)
from constrain.grammar.ranges import Ranges, of_text
from constrain.schema.sets.strings import StringShape

QUOTE = Literal(b'"')

_ESCAPES = {code: encode_basestring(chr(code))[1:-1].encode() for code in (*range(0x20), *b'"\\')}
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))


@lru_cache(maxsize=8)
def constants(options: frozenset[bool | None]) -> Node:
    return Options(tuple(sorted(json.dumps(option).encode() for option in options)))


def spelled_with_quote(text: str) -> bytes:
    """The spelling of `text`, with its closing quote but not its opening one."""
    return encode_basestring(text)[1:].encode()


def one_spelling(shape: StringShape) -> Node:
    """The strings of `shape` with their closing quote, one spelling each."""
    if shape.options is not None:
        return Options(tuple(sorted(map(spelled_with_quote, shape.options))))
    return _language_with_quote(shape.language())


def string_body(shape: StringShape) -> Node:
    """The terminal after a string's opening quote. Where only the length counts, any escape does."""
    if shape.options is not None:
        return one_spelling(shape)
    if shape.patterns or shape.avoided:
        return _terminal(one_spelling(shape))
    return _free_text(shape.low, shape.high)


_terminal = lru_cache(maxsize=1024)(Terminal)


@lru_cache(maxsize=1024)
def _free_text(low: int, high: int | None) -> Node:
    return Terminal(Sequence((Repeat(_ANY_SPELLING, low, high), QUOTE)))


@lru_cache(maxsize=1024)
def _language_with_quote(language: Node) -> Node:
    return Sequence((_respell(language, {}), QUOTE))


def _respell(node: Node, done: dict[Node, Node]) -> Node:
    if isinstance(node, Chars):
        return _characters(node.ranges)
    if isinstance(node, Literal):
        return _text(node.data.decode())
    if isinstance(node, Options):
        texts = {option: _text(option.decode()) for option in node.options}
        plain = Options(tuple(option for option, text in texts.items() if isinstance(text, Literal)))
        return Choice((plain, *(text for text in texts.values() if not isinstance(text, Literal))))
    if node not in done:
        if isinstance(node, Repeat):
            done[node] = Repeat(_respell(node.body, done), node.low, node.high)
        elif isinstance(node, Length):
            done[node] = Length(
                _respell(node.body, done), node.low, node.high, _respell(node.character, done)
            )
        elif isinstance(node, Difference):
            done[node] = Difference(_respell(node.base, done), _respell(node.excluded, done))
        else:
            assert isinstance(node, Sequence | Choice | Intersection)
            parts = [
                _respell(part, done)
                for part in (node.alternatives if isinstance(node, Choice) else node.parts)
            ]
            done[node] = type(node)(tuple(parts))
    return done[node]


def _text(text: str) -> Node:
    if spelled_with_quote(text)[:-1] == text.encode():
        return Literal(text.encode())
    return Sequence(tuple(_characters(of_text(character)) for character in text))


@lru_cache(maxsize=1024)
def _characters(ranges: Ranges) -> Node:
    plain = tuple(
        (max(low, first), min(high, last))
        for low, high in ranges
        for first, last in _UNESCAPED
        if low <= last and first <= high
    )
    codes = {code for low, high in ranges if low < 128 for code in range(low, min(high, 127) + 1)}
    escapes = tuple(escape for code, escape in _ESCAPES.items() if code in codes)
    return Choice((Chars(plain), Escapes(escapes))) if escapes else Chars(plain)


def _any_spelling() -> Node:
    """One character, raw or escaped. Surrogates come only in pairs, so the text is always Unicode."""

    def one_of(characters: str) -> Node:
        return Chars(of_text(characters))

    digit, d = one_of("0123456789abcdefABCDEF"), one_of("dD")
    plain = Choice((Sequence((one_of("0123456789abcefABCEF"), digit)), Sequence((d, one_of("01234567")))))
    pair = Sequence((d, one_of("89abAB"), digit, digit, Literal(b"\\u"), d, one_of("cdefCDEF")))
    escape = Choice((one_of('"\\/bfnrt'), Sequence((Literal(b"u"), Choice((plain, pair)), digit, digit))))
    return Choice((Chars(_UNESCAPED), Sequence((Literal(b"\\"), escape))))


_ANY_SPELLING = _any_spelling()
