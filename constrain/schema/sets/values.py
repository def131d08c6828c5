"""Terms for single JSON values and for whole types."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from constrain.schema.sets.arrays import ANY_ARRAY, ArrayShape
from constrain.schema.sets.numbers import ANY_NUMBER, Number, NumberShape
from constrain.schema.sets.objects import ANY_OBJECT, KeyRule, ObjectShape
from constrain.schema.sets.strings import ANY_STRING, StringShape
from constrain.schema.sets.terms import FALSE, IsEmpty, Leaf, Shape

# Doubles lie between 1e-324 and 1e309.
_MOST_DIGITS = 400


class BadKeyword(Exception):
    """A keyword's value is wrong. The reader adds the place."""

    def __init__(self, keyword: str, reason: str) -> None:
        self.keyword = keyword
        self.reason = reason


class UnenforceableKeyword(BadKeyword):
    """A keyword is valid, but no grammar can enforce it."""


@dataclass(slots=True, eq=False)
class ConstantShape(Shape):
    """Some of null, true and false."""

    kind = "constant"

    options: frozenset[bool | None]

    def intersect(self, other: "ConstantShape", is_empty: IsEmpty) -> Sequence["ConstantShape"]:
        return _constants(self.options & other.options)

    def complement(self) -> Sequence["ConstantShape"]:
        return _constants(_ANY_CONSTANT.options - self.options)

    @classmethod
    def merge(cls, shapes: list["ConstantShape"]) -> list["ConstantShape"]:
        return _constants(frozenset().union(*(shape.options for shape in shapes)))


def _constants(options: frozenset[bool | None]) -> list[ConstantShape]:
    return [ConstantShape(options)] if options else []


_ANY_CONSTANT = ConstantShape(frozenset([None, True, False]))
_NO_OTHER_KEY = (KeyRule((), False, FALSE),)

WHOLE_KINDS: dict[str, Shape] = {
    shape.kind: shape for shape in (ANY_OBJECT, ANY_ARRAY, ANY_STRING, ANY_NUMBER, _ANY_CONSTANT)
}


def leaf_of(shape: Shape) -> Leaf:
    return Leaf({shape.kind: (shape,)})


def where_applicable(shape: Shape) -> Leaf:
    """The values of `shape`, and all values of other kinds."""
    return Leaf({kind: (shape if kind == shape.kind else whole,) for kind, whole in WHOLE_KINDS.items()})


def exact_number(keyword: str, value: object) -> Number:
    """A float means the decimal that it prints as."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | Fraction):
        raise BadKeyword(keyword, f"expected a number, found {describe(value)}")
    if isinstance(value, Fraction) and 10**_MOST_DIGITS % value.denominator == 0:
        return value
    if isinstance(value, int) and value.bit_length() < 64:
        return int(value)
    decimal = Decimal(str(float(value))) if isinstance(value, float | Fraction) else Decimal(value)
    if not decimal.is_finite():
        raise BadKeyword(keyword, f"expected a number, found {decimal}")
    if max(abs(decimal.adjusted()), len(decimal.as_tuple().digits)) > _MOST_DIGITS:
        raise UnenforceableKeyword(keyword, f"the number has more than {_MOST_DIGITS} digits")
    number = Fraction(decimal)
    return number.numerator if number.denominator == 1 else number


def describe(value: object) -> str:
    """A value in a message, never at length."""
    if isinstance(value, str):
        return repr(value[:40])
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int | float | Decimal):
        return f"{Decimal(value):.6g}"
    return "an object" if isinstance(value, Mapping) else f"a {type(value).__name__}"


def enumeration(keyword: str, values: Iterable[object]) -> Leaf:
    """Exactly these values."""
    strings: list[str] = []
    shapes: dict[str, list[Shape]] = {}
    for value in values:
        if isinstance(value, str):
            strings.append(value)
        else:
            shape = _shape_of(keyword, value)
            shapes.setdefault(shape.kind, []).append(shape)
    merged = {kind: tuple(type(found[0]).merge(found)) for kind, found in shapes.items()}
    return Leaf(merged | {"string": (StringShape(frozenset(strings)),)} if strings else merged)


def _shape_of(keyword: str, value: object) -> Shape:
    if value is None or isinstance(value, bool):
        return ConstantShape(frozenset([value]))
    if isinstance(value, list | tuple):
        items = tuple(enumeration(keyword, [item]) for item in value)
        return ArrayShape(items, FALSE, len(items), len(items))
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return ObjectShape(
            {name: enumeration(keyword, [item]) for name, item in value.items()},
            frozenset(value),
            tuple(value),
            _NO_OTHER_KEY,
        )
    if not isinstance(value, int | float | Decimal | Fraction):
        raise BadKeyword(keyword, f"{describe(value)} is not a JSON value")
    return NumberShape(frozenset([exact_number(keyword, value)]))


def identity(value: object) -> Hashable:
    """Equal for the values that JSON Schema calls equal: 1 and 1.0 are, 1 and true are not."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((name, identity(item)) for name, item in value.items())
    return (bool, value) if isinstance(value, bool) else value
