"""Numbers as JSON spells them: regular trees for exact ranges and multiples.

An exponent would make a range or a multiple non-regular, so it is only allowed where the sign alone matters.
"""

import math
from collections.abc import Iterable
from functools import lru_cache

from constrain.grammar.nodes import (
    EMPTY,
    NOTHING,
    Chars,
    Choice,
    Difference,
    DigitMultiple,
    Intersection,
    Length,
    Literal,
    Node,
    Options,
    Repeat,
    Sequence,
)
from constrain.schema.sets.numbers import Bound, Number, NumberShape, decimal_places, step_digits

# Without a bound, a model can loop on digits. This many, with no exponent, still make a finite float.
LONGEST_NUMERAL = 300
_SPARE_DIGITS = 20
_ASCII = Chars(((0, 0x7F),))


@lru_cache(maxsize=128)
def _digit(first: int, last: int) -> Node:
    return Chars(((ord("0") + first, ord("0") + last),))


def _concat(*parts: Node | str) -> Node:
    return Sequence(tuple(Literal(part.encode()) if isinstance(part, str) else part for part in parts))


def _optional(*parts: Node | str) -> Node:
    return Repeat(_concat(*parts), 0, 1)


_DIGIT = _digit(0, 9)
_DIGITS = Repeat(_DIGIT)
_ZEROS = Repeat(_digit(0, 0))
_SIGN = _optional("-")
_WHOLE = Choice((_digit(0, 0), _concat(_digit(1, 9), _DIGITS)))
_FRACTION = _optional(".", _DIGIT, _DIGITS)
_ZERO_FRACTION = _optional(".0", _ZEROS)
# Past 308, parsers read infinity.
_POWER = Choice((Repeat(_DIGIT, 1, 2), _concat(_digit(0, 2), _DIGIT, _DIGIT), _concat("30", _digit(0, 8))))
_EXPONENT = _optional(
    Options((b"e", b"E")), Choice((_concat("-", _DIGIT, _DIGITS), _concat(_optional("+"), _POWER)))
)
_SHORTEST = Difference(
    _concat(_SIGN, _WHOLE, _optional(".", _DIGITS, _digit(1, 9))),
    Literal(b"-0"),
)
_ZERO = Bound(0)


def _shortest_numeral(value: Number) -> str:
    whole, fraction = _split(max(value, -value))
    return f"{'-' if value < 0 else ''}{whole}{'.' if fraction else ''}{fraction}"


def one_numeral(shape: NumberShape, plain: bool) -> Node:
    """The numbers of `shape`, each in its shortest spelling without an exponent only."""
    return Intersection((numerals(shape, plain), _SHORTEST))


def numerals(shape: NumberShape, plain: bool) -> Node:
    """The spellings of the numbers of `shape`. If `plain`, none is endless, and integers have no fraction."""
    if shape.options is None:
        return _numerals(shape.low, shape.high, shape.step, shape.avoided, shape.bare, plain)
    if plain and all(value.denominator == 1 for value in shape.options):
        return _listed(shape.options, bare=True)
    node = _listed(shape.options, shape.bare)
    return _bounded(node, shape.options) if plain else node


def _bounded(node: Node, named: Iterable[Number]) -> Node:
    """Limit the length of numerals, leaving room for the numbers that the schema itself names."""
    longest = max((len(_shortest_numeral(value)) for value in named), default=0)
    return Length(node, 0, max(LONGEST_NUMERAL, longest + _SPARE_DIGITS), _ASCII)


def _listed(options: frozenset[Number], bare: bool) -> Node:
    texts = sorted(_shortest_numeral(value).encode() for value in options)
    wholes = Options(tuple(text for text in texts if b"." not in text))
    fractions = Options(tuple(text for text in texts if b"." in text))
    return Choice((wholes if bare else _concat(wholes, _ZERO_FRACTION), _concat(fractions, _ZEROS)))


@lru_cache(maxsize=1024)
def _numerals(
    low: Bound | None,
    high: Bound | None,
    step: Number | None,
    avoided: frozenset[Number],
    bare: bool,
    plain: bool,
) -> Node:
    whole = step is not None and step.denominator == 1
    sides = []
    if high is None or high.value > 0 or high == _ZERO:
        sides.append(_magnitudes(max(low or _ZERO, _ZERO), high, whole))
    if low is None or low.value < 0:
        nearest = max(Bound(-high.value, high.exclusive), _ZERO) if high else _ZERO
        sides.append(_concat("-", _magnitudes(nearest, low and Bound(-low.value, low.exclusive), whole)))
    node: Node = Choice(tuple(sides))
    if whole and not bare:
        node = _concat(node, _ZERO_FRACTION)
    if step is not None and step != 1:
        node = Intersection((node, _multiples(step)))
    if avoided:
        node = Difference(node, Choice(tuple(map(_multiples, sorted(avoided)))))
    elif step is None and {low, high} <= {None, _ZERO}:
        node = _concat(node, _EXPONENT)
    named = [bound.value for bound in (low, high) if bound]
    return _bounded(node, [*named, step or 0, *avoided]) if plain else node


def _multiples(step: Number) -> Node:
    """A numeral with fewer decimals than the step stands for its digits times a power of ten."""
    places, digits = decimal_places(step), step_digits(step)
    modulus = int(digits.rstrip("0"))
    if zeros := digits.removeprefix(str(modulus)):
        leading = Intersection((_concat(_digit(1, 9), _DIGITS), DigitMultiple(modulus)))
        return _concat(_SIGN, Choice((_digit(0, 0), _concat(leading, zeros))), _ZERO_FRACTION)
    alternatives = []
    for written in range(places + 1):
        node = _concat(_SIGN, _WHOLE, _concat(".", Repeat(_DIGIT, written, written)) if written else EMPTY)
        divisor = modulus // math.gcd(modulus, 10 ** (places - written))
        if divisor > 1:
            node = Intersection((node, DigitMultiple(divisor)))
        if written == places:
            node = _concat(node, _ZEROS if places else _ZERO_FRACTION)
        alternatives.append(node)
    return Choice(tuple(alternatives))


def _split(value: Number) -> tuple[int, str]:
    """The whole part and the decimals of a number that is not negative."""
    places = decimal_places(value)
    whole, fraction = divmod(int(value * 10**places), 10**places)
    return whole, f"{fraction:0{places}}" if places else ""


def _magnitudes(low: Bound, high: Bound | None, whole: bool) -> Node:
    """Numerals without a sign. If `whole`, the bounds are inclusive integers and there is no fraction."""
    if whole:
        return _integers(int(low.value), None if high is None else int(high.value))
    first, decimals = _split(low.value)
    above = _decimals_from(decimals, low.exclusive)
    if high is None:
        return Choice((_concat(str(first), above), _concat(_integers(first + 1, None), _FRACTION)))
    last, decimals = _split(high.value)
    below = _decimals_to(decimals, high.exclusive)
    if first == last:
        return _concat(str(first), Intersection((above, below)))
    between = _concat(_integers(first + 1, last - 1), _FRACTION)
    return Choice((_concat(str(first), above), between, _concat(str(last), below)))


def _integers(low: int, high: int | None) -> Node:
    """Cover the range with blocks: fixed digits, one digit from a range, then free digits."""
    blocks = []
    while high is None or low <= high:
        text = str(low)
        free = len(text) - len(text.rstrip("0")) if low else 0
        if low == 10**free and (high is None or high >= 10 * low - 1):
            most = None if high is None else len(str(high + 1)) - 2
            blocks.append(_concat(_digit(1, 9), Repeat(_DIGIT, free, most)))
            if most is None:
                break
            low = 10 ** (most + 1)
            continue
        while high is not None and low + 10**free - 1 > high:
            free -= 1
        first = int(text[-free - 1])
        count = 10 - first if high is None else min(10 - first, (high + 1 - low) // 10**free)
        count = count if low else 1
        blocks.append(
            _concat(text[: -free - 1], _digit(first, first + count - 1), Repeat(_DIGIT, free, free))
        )
        low += count * 10**free
    return Choice(tuple(blocks))


def _decimals_from(decimals: str, exclusive: bool) -> Node:
    """What may follow a whole part, point included, for the fraction to be at least `decimals`."""
    if not decimals and not exclusive:
        return _FRACTION
    greater = [
        _concat(f".{decimals[:index]}", _digit(int(digit) + 1, 9), _DIGITS)
        for index, digit in enumerate(decimals)
        if digit != "9"
    ]
    return Choice(
        (*greater, _concat(f".{decimals}", _concat(_ZEROS, _digit(1, 9)) if exclusive else EMPTY, _DIGITS))
    )


def _decimals_to(decimals: str, exclusive: bool) -> Node:
    """Likewise, for the fraction to be at most `decimals`."""
    if not decimals:
        return NOTHING if exclusive else _ZERO_FRACTION
    smaller = [
        _concat(f".{decimals[:index]}", _digit(0, int(digit) - 1), _DIGITS)
        for index, digit in enumerate(decimals)
        if digit != "0"
    ]
    shorter = Options((b"", *(f".{decimals[:index]}".encode() for index in range(1, len(decimals)))))
    return Choice((*smaller, shorter, NOTHING if exclusive else _concat(f".{decimals}", _ZEROS)))
