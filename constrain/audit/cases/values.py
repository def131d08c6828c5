"""JSON answers as values: 20.0 is 20, layout and key order do not count, and 1 is not true."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any


def _leading_value(text: str) -> Any:
    def number(spelling: str) -> float | int:
        value = float(spelling)
        return int(value) if value.is_integer() else value

    return json.JSONDecoder(parse_float=number).raw_decode(text.lstrip())[0]


def leading_json(text: str) -> str | None:
    """The JSON value that `text` opens with, in one spelling."""
    try:
        return json.dumps(_leading_value(text), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def folded(word: str) -> str:
    """A label or a role without its case, its Unicode form, its outer whitespace and a final period."""
    return unicodedata.normalize("NFKC", word).casefold().strip().removesuffix(".")


def fields_of(text: str) -> dict[str, str]:
    """Each field of a JSON object in one spelling, in order. A nested one is named `outer.inner`."""

    def flatten(value: dict[str, Any], prefix: str) -> None:
        for key, item in value.items():
            if isinstance(item, dict) and item:
                flatten(item, f"{prefix}{key}.")
            else:
                fields[prefix + key] = json.dumps(item, sort_keys=True, ensure_ascii=False)

    fields: dict[str, str] = {}
    try:
        flatten(value if isinstance(value := _leading_value(text), dict) else {}, "")
    except (ValueError, RecursionError):
        return {}
    return fields


def captures_as_json(captures: Mapping[str, Any]) -> str:
    """A program's captures as one object. Outer whitespace goes, and JSON text becomes its value."""

    def value(item: Any) -> Any:
        if isinstance(item, list):
            return [value(each) for each in item]
        if not isinstance(item, str):
            return item
        try:
            return json.loads(item, parse_constant=str)
        except (ValueError, RecursionError):
            return item.strip()

    return json.dumps({name: value(item) for name, item in captures.items()}, ensure_ascii=False, default=str)
