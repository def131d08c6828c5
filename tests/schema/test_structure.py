"""Objects, arrays, references and layout."""

import json
from pathlib import Path

import pytest

from constrain.errors import ConstrainWarning
from constrain.matching import Matcher
from constrain.schema import compile_schema
from tests.schema.support import BYTES, acceptor, check, dumps

CASES = json.loads((Path(__file__).parents[1] / "data" / "cases.json").read_text(encoding="utf-8"))
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"b": INTEGER, "a": {"items": INTEGER}}, "required": ["a", "b"]}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["kind"] == "schema"])
def test_faults_of_other_engines(name):
    check(CASES[name]["spec"], CASES[name]["accept"], CASES[name]["reject"])


def test_by_default_json_is_written_as_python_writes_it():
    matcher = Matcher(BYTES, compile_schema(PAIR))
    assert matcher.forced_bytes() == b'{"b": '
    wrong = ['{"b":1, "a": []}', '{"a": [], "b": 1}', '{ "b": 1, "a": []}', ' {"b": 1, "a": []}']
    check(PAIR, ['{"b": 1, "a": [1, 2]}'], wrong, whitespace_flexible=False, key_order="declared")


def test_separators_and_whitespace_can_be_chosen():
    compact, spaced = '{"b":1,"a":[1,2]}', '{"b": 1, "a": [1, 2]}'
    indented = json.dumps(json.loads(compact), indent=4)
    check(PAIR, [compact], [spaced], whitespace_flexible=False, separators=(",", ":"))
    check(PAIR, [compact, spaced], [indented], whitespace_pattern=" ?")
    check(PAIR, [compact, indented], [compact.replace(":", ":\f")], whitespace_pattern=r"\s*")
    check(PAIR, [compact, spaced, indented], [f" {compact}", f"{compact} "])


def test_free_whitespace_is_bounded():
    check(None, ["[" + "\n" * 64 + "]"], ["[" + "\n" * 65 + "]"])


def test_declared_order_follows_the_schema_across_keywords():
    base, own = {"allOf": [{"properties": {"x": True}}]}, {"required": ["y"], "properties": {"y": True}}
    check(base | own, ['{"x":1,"y":1}'], ['{"y":1,"x":1}'], key_order="declared")
    check(own | base, ['{"y":1,"x":1}'], ['{"x":1,"y":1}'], key_order="declared")
    check({"anyOf": base["allOf"]} | own, ['{"y":1,"x":1}'], ['{"x":1,"y":1}'], key_order="declared")
    check({"required": ["x", "y"]}, ['{"z":1,"y":1,"x":1}'], ['{"x":1}'], key_order="declared")


@pytest.mark.parametrize("key_order", ["declared", "any"])
def test_no_key_comes_twice(key_order):
    twice = ['{"a":1,"a":1}', '{"x":1,"y":1,"x":1}', r'{"x":1,"\u0078":1}']
    check({"properties": {"a": INTEGER}}, ['{"a":1,"x":1,"xx":{"x":1}}'], twice, key_order=key_order)


def test_500_optional_properties_with_extra_keys():
    schema = {"properties": {f"key{index}": INTEGER for index in range(500)}}
    value = dict.fromkeys(schema["properties"], 1) | {"extra": "x"}
    check(schema, [dumps(value), dumps(dict(reversed(value.items())))], [dumps(value | {"key499": "x"})])


def test_one_of_is_not_any_of():
    schema = {"oneOf": [{"required": ["a"]}, {"properties": {"b": INTEGER}, "additionalProperties": INTEGER}]}
    check(schema, ['{"a":"x"}', '{"b":1}', '{"a":1,"c":"x"}'], ['{"a":1}', '{"a":1,"c":1}', '{"b":"x"}', "1"])


def test_a_one_of_that_overlaps_too_much_narrows_with_a_warning():
    branches = [
        {"properties": {f"{name}{index}": INTEGER for index in range(4)}, "required": [f"{name}0"]}
        for name in "abcdef"
    ]
    with pytest.warns(ConstrainWarning, match="#/oneOf: .* valid objects"):
        accepts = acceptor({"oneOf": branches})
    assert accepts('{"c0":1,"c2":1,"a1":1,"z":null}')
    assert not accepts('{"a0":1,"f0":1}')


@pytest.mark.parametrize(
    ("items", "accepted", "rejected"),
    [
        (STRING, ['["a","ab",""]'], ['["a","b","a"]', r'["a","\u0061"]']),
        ({"type": "number"}, ["[1,12,1.5,0]"], ["[1,12,1]", "[1,1.0]", "[0,-0]", "[10,1e1]"]),
        ({"type": ["string", "boolean", "integer"]}, ['["1",1,true]'], ["[true,true]"]),
        ({"enum": [[1], {"a": 1}, 1]}, ['[{"a":1},[1],1]'], ["[[1],1,[1]]"]),
    ],
)
def test_unique_items(items, accepted, rejected):
    check({"items": items, "uniqueItems": True}, accepted, rejected)


def test_old_drafts_spell_tuples_and_dependencies_differently():
    check(DRAFT_7 | {"items": [INTEGER], "additionalItems": STRING}, ['[1,"a"]'], ["[1,1]", '["a"]'])
    dependencies = {"a": ["b"], "c": {"maxProperties": 1}}
    check(
        DRAFT_7 | {"dependencies": dependencies}, ['{"a":1,"b":1}', '{"c":1}'], ['{"a":1}', '{"b":1,"c":1}']
    )


def test_draft_2019_has_no_prefix_items_and_its_contains_evaluates_nothing():
    draft = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
    with pytest.warns(UserWarning, match="#/prefixItems is ignored"):
        check(draft | {"prefixItems": [{"type": "string"}], "items": {"type": "integer"}}, ["[1]"], ['["a"]'])
    check(draft | {"contains": {"type": "string"}, "unevaluatedItems": False}, ["1"], ['["a"]'])


def test_dependencies_evaluate_nothing():
    schema = {"properties": {"a": True}, "unevaluatedProperties": False}
    rule = {"a": {"properties": {"b": True}}}
    check(schema | {"dependencies": rule}, ['{"a":1}'], ['{"a":1,"b":1}'])
    check(schema | {"dependentSchemas": rule}, ['{"a":1,"b":1}'], ['{"b":1}'])


def test_an_embedded_document_keeps_its_own_draft():
    latest = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    small = {"$id": "urn:small", "items": {"$ref": "#/$defs/n", "maximum": 5}, "$defs": {"n": {"minimum": 0}}}
    check(DRAFT_7 | {"items": latest | small}, ["[[5]]"], ["[[6]]", "[[-1]]"])
    check({"$ref": "urn:small", "$defs": {"small": DRAFT_7 | small}}, ["[6]"], ["[-1]"])
    old = {"$schema": "http://json-schema.org/draft-04/schema#", "$id": "urn:old", "type": "integer"}
    check({"prefixItems": [old, {"type": "integer"}]}, ["[1,1.0]"], ["[1.0]"])
    named = {"a": {"properties": {"a": True}}}
    old = DRAFT_7 | {"$id": "urn:old", "$ref": "#/$defs/a", "properties": {"b": True}, "$defs": named}
    check(
        {"allOf": [{"$ref": "urn:old"}], "$defs": {"old": old}, "unevaluatedProperties": False},
        ['{"a":1}'],
        ['{"b":1}'],
    )


def test_a_keyword_of_a_later_draft_is_ignored_with_a_warning():
    schema = {"oneOf": [{"const": "a"}, {"enum": ["a", "b"]}]}
    check(DRAFT_7 | schema, ['"b"'], ['"a"', "1"])
    with pytest.warns(ConstrainWarning, match="#/oneOf/0/const is ignored"):
        check(schema | {"$schema": "http://json-schema.org/draft-04/schema#"}, ["1"], ['"a"', '"b"'])


def test_keywords_beside_a_reference_count_from_2019_on():
    schema = {"definitions": {"n": INTEGER}, "items": {"$ref": "#/definitions/n", "minimum": 5}}
    check(schema, ["[5]"], ["[1]"])
    check(DRAFT_7 | schema, ["[5]", "[1]"], ['["a"]'])


@pytest.mark.parametrize(
    "reference",
    ["#/$defs/a~1b%25", "#number", "inner.json", "inner.json#/$defs/n", "https://x.test/dir/inner.json"],
)
def test_references_within_the_document(reference):
    inner = {"$id": "inner.json", "$ref": "#/$defs/n", "$defs": {"n": INTEGER}}
    definitions = {"a/b%": INTEGER | {"$anchor": "number"}, "n": STRING, "inner": inner}
    check({"$id": "https://x.test/dir/root.json", "$defs": definitions, "$ref": reference}, ["1"], ['"a"'])


@pytest.mark.parametrize(
    ("anchor", "reference"),
    [
        ({"$dynamicAnchor": "node"}, {"$dynamicRef": "#node"}),
        ({"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
    ],
)
def test_a_dynamic_reference_finds_the_outermost_anchor(anchor, reference):
    tree = {"$id": "tree", **anchor, "type": "array", "items": reference}
    check(
        {"$id": "chain", **anchor, "$ref": "tree", "maxItems": 1, "$defs": {"t": tree}},
        ["[[[]]]"],
        ["[[[],[]]]"],
    )


def test_recursion_through_negation_ends():
    odd_depth = {"type": "array", "maxItems": 1, "items": {"type": "array", "not": {"$ref": "#"}}}
    check(odd_depth, ["[]", "[[[]]]", "[[[[[]]]]]"], ["[[]]", "[[[[]]]]"])


def test_a_schema_that_needs_an_endless_value_has_no_dead_end():
    endless = {"type": "object", "required": ["next"], "properties": {"next": {"$ref": "#/$defs/endless"}}}
    schema = {"anyOf": [{"$ref": "#/$defs/endless"}, {"type": "null"}], "$defs": {"endless": endless}}
    assert Matcher(BYTES, compile_schema(schema)).forced_bytes() == b"null"
