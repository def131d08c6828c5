"""Parses a regex, in Python's dialect or ECMAScript's, into a tree that may still hold lookarounds."""

import re
from dataclasses import dataclass, field

from constrain._limits import limits
from constrain.grammar.build import LARGEST_COUNT, as_ranges, chars, choice, literal, repeat, sequence
from constrain.grammar.nodes import ANY_CHAR, EMPTY, Node, Repeat
from constrain.grammar.ranges import complement, of_text
from constrain.grammar.regex import syntax
from constrain.grammar.regex.characters import (
    ASCII,
    DOTALL,
    IGNORECASE,
    MULTILINE,
    VERBOSE,
    CharacterReader,
)
from constrain.grammar.regex.syntax import Lazy, Look
from constrain.grammar.regex.unicode import ECMASCRIPT_LINE_ENDS

_UNGREEDY = 1 << 20
FLAG_LETTERS = {
    "i": IGNORECASE,
    "m": MULTILINE,
    "s": DOTALL,
    "x": VERBOSE,
    "a": ASCII,
    "u": 0,
    "U": _UNGREEDY,
}

_PLAIN_TEXT = re.compile(r"(?:[^\\\[()|.^$*+?{]|\\[^0-9A-Za-z])+")
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)
_VERBOSE_FILLER = re.compile(r"(?:[ \t-\r]|#[^\n]*)+")
_COUNTS = re.compile(r"\{(?!\})([0-9]*)(,?)([0-9]*)\}")
_COMMENT = re.compile(r"\?#[^)]*\)")
_LOOK = re.compile(r"\?(<?)([=!])")
_GROUP_NAME = re.compile(r"\?P?<(?!\d)[\w$]+>")
_FLAGS = re.compile(r"\?(?!\))([imsxauU]*)(?:-([imsxuU]+))?([:)])")
_BACKREFERENCE = re.compile(r"\\(?![0-3][0-7]{2})[1-9]|\\k[<{']")
_WORD_EDGE = re.compile(r"\\(?:B|b(?:\{(?:start|end)\})?)")
_WORD_EDGES = {
    r"\b": [(False, True), (True, False)],
    r"\B": [(True, True), (False, False)],
    r"\b{start}": [(False, True)],
    r"\b{end}": [(True, False)],
}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_REFUSED_GROUPS = {
    "?P=": "backreferences cannot be enforced",
    "?(": "conditional groups cannot be enforced",
    "?>": "atomic groups cannot be enforced",
}
_PYTHON_DOT = chars(complement(of_text("\n")))
_ECMASCRIPT_DOT = chars(complement(ECMASCRIPT_LINE_ENDS))
# Before Python 3.14, \B does not match in an empty text.
_IN_SOME_TEXT = (
    EMPTY if re.match(r"\B", "") else choice([Look(ANY_CHAR, False, False), Look(ANY_CHAR, True, False)])
)


@dataclass(slots=True)
class _Group:
    """A group that is still open."""

    offset: int
    outer_flags: int
    look: tuple[bool, bool] | None = None
    alternatives: list[Node] = field(default_factory=list)
    parts: list[Node] = field(default_factory=list)


class Parser(CharacterReader):
    """Reads one pattern, without recursion. Lazy repeats come out as `Lazy` only if `keep_lazy`."""

    def __init__(self, pattern: str, flags: int = 0, *, ecmascript: bool = False, keep_lazy: bool = False):
        super().__init__(pattern, flags, ecmascript)
        self.assertions = 0
        self._keep_lazy = keep_lazy
        self._groups = [_Group(0, flags)]
        self._repeatable = False

    def alternatives(self) -> list[Node]:
        """The alternatives at the top of the pattern."""
        while self.offset < len(self.pattern):
            if not (self.flags & VERBOSE and self.take(_VERBOSE_FILLER)):
                self._step(self.pattern[self.offset])
        group = self._groups.pop()
        if self._groups:
            raise self.error("this ( is never closed", group.offset)
        return [*group.alternatives, sequence(group.parts)]

    def _step(self, char: str) -> None:
        if char == "[":
            self._add(chars(self.bracketed()))
        elif char in "*+?":
            self.offset += 1
            self._quantify(*_QUANTIFIERS[char], self.offset - 1)
        elif char == "{" and (counts := self.take(_COUNTS)):
            self._quantify(*self._bounds(counts), counts.start())
        elif char == "(":
            self._open()
        elif char == ")":
            self._close()
        elif char in "|.^$":
            self.offset += 1
            self._punctuation(char)
        elif not self.flags & (IGNORECASE | VERBOSE) and (found := self.take(_PLAIN_TEXT)):
            self._plain_text(_ESCAPED.sub(lambda escape: escape[1], found[0]))
        elif char == "\\":
            self._backslash()
        else:
            self.offset += 1
            self._add(chars(self.cased(((ord(char), ord(char)),))))

    def _add(self, node: Node) -> None:
        self._groups[-1].parts.append(node)
        self._repeatable = True

    def _add_assertion(self, node: Node) -> None:
        self._groups[-1].parts.append(node)
        self._repeatable = False
        self.assertions += 1

    def _plain_text(self, text: str) -> None:
        # A quantifier takes the last character alone, even across a comment.
        if self.pattern.startswith(("*", "+", "?", "{", "(?#"), self.offset):
            self._add(literal(text[:-1]))
            text = text[-1]
        self._add(literal(text))

    def _punctuation(self, char: str) -> None:
        dot = _ECMASCRIPT_DOT if self.ecmascript else _PYTHON_DOT
        if char == "|":
            group = self._groups[-1]
            group.alternatives.append(sequence(group.parts))
            group.parts = []
            self._repeatable = False
        elif char == ".":
            self._add(ANY_CHAR if self.flags & DOTALL else dot)
        elif self.flags & MULTILINE:
            self._add_assertion(Look(dot, ahead=char == "$", negated=True))
        elif char == "^":
            self._add_assertion(syntax.START)
        else:
            self._add_assertion(syntax.END if self.ecmascript else syntax.END_OF_LAST_LINE)

    def _backslash(self) -> None:
        if _BACKREFERENCE.match(self.pattern, self.offset):
            raise self.error("backreferences cannot be enforced", self.offset)
        if self.skip(r"\A"):
            self._add_assertion(syntax.START)
        elif self.skip(r"\Z") or self.skip(r"\z"):
            self._add_assertion(syntax.END)
        elif found := self.take(_WORD_EDGE):
            edge = syntax.word_edge(self.shorthand("w"), *_WORD_EDGES[found[0]])
            needs_text = found[0] == r"\B" and not self.ecmascript
            self._add_assertion(sequence([edge, _IN_SOME_TEXT]) if needs_text else edge)
        else:
            meaning = self.escape()
            self._add(chars(self.cased(((meaning, meaning),)) if isinstance(meaning, int) else meaning))

    def _bounds(self, counts: re.Match[str]) -> tuple[int, int | None]:
        first, comma, second = counts.groups()
        if any(len(count) > 20 or int(count or 0) > LARGEST_COUNT for count in (first, second)):
            raise self.error(f"a count cannot exceed {LARGEST_COUNT:,}", counts.start())
        low = int(first or 0)
        high = low if not comma else int(second) if second else None
        if high is not None and high < low:
            raise self.error("the counts run backwards", counts.start())
        return low, high

    def _quantify(self, low: int, high: int | None, start: int) -> None:
        if not self._repeatable:
            raise self.error("nothing to repeat", start)
        parts = self._groups[-1].parts
        body = parts.pop()
        if self.skip("+"):
            node = self._possessive(body, low, high, start)
        else:
            node = repeat(body, low, high)
            lazy = self.skip("?") != bool(self.flags & _UNGREEDY)
            if lazy and self._keep_lazy and low != high and isinstance(node, Repeat):
                node = Lazy(body, low, high)
        parts.append(node)
        self._repeatable = False

    def _possessive(self, body: Node, low: int, high: int | None, start: int) -> Node:
        if as_ranges(body) is None:
            raise self.error("a possessive repeat of more than one character cannot be enforced", start)
        self.assertions += 1
        exhausted = sequence([repeat(body, low, high), Look(body, ahead=True, negated=True)])
        return exhausted if high is None else choice([repeat(body, high, high), exhausted])

    def _open(self) -> None:
        group = _Group(self.offset, self.flags)
        self.offset += 1
        if self.pattern.startswith("?", self.offset) and not self.skip("?:"):
            if self.take(_COMMENT):
                return
            if found := self.take(_LOOK):
                group.look = (not found[1], found[2] == "!")
            elif found := self.take(_FLAGS):
                self._set_flags(found[1], found[2] or "")
                if found[3] == ")":
                    self._repeatable = False
                    return
            elif not self.take(_GROUP_NAME):
                reasons = (reason for opener, reason in _REFUSED_GROUPS.items() if self.skip(opener))
                raise self.error(next(reasons, "unknown kind of group or flag"), group.offset)
        if len(self._groups) > limits.nesting:
            raise limits.exceeded("nesting", f"the depth of the regex at column {group.offset + 1}")
        self._groups.append(group)
        self._repeatable = False

    def _set_flags(self, on: str, off: str) -> None:
        for letter in on:
            self.flags = self.flags & ~ASCII if letter == "u" else self.flags | FLAG_LETTERS[letter]
        for letter in off:
            self.flags = self.flags | ASCII if letter == "u" else self.flags & ~FLAG_LETTERS[letter]

    def _close(self) -> None:
        if len(self._groups) == 1:
            raise self.error("this ) closes nothing", self.offset)
        self.offset += 1
        group = self._groups.pop()
        self.flags = group.outer_flags
        node = sequence(group.parts)
        if group.alternatives:
            node = choice([*group.alternatives, node])
        if group.look:
            node = Look(node, *group.look)
            self.assertions += 1
        self._add(node)
