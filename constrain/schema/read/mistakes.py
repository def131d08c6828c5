"""Notices schemas that cannot mean what their authors think, since unknown keywords are only annotations."""

from functools import lru_cache
from typing import Any

from constrain.errors import SchemaError

ANNOTATIONS = frozenset(
    [
        *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment"),
        *("$defs", "definitions", "title", "description", "default", "example", "examples", "deprecated"),
        *("readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
        *("then", "else"),  # read with their `if`
    ]
)
_WRAPPED = ("schema", "json_schema", "inputSchema", "input_schema", "parameters", "function")
_TYPE_NAMES = (
    "object",
    "array",
    "string",
    "number",
    "integer",
    "boolean",
    "null",
    "str",
    "int",
    "float",
    "bool",
)


def refuse_wrapper(document: Any, keywords: frozenset[str]) -> None:
    """Raise for a response format or a tool's description, which as a schema would allow any value."""
    if not isinstance(document, dict) or document.get("type", "function") not in ("function", "json_schema"):
        return
    if keywords.isdisjoint(document.keys() - {"type"}):
        for key in _WRAPPED:
            if isinstance(document.get(key), dict):
                raise SchemaError(f"#: this wraps a schema, but is not one; pass what is under {key!r}")


def lists_fields(raw: dict[str, Any]) -> bool:
    """Whether a subschema without keywords looks like `{"name": "string"}`, or lacks its `properties`."""
    return any(
        "type" in value if isinstance(value, dict) else isinstance(value, type) or value in _TYPE_NAMES
        for key, value in raw.items()
        if key not in ANNOTATIONS and not str(key).startswith("x-")
    )


@lru_cache(maxsize=4096)
def meant_keyword(key: object, keywords: frozenset[str]) -> str | None:
    """The keyword that `key` spells in another case, with other marks, or with or without a final s."""
    return _by_letters(keywords).get(_letters(str(key)))


@lru_cache(maxsize=1)
def _by_letters(keywords: frozenset[str]) -> dict[str, str]:
    return {_letters(keyword): keyword for keyword in keywords} | {"min": "minimum", "max": "maximum"}


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word)).lower().removesuffix("s")
