"""Parses llama.cpp's GBNF into rules over single characters."""

import re

from constrain._limits import limits
from constrain.errors import GrammarError
from constrain.grammar.build import LARGEST_COUNT, chars, choice, literal, repeat, sequence
from constrain.grammar.nodes import ANY_CHAR, Node, Rule
from constrain.grammar.ranges import LAST_CODE_POINT, complement, merged
from constrain.grammar.source import Source, brief
from constrain.grammar.tokens import TOKENS_FORM, read_tokens

_FILLER = re.compile(r"(?:\s+|#[^\r\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_HEAD = re.compile(r"([A-Za-z0-9_-]+)[ \t]*::=")
_COUNTS = re.compile(r"\{\s*([0-9]*)\s*(?:(,)\s*([0-9]*)\s*)?\}")
_TOKENS = re.compile(TOKENS_FORM)
_PLAIN_TEXT = re.compile(r'[^"\\]+')
_HEX_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Parser:
    """A rule runs until the next `name ::=`, so a line break may stand wherever a space may."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._text = source.text
        self._offset = 0
        self._rules: dict[str, Rule] = {}
        self._first_use: dict[str, int] = {}

    def rules(self) -> dict[str, Rule]:
        while self._peek():
            start = self._offset
            if not (head := self._take(_HEAD)):
                raise self._source.error(f"{self._source.unexpected(start)}; a rule is name ::= ...", start)
            rule = self._rule(head[1], start)
            if rule.body is not None:
                raise self._source.error(f"{brief(rule.name)} is defined twice", start)
            rule.body = self._alternatives(0)
        for name, rule in self._rules.items():
            if rule.body is None:
                raise self._source.error(f"{brief(name)} is not defined", self._first_use[name])
        return self._rules

    def _take(self, form: re.Pattern[str]) -> re.Match[str] | None:
        if found := form.match(self._text, self._offset):
            self._offset = found.end()
        return found

    def _peek(self) -> str:
        """The next character that is not filler."""
        self._take(_FILLER)
        return self._text[self._offset : self._offset + 1]

    def _rule(self, name: str, offset: int) -> Rule:
        self._first_use.setdefault(name, offset)
        return self._rules.setdefault(name, Rule(name))

    def _alternatives(self, depth: int) -> Node:
        alternatives: list[list[Node]] = [[]]
        while (char := self._peek()) not in ("", ")") and not _HEAD.match(self._text, self._offset):
            parts = alternatives[-1]
            if char == "|":
                self._offset += 1
                alternatives.append([])
            elif char not in "*+?{":
                parts.append(self._atom(char, depth))
            elif parts:
                parts[-1] = repeat(parts[-1], *self._counts(char))
            else:
                raise self._source.error("nothing to repeat", self._offset)
        return choice(map(sequence, alternatives))

    def _counts(self, char: str) -> tuple[int, int | None]:
        start = self._offset
        if char in _QUANTIFIERS:
            self._offset += 1
            return _QUANTIFIERS[char]
        if not (counts := self._take(_COUNTS)) or not (counts[1] or counts[3]):
            raise self._source.error("expected counts such as {2}, {2,} or {2,5}", start)
        low, high = counts[1] or "0", counts[3] if counts[2] else counts[1]
        if any(len(count) > 20 or int(count or 0) > LARGEST_COUNT for count in (low, high)):
            raise self._source.error(f"a count cannot exceed {LARGEST_COUNT:,}", start)
        if high and int(high) < int(low):
            raise self._source.error("the counts run backwards", start)
        return int(low), int(high) if high else None

    def _atom(self, char: str, depth: int) -> Node:
        start = self._offset
        if name := self._take(_NAME):
            return self._rule(name[0], start)
        if tokens := self._take(_TOKENS):
            try:
                return read_tokens(tokens[0])
            except GrammarError as error:
                raise self._source.error(str(error), start) from None
        self._offset += 1
        match char:
            case '"':
                return self._string(start)
            case "[":
                return self._class(start)
            case ".":
                return ANY_CHAR
            case "(":
                return self._group(start, depth + 1)
        raise self._source.error(self._source.unexpected(start), start)

    def _group(self, start: int, depth: int) -> Node:
        if depth > limits.nesting:
            raise limits.exceeded("nesting", f"the depth of the grammar at {self._source.place(start)}")
        node = self._alternatives(depth)
        if not self._skip(")"):
            raise self._source.error("this ( is never closed", start)
        return node

    def _skip(self, text: str) -> bool:
        if found := self._text.startswith(text, self._offset):
            self._offset += len(text)
        return found

    def _string(self, start: int) -> Node:
        pieces = []
        while not self._skip('"'):
            plain = self._take(_PLAIN_TEXT)
            pieces.append(plain[0] if plain else self._char(start))
        return literal("".join(pieces))

    def _class(self, start: int) -> Node:
        negated = self._skip("^")
        ranges = []
        while not self._skip("]"):
            place = self._offset
            low = high = self._char(start)
            if not self._text.startswith("-]", self._offset) and self._skip("-"):
                high = self._char(start)
            if high < low:
                raise self._source.error("this range runs backwards", place)
            ranges.append((ord(low), ord(high)))
        return chars(complement(merged(ranges)) if negated else merged(ranges))

    def _char(self, opener: int) -> str:
        """One character of the string or class that begins at `opener`."""
        start = self._offset
        if found := self._take(_HEX_ESCAPE):
            if (code := int(found[found.lastindex or 0], 16)) > LAST_CODE_POINT:
                raise self._source.error("this code point is past U+10FFFF", start)
            return chr(code)
        escaped = self._skip("\\")
        char = self._text[self._offset : self._offset + 1]
        self._offset += 1
        if not char:
            raise self._source.error(f"this {self._text[opener]} is never closed", opener)
        if escaped and char.isalnum() and char not in _CONTROLS:
            raise self._source.error(f"unknown or incomplete escape \\{char}", start)
        return _CONTROLS.get(char, char) if escaped else char
