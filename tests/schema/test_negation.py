"""What we cannot be sure of, such as a leap second, is let through neither by a schema nor by its `not`."""

import random
import re

import jsonschema
import pytest

from tests.schema.support import acceptor, check, dumps

# For each format: one that we write, valid ones that we do not, and one that no validator takes.
TEXTS = {
    "date": ("2020-02-29", ["0000-02-29"], "2021-02-29"),
    "time": ("23:59:59Z", ["23:59:60Z", "15:59:60.5-08:00"], "24:00:00Z"),
    "date-time": ("1990-12-31T23:59:59Z", ["1990-12-31T23:59:60Z", "0000-01-01t00:00:00z"], "1990-12-31"),
    "duration": ("P1D", ["p1d", "P1Y2D"], "Paris"),
    "email": ("a@b.c", ["a@[ipv6:::1]"], "nobody"),
    "idn-email": ("é@b.c", ['"é"@b.c'], "nobody"),
    "hostname": ("a.b", ["xn--bcher-kva.example", "a.b."], "a b"),
    "idn-hostname": ("a.b", ["bücher.example", "실례.테스트"], "a..b"),
    "uri": ("a:b", ["a://[V1.b]"], "/path"),
    "uri-reference": ("/path", ["//[V1.b]"], "a b"),
    "iri": ("a:é", ["a:?\ue000", "a:\U000e1000"], "é"),
    "iri-reference": ("é", ["?\ue000"], "a\\b"),
    "uri-template": ("{a}", ["it's", "\ue000"], "{a"),
    "relative-json-pointer": ("0/a", ["0+1/a"], "/a"),
    "regex": ("a+", ["(?<n>a)", r"(a)\1", "((((a))))"], "*a"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_no_valid_text_passes_for_an_invalid_one(name):
    written, left_out, invalid = TEXTS[name]
    valid = [dumps(text) for text in (written, *left_out)]
    check({"format": name}, valid[:1], valid[1:])
    check({"not": {"format": name}}, [dumps(invalid)], valid)
    check({"oneOf": [{"type": "string"}, {"format": name}]}, [dumps(invalid)], valid)


LEAP, PLAIN, NO_LEAP = "23:59:60Z", "23:59:59Z", "12:00:60Z"
SCALARS = [LEAP, PLAIN, NO_LEAP, "noon", 1, 1.0, 2.0, 1.5]
VALUES = [*SCALARS, *([each] for each in SCALARS), *({"a": each} for each in SCALARS)]
VALUES += [{each: 1} for each in SCALARS[:4]]
FORMATS = jsonschema.FormatChecker([])
FORMATS.checks("time")(lambda value: not isinstance(value, str) or value in (LEAP, PLAIN))


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, rng.randrange(depth))

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    leaves = [
        lambda: {"format": "time"},
        lambda: {"type": "integer"},
        lambda: {"type": "integer", "minimum": 1, "maximum": 2},
        lambda: {"multipleOf": 1},
        lambda: {"enum": rng.sample(VALUES, 2) + rng.sample(SCALARS, 2)},
        lambda: {"pattern": "60"},
    ]
    branches = [
        *[lambda: {"not": inner()}] * 3,
        *[lambda: {rng.choice(["allOf", "anyOf", "oneOf"]): several()}] * 3,
        lambda: {"items": inner()},
        lambda: {"properties": {"a": inner()}, "required": ["a"]},
        lambda: {"propertyNames": inner()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
    ]
    return rng.choice(branches if depth else leaves)() | (rng.choice(leaves)() if rng.random() < 0.3 else {})


@pytest.mark.filterwarnings("ignore::constrain.errors.ConstrainWarning")
@pytest.mark.parametrize("validator", [jsonschema.Draft4Validator, jsonschema.Draft7Validator])
def test_random_negations_accept_nothing_invalid_and_lose_only_what_is_in_doubt(validator):
    rng = random.Random(0)
    doubtful = re.compile(r":60Z|\.0" if validator is jsonschema.Draft4Validator else ":60Z")
    for _ in range(120):
        schema = random_schema(rng, 4)
        is_valid = validator(schema, format_checker=FORMATS).is_valid
        accepts = acceptor(schema | {"$schema": validator.META_SCHEMA["$schema"]})
        for value in VALUES:
            text = dumps(value)
            if accepts(text):
                assert is_valid(value), (schema, text)
            else:
                assert not is_valid(value) or doubtful.search(text), (schema, text)


def test_a_draft_4_integer_has_no_fraction_under_any_number_of_nots():
    schema = {"enum": [1], "not": {"not": {"type": "integer"}}}
    check(schema | {"$schema": "http://json-schema.org/draft-04/schema#"}, ["1"], ["1.0"])
    check(schema, ["1", "1.0"], ["2"])
