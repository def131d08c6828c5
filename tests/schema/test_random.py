"""Random schemas against `jsonschema`: the same verdicts, and only valid values from walks."""

import random
import re
import warnings

import pytest

from bench.schema_walks import judge, walk
from constrain.errors import SchemaError, UnsatisfiableError
from constrain.matching import Matcher
from constrain.schema import compile_schema
from tests.schema.fuzzing import fault_in, mutant
from tests.schema.support import BYTES, acceptor, dumps, random_schema, random_value


def compare(schema, rng):
    """Whether the schema compiled. One that warns may leave valid values out, but no more."""
    fault = judge(schema)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            accepts = acceptor(schema)
        except SchemaError as error:
            if "uniqueItems" in str(error):
                return False
            raise
        narrowed = any(re.search("left out|one layout", str(each.message)) for each in caught)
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


def test_damaged_schemas_compile_or_get_a_short_typed_error():
    rng = random.Random(0)
    for _ in range(400):
        schema = mutant(rng)
        assert fault_in(schema, rng) is None, schema
