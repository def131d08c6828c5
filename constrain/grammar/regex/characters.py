"""Reads the parts of a regex that stand for one character: escapes and bracketed classes."""

import re
import unicodedata

from constrain._limits import limits
from constrain.grammar.ranges import LAST_CODE_POINT, Ranges, complement, merged, overlap, without
from constrain.grammar.regex import unicode
from constrain.grammar.regex.syntax import RegexError

# Plain integers: arithmetic on `re.RegexFlag` is slow.
IGNORECASE, MULTILINE, DOTALL, VERBOSE, ASCII = map(int, (re.I, re.M, re.S, re.X, re.A))
# `\w` and `\s` are those of Rust's `regex` crate, as in llguidance.
RUST_CLASSES = 1 << 21

_CONTROLS = {"f": 12, "n": 10, "r": 13, "t": 9, "v": 11, "b": 8}
_HEX_ESCAPE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|[xuU]\{([0-9a-fA-F]+)\}")
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_OCTAL = re.compile(r"[0-3][0-7]{2}|[0-7]{1,2}")
_PROPERTY = re.compile(r"\{(\^?)([^}]*)\}|()([CLMNPSZ])")
_CHARACTER_NAME = re.compile(r"\{([^}]*)\}")
_CONTROL_LETTER = re.compile(r"[A-Za-z]")
_POSIX_CLASS = re.compile(rf"\[:(\^?)({'|'.join(unicode.POSIX_CLASSES)}):\]")
# Python reads `&&` and `--` as plain characters, so they are operators only before what must be a set.
_SET_OPERATOR = re.compile(r"(&&|--)(?=\[[^\]]{1,9999}\][^\]]{0,9999}\]|\\[pPdDsSwW])")
_SIMPLE_CLASS = re.compile(r"(?:[^\\\[\]&-](?:-[^\\\[\]&-])?)+\]")
_SIMPLE_MEMBER = re.compile(r"(.)(?:-(.))?", re.DOTALL)


class CharacterReader:
    """A cursor in a pattern. `flags` holds the ones in force at the cursor."""

    def __init__(self, pattern: str, flags: int, ecmascript: bool) -> None:
        self.pattern = pattern
        self.flags = flags
        self.ecmascript = ecmascript
        self.offset = 0

    def error(self, reason: str, offset: int) -> RegexError:
        return RegexError.at(reason, self.pattern, offset)

    def take(self, form: re.Pattern[str]) -> re.Match[str] | None:
        if found := form.match(self.pattern, self.offset):
            self.offset = found.end()
        return found

    def skip(self, text: str) -> bool:
        if found := self.pattern.startswith(text, self.offset):
            self.offset += len(text)
        return found

    def cased(self, ranges: Ranges) -> Ranges:
        if self.flags & IGNORECASE:
            return unicode.with_other_cases(ranges, bool(self.flags & ASCII))
        return ranges

    def shorthand(self, letter: str) -> Ranges:
        if self.ecmascript:
            return unicode.ECMASCRIPT_SHORTHANDS[letter]
        if self.flags & ASCII:
            return unicode.ASCII_SHORTHANDS[letter]
        return (unicode.rust_shorthand if self.flags & RUST_CLASSES else unicode.unicode_shorthand)(letter)

    def escape(self) -> int | Ranges:
        """The code point or the set that the backslash at the cursor begins."""
        start = self.offset
        letter = self.pattern[start + 1 : start + 2]
        if not letter:
            raise self.error("the pattern ends in a backslash", start)
        self.offset += 1
        if letter in "xuU01234567" and (code := self._numeric_escape(start)) is not None:
            return code
        self.offset += 1
        if not (letter.isascii() and letter.isalnum()):
            return ord(letter)
        if letter in "dswDSW":
            ranges = self.shorthand(letter.lower())
            return ranges if letter.islower() else complement(ranges)
        if letter in _CONTROLS:
            return _CONTROLS[letter]
        if letter in "pP" and (found := self.take(_PROPERTY)):
            return self._property(found[2] or found[4] or "", (letter == "P") != bool(found[1]), start)
        return (
            self._ecmascript_escape(letter, start) if self.ecmascript else self._python_escape(letter, start)
        )

    def _numeric_escape(self, start: int) -> int | None:
        if found := self.take(_OCTAL):
            return int(found[0], 8)
        if not (found := self.take(_HEX_ESCAPE)):
            return None
        code = int(found[found.lastindex or 0], 16)
        if code > LAST_CODE_POINT:
            raise self.error("this code point is past U+10FFFF", start)
        if self.ecmascript and found[2] and 0xD800 <= code < 0xDC00 and (low := self.take(_LOW_SURROGATE)):
            return 0x10000 + (code - 0xD800 << 10) + int(low[1], 16) - 0xDC00
        return code

    def _property(self, name: str, negated: bool, start: int) -> Ranges:
        ranges = unicode.unicode_property(name.replace("!=", "="))
        if ranges is None:
            raise self.error(f"unknown Unicode property {name[:40]!r}", start)
        ranges = self.cased(ranges)
        return complement(ranges) if negated != ("!=" in name) else ranges

    def _python_escape(self, letter: str, start: int) -> int:
        if letter == "a":
            return 7
        if letter == "N" and (found := self.take(_CHARACTER_NAME)):
            try:
                return ord(unicodedata.lookup(found[1]))
            except (KeyError, TypeError, UnicodeError):
                raise self.error(f"unknown character name {found[1][:40]!r}", start) from None
        raise self.error(f"{'incomplete' if letter in 'xuUNpP' else 'unknown'} escape \\{letter}", start)

    def _ecmascript_escape(self, letter: str, start: int) -> int:
        if letter != "c":
            return ord(letter)
        if found := self.take(_CONTROL_LETTER):
            return ord(found[0]) % 32
        raise self.error("\\c needs a letter", start)

    def bracketed(self, depth: int = 0) -> Ranges:
        """The class whose `[` is at the cursor."""
        start = self.offset
        if depth > limits.nesting:
            raise limits.exceeded("nesting", f"the depth of the regex at column {start + 1}")
        self.offset += 1
        negated = self.skip("^")
        ranges = self._simple_members() or self._members(start)
        while not self.skip("]"):
            operator = self.take(_SET_OPERATOR)
            if not operator:
                raise self.error("expected ] after a set operation", self.offset)
            operand = self.bracketed(depth + 1) if self._at_nested_class() else self._members(start)
            ranges = overlap(ranges, operand) if operator[1] == "&&" else without(ranges, operand)
        return complement(ranges) if negated else ranges

    def _at_nested_class(self) -> bool:
        return self.pattern[self.offset] == "[" and not _POSIX_CLASS.match(self.pattern, self.offset)

    def _simple_members(self) -> Ranges:
        """A shortcut for classes such as `[a-z0-9_]`. It gives nothing for all others."""
        if not (found := _SIMPLE_CLASS.match(self.pattern, self.offset)):
            return ()
        ranges = [(ord(low), ord(high or low)) for low, high in _SIMPLE_MEMBER.findall(found[0][:-1])]
        if any(low > high for low, high in ranges):
            return ()
        self.offset = found.end() - 1
        return self.cased(merged(ranges))

    def _members(self, start: int) -> Ranges:
        """The union of the members up to the closing bracket or a set operator."""
        first = self.offset
        spelled: list[tuple[int, int]] = []
        named: list[tuple[int, int]] = []
        while not self._at_end_of_members(first):
            place = self.offset
            low = self._member(start)
            if self._at_range_dash(first):
                self.offset += 1
                high = self._member(start)
                if isinstance(low, int) and isinstance(high, int):
                    if low > high:
                        raise self.error("this range runs backwards", place)
                    spelled.append((low, high))
                    continue
                if not self.ecmascript:
                    raise self.error("a range needs a single character at each end", place)
                members = [low, ord("-"), high]
            else:
                members = [low]
            for member in members:
                if isinstance(member, int):
                    spelled.append((member, member))
                else:
                    named += member
        return merged([*self.cased(merged(spelled)), *named])

    def _at_end_of_members(self, first: int) -> bool:
        if self.ecmascript:
            return self.pattern.startswith("]", self.offset)
        return self.offset > first and (
            self.pattern.startswith("]", self.offset) or bool(_SET_OPERATOR.match(self.pattern, self.offset))
        )

    def _at_range_dash(self, first: int) -> bool:
        ahead = self.pattern[self.offset : self.offset + 2]
        return ahead[:1] == "-" and ahead != "-]" and not self._at_end_of_members(first)

    def _member(self, start: int) -> int | Ranges:
        char = self.pattern[self.offset : self.offset + 1]
        if not char:
            raise self.error("this [ is never closed", start)
        if char == "\\":
            return self.escape()
        if char == "[" and not self.ecmascript and (found := self.take(_POSIX_CLASS)):
            ranges = self.cased(unicode.POSIX_CLASSES[found[2]])
            return complement(ranges) if found[1] else ranges
        self.offset += 1
        return ord(char)
