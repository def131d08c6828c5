"""`max_tokens` gives a valid text, or says at once that it cannot."""

import json
import math

import pytest

from constrain.decoding import Limit, limited
from constrain.errors import BudgetError, UsageError
from constrain.grammar.nodes import Repeat
from constrain.grammar.regex import read_regex
from tests.decoding.toys import captures, gen, join, reciting, run, scripted, span_of

STRING = read_regex(r'"[^"\\\x00-\x1f]*"')
STRINGS = join("[", STRING, Repeat(join(",", STRING)), "]")


def test_a_string_that_never_closes_gives_valid_json():
    result = run(scripted([], {"": "a"}), limited(STRINGS, 8))
    assert json.loads(result.text) == ["aaaa"]
    assert result.cut_short
    assert [step.data for step in result.steps() if step.kind == "closing"] == [b'"', b"]"]


def test_output_that_just_fits_is_not_touched():
    result = run(reciting('["', "a", "b", '"]'), limited(STRINGS, 4))
    assert (result.text, result.cut_short) == ('["ab"]', False)


def test_no_budget_gives_the_empty_text():
    model = scripted(["xa"], {"": "xa"})
    assert captures(run(model, gen("x", max_tokens=0))) == {"x": ""}
    assert model.counters.passes == 0
    assert captures(run(model, join("x", limited(gen("y"), 0), "b"))) == {"y": ""}
    with pytest.raises(BudgetError):
        gen(regex="a+", max_tokens=0)


@pytest.mark.parametrize("limit", [2, 3, 4])
def test_a_cut_inside_a_character_invents_none(limit):
    model = reciting("a", *(bytes([byte]) for byte in "🦉".encode()))
    assert run(model, gen(max_tokens=limit)).text == "a"


def test_a_budget_that_is_too_small_is_refused_before_the_model_runs():
    model = scripted([], {"": "a"})
    with pytest.raises(BudgetError, match=r"max_tokens is 3, but the shortest valid text takes 4"):
        run(model, join(gen(), limited(STRINGS, 3)))
    assert model.counters.passes == 0


@pytest.mark.parametrize("tokens", [["hello"], ["hel", "lo"]])
def test_a_text_with_fewer_tokens_than_the_shortest_is_not_refused(tokens):
    result = run(reciting(*tokens), gen(regex="[a-z]{5}", max_tokens=len(tokens)))
    assert (result.text, result.cut_short) == ("hello", False)


def test_an_outer_budget_cuts_an_inner_gen():
    grammar = limited(join(gen("x", max_tokens=2), "|", gen("y", "a+", max_tokens=9), "|", gen("z", "b+")), 7)
    result = run(scripted([], {"": "a"}), grammar)
    assert captures(result) == {"x": "aa", "y": "aa", "z": "b"}


def test_only_spans_that_a_budget_touched_are_cut_short():
    result = run(
        reciting("a", ";", "b", "c", "d"), join(gen("x", "[a-z]+", max_tokens=5), ";", gen("y", max_tokens=2))
    )
    flags = {span.label.name: span.cut_short for span in result.spans if hasattr(span.label, "name")}
    assert flags == {"x": False, "y": True}


def test_closing_tokens_count_in_the_log_prob():
    result = run(scripted([], {"": {"a": 0.5, "!": 0.25}}), gen(regex="a+!", max_tokens=3))
    assert result.text == "aa!"
    assert span_of(result, Limit).log_prob() == pytest.approx(math.log(0.5 * 0.5 * 0.25), abs=1e-5)


@pytest.mark.parametrize("bad", [-1, 1.5, "3", True])
def test_a_bad_budget(bad):
    with pytest.raises(UsageError, match="max_tokens"):
        gen(max_tokens=bad)
