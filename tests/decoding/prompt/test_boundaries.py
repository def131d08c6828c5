"""Healing and forced text: the model sees the tokens that it would have picked."""

import pytest

from constrain.backends.mock import MockBackend
from constrain.decoding import Context, Run, generate
from constrain.grammar.nodes import Special
from tests.decoding.toys import captures, gen, join, reciting, run, scripted, select, settings, spelled


def test_a_shared_first_character_is_not_forced():
    model = scripted(["[", "[up", "up", "down", "]"], {">": "[up", "[": "down", "up": "]", "down": "]"})
    chosen, free = run(model, select(["[up]", "[down]"])), run(model, gen())
    assert chosen.text == "[up]"
    assert chosen.context.finished().ids == free.context.finished().ids


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_healing_backs_up_several_tokens_even_with_no_bos(precision):
    model = scripted(["b", "a", "n", "banana"], {"": "banana"}, bos=None, precision=precision)
    result = run(model, gen("x", "[a-z]{3}"), "ban")
    assert captures(result) == {"x": "ana"}
    assert spelled(result.context) == ["banana"]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_healing_can_keep_one_token_and_swap_the_next(precision):
    table = {">": {"b": 0.5, "banana": 0.1}, ">b": {"ant": 0.5, "a": 0.1}}
    result = run(scripted(["banana", "ant"], table, precision=precision), gen(), ">ban")
    assert spelled(result.context) == [">", "b", "ant"]
    assert [(step.kind, step.prefix) for step in result.steps()[:2]] == [("kept", b"ban"), ("chosen", b"an")]


def test_healing_never_splits_the_prompt_another_way():
    model = scripted(["ab", "abc"], {">": {"a": 0.9, "ab": 0.01, "abc": 0.001}})
    assert spelled(run(model, gen(), ">ab").context) == [">", "ab"]


def test_healing_keeps_a_final_special_token():
    model = scripted(["<t>", "<t>x"], {"": "<t>x"}, special_tokens=["<t>"])
    assert spelled(run(model, gen(max_tokens=1), "a<t>").context) == ["a", "<t>", "<t>x"]


def test_without_healing_the_prompt_goes_in_whole():
    model = scripted([" cat"], {":": " cat", " ": "1"}, precision="int8")
    assert run(model, gen(), "Pet: ").text == "cat"
    result = run(model, gen(), "Pet: ", heal=False)
    assert result.text == "1"
    assert result.steps()[0].feed.cuts == (6,)


def test_the_cuts_of_healing_do_not_depend_on_the_constraint():
    model = scripted([":)"], {"A": ":", ":": "x"}, precision="int8")
    assert run(model, select(["x", "y"]), "A:").steps()[-1].feed == run(model, gen(), "A:").steps()[1].feed


def test_a_stop_inside_a_healed_token_gives_the_prompt_its_tokens_back():
    result = run(scripted([":\n"], {"A": ":\n"}), gen(stop="\n"), "A:")
    assert (result.text, spelled(result.context)) == ("", ["A", ":"])


def test_a_masked_leading_space_leaves_the_best_valid_option():
    model = scripted([" cat", "dog", "cat"], {"Pet:": {" cat": 0.9, "dog": 0.02, "cat": 0.01}})
    assert run(model, select(["cat", "dog"]), "Pet:").text == "dog"


def test_a_character_can_span_tokens():
    model = reciting(*(bytes([byte]) for byte in "🦉".encode()))
    steps = Run(Context(model).append(">"), gen(regex="[🦀-🦉]"), settings())
    assert [steps.visible for _ in steps] == ["", "", "", "🦉"]


def test_forced_text_takes_the_tokenizers_split_in_one_pass():
    model = scripted(["one", " two", " three"], {"": {"?": 0.5, "b": 0.2}})
    result = run(model, join(select(["a", "b"]), "one two three", select(["a", "b"])))
    assert spelled(result.context) == [">", "b", "one", " two", " three", "b"]
    assert [step.kind for step in result.steps()] == ["chosen", "forced", "forced", "forced", "chosen"]
    assert model.counters.passes == 2


def test_without_jump_forward_each_token_has_its_pass():
    model = scripted(["one", " two"], {"": {"?": 0.5, "b": 0.2}})
    result = run(model, join(select(["a", "b"]), "one two", select(["a", "b"])), jump_forward=False)
    assert result.steps()[-1].feed.cuts == (2, 3, 4, 5)


@pytest.mark.parametrize("jump_forward", [True, False])
def test_the_models_own_split_of_forced_text_wins(jump_forward):
    tokens = ["a", "one", " t", "wo", " three", "b"]
    table = {">" + "".join(tokens[:index]): token for index, token in enumerate(tokens)}
    grammar = join(select(["a", "b"]), "one two three", select(["a", "b"]))
    result = run(scripted([*tokens, " two"], table), grammar, jump_forward=jump_forward)
    assert spelled(result.context) == [">", *tokens]


def test_nothing_is_forced_where_a_token_could_run_past_the_forced_text():
    model = scripted(["key", ':"', ':"y'], {"": {"?": 0.5, ':"y': 0.2, "x": 0.1}})
    result = run(model, join('key:"', select(["x", "y"])))
    assert spelled(result.context) == [">", "key", ':"y']


@pytest.mark.parametrize(("quote", "passes"), [(' "', 2), (' "y', 3)])
def test_a_token_that_is_only_likely_rides_in_the_same_pass(quote, passes):
    model = scripted(["key", ' "', ' "y'], {">": "a", "a": "key", "key": quote, '"': "y", "y": "y"})
    result = run(model, join(select(["a", "b"]), 'key "', gen(regex="[xy]" * (passes - 1))))
    assert spelled(result.context)[:4] == [">", "a", "key", quote]
    assert model.counters.passes == passes


def test_decided_text_costs_no_pass_until_its_tokens_are_needed():
    model = reciting("b", "illing", " question")
    result = run(model, select(["billing question", "other"]))
    assert (result.text, model.counters.passes) == ("billing question", 1)
    assert spelled(result.context) == [">", "b", "illing", " question"]


def test_a_decided_tail_is_finished_after_the_model_has_failed_once():
    failures = [RuntimeError("interrupted")]

    def script(context):
        if context.text.endswith("b") and failures:
            raise failures.pop()
        return {"b": 0.9}

    result = run(MockBackend(tokens=[], script=script), select(["bcd", "x"]))
    with pytest.raises(RuntimeError):
        result.tokens()
    assert [token.data for token in result.tokens()] == [b"b", b"c", b"d"]


def test_the_head_of_a_cut_token_is_tokenised_with_what_follows():
    result = run(reciting("a", ".\n"), gen(stop="\n"))
    assert spelled(result.context.append("\nb")) == [">", "a", ".\n", "b"]


def test_two_gens_equal_one():
    model, heat = MockBackend(cut_noise=1.0, precision="int8"), settings(temperature=1, seed=5)
    first = run(model, gen(regex="[a-z]+", max_tokens=3, steer=True), temperature=1, seed=5)
    second = generate(first.context, gen(regex="[a-z]+", max_tokens=3, steer=True), heat)
    whole = run(model, gen(regex="[a-z]+", max_tokens=6, steer=True), temperature=1, seed=5)
    assert second.context.finished().feed == whole.context.finished().feed


def test_a_special_token_in_a_grammar():
    model = scripted(["<t>"], {">": "a", "a": "<t>", "<t>": "b"}, special_tokens=["<t>"])
    result = run(model, join(gen("x"), Special(b"<t>"), gen("y")))
    assert captures(result) == {"x": "a", "y": "b"}
    assert spelled(result.context) == [">", "a", "<t>", "b"]


def test_an_empty_prompt_with_no_bos_goes_on_from_the_end_of_a_document():
    result = run(scripted([], {"</s>": "a"}, bos=None), gen(), "")
    assert (result.text, spelled(result.context)) == ("a", ["</s>", "a"])
