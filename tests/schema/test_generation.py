"""What a model is kept from writing, and what a schema's author is told."""

import dataclasses
import datetime
import decimal
import enum
import itertools
import json
import random
import warnings
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import constrain as c
from bench.schema_walks import judge, walk
from constrain import models
from constrain.errors import SchemaError, UnsatisfiableError, UsageError
from tests.schema.support import BYTES, acceptor, check, dumps, random_schema, random_value


@pytest.mark.parametrize(
    "schema", [{"type": "integer"}, {"type": ["integer", "null"], "minimum": 1}, {"enum": [7, 8]}, int]
)
def test_a_generated_integer_is_one_that_int_reads(schema):
    assert (models.Mock("<s>7.000") + c.json("n", schema=schema, max_tokens=9))["n"].isdigit()
    assert bool(c.json(schema=schema, numbers="any").match("7.0")) == (schema is not int)


@pytest.mark.parametrize("schema", [int, float, None, {"multipleOf": 0.7, "type": "number"}, {"enum": [0.5]}])
def test_no_number_is_endless(schema):
    grammar = c.json(schema=schema)
    for start, digit in itertools.product(["7", "-7", "0.5", "1e-"], "07"):
        assert not grammar.match(start + digit * 400, allow_partial=True)


def test_a_model_stuck_on_digits_still_gives_a_number():
    lm = models.Mock(script=lambda context: {"7": 0.99}, context_size=1000)
    assert (lm + "N: " + c.json("n", schema=int)).value("n") == int("7" * 300)


def test_a_number_has_room_for_its_own_bounds():
    assert c.json(schema={"type": "integer", "minimum": 10**350}).match(str(10**351))


NEVER = {"type": "string", "pattern": "^a{5}$", "maxLength": 4}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "integer", "minimum": 5, "maximum": 4}, None),
        ({"type": "array", "items": NEVER, "minItems": 1}, None),
        ({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}}, None),
        (
            {"type": "object", "required": ["a"], "properties": {"a": NEVER, "b": {"type": "null"}}},
            {"type": "object", "required": ["a"], "properties": {"a": NEVER}},
        ),
        (
            {"properties": {"a": NEVER}, "additionalProperties": False, "required": ["a"], "type": "object"},
            {"properties": {"a": NEVER}, "required": ["a"], "type": "object"},
        ),
        ({"multipleOf": 6, "not": {"multipleOf": 3}}, None),
        (
            {"type": "object", "minProperties": 2, "properties": {"a": {}}, "additionalProperties": False},
            None,
        ),
        ({"type": "object", "minProperties": 2, "propertyNames": {"maxLength": 0}}, None),
        ({"type": "object", "required": ["a", "b"], "maxProperties": 1}, None),
        (
            {
                "type": "object",
                "required": ["a"],
                "dependentRequired": {"a": ["b"]},
                "properties": {"b": False},
            },
            None,
        ),
        ({"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, None),
        ({"type": "string", "pattern": r"^(?=.{0,2}$)\w+@\w+"}, None),
    ],
)
def test_an_impossible_schema_names_its_cause_when_built(schema, cause):
    with pytest.raises(SchemaError) as caught:
        c.json(schema=schema | {"title": "no cause"})
    assert isinstance(caught.value, UnsatisfiableError)
    assert str(caught.value).endswith(json.dumps(cause or schema))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "string", "age": "integer"}, "# has no keyword"),
        ({"items": {"name": {"type": "string"}}}, "#/items has no keyword"),
        ({"type": "string", "maxlength": 3}, "#/maxlength .* maxLength"),
        ({"properties": {"a": {"type": "array", "min_items": 3}}}, "#/properties/a/min_items .* minItems"),
        ({"type": "string", "maxLenght": 3}, "#/maxLenght .* maxLength"),
        ({"type": "number", "minimun": 3}, "#/minimun .* minimum"),
        ({"type": "object", "requred": ["a"]}, "#/requred .* required"),
        ({"type": "object", "name": {"type": "string"}}, "# has no keyword for its fields"),
        ({"type": "array", "maxLength": 3}, "#/maxLength has no effect on the type array"),
        ({"items": {"type": "string", "minimum": 3}}, "#/items/minimum has no effect on the type string"),
    ],
)
def test_a_schema_that_cannot_mean_what_it_says_warns(schema, message):
    with pytest.warns(c.ConstrainWarning, match=message):
        c.json(schema=schema)


def test_annotations_and_extensions_do_not_warn():
    with warnings.catch_warnings(action="error"):
        assert c.json(schema={"title": "string", "x-kind": "object", "properties": {"a": {"unit": "kg"}}})
        assert c.json(schema={"type": "integer", "format": "int32", "x-minimum": 1, "formal": True})
        assert c.json(schema={"type": "object", "required": ["a"], "title": "string"})


@pytest.mark.parametrize(
    ("wrapper", "key"),
    [
        ({"name": "n", "strict": True, "schema": {"type": "integer"}}, "schema"),
        ({"name": "n", "inputSchema": {"type": "integer"}}, "inputSchema"),
        ({"type": "function", "function": {"name": "n", "parameters": {}}}, "function"),
    ],
)
def test_a_wrapped_schema_is_refused(wrapper, key):
    with pytest.raises(SchemaError, match=f"under '{key}'"):
        c.json(schema=wrapper)


class Kind(enum.Enum):
    CAT = "cat"
    DOG = "dog"


class Cat(pydantic.BaseModel):
    kind: Literal[Kind.CAT]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal[Kind.DOG]


class Nested(pydantic.BaseModel):
    city: Literal["Oslo"] = pydantic.Field(validation_alias=pydantic.AliasPath("address", "city"))
    floor: bool = pydantic.Field(validation_alias=pydantic.AliasPath("address", "floors", 1))
    last: bool = pydantic.Field(validation_alias=pydantic.AliasChoices(pydantic.AliasPath("flags", -1)))


@dataclasses.dataclass
class Placed:
    city: Annotated[bool, pydantic.Field(validation_alias=pydantic.AliasPath("address", "city"))]


@pytest.mark.parametrize(
    "kind",
    [
        Cat,
        list[Cat | Dog],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        Nested,
        Placed,
        datetime.timedelta,
    ],
)
def test_what_is_generated_for_a_type_is_a_value_of_it(kind):
    grammar, read, rng = c.json(schema=kind), c.schema.value_reader(kind), random.Random(0)
    for _ in range(10):
        value = read(walk(BYTES, grammar, rng))
        assert pydantic.TypeAdapter(kind).validate_python(value) == value


@pytest.mark.parametrize(
    "value",
    [
        *(datetime.timedelta(*parts) for parts in [(), (0, 1.5), (-1, 7), (400, 3601)]),
        datetime.time(9, 30),
        datetime.time(9, 30, 0, 5, datetime.UTC),
        datetime.datetime(2024, 2, 29, 9, 30),
        decimal.Decimal("1E+3"),
    ],
)
def test_what_pydantic_writes_is_accepted(value):
    assert c.json(schema=type(value)).match(pydantic.TypeAdapter(type(value)).dump_json(value))


def test_references_to_documents_that_the_caller_supplies(tmp_path):
    (tmp_path / "size.json").write_text('{"$defs": {"small": {"maximum": 3}}, "$ref": "#/$defs/small"}')
    documents = {
        "https://example.org/parts/box.json": {"properties": {"size": {"$ref": "size.json"}}},
        "https://example.org/parts/size.json": tmp_path / "size.json",
        "never.json": False,
    }
    schema = {
        "items": {"$ref": "https://example.org/parts/box.json"},
        "properties": {"a": {"$ref": "never.json"}},
    }
    check(schema, ['[{"size": 3}]', "{}"], ['[{"size": 4}]', '{"a": 1}'], documents=documents)
    with pytest.raises(UsageError, match="documents"):
        c.json(schema=schema, documents=[schema])


def test_relative_documents_are_found_however_their_paths_are_spelled():
    documents = {
        "./a.json": {"$ref": "sub/b.json"},
        "sub/b.json": {"prefixItems": [{"$ref": "../c.json"}, {"$ref": "../../c.json"}]},
        "c.json": {"const": "here"},
        "../c.json": {"const": "above"},
    }
    for path in ("a.json", "./a.json", "sub/../a.json"):
        check({"$ref": path}, ['["here","above"]'], ['["here","here"]'], documents=documents)


def test_a_document_is_read_by_its_own_draft():
    latest = {"$schema": "https://json-schema.org/draft/2020-12/schema", "$dynamicAnchor": "node"}
    documents = {
        "urn:tree": latest | {"type": "array", "items": {"$dynamicRef": "#node"}},
        "urn:chain": latest | {"$ref": "urn:tree", "maxItems": 1},
        "https://example.org/old": {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "items": {"id": "sub/", "items": {"$ref": "leaf"}},
        },
        "https://example.org/leaf": {"type": "null"},
        "https://example.org/sub/leaf": {"type": "boolean"},
    }
    old_root = {"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "urn:chain"}
    check(old_root, ["[[[]]]"], ["[[[],[]]]"], documents=documents)
    check({"$ref": "https://example.org/old"}, ["[[true]]"], ["[[null]]"], documents=documents)


def test_a_document_that_is_not_json_is_named():
    with pytest.raises(SchemaError, match=r"^b\.json is not JSON: line 1"):
        c.json(schema={}, documents={"a.json": "{}", "b.json": "{"})


@pytest.mark.parametrize(
    "uri", ["https://json-schema.org/draft/2020-12/schema", "http://json-schema.org/draft-04/schema#"]
)
def test_the_metaschemas_need_not_be_supplied(uri):
    check({"$ref": uri}, ['{"items": {"minLength": 1}}'], ['{"items": {"minLength": -1}}'])


def test_distinct_objects_run_out_without_a_dead_end():
    item = {
        "properties": {"id": {"type": "string"}, "on": {"type": "boolean"}},
        "additionalProperties": False,
    }
    grammar = c.json(schema={"items": item | {"type": "object"}, "uniqueItems": True})
    both = '[{"id": "a", "on": true}, {"id": "a", "on": false}, {"id": "a"'
    assert grammar.match(both + "}]")
    assert not grammar.match(both + ",", allow_partial=True)


def test_a_set_of_models_is_generated_without_a_warning():
    point = pydantic.create_model("Point", __config__={"frozen": True}, x=(int, ...))
    with warnings.catch_warnings(action="error"):
        grammar = c.json(schema=set[point])
    assert grammar.match('[{"x": 1}, {"x": 2}]')
    assert not grammar.match('[{"x": 1}, {"x": 1}]')


def test_a_free_layout_is_not_kept_inside_distinct_objects_silently():
    schema = {"items": {"type": "object", "additionalProperties": {"type": "null"}}, "uniqueItems": True}
    with pytest.warns(c.ConstrainWarning, match="#/uniqueItems: .* one layout"):
        assert not c.json(schema=schema, whitespace_flexible=True).match('[{"a": null}, {"a":null}]')


def test_each_branch_of_a_tagged_union_keeps_its_key_order_among_distinct_items():
    def branch(tag, *names):
        return {
            "type": "object",
            "properties": {"kind": {"const": tag}} | dict.fromkeys(names, NUMBER),
            "required": ["kind"],
        }

    schema = {"items": {"anyOf": [branch("x", "b"), branch("y", "a", "b")]}, "uniqueItems": True}
    with warnings.catch_warnings(action="error"):
        grammar = c.json(schema=schema)
    item = {"kind": "y", "a": 1, "b": 2}
    assert grammar.match(dumps([item, {"kind": "x", "b": 2}]))
    assert not grammar.match(dumps([item, item]))
    schema["items"]["anyOf"][0] = branch("y", "b")
    with pytest.warns(c.ConstrainWarning, match="key order"):
        assert not c.json(schema=schema).match(dumps([item, {"kind": "y", "b": 2, "a": 1}]))


NUMBER = {"type": "number"}
TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}


@pytest.mark.filterwarnings("ignore::constrain.errors.ConstrainWarning")
def test_items_that_differ_in_their_first_member_are_free_in_the_rest():
    item = {"type": "object", "properties": {"id": NUMBER, "tags": TAGS}, "required": ["id"]}
    distinct = [{"id": 1, "tags": ["a", "b"]}, {"id": 12, "x": 0, "y": 0, "tags": ["a", "b"]}, {"id": 2}]
    check(
        {"items": item, "uniqueItems": True},
        [dumps(distinct), json.dumps(distinct, indent=2), '[{"id": 1, "tags": ["a"]}, {"id": 1}]'],
        [
            dumps([*distinct, distinct[0]]),
            '[{"id": 1, "tags": ["a", "b"]}, {"id": 1.0, "tags": ["a", "b"]}]',
            '[{"id": 1, "tags": ["a", "a"]}]',
            '[{"id": 1, "id": 2}]',
        ],
    )


@pytest.mark.filterwarnings("ignore::constrain.errors.ConstrainWarning")
@pytest.mark.parametrize("seed", range(30))
def test_items_told_apart_by_their_first_member_are_valid(seed):
    rng = random.Random(seed)
    first = {"type": "object", "properties": {"a": {"type": ["integer", "string"]}, "tags": TAGS}}
    schema = {"type": "array", "items": {"allOf": [first, random_schema(rng, 1, theme="object")]}}
    schema |= {"uniqueItems": True, "maxItems": 3}
    grammar, fault = c.json(schema=schema), judge(schema)
    for _ in range(6):
        assert fault(walk(BYTES, grammar, rng, rng.choice([12, 40]))) is None
    for rest in (value for _ in range(40) if isinstance(value := random_value(rng), dict)):
        items = [{"a": number, "tags": ["x", "y"]} | rest for number in (1, 2)]
        for text in map(dumps, (items, items[:1] * 2)):
            assert not grammar.match(text) or fault(text) is None


def test_a_schema_whose_values_are_all_left_out_is_not_called_impossible():
    schema = {
        "type": "array",
        "items": {"type": "object", "minProperties": 2},
        "minItems": 1,
        "uniqueItems": True,
    }
    with pytest.warns(c.ConstrainWarning), pytest.raises(SchemaError, match=r"can be written.*#/uniqueItems"):
        c.json(schema=schema)


@pytest.mark.filterwarnings("ignore::constrain.errors.ConstrainWarning")
@pytest.mark.parametrize("seed", range(60))
def test_distinct_items_of_any_schema_are_valid(seed):
    rng = random.Random(seed)
    item = {"anyOf": [random_schema(rng, 2, theme=theme) for theme in ("object", "object", "array")]}
    schema = {"type": "array", "items": item, "uniqueItems": True}
    try:
        grammar, accepts = c.json(schema=schema), acceptor(schema)
    except SchemaError:
        return
    validator = jsonschema.Draft202012Validator(schema)
    for _ in range(3):
        assert judge(schema)(walk(BYTES, grammar, rng)) is None
    for value in (random_value(rng) for _ in range(100)):
        twin = dict(reversed(value.items())) if isinstance(value, dict) else value
        assert not accepts(dumps([value, twin]))
        assert not accepts(dumps([value])) or validator.is_valid([value])
