"""Reads the keywords that hold no subschema: types, bounds, lengths, patterns and formats."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from constrain.errors import GrammarError
from constrain.grammar.build import LARGEST_COUNT
from constrain.grammar.nodes import Node
from constrain.grammar.regex import read_ecmascript
from constrain.schema.read.formats import format_patterns
from constrain.schema.sets.numbers import (
    ANY_NUMBER,
    TOO_FINE,
    Bound,
    NumberShape,
    common_step,
    is_enforceable,
)
from constrain.schema.sets.strings import ANY_STRING, StringShape
from constrain.schema.sets.terms import Leaf, Shape
from constrain.schema.sets.values import (
    WHOLE_KINDS,
    BadKeyword,
    ConstantShape,
    UnenforceableKeyword,
    describe,
    exact_number,
    leaf_of,
)

Raw = Mapping[str, Any]

STRING_KEYWORDS = frozenset(["minLength", "maxLength", "pattern", "format"])
NUMBER_KEYWORDS = frozenset(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"])

_TYPES: dict[str, Shape] = {
    "object": WHOLE_KINDS["object"],
    "array": WHOLE_KINDS["array"],
    "string": ANY_STRING,
    "number": ANY_NUMBER,
    "integer": NumberShape(step=1),
    "boolean": ConstantShape(frozenset([True, False])),
    "null": ConstantShape(frozenset([None])),
}
_BARE_TYPES = _TYPES | {"integer": NumberShape(step=1, bare=True)}

TYPE_LEAVES = {name: leaf_of(shape) for name, shape in _TYPES.items()}
BARE_TYPE_LEAVES = TYPE_LEAVES | {"integer": leaf_of(_BARE_TYPES["integer"])}

# No text reaches this many characters or items, so a larger maximum is no bound at all.
_LARGEST_COUNT = LARGEST_COUNT - 1


def read_types(raw: Raw, bare: bool) -> dict[str, Shape]:
    """By kind, the widest shape that `type` allows."""
    if "type" not in raw:
        return WHOLE_KINDS
    if isinstance(raw["type"], str) and (shape := (_BARE_TYPES if bare else _TYPES).get(raw["type"])):
        return {shape.kind: shape}
    names = raw["type"] if isinstance(raw["type"], list | tuple) else [raw["type"]]
    shapes: dict[str, Shape] = {}
    for name in names:
        if not isinstance(name, str) or name not in _TYPES:
            raise BadKeyword("type", f"{describe(name)} is not one of {', '.join(_TYPES)}")
        shape = (_BARE_TYPES if bare else _TYPES)[name]
        # Each kind has at most two types, which together are the whole kind.
        shapes[shape.kind] = shape if shapes.get(shape.kind, shape) is shape else WHOLE_KINDS[shape.kind]
    return shapes


def read_counts(raw: Raw, lowest: str, highest: str, default: int = 0) -> tuple[int, int | None]:
    low = _read_count(raw, lowest) if lowest in raw else default
    if low > _LARGEST_COUNT:
        raise UnenforceableKeyword(lowest, f"no text can be that long; the most is {_LARGEST_COUNT:,}")
    high = _read_count(raw, highest) if highest in raw else None
    return low, None if high is None or high > _LARGEST_COUNT else high


def _read_count(raw: Raw, keyword: str) -> int:
    count = exact_number(keyword, raw[keyword])
    if count < 0 or count.denominator != 1:
        raise BadKeyword(keyword, f"expected a whole number of at least 0, found {describe(raw[keyword])}")
    return int(count)


def read_pattern(keyword: str, pattern: object) -> Node:
    if not isinstance(pattern, str):
        raise BadKeyword(keyword, f"expected a regular expression, found {describe(pattern)}")
    try:
        return read_ecmascript(pattern)
    except GrammarError as error:
        raise UnenforceableKeyword(keyword, str(error)) from None


def read_string(raw: Raw) -> tuple[Shape, ...]:
    low, high = read_counts(raw, "minLength", "maxLength")
    patterns = [read_pattern("pattern", raw["pattern"])] if "pattern" in raw else []
    if high is not None and low > high:
        return ()
    if isinstance(raw.get("format"), str) and (known := format_patterns(raw["format"])):
        return tuple(
            StringShape(None, low, high, (*patterns, pattern), unsure=index > 0)
            for index, pattern in enumerate(known)
        )
    return (
        StringShape(None, low, high, tuple(patterns)) if low or high is not None or patterns else ANY_STRING,
    )


def read_number(raw: Raw, widest: NumberShape) -> tuple[Shape, ...]:
    step = widest.step
    if "multipleOf" in raw:
        divisor = exact_number("multipleOf", raw["multipleOf"])
        if divisor <= 0:
            raise BadKeyword("multipleOf", f"expected a number above 0, found {describe(raw['multipleOf'])}")
        if not is_enforceable(divisor):
            raise UnenforceableKeyword("multipleOf", TOO_FINE)
        step = common_step(step, divisor)
    low = max(_read_bounds(raw, "minimum", "exclusiveMinimum"), default=None)
    high = min(_read_bounds(raw, "maximum", "exclusiveMaximum"), key=Bound.as_upper, default=None)
    return NumberShape(None, low, high, step, bare=widest.bare).tightened()


def _read_bounds(raw: Raw, inclusive: str, exclusive: str) -> list[Bound]:
    # In draft 4 the exclusive keyword is a flag on the inclusive one.
    flag = raw.get(exclusive, False)
    bounds = [Bound(exact_number(inclusive, raw[inclusive]), flag is True)] if inclusive in raw else []
    return bounds if isinstance(flag, bool) else [*bounds, Bound(exact_number(exclusive, flag), True)]


@lru_cache(maxsize=2048, typed=True)
def scalar_leaf(bare: bool, /, **raw: Any) -> Leaf:
    """A subschema of one scalar type. They recur within schemas and between them, so they are shared."""
    widest = read_types(raw, bare)
    shapes = {kind: read_scalar(raw, shape) for kind, shape in widest.items()}
    return Leaf({kind: found for kind, found in shapes.items() if found})


def read_scalar(raw: Raw, widest: Shape) -> tuple[Shape, ...]:
    """What the string and number keywords leave of `widest`."""
    if widest is ANY_STRING and not STRING_KEYWORDS.isdisjoint(raw):
        return read_string(raw)
    if isinstance(widest, NumberShape) and not NUMBER_KEYWORDS.isdisjoint(raw):
        return read_number(raw, widest)
    return (widest,)
