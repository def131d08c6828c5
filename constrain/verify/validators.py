"""Judges a finished answer with other people's validators, since our own grammar would share any error of its
compiler. Each returns what is wrong. Where our documented dialect differs from the validator's, it is silent.
"""

import json
import re
import warnings
from decimal import Decimal
from functools import lru_cache
from typing import Any

import regex

_OTHER_SYNTAX = re.compile(r"\[:|&&|--|\\b\{|\(\?[a-z]*U|\(\?[a-z]*-[a-z]*u|.\(\?[aimsx]+\)", re.DOTALL)
"""Parts of a regex that we read as Rust does, and flags in mid-pattern."""

_ECMASCRIPT_ONLY = re.compile(r"\[\^?\]|\\[pPcka]|\\u\{|\\u[dD][89abAB]|\(\?<[^=!]")
_CONTEXT = re.compile(r"\(\?<?[=!]|\\[bBAZ]|(?<![\[\\])\^|(?<!\\)\$")
_OLDER_DRAFTS = ("Draft201909Validator", "Draft7Validator", "Draft4Validator")
_READ_OTHERWISE = re.compile(r'"(format|dependencies|additionalItems|\$schema|\$recursiveRef)": ')
_NEGATING = {"not", "oneOf", "then", "else", "contains", "unevaluatedItems", "unevaluatedProperties"}
"""Keywords under which a validator that accepts more than we do can come to reject more."""

_BY_PATTERN = {"pattern", "patternProperties", "additionalProperties", "anyOf"}


def regex_problem(pattern: str, text: str) -> str | None:
    if _OTHER_SYNTAX.search(pattern):
        return None
    try:
        if regex.fullmatch(pattern, text, timeout=1):
            return None
    except (regex.error, TimeoutError):
        return None
    # The two libraries differ on which characters beyond ASCII are letters and spaces. We follow `re`.
    try:
        with warnings.catch_warnings(action="ignore"):
            matches = bool(re.fullmatch(pattern, text))
    except re.error:
        matches = not text.isascii() and bool(re.search(r"\\[wWbBsSdD]", pattern))
    return None if matches else "the regex library finds no match"


def lark_problem(grammar: str, text: str) -> str | None:
    from lark.exceptions import UnexpectedInput

    if (parser := _lark_parser(grammar)) is None:
        return None
    try:
        parser.parse(text)
    except UnexpectedInput:
        return "lark cannot parse it"
    except RuntimeError:
        # Lark 1.3 raises this on some texts that end in ignored text.
        return None
    return None


@lru_cache(16)
def _lark_parser(grammar: str) -> Any:
    from lark import Lark
    from lark.exceptions import LarkError

    try:
        with warnings.catch_warnings(action="ignore"):
            parser = Lark(grammar, lexer="dynamic_complete", ambiguity="forest")
    except (LarkError, OSError, re.error, ImportError, ValueError, RecursionError):
        return None
    # The lookbehind of lark's own ESCAPED_STRING stays inside the terminal.
    patterns = [each.pattern.to_regexp().replace(r"(?<!\\)", "") for each in parser.terminals]
    return None if any(_OTHER_SYNTAX.search(each) or _CONTEXT.search(each) for each in patterns) else parser


def schema_problem(schema: Any, text: str) -> str | None:
    try:
        value = _exact_json(text)
    except ValueError:
        return "it is not JSON"
    except (RecursionError, ArithmeticError):
        return None
    validator, doubtful, has_patterns = _schema_validator(json.dumps(schema))
    # On printable ASCII, `re` and ECMAScript agree on \d, \w, \s, the dot and $.
    if has_patterns and re.search(r"[^ -~]|\\[^\"\\/]", text):
        doubtful = _NEGATING | _BY_PATTERN
    try:
        errors = list(validator.iter_errors(value)) if validator else []
    except Exception:  # It has no one kind of error for a pattern, reference or number that it cannot read.
        return None
    for error in errors:
        under = {*error.absolute_schema_path, *(["not"] if _hides(error, doubtful) else [])}
        if doubtful.isdisjoint(under):
            return f"jsonschema finds that {error.json_path} fails {error.validator or 'false'}"
    return None


def _hides(error: Any, doubtful: set[str]) -> bool:
    """Whether a doubtful keyword decided one of the branches of a failed `anyOf`."""
    return any(not doubtful.isdisjoint(each.schema_path) or _hides(each, doubtful) for each in error.context)


@lru_cache(16)
def _schema_validator(text: str) -> tuple[Any, set[str], bool]:
    """A validator if one can read the schema, the keywords in doubt, and whether there are patterns."""
    import jsonschema
    from referencing import Registry

    schema = _exact_json(text)
    declared = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    differs = len(_READ_OTHERWISE.findall(text)) > (isinstance(schema, dict) and "$schema" in schema)
    has_patterns = '"pattern' in text
    spelled = text.replace("\\\\", "\\")
    odd_patterns = has_patterns and (_ECMASCRIPT_ONLY.search(spelled) or _OTHER_SYNTAX.search(spelled))
    for kind in (declared, *(getattr(jsonschema, name) for name in _OLDER_DRAFTS)):
        if kind(kind.META_SCHEMA).is_valid(schema):
            doubtful = _NEGATING if differs or kind is not declared else set()
            # With an empty registry, it fetches no document that a reference names.
            validator = kind(schema, registry=Registry())
            return validator, _NEGATING | _BY_PATTERN if odd_patterns else doubtful, has_patterns
    return None, set(), False


def _exact_json(text: str) -> Any:
    """Numbers are exact decimals, as they are for the compiler, and 1.0 is an integer."""

    def number(spelling: str) -> Decimal | int:
        value = Decimal(spelling)
        return int(value) if value.adjusted() < 400 and value == value.to_integral_value() else value

    return json.loads(text, parse_float=number)
