"""Notices schemas that cannot mean what their authors think, since unknown keywords are only annotations."""

from functools import lru_cache
from typing import Any

from constrain.errors import SchemaError
from constrain.schema.read.containers import ARRAY_KEYWORDS, OBJECT_KEYWORDS
from constrain.schema.read.keywords import NUMBER_KEYWORDS, STRING_KEYWORDS

ANNOTATIONS = frozenset(
    [
        *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment"),
        *("$defs", "definitions", "title", "description", "default", "example", "examples", "deprecated"),
        *("readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
        *("then", "else", "additionalItems", "minContains", "maxContains"),  # read with another keyword
    ]
)
_WRAPPED = ("schema", "json_schema", "inputSchema", "input_schema", "parameters", "function")
_KEYWORDS_BY_TYPE: dict[str, frozenset[str]] = {
    "object": OBJECT_KEYWORDS,
    "array": ARRAY_KEYWORDS,
    "string": STRING_KEYWORDS - {"format"},  # OpenAPI has formats for numbers too
    "number": NUMBER_KEYWORDS,
    "integer": NUMBER_KEYWORDS,
    "boolean": frozenset(),
    "null": frozenset(),
}
_INAPPLICABLE = {
    name: frozenset().union(*_KEYWORDS_BY_TYPE.values()) - own for name, own in _KEYWORDS_BY_TYPE.items()
}
_TYPE_NAMES = (*_KEYWORDS_BY_TYPE, "str", "int", "float", "bool")
# A shorter keyword is one letter away from other words, as "format" is from "formal".
_SHORTEST_WITH_TYPOS = 7
_LONGEST_WITH_TYPOS = 24


def refuse_wrapper(document: Any, keywords: frozenset[str]) -> None:
    """Raise for a response format or a tool's description, which as a schema would allow any value."""
    if not isinstance(document, dict) or document.get("type", "function") not in ("function", "json_schema"):
        return
    if keywords.isdisjoint(document.keys() - {"type"}):
        for key in _WRAPPED:
            if isinstance(document.get(key), dict):
                raise SchemaError(f"#: this wraps a schema, but is not one; pass what is under {key!r}")


def inapplicable_keywords(raw: dict[str, Any], keywords: frozenset[str]) -> frozenset[str]:
    """Those that are about another type than the subschema's, as `maxLength` is on an array."""
    name = raw.get("type")
    return keywords.intersection(_INAPPLICABLE.get(name, ()) if isinstance(name, str) else ())


def lists_fields(raw: dict[str, Any], keywords: frozenset[str]) -> bool:
    """Whether a subschema looks like `{"name": "string"}`, with fields that belong under `properties`."""
    if keywords and (raw.get("type") != "object" or not keywords <= {"type", "required"}):
        return False
    return any(
        "type" in value if isinstance(value, dict) else isinstance(value, type) or value in _TYPE_NAMES
        for key, value in raw.items()
        if key not in keywords and key not in ANNOTATIONS and not str(key).startswith("x-")
    )


@lru_cache(maxsize=4096)
def meant_keyword(key: object, keywords: frozenset[str]) -> str | None:
    """The keyword that `key` spells in another case, with other marks, or with one typo."""
    if str(key).startswith("x-"):
        return None
    known = _by_spelling(keywords)
    return next((known[each] for each in _spellings(_letters(str(key))) if each in known), None)


@lru_cache(maxsize=1)
def _by_spelling(keywords: frozenset[str]) -> dict[str, str]:
    known = {spelling: keyword for keyword in sorted(keywords) for spelling in _spellings(_letters(keyword))}
    return known | {"min": "minimum", "max": "maximum"}


def _spellings(word: str) -> list[str]:
    """The word, and the word less any one letter. Two words that are one typo apart share one of these."""
    if not _SHORTEST_WITH_TYPOS <= len(word) <= _LONGEST_WITH_TYPOS:
        return [word]
    return [word, *(word[:index] + word[index + 1 :] for index in range(len(word)))]


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word)).lower().removesuffix("s")
