"""Damaged schemas, and what counts as a fault in reading one."""

import json
import warnings

import jsonschema

from bench.schema_walks import judge, walk
from constrain.errors import ConstrainError
from constrain.matching import Matcher
from constrain.schema import compile_schema
from tests.schema.support import BYTES, random_schema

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
    # The judge would take a `pattern` inside an enum's value for a keyword.
    return {key: value if key == "enum" else damaged(value, rng) for key, value in schema.items()} | added


def mutant(rng):
    return damaged(random_schema(rng, rng.choice([1, 2, 2, 3])), rng)


def fault_in(schema, rng):
    """What is wrong with how `schema` is read; None if nothing is."""
    lenient = rng.random() < 0.3
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            grammar = compile_schema(schema, lenient=lenient, key_order=rng.choice(["declared", "any"]))
            Matcher(BYTES, grammar)
            text = walk(BYTES, grammar, rng, 12)
        except ConstrainError as error:
            return f"a message of {len(str(error))} characters" if len(str(error)) > 400 else None
        except Exception as error:
            return repr(error)[:200]
        return None if lenient else _disagreement(schema, text)


def _disagreement(schema, text):
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
        # `jsonschema` would fetch another document, and reads the drafts of subschemas in its own way.
        spelled = json.dumps(schema, allow_nan=False)
        fault = None if '"$' in spelled.replace('"$ref": "#"', "") else judge(schema)(text)
    except Exception:  # The judge takes fewer schemas than we do.
        return None
    return fault and f"jsonschema refuses {text!r}: {fault[:200]}"
