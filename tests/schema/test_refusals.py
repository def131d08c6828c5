"""Errors, `lenient`, and the limits."""

import re

import pytest

from constrain._limits import limits
from constrain.errors import ConstrainWarning, LimitError, SchemaError, UnsatisfiableError, UsageError
from constrain.schema import compile_schema
from tests.schema.support import check

INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a/b": {"type": "str"}}}, "#/properties/a~1b/type: 'str' is not one of"),
        ({"items": {"type": "string", "maxLength": -1}}, "#/items/maxLength: expected a whole number"),
        ({"anyOf": [INTEGER, {"minimum": "5"}]}, "#/anyOf/1/minimum: expected a number, found '5'"),
        ({"properties": {"a": "string"}}, "#/properties/a: expected a schema"),
        ({"required": True}, "#/required: expected a list of names"),
        ({"items": {"$ref": "#/$defs/gone"}}, "#/items/$ref: nothing is at '#/$defs/gone'"),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": {"multipleOf": 0}}},
            "#/$defs/a/multipleOf: expected a number above",
        ),
        ({"anyOf": [INTEGER, {"$ref": "#"}]}, "#: the schema refers to itself"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "#/$schema: draft 3"),
        ('{\n  "type": "string",\n}', "the schema is not JSON: line "),
    ],
)
@pytest.mark.parametrize("lenient", [False, True])
def test_a_malformed_schema_is_refused_with_its_place(schema, message, lenient):
    with pytest.raises(SchemaError, match="^" + re.escape(message)):
        compile_schema(schema, lenient=lenient)


@pytest.mark.parametrize(
    ("schema", "place", "loose", "invalid"),
    [
        ({"type": "string", "pattern": r"(.)\1", "maxLength": 2}, "#/pattern", '"ab"', '"abc"'),
        ({"type": "string", "not": {"pattern": r"(.)\1"}}, "#/not/pattern", '"aa"', "1"),
        ({"items": {"$ref": "other.json"}, "maxItems": 1}, "#/items/$ref", "[1]", "[1,1]"),
        ({"items": {"type": "object"}, "uniqueItems": True}, "#/uniqueItems", "[{},{}]", "[1]"),
        (
            {"type": "object", "patternProperties": {r"(.)\1": True}, "additionalProperties": False},
            "#/patternProperties",
            '{"aa":1}',
            "1",
        ),
    ],
)
def test_only_lenient_loosens_and_it_warns(schema, place, loose, invalid):
    with pytest.raises(SchemaError, match=f"^{re.escape(place)}: .*lenient=True"):
        compile_schema(schema)
    with pytest.warns(ConstrainWarning, match=f"^{re.escape(place)} is not enforced"):
        check(schema, [loose], [invalid], lenient=True)


def test_what_no_value_can_reach_is_not_refused():
    check(INTEGER | {"$defs": {"unused": {"$ref": "other.json"}}, "pattern": r"(.)\1"}, ["1"], ['"a"'])


@pytest.mark.parametrize("schema", [False, {"enum": []}, INTEGER | {"minimum": 0.2, "maximum": 0.8}])
def test_a_schema_without_values_is_refused(schema):
    with pytest.raises(UnsatisfiableError):
        compile_schema(schema)


@pytest.mark.parametrize(
    "options",
    [
        {"key_order": "sorted"},
        {"separators": (";", ":")},
        {"separators": ",:"},
        {"whitespace_pattern": "x+"},
        {"whitespace_flexible": "no"},
        {"lenient": "no"},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        compile_schema({}, **options)


NESTINGS = {
    "properties": (
        lambda inner: {"type": "object", "properties": {"a": inner}, "required": ["a"]},
        '{"a":%s}',
    ),
    "items": (lambda inner: {"type": "array", "items": inner}, "[%s]"),
    "allOf": (lambda inner: {"allOf": [inner]}, "%s"),
    "oneOf": (lambda inner: {"oneOf": [inner, False]}, "%s"),
    "not": (lambda inner: {"not": inner}, "%s"),
    "nullable": (lambda inner: {"oneOf": [{"type": "null"}, {"type": "array", "items": inner}]}, "[%s]"),
}


def nested(kind, depth):
    wrap, template = NESTINGS[kind]
    schema, text = INTEGER, "%s"
    for _ in range(depth):
        schema, text = wrap(schema), template % text
    return schema, text


@pytest.mark.parametrize("kind", NESTINGS)
def test_a_deep_schema_works_and_a_deeper_one_is_refused(kind):
    schema, text = nested(kind, 400)
    check(schema, [text % "1"], [text % "true"])
    with pytest.raises(LimitError, match=r"limits\.nesting") as refusal:
        compile_schema(nested(kind, 5000)[0])
    assert len(str(refusal.value)) < 300


def test_deep_text_and_deep_constants_are_refused():
    with pytest.raises(LimitError, match=r"limits\.nesting"):
        compile_schema('{"items":' * 100_000 + "true" + "}" * 100_000)
    endless = []
    endless.append(endless)
    with pytest.raises(LimitError, match=r"limits\.nesting"):
        compile_schema({"const": endless})


def test_a_long_chain_of_references_is_not_nesting():
    definitions = {
        str(index): {"type": "array", "items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(3000)
    }
    check({"$ref": "#/$defs/0", "$defs": definitions | {"3000": INTEGER}}, ["[[[]]]"], ["[[[1]]]"])


def test_sharing_does_not_multiply_the_work():
    schema = INTEGER
    for _ in range(60):
        schema = {"type": "array", "prefixItems": [schema, schema], "allOf": [{"items": schema}]}
    check(schema, ["[[],[[]]]"], ["[1]"])


@pytest.mark.parametrize(
    "schema", [{"minProperties": 10**9}, {"items": INTEGER, "uniqueItems": True, "minItems": 10**9}]
)
def test_a_vast_minimum_of_distinct_members_is_refused(schema):
    with pytest.raises(LimitError, match=r"limits\.schema_expansion"):
        compile_schema(schema)


def test_alternatives_past_the_limit_are_refused(monkeypatch):
    schema = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(8)]}
    compile_schema(schema)
    monkeypatch.setattr(limits, "schema_expansion", 100)
    with pytest.raises(LimitError, match=r"#/allOf/.*limits\.schema_expansion"):
        compile_schema(schema)
