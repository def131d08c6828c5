"""Random schemas against `jsonschema`: the same verdicts, and only valid values from walks."""

import random
import warnings

import pytest

from bench.schema_walks import judge, walk
from constrain.errors import ConstrainError, SchemaError, UnsatisfiableError
from constrain.matching import Matcher
from constrain.schema import compile_schema
from tests.schema.support import BYTES, acceptor, dumps, random_schema, random_value


def compare(schema, rng):
    """Whether the schema compiled. One that warns may leave valid values out, but no more."""
    fault = judge(schema)
    with warnings.catch_warnings(record=True) as narrowed:
        warnings.simplefilter("always")
        try:
            accepts = acceptor(schema)
        except SchemaError as error:
            if "uniqueItems" in str(error):
                return False
            raise
        for text in {dumps(random_value(rng)) for _ in range(40)}:
            if accepts(text):
                assert fault(text) is None, (schema, text)
            else:
                assert narrowed or fault(text), (schema, text)
        for key_order in ("declared", "any"):
            try:
                grammar = compile_schema(schema, key_order=key_order)
                Matcher(BYTES, grammar)
            except UnsatisfiableError:
                continue
            for steps in (0, 10, 40):
                text = walk(BYTES, grammar, rng, steps)
                assert fault(text) is None, (schema, text)
    return True


@pytest.mark.parametrize("seed", range(10))
def test_random_schemas_agree_with_jsonschema(seed):
    rng = random.Random(seed)
    assert sum(compare(random_schema(rng, rng.randint(1, 3)), rng) for _ in range(40)) >= 30


KEYWORDS = """$ref $dynamicRef $recursiveRef $id id $anchor $dynamicAnchor $schema $defs type enum const
format pattern minLength maximum exclusiveMinimum multipleOf
items prefixItems additionalItems contains minContains uniqueItems
properties patternProperties additionalProperties required propertyNames dependencies dependentRequired
dependentSchemas allOf anyOf oneOf not if then unevaluatedItems unevaluatedProperties minProperties"""
ODDITIES = [
    *(
        None,
        True,
        False,
        -1,
        0,
        2.5,
        10**30,
        1e-300,
        float("nan"),
        float("inf"),
        b"x",
        {1, 2},
        {1: {}},
        [],
        {},
        [[]],
    ),
    *(
        "",
        "#",
        "#/",
        "#/not",
        "#/allOf/0",
        "#/allOf/²",
        "#x",
        "x",
        "http://[",
        "(",
        "a{2,1}",
        "\ud800",
        "string",
    ),
    *(
        "http://json-schema.org/draft-04/schema#",
        ["a", 1],
        [{"$ref": "#"}],
        {"a": None},
        {"(": {}},
        {"a": ["a"]},
    ),
]


def damaged(schema, rng):
    if isinstance(schema, list):
        return [damaged(part, rng) for part in schema]
    if not isinstance(schema, dict):
        return rng.choice(ODDITIES) if rng.random() < 0.03 else schema
    added = {rng.choice(KEYWORDS.split()): rng.choice(ODDITIES)} if rng.random() < 0.25 else {}
    return {keyword: damaged(value, rng) for keyword, value in schema.items()} | added


def survives(schema, lenient):
    try:
        compile_schema(schema, lenient=lenient)
    except ConstrainError as error:
        message = str(error)
    else:
        return True
    assert len(message) < 400
    return False


@pytest.mark.filterwarnings("ignore::constrain.errors.ConstrainWarning")
def test_damaged_schemas_compile_or_get_a_short_typed_error():
    rng = random.Random(0)
    survivors = sum(survives(damaged(random_schema(rng, 2), rng), rng.random() < 0.3) for _ in range(1000))
    assert 100 < survivors < 900
