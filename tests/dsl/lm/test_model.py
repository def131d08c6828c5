"""The `lm` value: captures, probabilities, settings and streams."""

import copy
import enum
import math
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

import constrain as c
from constrain import gen, models, select
from tests.dsl.helpers import says, scripted
from tests.tiny_models import tiny_folder, tiny_model, tiny_tokenizer


def test_importing_loads_no_heavy_library():
    heavy = "{'torch', 'transformers', 'matplotlib', 'pydantic', 'lark', 'rich'}"
    code = f"import sys, constrain; from constrain import *; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_an_lm_never_changes():
    lm = says("a=1") + "a="
    out = lm + gen("x", regex="[0-9]")
    changed = out.set("y", ["p"]).remove("x") + select(["q"], name="y", list_append=True)
    assert (str(lm), len(lm), "x" in lm, lm.get("x", 5)) == ("a=", 2, False, 5)
    assert (out["x"], "y" in out, changed["y"], "x" in changed) == ("1", False, ["p", "q"], False)
    assert str(copy.deepcopy(out)) == "a=1"
    assert (str(out.reset()), "x" in out.reset(), out.reset(clear_variables=False)["x"]) == ("", False, "1")
    with pytest.raises(c.UsageError, match=r"lm\.set"):
        out["x"] = "2"
    with pytest.raises(KeyError, match="no capture is named 'z'; the lm has 'x'"):
        out["z"]
    with pytest.raises(c.UsageError, match="not int"):
        lm + 3


def test_stops_and_suffixes():
    lm = says("one, two. three")
    out = lm + gen("x", stop=[".", ";"], save_stop_text=True)
    assert (str(out), out["x"], out["x_stop_text"]) == ("one, two", "one, two", ".")
    out = lm + gen("x", stop_regex=r",\s", save_stop_text="why")
    assert (str(out), out["why"]) == ("one", ", ")
    out = lm + gen("x", suffix=".")
    assert (str(out), out["x"]) == ("one, two.", "one, two")


def test_value_is_the_python_object():
    class Pet(BaseModel):
        age: int = Field(ge=0, le=9)

    @dataclass
    class Flag:
        on: bool

    lm = says('2.5 {"age": 7} {"on": true} [1] 1+2') + select([1, 2.5, "x"], name="n") + " "
    lm += c.json("pet", schema=Pet) + " " + c.capture(c.json(schema=Flag), "flag") + " " + c.json("any") + " "
    lm += c.lark('start: D "+" D\nD: /[0-9]/', name="sum")
    assert [lm.value(name) for name in ("n", "pet", "flag", "any")] == [2.5, Pet(age=7), Flag(True), [1]]
    assert (lm["n"], lm.value("sum").children) == ("2.5", ["1", "2"])


def test_an_enum_gives_its_member():
    size = enum.Enum("Size", {"SMALL": "s", "LARGE": "l"})
    assert (says("l") + select(size, name="size")).value("size") is size.LARGE


def test_lark_takes_a_schema_and_rule_options_and_gbnf_runs():
    source = 'start: word "=" data\nword[capture, stop=";"]: /[a-z;]+/\ndata: %json {"type": "integer"}'
    out = models.Mock(["<s>ab;", "<s>ab=12<s>"]) + c.lark(source)
    assert (str(out), out["word"]) == ("ab=12", "ab")
    rules = 'root ::= "x" [0-9]+'
    assert (says("x42") + c.gbnf(rules, name="g"))["g"] == "x42"
    assert c.lark(c.gbnf_to_lark(rules)).match("x42")


def test_log_prob_is_the_models_own_for_every_kind_of_capture():
    lm = scripted({"Q": {"a": 0.5, "b": 0.2}, "Qa": {"!": 0.25, "?": 0.5}, "Qa!": {".": 0.125}}) + "Q"
    with c.block("all"):
        out = lm + select(["a", "b"], name="x") + c.capture("!", "forced") + "."
    assert out.log_prob("x") == pytest.approx(math.log(0.5))
    assert out.log_prob("forced") == pytest.approx(math.log(0.25))
    assert out.log_prob("all") == pytest.approx(math.log(0.5 * 0.25 * 0.125))
    assert (out.set("y", "z").log_prob("y"), out.log_prob("missing", 1)) == (None, 1)


def test_probabilities_are_keyed_by_the_options_themselves():
    lm = scripted({"=": {"1": 0.6, "2": 0.2, "x": 0.2}, ",": {"1": 0.1, "2": 0.9}})
    digit = select([1, 2], name="n", list_append=True)
    first, second = (lm + f"={digit},{digit}").probabilities("n")
    assert first == pytest.approx({1: 0.75, 2: 0.25})
    assert first.outside == pytest.approx(0.2)
    assert second == pytest.approx({1: 0.1, 2: 0.9})
    with pytest.raises(c.UsageError, match="not a select"):
        (lm + "=" + gen("g")).probabilities("g")


def test_cut_short_tells_which_capture_met_its_budget():
    out = says("1 2345678") + gen("a", stop=" ", max_tokens=5) + " "
    assert not out.cut_short()
    with c.block("both"):
        out += c.token_limit(gen("b"), 2)
    assert (out["b"], out.cut_short("a"), out.cut_short("b"), out.cut_short("both")) == (
        "23",
        False,
        True,
        True,
    )
    assert out.cut_short()


def test_n_gives_different_samples_and_goes_on_from_the_first():
    lm = models.Mock() + "x"
    options = {"regex": "[a-z]{8}", "temperature": 1.0}
    out = lm.set("s", "old") + gen("s", n=4, **options)
    assert len(set(out["s"])) == len(out.log_prob("s")) == 4
    assert str(out) == "x" + out["s"][0] == str(lm + gen(**options))
    neighbour = lm.with_sampling_params({"seed": 1}) + gen("s", n=4, **options)
    assert not set(out["s"]) & set(neighbour["s"])


def test_top_p_and_with_temperature_reach_the_sampler():
    lm = scripted({"=": {"a": 0.6, "b": 0.4}}) + "="

    def picks(grammar):
        return {str(lm.with_sampling_params({"seed": seed}) + grammar) for seed in range(20)}

    assert picks(c.with_temperature(select(["a", "b"]), 1)) == {"=a", "=b"}
    assert picks(gen(temperature=1, top_p=0.5)) == {"=a"}


def test_sampling_parameters_add_up_and_are_checked():
    lm = models.Mock(sampling_params={"top_k": 3}, temperature=0.5).with_sampling_params({"seed": 7})
    assert [lm.sampling_params[key] for key in ("top_k", "temperature", "seed")] == [3, 0.5, 7]
    assert lm.with_sampling_params({"top_k": None}).sampling_params["top_k"] == 0
    with pytest.raises(c.UsageError, match="topk"):
        lm.with_sampling_params({"topk": 1})


def test_a_banned_word_makes_the_model_take_its_next_choice():
    table = {"I": {" hate": 0.6, " like": 0.3}, " like": {" it": 0.9}, " hate": {" it": 0.9}}
    lm = scripted(table, [" hate", " like", " it"]) + "I"
    assert str(lm + gen()) == "I hate it"
    assert str(lm + gen(banned=["hate"])) == "I like it"


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_reasoning_then_a_constrained_answer(special):
    turn = "<|im_start|>assistant\n<think>2+2 is 4</think>4"
    lm = models.Mock(turn, special_tokens=special)
    answer = c.reasoning("why") + select([3, 4], name="n")
    with c.assistant():
        out = lm + answer
        hurried = lm + c.reasoning("why", max_tokens=1) + select([3, 4], name="n")
    assert (str(out), out["why"], out.value("n")) == (turn, "2+2 is 4", 4)
    assert len(lm.engine.vocabulary.special_ids & set(out.compute_token_ids())) == 1 + len(special)
    assert "<think>2</think>" in str(hurried)


def test_a_stream_grows_to_the_result_through_stateful_functions():
    @c.guidance
    def twice(lm):
        lm += gen("x", stop="STOP")
        return lm + "|" + lm["x"]

    parts = list(says(">1é2STOP").stream() + ">" + twice())
    assert list(dict.fromkeys(map(str, parts))) == [">", ">1", ">1é", ">1é2", ">1é2|", ">1é2|1é2"]
    assert parts[-1]["x"] == "1é2"


def test_a_stream_keeps_the_roles_that_it_was_built_in():
    stream = models.Mock().stream()
    with c.user():
        stream += "hi"
    with c.assistant():
        stream += select(["yo"])
    assert str(list(stream)[-1]) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nyo"


def test_a_stream_stops_with_its_reader_and_passes_errors_on():
    lm = says("0123456789")
    for part in lm.stream() + gen():
        if len(part) == 2:
            break
    for thread in threading.enumerate():
        if thread.name == "constrain stream":
            thread.join()
    assert lm.engine.counters.passes == 2
    with pytest.raises(ZeroDivisionError):
        list(lm.stream() + c.guidance(lambda lm: 1 / 0)())


def test_a_step_callback_sees_the_text_and_can_replace_a_stop():
    seen = []

    def callback(step):
        seen.append(step["last_step_text"])
        return {"injected_text": "+"} if step["all_text"] == "12." else None

    lm = models.Mock(["<s>12.<s>", "<s>12+3.4<s>"])
    stepped = lm.with_step_config({"step_stop_tokens": {"."}, "callback": callback})
    assert ((stepped + gen("x"))["x"], seen) == ("12+3.4", ["12.", "3."])
    with pytest.raises(c.MatchError):
        stepped + gen(regex="[0-9.]+")
    seen.clear()
    says("12345").with_step_config({"step_every_k": 2, "callback": callback}) + gen()
    assert seen == ["12", "34"]
    with pytest.raises(c.UsageError, match="needs a callback"):
        lm.with_step_config({"step_every_k": 2})


def test_map_equals_one_by_one_in_fewer_passes():
    grammar = " is " + gen("x", regex="[a-z]{3,9}", temperature=0.8)
    prompts = [f"row {index}" for index in range(20)]
    lm, alone = models.Mock() + "Shared. ", models.Mock() + "Shared. "
    rows = lm.map(iter(prompts), grammar, batch_size=8)
    expected = [alone + prompt + grammar for prompt in prompts]
    assert lm.engine.counters.passes * 3 < alone.engine.counters.passes
    assert [(row["x"], row.compute_token_ids()) for row in rows] == [
        (row["x"], row.compute_token_ids()) for row in expected
    ]


def test_a_failing_row_loses_no_other(capsys):
    lm = models.Mock(context_size=50)
    with pytest.warns(c.ConstrainWarning, match="2 of 4 rows .* row 1"):
        rows = lm.map(["a", "1" * 99, None, "b"], select(["x", "y"], name="p"), progress=True)
    assert [type(row) for row in rows] == [models.Mock, c.ContextOverflowError, c.UsageError, models.Mock]
    assert "100%" in capsys.readouterr().err
    with pytest.raises(c.UsageError, match="list of prompts"):
        lm.map("abc", gen())


def test_map_takes_messages_and_programs():
    lm, messages = models.Mock(), [{"role": "user", "content": "hi"}]
    [row] = lm.map([messages], select(["a", "b"]))
    assert str(row) == str(lm.chat(messages) + select(["a", "b"]))
    rows = lm.map(["ab", "c"], c.guidance(lambda lm: lm + str(len(lm)))())
    assert list(map(str, rows)) == ["ab2", "c1"]


def test_options_are_checked_before_a_model_is_loaded():
    for options in (
        {"heal": "no"},
        {"passes": "some"},
        {"sampling_params": {"top_p": 9}},
        {"precision": "int3"},
    ):
        with pytest.raises(c.UsageError):
            models.Transformers("no/such-model", **options)
    with pytest.raises(c.UsageError, match="no option 'colour'"):
        models.Mock(colour=1)


def test_the_spellings_of_guidance_0_1_load_a_model():
    lm = models.TransformersChat(
        tiny_model(), tiny_tokenizer(), echo=True, caching=False, compute_log_probs=True, device="cpu"
    )
    lm.echo = False
    by_name = models.Transformers(str(tiny_folder()), device="cpu", enable_ff_tokens=False)
    grammar = "Hello" + gen("x", max_tokens=4, temperature=0.0)
    assert (lm + grammar)["x"] == (by_name + grammar)["x"] != ""


def test_a_foreign_error_of_the_model_fails_only_its_row():
    def script(context):
        if "long" in context.text:
            raise RuntimeError("out of memory")

    with pytest.warns(c.ConstrainWarning, match="row 1: RuntimeError: out of memory"):
        rows = models.Mock(script=script).map(["a:", "long:", "b:"], gen(regex="[xy]"))
    assert [type(row) for row in rows] == [models.Mock, c.ConstrainError, models.Mock]
    assert isinstance(rows[1].__cause__, RuntimeError)


def test_options_that_are_one_key_share_their_probability():
    out = scripted({":": {"1": 0.5, "2": 0.25}, "1": {",": 1}}) + ":" + select([1, 1.0, 2], name="x")
    assert out.probabilities("x") == pytest.approx({1: 2 / 3, 2: 1 / 3})


def test_a_gen_with_no_budget_still_saves_its_stop_text():
    out = models.Mock() + (gen("x", max_tokens=0, stop=".", save_stop_text=True) + "!")
    assert (str(out), out["x"], out["x_stop_text"]) == ("!", "", "")


def test_the_verbs_are_also_in_library_as_in_guidance():
    from constrain.library import select as same

    assert same is select
    assert all(getattr(c.library, name) is getattr(c, name) for name in c.library.__all__)


def test_token_ids_warns_exactly_where_it_runs_the_model():
    def chosen():
        return models.Mock("<s>>one long option") + ">" + select(["one long option", "two"], name="x") + "!"

    lm, counted = chosen(), chosen()
    with pytest.warns(c.ConstrainWarning, match="compute_token_ids"):
        ids = lm.token_ids
    before = counted.engine.counters.passes
    with warnings.catch_warnings(action="error"):
        assert counted.compute_token_ids() == ids
        assert (after := counted.engine.counters.passes) > before
        assert counted.token_ids == (counted + "").token_ids == ids
        assert counted.engine.counters.passes == after
        # Any other method that needs those passes makes them too.
        scored = chosen()
        scored.log_prob("x")
        assert scored.token_ids == ids
