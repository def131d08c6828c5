"""Ranges and multiples against exact arithmetic."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest

from tests.schema.support import acceptor, check

TESTS = {
    "minimum": lambda value, bound: value >= bound,
    "maximum": lambda value, bound: value <= bound,
    "exclusiveMinimum": lambda value, bound: value > bound,
    "exclusiveMaximum": lambda value, bound: value < bound,
    "multipleOf": lambda value, step: value % step == 0,
}


def random_decimal(rng):
    digits = "".join(rng.choices("00199234567", k=rng.randint(1, 5)))
    return Decimal(rng.choice("+-") + digits).scaleb(-rng.choice([0, 0, 1, 2, 3]))


@pytest.mark.parametrize("seed", range(6))
def test_ranges_and_multiples_are_exact(seed):
    rng = random.Random(seed)
    for _ in range(40):
        keywords = {keyword: random_decimal(rng) for keyword in rng.sample(sorted(TESTS), 2)}
        if "multipleOf" in keywords:
            keywords["multipleOf"] = Decimal(rng.choice(["0.01", "0.25", "1.5", "7", "10", "0.004", "1200"]))
        kind, negated = rng.choice(["integer", "number"]), rng.random() < 0.3
        accepts = acceptor({"type": kind} | ({"not": keywords} if negated else keywords))
        values = [random_decimal(rng) for _ in range(30)]
        for bound in keywords.values():
            values += [
                bound + Decimal(step) for step in ("0", "1", "-1", "0.0001", "-0.0001", "0.10", "-0.10")
            ]
            values += [bound * factor for factor in (-1, 3, 10)] + [Decimal(int(bound))]
        for value in values:
            inside = all(
                TESTS[keyword](Fraction(value), Fraction(bound)) for keyword, bound in keywords.items()
            )
            valid = inside != negated and (kind == "number" or value % 1 == 0)
            assert accepts(f"{value + 0:f}") == valid, (kind, negated, keywords, value)


def test_bounds_beyond_doubles_are_exact():
    check({"type": "integer", "maximum": 2**63 - 1}, [str(2**63 - 1), "-" + "9" * 30], [str(2**63)])
    check('{"maximum": 0.30000000000000000001}', ["0.30000000000000000001"], ["0.30000000000000000002"])
    check({"maximum": 1.7976931348623157e308}, ["1" + "0" * 308], ["2" + "0" * 308])


def test_an_exponent_is_allowed_only_where_no_bound_depends_on_it():
    check({"type": "number"}, ["1e5", "-2.5E-3", "-0"], ["1e", "01", "+1", ".5", "1.", "NaN"])
    check({"minimum": 0}, ["1e-5"], ["-1e-5", "-0"])
    check({"maximum": 5}, ["1"], ["1e1", "1e0"])


def test_an_integer_may_have_a_zero_fraction_except_in_draft_4():
    check({"type": "integer"}, ["1", "1.0"], ["1.5", "1.01"])
    check({"enum": [1, 2.5]}, ["1", "1.0", "2.5", "2.50"], ["true", "2", "2.05"])
    check({"$schema": "http://json-schema.org/draft-04/schema#", "type": "integer"}, ["1"], ["1.0"])


def test_draft_4_flags_make_bounds_exclusive():
    check(
        {"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, ["1.1", "2"], ["1"]
    )
