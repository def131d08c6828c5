"""Faults that users of other engines report, as a user would meet them."""

import gc
import json as jsonlib
import weakref

import numpy as np
import pytest

import constrain as c
from constrain import gen, json, models, select
from tests.dsl.helpers import says, scripted, specials, spelled
from tests.tiny_models import tiny_backend


def test_a_shared_first_character_is_not_forced_alone():
    table = {"Go": {"[up": 0.9}, "Go[up": {"]": 0.9}, "Go[": {"down": 0.9}}
    lm = scripted(table, ["[", "[up", "up", "down", "]"]) + "Go"
    out = lm + select(["[up]", "[down]"])
    assert (str(out), out.compute_token_ids()) == ("Go[up]", (lm + gen()).compute_token_ids())


def test_healing_backs_up_several_tokens():
    lm = scripted({"<s>": {"banana": 0.9}}, ["b", "a", "n", "banana"])
    out = lm + "ban" + gen("x", regex="[a-z]{3}")
    assert (out["x"], spelled(out)) == ("ana", ["<s>", "banana"])


def test_healing_keeps_a_final_special_token():
    lm = scripted({"": {"<|im_start|>x": 0.9, "y": 0.05}}, ["<|im_start|>x"])
    assert specials(lm + "<|im_start|>" + select(["x", "y"])) == ["<s>", "<|im_start|>"]


def test_a_masked_leading_space_is_explained():
    lm = scripted({"Pet:": {" cat": 0.9, "dog": 0.02, "cat": 0.01}}, [" cat", "dog", "cat"])
    out = lm + "Pet:" + select(["cat", "dog"], name="pet")
    explanation = out.explain("pet")
    assert out["pet"] == "dog"
    assert explanation.valid_mass == pytest.approx(0.03, abs=0.002)
    assert "space" in str(explanation)


def test_a_character_can_span_tokens():
    assert (says("🦉") + gen("x", regex="[🦀-🦉]"))["x"] == "🦉"


def test_padding_and_empty_tokens_are_never_picked():
    def script(context):
        logits = np.zeros(70)
        logits[[69, 0, 2]] = 9, 8, 1
        return logits

    lm = models.Mock(tokens=["", "a", "b"], add_bytes=False, size=70, script=script)
    assert (lm + "a" + gen("x", regex="[ab]{3}"))["x"] == "bbb"


@pytest.mark.parametrize("end", ["<a>", "<b>"])
def test_every_eos_ends_the_text_and_none_comes_early(end):
    lm = scripted({"": {end: 0.9, "1": 0.09}}, eos=["<a>", "<b>"])
    assert str(lm + gen(regex="1{2,9}")) == "11"


@pytest.mark.parametrize("number", ["7", "70", "700"])
def test_an_option_may_be_a_prefix_of_another(number):
    assert (says(f"={number},") + "=" + select([7, 70, 700], name="n"))["n"] == number


def test_the_first_token_traps_greedy_but_not_likelihood():
    lm = (
        scripted({":": {"car": 0.6, "bus": 0.3}, "car": {"rot": 0.01, "s": 0.98}}, ["car", "rot", "bus"])
        + ":"
    )
    greedy = lm + select(["carrot", "bus"], name="x")
    assert greedy["x"] == "carrot"
    assert (lm + select(["carrot", "bus"], name="x", method="likelihood"))["x"] == "bus"
    assert "myopia" in greedy.explain("x").causes


def test_a_hundred_thousand_options():
    assert (says("id 77777;") + "id " + select(range(100_000), name="n")).value("n") == 77777


def test_a_stop_inside_and_across_tokens():
    table = {
        ">": {"oakE": 0.9},
        "oakE": {"N": 0.9},
        "EN": {"Dx": 0.9},
        "=": {"a": 0.9},
        "=a": {";\n": 0.9, "b": 0.1},
    }
    lm = scripted(table, ["oakE", "Dx", ";\n"])
    assert str(lm + ">" + gen(stop="END")) == ">oak"
    assert str(lm + "=" + gen(stop=";")) == "=a"


def test_a_stop_followed_by_the_same_literal():
    out = says("Fine. Score=7") + (gen("a", stop="Score=") + "Score=" + gen("b", regex="[0-9]"))
    assert (str(out), out["a"], out["b"]) == ("Fine. Score=7", "Fine. ", "7")


def test_truncated_output_is_valid_and_says_so():
    lm = says('["' + "1" * 99)
    out = lm + json("x", schema=list[str], max_tokens=8)
    assert set(out.value("x")[0]) == {"1"}
    assert out.cut_short("x")
    assert (lm + gen("x", max_tokens=0))["x"] == ""
    assert (says("1🦉") + gen("x", max_tokens=3))["x"] == "1"
    with pytest.raises(c.BudgetError):
        lm + gen(regex="[0-9]{9}", max_tokens=3)


def test_whitespace_is_not_endless():
    lm = scripted({"": {"\n": 0.9, "]": 0.05}})
    assert jsonlib.loads(str(lm + json(schema=list[bool], whitespace_flexible=True))) == []


def test_temperature_differs_between_seeds_and_repeats_under_one():
    def sample(seed):
        return str(models.Mock().with_sampling_params({"seed": seed}) + gen(temperature=5, max_tokens=9))

    assert sample(1) == sample(1) != sample(2)


def test_the_mask_comes_first_and_nan_is_an_error():
    def lm(a, b):
        return models.Mock(
            tokens=["a", "b", "c"], add_bytes=False, script=lambda _: [a, b, -3000, *[-4000] * 3]
        )

    sampled = lm(50, -2000).with_sampling_params({"top_k": 1, "temperature": 1})
    assert str(sampled + select(["b", "c"])) == "b"
    with pytest.raises(c.NumericsError):
        lm(np.nan, 0) + select(["b", "c"])


def test_the_trace_shows_why_the_less_likely_token_won():
    lm = scripted({"a": {"a": 0.5, "b": 0.4}}).with_sampling_params({"repetition_penalty": 3})
    out = lm + "a" + select(["a", "b"], name="x")
    [trace] = out.trace("x", top=2)
    leaders = {
        stage: max(entries, key=lambda entry: entry.probability).text
        for stage, entries in trace.stages.items()
    }
    assert (out["x"], leaders["raw"], leaders["penalties"]) == ("b", "a", "b")
    assert "penalties" in str(out.trace())


def test_a_long_literal_is_only_prompt():
    grammar = c.text("") + f"{'lorem ' * 17_000}{select(['a', 'b'], name='x')}"
    assert grammar.split()[1].forced_prefix() == ""
    assert (models.Mock() + grammar)["x"] in ("a", "b")


def test_a_lexer_does_not_munch():
    assert str(says("120") + c.lark('start: /[0-9]+/ "0"')) == "120"


def test_a_cached_prompt_gives_no_stale_logits():
    lm, grammar = models.Mock(), gen(regex="[a-z]{6}")
    for prompt in ("p q r s", "p q", "p q", "p z"):
        assert (lm + prompt + grammar).compute_token_ids() == (
            models.Mock() + prompt + grammar
        ).compute_token_ids()
    assert str(lm) == ""


def test_appending_runs_no_model():
    lm = models.Mock()
    for _ in range(20_000):
        lm += "word "
    assert (len(str(lm)), lm.engine.counters.passes) == (100_000, 0)


def test_dropped_grammars_are_freed():
    lm, references = models.Mock(), []
    for index in range(500):
        grammar = gen("x", regex=f"[ab]{index}")
        references.append(weakref.ref(grammar.node))
        lm + grammar
    del grammar
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 16


def test_overflow_is_an_error_unless_a_policy_is_given():
    grammar = "1" * 50 + gen(regex="[a-z]{4}")
    with pytest.raises(c.ContextOverflowError):
        models.Mock(context_size=32) + grammar
    assert len(models.Mock(context_size=32, on_overflow="recompute", keep_head=4) + grammar) == 54


def test_one_grammar_on_two_vocabularies_with_swapped_ids():
    grammar = gen(regex="a{3}")
    first, second = (models.Mock(tokens=tokens) + grammar for tokens in (["a", "b"], ["b", "a"]))
    assert (first.compute_token_ids()[1:], second.compute_token_ids()[1:]) == ((0, 0, 0), (1, 1, 1))


def test_branches_of_a_model_with_a_sliding_window_equal_a_cold_run():
    def fresh():
        return models.from_backend(tiny_backend("mistral")) + "Once upon a time"

    values = [fresh()]
    for _ in range(4):
        values.append(values[-1] + gen(regex="[a-z ]{9}"))
    for depth in (3, 1):
        cold = fresh()
        for _ in range(depth):
            cold += gen(regex="[a-z ]{9}")
        branch = "!" + gen("x", regex="[0-9]{3}")
        assert (values[depth] + branch).log_prob("x") == (cold + branch).log_prob("x")


@pytest.mark.parametrize("after", ["", "!"])
@pytest.mark.parametrize(
    ("prompt", "tokens", "options"),
    [
        (":", ["cat\n"], ["cat", "dog"]),
        (":", ["c", "at\nx"], ["cat", "cog", "dog"]),
        (": ", [" cat\n"], ["cat", "dog"]),
        (":", ["a", " ", "c\n"], ["a", "a c", "a dog", "dog"]),
    ],
)
def test_select_is_free_gen_where_a_token_holds_an_options_end_and_more(prompt, tokens, options, after):
    table = {
        ":" + "".join(tokens[:at]): {token: 0.9, "o": 0.04, "d": 0.04} for at, token in enumerate(tokens)
    }
    lm = scripted(table, tokens) + prompt
    free = lm + gen("x", stop="\n") + after
    for out in (lm + (select(options, name="x") + after), lm.map([""], select(options, name="x") + after)[0]):
        assert (out["x"], out.compute_token_ids()) == (free["x"], free.compute_token_ids())
        assert out["x"] == "".join(tokens).strip().partition("\n")[0]
        assert not out.explain("x").causes


def test_a_token_that_goes_on_with_an_options_word_does_not_choose_it():
    lm = scripted({":": {"cats": 0.5, "caté": 0.4, "d": 0.05}}, ["cats", "caté"]) + ":"
    assert str(lm + select(["cat", "dog"])) == ":dog"
    lm = scripted({":": {"a": 0.9}, ":a": {" ": 0.9}, "a ": {"x": 0.9, "c": 0.05}}) + ":"
    assert str(lm + select(["a", "a b", "a c"])) == ":a c"


@pytest.mark.parametrize("stop", [None, ";"])
def test_a_ban_does_not_keep_a_regex_from_ending(stop):
    lm = scripted({":": {"1": 0.9}, "1": {"3": 0.5, ",": 0.3, "2": 0.1}, "12": {",": 0.5, "2": 0.3}}) + ":"
    out = lm + gen("x", regex="[0-9]+", banned="13", stop=stop, max_tokens=5)
    assert out["x"] == "1"
    assert set(out.explain("x").causes) == {"steered"}


def test_a_stop_that_no_token_can_spell_never_comes():
    lm = scripted({"": {"a": 0.9}}, ["a", "b"], add_bytes=False)
    assert str(lm + gen(regex="[ab]{2}", stop="\n")) == "aa"


def test_nested_bounds_are_exact_while_generating():
    strings = {"type": "array", "maxItems": 400, "items": {"type": "string", "maxLength": 5000}}
    chunk = "a" * 125
    long = scripted({"": {chunk: 0.6, "a": 0.2, "]": 0.1, '"': 0.05}, "[": {'"': 0.9}}, [chunk])
    assert (long + json("x", schema=strings)).value("x") == ["a" * 5000]
    many = scripted({"": {', ""': 0.9}, "[": {'""': 0.9}}, [', ""', '""'])
    assert (many + json("x", schema=strings)).value("x") == [""] * 400


def test_a_string_of_a_hundred_thousand_characters_runs_to_its_end():
    lm = scripted({"": {"a" * 250: 0.9}}, ["a" * 250])
    assert (lm + json("x", schema={"type": "string", "maxLength": 100_000})).value("x") == "a" * 100_000


def test_five_hundred_optional_properties_run_to_their_end():
    value = {f"k{index}": 1 for index in range(500)} | {"extra": 1}
    written = jsonlib.dumps(value)
    pieces = [written[at : at + 200] for at in range(0, len(written), 200)]
    schema = {"type": "object", "properties": {key: {"type": "integer"} for key in list(value)[:500]}}
    assert (says(written, tokens=pieces) + json("x", schema=schema)).value("x") == value
