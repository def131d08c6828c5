"""Reads the keywords of arrays and objects into shapes."""

from collections.abc import Callable, Sequence
from typing import Any

from constrain.schema.read.keywords import Raw, read_counts, read_pattern
from constrain.schema.sets.arrays import ArrayShape, Count
from constrain.schema.sets.objects import KeyRule, ObjectShape, ruled_value
from constrain.schema.sets.terms import TRUE, Shape, Subschema, Term, conjoin
from constrain.schema.sets.values import BadKeyword, describe

Child = Callable[[Any, Subschema, tuple[object, ...]], Term]
"""Gives the term for a subschema at a path below its parent."""

ARRAY_KEYWORDS = frozenset(["items", "prefixItems", "minItems", "maxItems", "contains", "uniqueItems"])
OBJECT_KEYWORDS = frozenset(
    [
        *("properties", "patternProperties", "additionalProperties", "required"),
        *("minProperties", "maxProperties", "dependentRequired", "dependencies"),
    ]
)


def mapping_at(raw: Raw, keyword: str) -> dict[str, Any]:
    value = raw.get(keyword, {})
    if not isinstance(value, dict):
        raise BadKeyword(keyword, f"expected an object, found {describe(value)}")
    for name in value:
        if not isinstance(name, str):
            raise BadKeyword(keyword, f"expected names, found {describe(name)}")
    return value


def list_at(raw: Raw, keyword: str) -> Sequence[Any]:
    value = raw.get(keyword, ())
    if not isinstance(value, list | tuple):
        raise BadKeyword(keyword, f"expected a list, found {describe(value)}")
    return value


def subschemas_at(source: Subschema, keyword: str, child: Child) -> tuple[Term, ...]:
    return tuple(
        child(raw, source, (keyword, index)) for index, raw in enumerate(list_at(source.raw, keyword))
    )


def subschema_at(source: Subschema, keyword: str, child: Child) -> Term:
    return child(source.raw[keyword], source, (keyword,)) if keyword in source.raw else TRUE


def item_keywords(raw: Raw) -> tuple[str, str]:
    """The keywords for the first items and for the rest, which draft 2020-12 renamed."""
    return (
        ("items", "additionalItems")
        if isinstance(raw.get("items"), list | tuple)
        else ("prefixItems", "items")
    )


def read_array(source: Subschema, child: Child) -> tuple[Shape, ...]:
    raw = source.raw
    first, rest = item_keywords(raw)
    shape = ArrayShape(
        subschemas_at(source, first, child) if first in raw else (), subschema_at(source, rest, child)
    )
    shape.low, shape.high = read_counts(raw, "minItems", "maxItems")
    if "contains" in raw:
        low, high = read_counts(raw, "minContains", "maxContains", default=1)
        if low or high is not None:
            shape.counts = (Count(subschema_at(source, "contains", child), low, high),)
    if not isinstance(unique := raw.get("uniqueItems", False), bool):
        raise BadKeyword("uniqueItems", f"expected true or false, found {describe(unique)}")
    if unique:
        shape.unique = source.place("uniqueItems")
    return (shape,) if shape.high is None or shape.low <= shape.high else ()


def read_object(source: Subschema, child: Child) -> tuple[Shape, ...]:
    raw = source.raw
    properties = {
        name: child(value, source, ("properties", name))
        for name, value in mapping_at(raw, "properties").items()
    }
    required = _names("required", raw.get("required", ()))
    shape = ObjectShape(properties, frozenset(required), tuple(properties))
    if "patternProperties" in raw or "additionalProperties" in raw:
        shape.rules = _read_rules(source, child, properties)
    if "minProperties" in raw or "maxProperties" in raw:
        shape.low, shape.high = read_counts(raw, "minProperties", "maxProperties")
        if shape.high is not None and shape.low > shape.high:
            return ()
    if "dependentRequired" in raw or "dependencies" in raw:
        shape.needs = _read_needs(raw)
        required = [*required, *(name for need in shape.needs for name in need)]
    for name in required:
        if name not in properties:
            properties[name] = ruled_value(shape.rules, name)
    return (shape,)


def _names(keyword: str, names: object) -> Sequence[str]:
    if not isinstance(names, list | tuple):
        raise BadKeyword(keyword, f"expected a list of names, found {describe(names)}")
    for name in names:
        if not isinstance(name, str):
            raise BadKeyword(keyword, f"expected names, found {describe(name)}")
    return names


def _read_rules(source: Subschema, child: Child, properties: dict[str, Term]) -> tuple[KeyRule, ...]:
    """The rules for undeclared keys. Those of `patternProperties` also go into `properties`."""
    rules = [
        KeyRule(
            (read_pattern("patternProperties", text),),
            True,
            child(value, source, ("patternProperties", text)),
        )
        for text, value in mapping_at(source.raw, "patternProperties").items()
    ]
    if rules:
        for name, term in properties.items():
            properties[name] = conjoin(term, ruled_value(rules, name))
    patterns = tuple(rule.patterns[0] for rule in rules)
    rules.append(KeyRule(patterns, False, subschema_at(source, "additionalProperties", child)))
    return tuple(rule for rule in rules if rule.value is not TRUE)


def _read_needs(raw: Raw) -> tuple[tuple[str, str], ...]:
    return tuple(
        (name, needed)
        for keyword in ("dependentRequired", "dependencies")
        for name, value in mapping_at(raw, keyword).items()
        if keyword == "dependentRequired" or not isinstance(value, dict | bool)
        for needed in _names(keyword, value)
        if needed != name
    )
