"""Which draft a schema is written in, and which keywords that draft lacks."""

from constrain.errors import SchemaError

_DRAFTS = {"draft-04": 4, "draft-05": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019, "2020-12": 2020}
_LATEST = 2020

_SINCE_2019 = frozenset(
    [
        *("$dynamicRef", "$recursiveRef", "unevaluatedProperties", "unevaluatedItems"),
        *("prefixItems", "minContains", "maxContains", "dependentRequired", "dependentSchemas"),
    ]
)
_LATER_KEYWORDS = {
    2019: frozenset(["$dynamicRef", "prefixItems"]),
    7: _SINCE_2019,
    6: _SINCE_2019 | {"if"},
    4: _SINCE_2019 | {"if", "const", "contains", "propertyNames"},
}


def draft_of(document: object) -> int:
    """4, 6, 7, 2019 or 2020."""
    if "/draft-03/" in _dialect(document):
        raise SchemaError("#/$schema: draft 3 is not supported; drafts 4 to 2020-12 are")
    return named_draft(document, _LATEST)


def named_draft(raw: object, default: int) -> int:
    uri = _dialect(raw)
    return next((draft for name, draft in _DRAFTS.items() if name in uri), default) if uri else default


def _dialect(raw: object) -> str:
    uri = raw.get("$schema") if isinstance(raw, dict) else None
    return uri if isinstance(uri, str) else ""


def id_keyword(draft: int) -> str:
    return "id" if draft == 4 else "$id"


def later_keywords(draft: int) -> frozenset[str]:
    return _LATER_KEYWORDS.get(draft, frozenset())
