"""Rewrites llguidance's additions to Lark as plain Lark, so that the lark library can load either.

An addition that stands for a value or an operator becomes a string literal that no grammar would hold, and
`Notes` says what each such literal means. `Notes` also keeps the places that lark's loader forgets.
"""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from constrain._limits import limits
from constrain.errors import GrammarError
from constrain.grammar.budget import Budget
from constrain.grammar.build import LARGEST_COUNT
from constrain.grammar.lark.parameters import ExpressionReader
from constrain.grammar.source import Source, brief
from constrain.grammar.tokens import TOKENS_FORM, read_tokens

AND, NOT = '"\0&"', '"\0~"'
UNBOUNDED = LARGEST_COUNT + 1

_STEPS_PER_USE = 5
_STRING = r'"(?:\\.|[^"\\\n])*+"i?'
_REGEX = r"/(?!/)(?:\\[\s\S]|[^/\\])*+/[imslux]*"
_NAME = r"[A-Za-z_]\w*(?:-\w+)*"
_TOKEN = re.compile(
    "|".join(
        f"(?P<{kind}>{form})"
        for kind, form in {
            "comment": r"(?://|#).*",
            "literal": f"{_STRING}|{_REGEX}",
            "head": rf"^[ \t]*[!?]*(?P<rule>{_NAME})[ \t]*\[(?P<options>(?:{_STRING}|{_REGEX}|[^]\"/])*+)\]"
            r"(?=[ \t]*(?:\.[ \t]*-?\d+[ \t]*)?:)",
            "parametric": rf"(?P<called>{_NAME})::(?!=)(?P<defined>_(?=[ \t]*:))?",
            "name": _NAME,
            "nested": r"%lark\s*\{",
            "condition": r"%if\b",
            "data": r"%(?:json|regex|llguidance)\b\s*",
            "directive": r"%\w+",
            "counts": r"\{ *(?=[\d,])(?P<low>\d*) *(?P<comma>,?) *(?P<high>\d*) *\}",
            "tilde": r"~[ \t]*(?P<least>[+-]?\d+)(?:[ \t]*\.\.[ \t]*(?P<most>[+-]?\d+))?",
            "tokens": TOKENS_FORM,
            "mark": r"[&~@()\[\]{}]|::=",
        }.items()
    ),
    re.ASCII | re.MULTILINE,
)
_OPTION = re.compile(rf"\s*(\w+)\s*(?:=\s*({_STRING}|{_REGEX}|[-+.\w]+)\s*)?(?:,|\Z)")
_LARK_DIRECTIVES = ("%ignore", "%import", "%override", "%extend", "%declare")
_GRAMMAR_OPTIONS = ("ignore_once", "allow_initial_skip")


class Place(NamedTuple):
    source: Source
    offset: int


class Insert(NamedTuple):
    """What a made-up literal stands for: `%json`, `%regex`, `%lark`, `%if`, `tokens` or a `parameter`."""

    kind: str
    value: Any


@dataclass
class Notes:
    """What was taken out of a grammar and the files that it imports."""

    extended: bool = False
    """Whether the grammar uses any of llguidance's additions."""

    inserts: dict[str, Insert] = field(default_factory=dict)
    rule_options: dict[str, dict[str, str | None]] = field(default_factory=dict)
    parametric: set[str] = field(default_factory=set)
    grammar_options: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    """Where each name and literal is defined, or else first used."""

    def error(self, reason: str, spelling: str, shift: int = 0) -> GrammarError:
        # Lark puts the name of their file before imported names.
        place = self.places.get(spelling) or self.places.get(spelling.rpartition("__")[2])
        return place.source.error(reason, place.offset + shift) if place else GrammarError(reason)


class Translation:
    """The plain Lark `text` of one source."""

    _DEFINES = re.compile(r"[ \t]*(?:\{[\w, ]*\}[ \t]*)?(?:\.[ \t]*-?\d+[ \t]*)?:")

    def __init__(self, source: Source, notes: Notes, imported: bool = False) -> None:
        self.source = source = source._replace(text=source.text.replace("\r\n", "\n"))
        self._notes = notes
        self._imported = imported
        self._depth = self._offset = 0
        self._definitions: list[str] = []
        self._uses: dict[str, list[str]] = {}
        self._current_uses: list[str] = []
        self._shifts = [(0, 0)]
        pieces = []
        length = 0
        while token := _TOKEN.search(source.text, self._offset):
            skipped, self._offset = source.text[self._offset : token.start()], token.end()
            plain = self._plain(token)
            notes.extended |= plain != token[0]
            pieces += [skipped, plain]
            length += len(skipped) + len(plain)
            self._shifts.append((length, self._offset))
        self.text = "".join([*pieces, source.text[self._offset :], *self._definitions])
        self._check_terminal_sizes()

    def original_offset(self, offset: int) -> int:
        plain, original = self._shifts[bisect_right(self._shifts, offset, key=lambda shift: shift[0]) - 1]
        return min(original + offset - plain, len(self.source.text))

    def _plain(self, token: re.Match[str]) -> str:
        text, start = token[0], token.start()
        match token.lastgroup:
            case "literal":
                return self._noted(text, start)
            case "name":
                return self._name(text.replace("-", "_"), token)
            case "head":
                self._current_uses = []
                return self._rule_head(token)
            case "data":
                return self._data(text.strip(), start)
            case "directive" if text not in _LARK_DIRECTIVES:
                raise self.source.error(f"{brief(text)} is not supported", start)
            case "directive":
                self._current_uses = []
            case "counts":
                high = token["high"] if token["comma"] else token["low"]
                return "~{}..{}".format(*self._counts(token["low"] or "0", high, start))
            case "tilde":
                self._counts(token["least"], token["most"] or token["least"], start)
            case "parametric":
                return self._parametric(token)
            case "condition":
                return " " + self._expression("%if", start)
            case "nested":
                return self._nested(start)
            case "tokens":
                try:
                    return self._insert(Insert("tokens", read_tokens(text)), start)
                except GrammarError as error:
                    raise self.source.error(str(error), start) from None
            case "mark":
                return self._mark(text, start)
        return text

    def _name(self, name: str, token: re.Match[str]) -> str:
        defines = bool(self._DEFINES.match(token.string, token.end()))
        if defines:
            self._current_uses = self._uses.setdefault(name, []) if name.isupper() else []
        elif name.isupper():
            self._current_uses.append(name)
        return self._noted(name, token.start(), defines)

    def _parametric(self, token: re.Match[str]) -> str:
        """The head of a parametric rule, or a use of one, which becomes a group of its value and its name."""
        name = self._noted(token["called"].replace("-", "_"), token.start(), bool(token["defined"]))
        if self._imported or not name.islower():
            raise self.source.error("only the rules of the main grammar can have a parameter", token.start())
        if not token["defined"]:
            return f"({self._expression('parameter', token.start())} {name})"
        self._current_uses = []
        self._notes.parametric.add(name)
        return name

    def _expression(self, kind: str, start: int) -> str:
        reader = ExpressionReader(self.source.text, self._offset)
        try:
            expression = reader.condition() if kind == "%if" else reader.value()
        except ValueError as error:
            raise self.source.error(str(error), reader.offset - 1) from None
        self._offset = reader.offset
        return self._insert(Insert(kind, expression), start)

    def _nested(self, start: int) -> str:
        """The grammar inside a `%lark`, with blanks in place of the text before it, so that places hold."""
        text, first, depth = self.source.text, self._offset, 1
        for token in _TOKEN.finditer(text, first):
            depth += token.lastgroup == "nested" or token[0] == "{"
            depth -= token[0] == "}"
            if not depth:
                self._offset = token.end()
                inner = re.sub(".", " ", text[:first]) + text[first : token.start()]
                return self._insert(Insert("%lark", self.source._replace(text=inner)), start) + " "
        raise self.source.error("this %lark is never closed", start)

    def _check_terminal_sizes(self) -> None:
        """Lark walks a terminal once for each way that it is used by others, which can be for ever."""
        budget = Budget("the terminals that use other terminals")
        sizes: dict[str, int] = {}
        with suppress(CycleError):  # lark reports it
            for name in TopologicalSorter(self._uses).static_order():
                sizes[name] = 1 + sum(sizes[used] for used in self._uses.get(name, ()))
                budget.spend(_STEPS_PER_USE * sizes[name])

    def _noted(self, spelling: str, offset: int, defines: bool = False) -> str:
        if defines or spelling not in self._notes.places:
            self._notes.places[spelling] = Place(self.source, offset)
        return spelling

    def _insert(self, insert: Insert, offset: int) -> str:
        spelling = f'"\0{len(self._notes.inserts)}"'
        self._notes.inserts[spelling] = insert
        return self._noted(spelling, offset)

    def _counts(self, low: str, high: str, offset: int) -> tuple[int, int]:
        if any(len(count) > 20 or not 0 <= int(count or 0) <= LARGEST_COUNT for count in (low, high)):
            raise self.source.error(f"a count must be from 0 to {LARGEST_COUNT:,}", offset)
        if high and int(high) < int(low):
            raise self.source.error("the counts run backwards", offset)
        return int(low), int(high or UNBOUNDED)

    def _mark(self, mark: str, offset: int) -> str:
        if mark == "::=":
            raise self.source.error("::= belongs to GBNF, which gbnf() reads", offset)
        if mark == "@":
            raise self.source.error("references to other grammars (@name) are not supported", offset)
        if mark in "&~":
            return " " + self._noted(AND if mark == "&" else NOT, offset) + " "
        self._depth += 1 if mark in "([{" else -1
        if self._depth > limits.nesting:
            raise limits.exceeded("nesting", f"the depth of the grammar at {self.source.place(offset)}")
        return mark

    def _data(self, directive: str, start: int) -> str:
        try:
            value, self._offset = json.JSONDecoder().raw_decode(self.source.text, self._offset)
        except json.JSONDecodeError as error:
            raise self.source.error(f"{directive} needs JSON: {error.msg}", error.pos) from None
        except ValueError:
            raise self.source.error(f"a number in this {directive} is too long", start) from None
        if directive != "%llguidance":
            return self._insert(Insert(directive, value), start) + " "
        if not isinstance(value, dict):
            raise self.source.error("%llguidance needs a JSON object", start)
        for name, setting in value.items():
            if name in _GRAMMAR_OPTIONS and not isinstance(setting, bool):
                raise self.source.error(f"the option {name} must be true or false", start)
            if name not in _GRAMMAR_OPTIONS and setting is not False:
                raise self.source.error(f"the option {brief(name)} is not supported", start)
        self._notes.grammar_options |= value
        return ""

    def _rule_head(self, token: re.Match[str]) -> str:
        name = self._noted(token["rule"].replace("-", "_"), token.start("rule"), defines=True)
        if self._imported or not name.islower():
            raise self.source.error(
                "only the rules of the main grammar can have options", token.start("rule")
            )
        options = self._notes.rule_options[name] = {}
        offset, end = token.span("options")
        while token.string[offset:end].strip():
            if not (option := _OPTION.match(token.string, offset, end)):
                raise self.source.error("expected an option such as capture or max_tokens=10", offset)
            key, value = option.groups()
            if key in options:
                raise self.source.error(f"the option {brief(key)} is given twice", option.start(1))
            if key in ("stop", "suffix") and value:
                value = self._terminal_for(value, option.start(2))
            options[key] = value
            offset = option.end()
        return token.string[token.start() : token.start("rule")] + name

    def _terminal_for(self, value: str, offset: int) -> str:
        """The name of a terminal that matches `value`, which is a literal or such a name already."""
        if value[0] not in '"/':
            return self._noted(value.replace("-", "_"), offset)
        name = f"OPTION__{len(self._definitions)}"
        self._definitions.append(f"\n{name}: {self._noted(value, offset)}")
        return self._noted(name, offset)
