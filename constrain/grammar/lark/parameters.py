"""llguidance's parametric rules, as in `list::_ : "a" list::set_bit(0) %if bit_clear(0)`.

A parameter is 64 bits. Its expressions are read here into functions of the rule's own parameter.
"""

import operator
import re
from collections.abc import Callable
from typing import Any

Expression = Callable[[int], int]

_WORD = re.compile(r"\s*(0x[0-9a-fA-F]{1,16}\b|[0-9]{1,20}\b|\w+|\S|\Z)")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _field(value: int, bits: range) -> int:
    return value >> bits.start & (1 << len(bits)) - 1


def _is_full(value: int, bits: range) -> bool:
    return _field(value, bits).bit_count() == len(bits)


def _comparing(name: str, measure: Callable[[int], int]) -> Callable[[int, range, int], int]:
    return lambda value, bits, other: getattr(operator, name)(measure(_field(value, bits)), other)


# The kinds of the arguments are: a bit's index, a number, a range of bits, a condition.
_Functions = dict[str, tuple[str, Callable[..., int]]]
_VALUES: _Functions = {
    "set_bit": ("i", lambda value, bit: value | 1 << bit),
    "clear_bit": ("i", lambda value, bit: value & ~(1 << bit)),
    "bit_and": ("n", operator.and_),
    "bit_or": ("n", operator.or_),
    "incr": ("r", lambda value, bits: value + (not _is_full(value, bits)) * (1 << bits.start)),
    "decr": ("r", lambda value, bits: value - bool(_field(value, bits)) * (1 << bits.start)),
}
_CONDITIONS: _Functions = {
    "true": ("", lambda value: True),
    "bit_set": ("i", lambda value, bit: value >> bit & 1),
    "bit_clear": ("i", lambda value, bit: ~value >> bit & 1),
    "is_ones": ("r", _is_full),
    "is_zeros": ("r", lambda value, bits: not _field(value, bits)),
    "and": ("cc", lambda value, first, second: first(value) and second(value)),
    "or": ("cc", lambda value, first, second: first(value) or second(value)),
    "not": ("c", lambda value, condition: not condition(value)),
    **{name: ("rn", _comparing(name, int)) for name in _COMPARISONS},
    **{f"bit_count_{name}": ("rn", _comparing(name, int.bit_count)) for name in _COMPARISONS},
}


class ExpressionReader:
    """Reads from `offset` on, and leaves it at the end of what was read, or of the mistake (`ValueError`)."""

    def __init__(self, text: str, offset: int) -> None:
        self._text = text
        self.offset = offset

    def value(self) -> Expression:
        if self._skip("_"):
            return lambda value: value
        if self._text[self.offset : self.offset + 1].isdigit():
            number = self._number(2**64)
            return lambda value: number
        return self._call(_VALUES)

    def condition(self) -> Expression:
        return self._call(_CONDITIONS)

    def _call(self, functions: _Functions) -> Expression:
        if (name := self._word()) not in functions:
            raise ValueError(f"expected one of {', '.join(list(functions)[:8])} and the like")
        kinds, function = functions[name]
        arguments: list[Any] = []
        if kinds or self._text.startswith("(", self.offset):
            self._expect("(")
            for kind in kinds:
                if arguments:
                    self._expect(",")
                arguments.append(self._argument(kind))
            self._expect(")")
        return lambda value: function(value, *arguments)

    def _argument(self, kind: str) -> Any:
        if kind != "r":
            return self.condition() if kind == "c" else self._number(64 if kind == "i" else 2**64)
        if self._skip("_"):
            return range(64)
        self._expect("[")
        start = self._number(64)
        self._expect(":")
        bits = range(start, self._number(65))
        self._expect("]")
        if not bits:
            raise ValueError("this range has no bits")
        return bits

    def _number(self, end: int) -> int:
        word = self._word()
        if (
            not re.fullmatch("0x[0-9a-fA-F]+|[0-9]{1,20}", word)
            or int(word, 16 if "x" in word else 10) >= end
        ):
            raise ValueError(f"expected a number from 0 to {end - 1:,}")
        return int(word, 16 if "x" in word else 10)

    def _word(self) -> str:
        found = _WORD.match(self._text, self.offset)
        assert found
        self.offset = found.end()
        return found[1]

    def _skip(self, word: str) -> bool:
        start = self.offset
        if self._word() != word:
            self.offset = start
        return self.offset != start

    def _expect(self, word: str) -> None:
        if self._word() != word:
            raise ValueError(f"expected {word}")
