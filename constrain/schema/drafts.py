"""Which draft a schema is written in, and which keywords that draft lacks."""

from constrain.errors import SchemaError

_DRAFTS = {"draft-04": 4, "draft-05": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019}
_LATEST = 2020

_SINCE_2019 = frozenset(
    [
        *("$dynamicRef", "$recursiveRef", "unevaluatedProperties", "unevaluatedItems"),
        *("prefixItems", "minContains", "maxContains", "dependentRequired", "dependentSchemas"),
    ]
)
_LATER_KEYWORDS = {
    7: _SINCE_2019,
    6: _SINCE_2019 | {"if"},
    4: _SINCE_2019 | {"if", "const", "contains", "propertyNames"},
}


def draft_of(document: object) -> int:
    """4, 6, 7, 2019 or 2020."""
    uri = document.get("$schema") if isinstance(document, dict) else None
    if not isinstance(uri, str):
        return _LATEST
    if "/draft-03/" in uri:
        raise SchemaError("#/$schema: draft 3 is not supported; drafts 4 to 2020-12 are")
    return next((draft for name, draft in _DRAFTS.items() if name in uri), _LATEST)


def later_keywords(draft: int) -> frozenset[str]:
    return _LATER_KEYWORDS.get(draft, frozenset())
