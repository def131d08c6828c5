"""The forms that a schema can come in, and the values that come back."""

import copy
import dataclasses
import datetime
import enum
import ipaddress
import json
import random
import subprocess
import sys
import typing
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from typing_extensions import TypedDict

from bench.schema_walks import walk
from constrain.errors import MatchError, SchemaError
from constrain.schema import compile_schema, value_reader
from tests.schema.support import BYTES, check

TEXT = json.dumps({"enum": ["é", 1]}, indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n") + "\r\n",
        *map(TEXT.encode, ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_text_as_people_save_it(saved, tmp_path):
    check(saved, ['"é"', "1"], ["2"])
    path = tmp_path / "schema.json"
    path.write_bytes(saved.encode() if isinstance(saved, str) else saved)
    check(path, ['"é"', "1"], ["2"])


@pytest.mark.parametrize("schema", [None, True, {}, "{}"])
def test_any_json(schema):
    check(
        schema, ['{"a":[1.5,null,{"b":"c"}]}', "false", "[" * 1000 + "]" * 1000], ["", "[1,]", "{a:1}", "nul"]
    )
    assert value_reader(schema)('{"a": [1]}') == {"a": [1]}


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date
    kittens: list["Cat"] = []


@dataclasses.dataclass
class Dog:
    kind: Literal["dog"]
    size: Size
    tags: set[str]


class Square(pydantic.BaseModel):
    kind: Literal["square"] = "square"
    side: int


class Dot(pydantic.BaseModel):
    kind: Literal["dot"] = "dot"


class Standard(typing.TypedDict):
    count: int
    more: typing.NotRequired[list["Standard"]]


@dataclasses.dataclass
class Holder:
    held: Standard


class Point(TypedDict):
    at: tuple[int, Annotated[float, pydantic.Field(gt=0, le=1)]]


@pytest.mark.parametrize(
    ("schema", "result"),
    [
        (Cat, Cat),
        (Dog, Dog),
        (Point, dict),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], Cat | Dog),
        (pydantic.TypeAdapter(dict[Literal["a", "b"], bool]), dict),
        (list[pydantic.StrictInt], list),
        (int | None, int | None),
        (pydantic.UUID4, uuid.UUID),
        (datetime.datetime, datetime.datetime),
        (Annotated[Decimal, pydantic.Field(ge=0)] | str, Decimal | str),
        (Annotated[Square | Dot, pydantic.Field(discriminator="kind")], Square | Dot),
        (Standard, dict),
        (list[Holder], list),
        (Decimal, Decimal),
        (pydantic.condecimal(gt=0, max_digits=5, decimal_places=2), Decimal),
        (pydantic.condecimal(max_digits=3), Decimal),
        (pydantic.NaiveDatetime, datetime.datetime),
        (pydantic.IPvAnyAddress, ipaddress.IPv4Address | ipaddress.IPv6Address),
    ],
)
def test_python_types_read_back_whatever_is_generated(schema, result):
    grammar, read, rng = compile_schema(schema), value_reader(schema), random.Random(0)
    for _ in range(10):
        assert isinstance(read(walk(BYTES, grammar, rng, 80).decode()), result)


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        (dict[int, int], '{"-1":1}', '{"a":1}'),
        (dict[float, int], '{"1.5":1}', '{"":1}'),
        (dict[bool, int], '{"true":1}', '{"a":1}'),
        (dict[Size, int], '{"2":1}', '{"3":1}'),
        (dict[pydantic.constr(pattern="^a+$"), int], '{"aa":1}', '{"b":1}'),
        (Decimal, '"1.50"', '"a"'),
        (pydantic.condecimal(decimal_places=2), "1.25", "1.255"),
        (pydantic.condecimal(max_digits=4, decimal_places=2), "-99.99", "100"),
        (pydantic.HttpUrl, '"https://example.org/a?b"', '"ftp://example.org"'),
    ],
)
def test_what_pydantic_refuses_is_left_out_though_its_schema_allows_it(schema, accepted, rejected):
    check(schema, [accepted], [rejected])
    value_reader(schema)(accepted)
    with pytest.raises(MatchError):
        value_reader(schema)(rejected)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pydantic takes any TypedDict there")
def test_a_standard_typed_dict_that_forgot_its_bases_is_refused():
    class Derived(Standard):
        name: str

    with pytest.raises(SchemaError, match="typing_extensions"):
        compile_schema(Derived)
    with pytest.raises(pydantic.PydanticUserError):
        pydantic.TypeAdapter(Standard)


def test_a_file_name_in_a_string_gets_a_hint():
    with pytest.raises(SchemaError, match=r"pass Path\('a/b.json'\)"):
        compile_schema("a/b.json")


def test_a_validator_that_the_schema_cannot_see_gives_a_typed_error():
    def refuse(value):
        raise ValueError("too odd")

    with pytest.raises(MatchError, match=r"#/0: .*too odd"):
        value_reader(list[Annotated[int, pydantic.AfterValidator(refuse)]])("[1]")


@pytest.mark.parametrize("schema", [5, [{"type": "string"}], random.Random, Point(at=(1, 1)).keys()])
def test_what_is_no_schema_is_refused(schema):
    with pytest.raises(SchemaError):
        compile_schema(schema)


def test_the_schema_is_not_changed():
    schema = {"allOf": [{"$ref": "other.json"}], "properties": {"a": {"pattern": r"(a)\1"}}}
    before = copy.deepcopy(schema)
    with pytest.warns(UserWarning, match="not enforced"):
        compile_schema(schema, lenient=True)
    assert schema == before


def test_plain_schemas_do_not_import_pydantic():
    program = "import sys, constrain.schema as s; s.compile_schema({}); sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
