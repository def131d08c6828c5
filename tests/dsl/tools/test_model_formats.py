"""`gen(tools=...)` where the tools went through the chat template."""

import pytest

import constrain as c
from constrain import gen
from tests.chat.templates import ASKED, FAMILIES, OPENING, model, rendered, reply, turn

THINKING = ["json between markers", "reasoning opened by the prompt", "channels"]
ONE_CALL = ["one bare json object", "channels"]
A, B = ("weigh", {"item": "a"}), ("weigh", {"digits": 2, "item": "b"})


def weigh(item: str, digits: int = 0) -> str:
    """Weigh an item."""
    return f"{item}:{digits}<|im_end|>"


def calls_of(lm):
    return [(call["name"], call["arguments"]) for call in lm["x_tool_calls"]]


def asked(family, replies, special=True, tools=(weigh,)):
    return model(FAMILIES[family], replies, special).chat(ASKED, tools)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_calls_then_an_answer_leave_the_text_of_the_template(family, special):
    calls, thought = [A] if family in ONE_CALL else [A, B], "Hm." * (family in THINKING)
    as_text = family.startswith("arguments as")
    messages = [*ASKED, reply(calls, "", thought, as_text)]
    messages += [{"role": "tool", "content": weigh(**arguments)} for _, arguments in calls]
    replies = [turn(family, calls, "", thought), turn(family, [], "Done.", thought)]
    out = asked(family, replies, special) + gen("x", tools=[weigh], max_tokens=99)
    assert (calls_of(out), out["x"]) == (calls, "Done.")
    tool = c.Tool.from_callable(weigh).to_openai_style()
    del tool["function"]["strict"]
    whole = [*messages, reply([], "Done.", thought), *ASKED]
    later = out.chat(ASKED)
    assert str(later) == rendered(FAMILIES[family], whole, [tool], True)
    assert later.compute_token_ids().count(later.engine.vocabulary.eos_ids[0]) == len(whole) + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_that_must_call_makes_a_valid_call(family):
    def pick(number: int, loud: bool):
        return type(number).__name__ + type(loud).__name__

    lm = model(FAMILIES[family], sampling_params={"temperature": 1}).chat(ASKED, [weigh, pick])
    out = lm + gen("x", tools=[weigh, pick], tool_choice="pick", max_tool_calls=1, max_tokens=150)
    [call] = out["x_tool_calls"]
    assert call["name"] == "pick"
    assert call["result"] == "intbool" or out.cut_short("x_tool_calls") == [True]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", THINKING)
def test_a_call_that_is_only_thought_about_never_runs(family, special):
    thought = "Maybe " + turn(family, [A]).rpartition("</think>")[2].strip()
    whole = turn(family, [], "No need.", thought)
    for text, answer in ((whole, "No need."), (whole[: whole.index(thought)] + thought, "")):
        out = asked(family, [text], special) + gen("x", tools=[weigh], max_tokens=200)
        assert (calls_of(out), out["x"], str(out).rpartition(OPENING)[2]) == ([], answer, text)


def test_the_models_own_reasoning_markers_count_under_tool_prompt_too():
    source = FAMILIES["json between markers"].replace("think>", "muse>")
    text = "<muse>\n" + turn("json between markers", [A]) + "\n</muse>\n\nNo."
    out = model(source, [text]).chat(ASKED) + gen("x", tools=[weigh], max_tokens=200)
    assert (calls_of(out), out["x"]) == ([], text)


@pytest.mark.parametrize("family", ["json between markers", "python", "one bare json object", "channels"])
def test_a_constraint_holds_for_the_answer_and_not_for_a_call(family):
    out = asked(family, [turn(family, [A]), turn(family, [], "42 kg")])
    out += gen("x", tools=[weigh], regex="[0-9]+", max_tokens=99)
    assert (calls_of(out), out["x"]) == ([A], "42")


@pytest.mark.parametrize("family", ["json between markers", "python"])
@pytest.mark.parametrize("limit", [{"parallel_tool_calls": False}, {"max_tool_calls": 1}])
def test_one_call_to_a_turn(family, limit):
    out = asked(family, [turn(family, [A, B])]) + gen("x", tools=[weigh], max_tokens=99, **limit)
    assert calls_of(out) == [A]


@pytest.mark.parametrize("special", [True, False])
def test_no_call_under_tool_choice_none(special):
    lm = asked("json between markers", [turn("json between markers", [A], "So.")], special)
    out = lm + gen("x", tools=[weigh], tool_choice="none", max_tokens=30)
    assert calls_of(out) == []
    assert out["x"].startswith("So.")
    assert "<tool_call>" not in out["x"]


@pytest.mark.parametrize("family", ["a json array with ids", "a tag for each argument", "channels"])
@pytest.mark.parametrize("own_loop", [False, True])
def test_a_call_to_a_definition_is_returned_and_its_result_can_follow(family, own_loop):
    schema = {"type": "object", "properties": {"item": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weigh", "description": "", "parameters": schema}}]
    lm = asked(family, [turn(family, [A])], tools=tools)
    if own_loop:
        out = lm + c.capture(lm.reply_grammar(), "text")
        assert lm.parse_reply(out["text"])["tool_calls"] == [{"name": "weigh", "arguments": A[1]}]
    else:
        out = lm + gen("x", tools=tools, max_tokens=99)
        assert out["x_tool_calls"] == [{"name": "weigh", "arguments": A[1], "result": None}]
    result = {"role": "tool", "content": "3"}
    assert str(out.chat([result])) == rendered(FAMILIES[family], [*ASKED, reply([A]), result], tools, True)


def test_a_token_that_ends_the_trigger_and_goes_on_wrongly_does_not_end_the_turn():
    family = "json between markers"
    call = turn(family, [A]).rpartition("</think>")[2].strip()

    def script(context):
        written = context.text.rpartition(OPENING)[2]
        if written == "<tool_call":
            return {">!": 0.6, ">": 0.3}
        return {call.removeprefix(written)[:1] or "<|im_end|>": 0.9}

    options = {"chat_template": FAMILIES[family], "eos": "<|im_end|>", "special_tokens": ["<|im_start|>"]}
    lm = c.models.Mock(tokens=[">!"], script=script, **options).chat(ASKED, [weigh])
    assert (lm + c.capture(lm.reply_grammar(), "text"))["text"] == call


def test_a_stream_shows_only_what_is_kept():
    family = "json between markers"
    lm = asked(family, [turn(family, [A, B], "So.", "Hm."), "Done."])
    program = gen("x", tools=[weigh], max_tokens=99)
    *parts, last = lm.stream() + program
    assert str(last) == str(lm + program)
    assert any(str(part).endswith("Hm.") for part in parts)
