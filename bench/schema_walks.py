"""Random walks through a schema's masks, and `jsonschema` as the judge of what they produce."""

import json
import random
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema
import numpy as np

from constrain.matching import Matcher, Vocabulary

_PUNCTUATION = [bytes([mark]) for mark in b'",:{}[]']
_SPACES = r"\s\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_ECMASCRIPT = {"$": r"\Z", ".": r"[^\n\r\u2028\u2029]", r"\s": f"[{_SPACES}]", r"\S": f"[^{_SPACES}]"}


class DeadEnd(Exception):
    """A walk met an empty mask, or a token that the mask allowed was not accepted."""


@cache
def _short_tokens(vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    ids = {token: index for index, token in enumerate(vocabulary.tokens) if len(token) == 1}
    visible = [index for token, index in ids.items() if not token.isspace()]
    return np.array([ids[mark] for mark in _PUNCTUATION]), np.array(visible)


def walk(vocabulary: Vocabulary, grammar: Any, rng: random.Random, steps: int = 60) -> bytes:
    """Pick `steps` allowed tokens at random, then take the shortest way to the end.

    Most tokens are words, and a uniform pick would never leave its first string. So a third of the picks are
    among the punctuation, and a third among single bytes.
    """
    matcher = Matcher(vocabulary, grammar)
    mask = vocabulary.new_mask()
    for _ in range(steps):
        matcher.fill_mask(mask)
        if not mask.any():
            raise DeadEnd(f"empty mask after {matcher.text!r}")
        token = _pick(mask, rng.choice([*_short_tokens(vocabulary), None]), rng)
        if not matcher.accept(token):
            raise DeadEnd(f"{vocabulary.tokens[token]!r} is allowed but not accepted after {matcher.text!r}")
        if token in vocabulary.eos_ids:
            return matcher.text
    if not (all(map(matcher.accept_bytes, matcher.completion())) and matcher.can_end):
        raise DeadEnd(f"no way to end {matcher.text!r}")
    return matcher.text


def _pick(mask: np.ndarray, preferred: np.ndarray | None, rng: random.Random) -> int:
    if preferred is not None and len(allowed := preferred[mask[preferred >> 5] >> (preferred & 31) & 1 == 1]):
        return int(rng.choice(allowed))
    word = int(rng.choice(np.flatnonzero(mask)))
    bits = int(mask[word])
    return word * 32 + rng.choice([bit for bit in range(32) if bits >> bit & 1])


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _decimal(text: str) -> Decimal | float:
    return float(text) if len(text.lower().partition("e")[2]) > 4 else Decimal(text)


def _exact_multiple(validator: Any, divisor: Any, value: Any, schema: Any) -> Iterator[Exception]:
    if validator.is_type(value, "number") and Fraction(value) % Fraction(divisor):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


@cache
def _validator_type(base: Any) -> Any:
    """`base` in exact decimals, since in floats 0.07 is not a multiple of 0.01."""
    types = base.TYPE_CHECKER
    keywords = {
        "multipleOf": _exact_multiple,
        "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
    }
    if base is not jsonschema.Draft4Validator:
        types = types.redefine(
            "integer",
            lambda _, value: (
                value == value.to_integral_value()
                if isinstance(value, Decimal)
                else base.TYPE_CHECKER.is_type(value, "integer")
            ),
        )
    return jsonschema.validators.extend(base, keywords, type_checker=types)


def _as_python(pattern: str) -> str:
    """Python reads parts of an ECMAScript pattern differently, such as `$` before a line break."""

    def respell(match: re.Match[str]) -> str:
        return match[0].replace(r"\s", _SPACES) if match[0][0] == "[" else _ECMASCRIPT.get(match[0], match[0])

    return "(?a:" + re.sub(r"\\.|\[(\\.|[^\]])*\]|[$.]", respell, pattern) + ")"


def _with_python_patterns(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _as_python(schema["pattern"])
    if isinstance(rules := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {_as_python(pattern): rule for pattern, rule in rules.items()}
    return schema


def judge(schema: Any) -> Callable[[bytes | str], str | None]:
    """A function that says why a text is invalid under `schema`, or gives None."""
    schema = json.loads(json.dumps(schema), parse_float=Decimal, object_hook=_with_python_patterns)
    base = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    if isinstance(schema, dict):
        # Otherwise a reference to the root would go back to the stock validator.
        schema.pop("$schema", None)
    validator = _validator_type(base)(schema, format_checker=base.FORMAT_CHECKER)

    def fault(text: bytes | str) -> str | None:
        try:
            value = json.loads(text, parse_float=_decimal, object_pairs_hook=_distinct)
        except ValueError as error:
            return str(error)
        return next((error.message for error in validator.iter_errors(value)), None)

    return fault
