"""Errors, `lenient`, and the limits."""

import re
from functools import reduce
from itertools import combinations

import pytest

from constrain import json
from constrain._limits import limits
from constrain.errors import ConstrainWarning, LimitError, SchemaError, UnsatisfiableError, UsageError
from constrain.schema import compile_schema
from constrain.schema.sets.budget import ExpansionBudget
from tests.schema.support import check, dumps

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
        ({"prefixItems": [{"type": "object"}], "uniqueItems": True}, "#/uniqueItems", "[{},{}]", "[1]"),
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


def test_a_deep_python_type_works_and_a_deeper_one_is_refused():
    def lists(depth):
        return reduce(lambda inner, _: list[inner], range(depth), int)

    assert json(schema=lists(300)).match("[[[]]]")
    with pytest.raises(LimitError, match=r"limits\.nesting"):
        json(schema=lists(20_000))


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


def either(make):
    return {"allOf": [{"anyOf": [make(2 * n), make(2 * n + 1)]} for n in range(40)]}


EXPLOSIONS = {
    "anyOf": either(lambda n: {"required": [f"k{n}"]}),
    "tuples": either(lambda n: {"prefixItems": [True] * n + [{"const": n}]}),
    "if": {"allOf": [{"if": {"required": [f"k{n}"]}, "then": {"required": [f"v{n}"]}} for n in range(40)]},
    "not": {"not": {"anyOf": [{"required": [f"k{n}", f"v{n}"]} for n in range(40)]}},
    "oneOf": {"oneOf": [{"required": [f"k{n}"]} for n in range(300)]},
    "patternProperties": {"patternProperties": {f"x{n}y": {"minimum": n} for n in range(40)}},
    "contains": {"allOf": [{"contains": {"minimum": n}} for n in range(40)]},
    "many contains": {"allOf": [{"contains": {"const": n}} for n in range(25)]},
    "nested anyOf": {
        "allOf": [
            {
                "anyOf": [
                    {"properties": {"a": {"anyOf": [{"required": [f"{side}{n}{last}"]} for last in "xy"]}}}
                    for side in "ab"
                ]
            }
            for n in range(9)
        ]
    },
    "witnesses": {"allOf": [{"not": {"additionalProperties": {"maximum": n}}} for n in range(30)]},
    "needs": {"minProperties": 2, "dependentRequired": {f"k{n}": [f"v{n}"] for n in range(40)}},
}


@pytest.fixture
def spent(monkeypatch):
    """The alternatives that were really worked through."""
    amounts, spend = [], ExpansionBudget.spend
    monkeypatch.setattr(
        ExpansionBudget, "spend", lambda self, amount: amounts.append(amount) or spend(self, amount)
    )
    return amounts


@pytest.mark.parametrize("name", EXPLOSIONS)
def test_an_explosion_is_refused_long_before_its_work_reaches_the_limit(name, spent):
    with pytest.raises(LimitError, match=r"raise constrain\.limits\.schema_expansion"):
        compile_schema(EXPLOSIONS[name])
    assert sum(spent) < limits.schema_expansion / 5


@pytest.mark.parametrize(
    ("later", "letter"),
    [
        ([{"properties": {f"a{n}": False}} for n in range(9)], "b"),
        ([{"anyOf": [{"required": [f"a{n}"]} for n in two]} for two in combinations(range(4), 2)], "a"),
    ],
    ids=["pruned", "overlapping"],
)
def test_alternatives_that_stop_multiplying_are_not_taken_for_an_explosion(later, letter, spent, monkeypatch):
    pairs = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(9)]
    schema = {"allOf": pairs + later}
    compile_schema(schema)
    monkeypatch.setattr(limits, "schema_expansion", sum(spent) * 3 // 2)
    check(schema, [dumps({f"{letter}{n}": 0 for n in range(9)})], ["{}"])
