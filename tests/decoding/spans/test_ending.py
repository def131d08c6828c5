"""Stops, tokens that end a span, and spans inside other grammars."""

import math

import pytest

from constrain.backends.mock import MockBackend
from constrain.decoding import Context, Gen, Run, tempered
from constrain.errors import GrammarError, MatchError, UsageError
from constrain.grammar.nodes import Capture, Marked, Repeat
from constrain.grammar.regex import read_regex
from tests.decoding.toys import (
    captures,
    gen,
    join,
    reciting,
    run,
    scripted,
    select,
    settings,
    span_of,
    spelled,
)


def finished(started):
    started.finish()
    return started.result


@pytest.mark.parametrize("wanted", ["7", "70", "700"])
@pytest.mark.parametrize("after", ["", " apples"])
def test_an_option_that_is_a_prefix_of_another(wanted, after):
    table = {">": "7", "7": "0", "70": "0", ">" + wanted: {",": 0.5, "0": 0.3}}
    assert run(scripted([], table), join(select(["7", "70", "700"]), after)).text == wanted + after


@pytest.mark.parametrize("after", ["", "!"])
def test_a_token_that_does_not_continue_means_end_here(after):
    model = scripted([], {">": "4", "4": {",": 0.5, "2": 0.3, "</s>": 0.1}})
    result = run(model, join(gen(regex="[0-9]+"), after))
    assert result.text == "4" + after
    assert (result.steps()[1].kind, result.steps()[1].may_end) == ("end", True)


@pytest.mark.parametrize(("last", "text"), [("2,", "42"), ("2nd", "4")])
def test_the_head_of_an_ending_token_stays_unless_it_breaks_a_word(last, text):
    assert run(reciting("4", last), gen(regex="[0-9]+")).text == text


def test_a_steered_gen_masks_what_does_not_continue():
    model = scripted([], {">": "4", "4": {",": 0.5, "2": 0.3}})
    assert run(model, gen(regex="[0-9]+", steer=True)).text == "42"


@pytest.mark.parametrize(
    ("tokens", "arguments", "text", "stop_text"),
    [
        (["oakE", "N", "Dx"], {"stop": "END"}, "oak", "END"),
        (["a", ";\n"], {"stop": ";"}, "a", ";"),
        (["E", "N", "E", "N", "D"], {"stop": "END"}, "EN", "END"),
        (["oakE", "N"], {"stop": "END"}, "oakEN", ""),
        (["xab"], {"stop": ["b", "ab"]}, "x", "ab"),
        (["abcd"], {"stop": ["abcd", "bc"]}, "a", "bc"),
        (["a ", " ", "!"], {"stop": read_regex(" *!")}, "a", "  !"),
        (["1", "2,"], {"regex": "[0-9]{2}", "stop": ","}, "12", ","),
        (["1", "2", ";"], {"regex": "[0-9]{2}", "stop": [",", ";"]}, "12", ";"),
        (["1E", "X", "IT"], {"regex": "[0-9]+", "stop": ["END", "EXIT"]}, "1", "EXIT"),
        (["1E", "?"], {"regex": "[0-9]+", "stop": "END"}, "1", ""),
        (["1E"], {"regex": "[0-9]+", "stop": "END"}, "1", ""),
        (["3", ".", "1", "."], {"regex": r"\d\.\d+", "stop": "."}, "3.1", "."),
        (["é", "。x"], {"stop": "。"}, "é", "。"),
    ],
)
def test_stops(tokens, arguments, text, stop_text):
    result = run(reciting(*tokens), gen(stop_name="stop", **arguments))
    assert (result.text, span_of(result, Gen).stop_text) == (text, stop_text)
    assert "".join(spelled(result.context)) == ">" + text


@pytest.mark.parametrize("after", ["", "!"])
def test_the_beginning_of_a_stop_after_a_complete_text_is_dropped(after):
    result = run(reciting("1", "2E", "ND"), join(gen(regex="[0-9]{2}", stop="END"), after))
    assert result.context.text == "".join(spelled(result.context)) == ">12" + after


def test_a_stop_can_begin_in_given_text():
    context = Context(scripted(["ND"], {"E": "ND"})).append(">")
    assert finished(Run(context, gen(stop="END"), settings(), given=b"aE")).text == "a"


def test_a_stop_followed_by_the_same_literal():
    model = scripted(["Score", "=", "ok "], {">": "ok ", "ok ": "Score", "Score": "=", "=": "7"})
    result = run(model, join(gen("a", stop="Score="), "Score=", gen("b", "[0-9]")))
    assert (result.text, captures(result)) == ("ok Score=7", {"a": "ok ", "b": "7"})


@pytest.mark.parametrize("tokens", [["a", "b;c"], ["ab"]])
def test_a_suffix_stays_outside_the_capture(tokens):
    result = run(reciting(*tokens), gen("x", suffix=";"))
    assert (result.text, captures(result)) == ("ab;", {"x": "ab"})


def test_a_stream_never_shows_part_of_a_stop():
    steps = Run(Context(reciting("oakE", "N", "o E", "N", "Dx")).append(">"), gen(stop="END"), settings())
    assert [steps.visible for _ in steps] == ["oak", "oak", "oakENo ", "oakENo ", "oakENo "]


def test_an_empty_stop_is_refused():
    with pytest.raises(GrammarError, match="empty"):
        gen(stop="")


def test_eos_ends_a_gen_in_the_middle_of_a_grammar():
    model = scripted([], {">": "a", "a": ",", "a,": "b", "b,": "c"})
    result = run(model, join(gen("x"), ",", gen("y")))
    assert captures(result) == {"x": "a,b", "y": "c"}


def test_gens_inside_a_select_and_a_repeat():
    item = join("-", gen(regex="[a-z]+", max_tokens=2), ";")
    result = run(scripted([], {"": {"a": 0.5, "-": 0.2}}), select(["none", Repeat(item, 2, 2)]))
    assert result.text == "-aa;-aa;"


def test_adjacent_gens_each_get_their_own_budget():
    result = run(scripted([], {"": "a"}), join(gen("x", max_tokens=40), gen("y", max_tokens=2)))
    assert captures(result) == {"x": "a" * 40, "y": "aa"}


def test_the_turn_of_a_repeat_that_begins_at_a_stop_has_its_budget():
    model = scripted(["a;"], {">": "a;", "a": "b", "b": "b", "bbbb": "</s>"})
    assert run(model, Repeat(gen(stop=";", max_tokens=2), 2, 2)).text == "abb"


def test_a_gen_whose_start_is_settled_late_keeps_its_budget():
    result = run(reciting(*"aaabcccccc"), join(gen("x", "a+"), gen("y", "aabc*", max_tokens=5)))
    assert captures(result) == {"x": "a", "y": "aabcc"}


@pytest.mark.parametrize("after", ["", "!"])
@pytest.mark.parametrize("item", [gen(stop="\n"), gen(regex="a*")])
def test_a_repeat_of_empty_gens_comes_to_an_end(item, after):
    assert run(scripted([], {"": {"\n": 0.5, "!": 0.2}}), join(Repeat(item), after)).text == after


def test_the_model_still_chooses_after_a_repeat_of_empty_gens():
    grammar = join(Repeat(gen(stop="\n")), "END", select(["a", "b"]))
    assert run(scripted([], {"": {"\n": 0.5, "b": 0.2}}), grammar).text == "ENDb"


def test_a_temperature_holds_for_its_span_alone():
    model = scripted([], {"": {"a": 0.4, "b": 0.3, "c": 0.3}})
    letters = "[abc]{12}"
    grammar = join(
        gen("x", letters), gen("y", letters, temperature=5), tempered(gen("z", letters, temperature=0), 5)
    )
    results = [captures(run(model, grammar, seed=seed)) for seed in (1, 2, 1)]
    assert {each["x"] for each in results} == {each["z"] for each in results} == {"a" * 12}
    assert results[0] == results[2] != results[1]


def test_a_token_that_runs_into_a_span_has_its_temperature():
    model = scripted([" a", " b"], {"": {" a": 0.51, " b": 0.49}})
    grammar = join("x ", gen(regex="[ab]", temperature=1))
    assert {run(model, grammar, seed=seed).text for seed in range(12)} == {"x a", "x b"}


def test_log_probs_are_raw_and_count_forced_tokens():
    model = scripted([], {"": {"a": 0.5, "b": 0.2, "-": 0.1}})
    result = run(model, Marked(join(select(["b", "c"], "x"), "--", select(["a", "c"], "y")), Capture("all")))
    found = {span.label.name: span.log_prob() for span in result.spans if isinstance(span.label, Capture)}
    assert found == pytest.approx({"x": math.log(0.2), "y": math.log(0.5), "all": math.log(0.001)}, abs=1e-5)


def test_the_output_can_begin_with_given_text():
    context = Context(scripted([], {"b": "c"})).append(">")
    assert finished(Run(context, gen(regex="[a-z]+"), settings(), given=b"ab")).text == "abc"
    with pytest.raises(MatchError, match="byte 1"):
        Run(context, gen(regex="[a-z]+"), settings(), given=b"a1")


def test_empty_and_huge_lists():
    with pytest.raises(GrammarError, match="at least one"):
        select([])
    with pytest.raises(UsageError, match="method"):
        select(["a"], method="best")
    assert (
        run(MockBackend("<s>>item 73519."), select([f"item {n}." for n in range(100_000)])).text
        == "item 73519."
    )
