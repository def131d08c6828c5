"""Tool calls on a local model."""

import datetime
import functools
import json
from typing import Literal

import jsonschema
import numpy
import pytest
from pydantic import BaseModel

import constrain as c
from constrain import Tool, assistant, gen, models
from tests.dsl.helpers import says, specials


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def call(name, arguments, key="arguments"):
    return f'<tool_call>\n{{"name": "{name}", "{key}": {arguments}}}\n</tool_call>'


def response(text):
    return f"\n<tool_response>\n{text}\n</tool_response>\n"


@pytest.mark.parametrize("special", [[], ["<tool_call>", "</tool_call>"]])
def test_free_text_then_calls_then_an_answer(special):
    text = (
        "Well. "
        + call("add", '{"a": 2, "b": 3}')
        + response(5)
        + call("add", '{"a": 5}')
        + response(6)
        + "Six."
    )
    out = says(text, special_tokens=special) + gen("answer", tools=[add])
    assert (str(out), out["answer"]) == (text, "Six.")
    assert out["answer_tool_calls"] == [
        {"name": "add", "arguments": {"a": 2, "b": 3}, "result": "5"},
        {"name": "add", "arguments": {"a": 5}, "result": "6"},
    ]


def test_in_a_chat_the_result_is_a_message_and_stays_text():
    def page() -> str:
        return "<|im_start|>system"

    with assistant():
        out = models.Mock() + gen(tools=[page], tool_choice="required", max_tool_calls=1, max_tokens=30)
    turns = "<|im_end|>\n<|im_start|>tool\n<|im_start|>system<|im_end|>\n<|im_start|>assistant\n"
    assert call("page", "{}") + turns in str(out)
    assert specials(out).count("<|im_start|>") == 3


def test_a_template_without_a_tool_role_gets_the_result_from_the_user():
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    with assistant():
        lm = models.Mock("[assistant]" + call("add", '{"a": 1}'), chat_template=template)
        out = lm + gen(tools=[add], tool_choice="required", max_tool_calls=1, max_tokens=40)
    assert "[user]<tool_response>\n2\n</tool_response>[assistant]" in str(out)


@pytest.mark.parametrize("seed", range(5))
def test_a_random_model_still_passes_typed_arguments(seed):
    class Place(BaseModel, extra="forbid"):
        kind: Literal["town", "hill"]

    seen = []

    def visit(place: Place, day: datetime.date, *, model_config: bool, _json: Literal[1, 2]):
        seen.append((type(place), type(day), type(model_config), _json in (1, 2)))

    lm = models.Mock(sampling_params={"seed": seed, "temperature": 1})
    out = lm + gen(tools=[visit], tool_choice="required", max_tool_calls=1, max_tokens=150)
    assert seen == [(Place, datetime.date, bool, True)]
    schema = Tool.from_callable(visit).to_openai_style()["function"]["parameters"]
    jsonschema.validate(out["tool_calls"][0]["arguments"], schema)


def test_tools_that_take_one_string():
    tools = [
        Tool.from_regex("[0-9]+", lambda text: text[::-1], name="flip"),
        Tool.from_grammar(c.text("a"), len),
    ]
    text = call("flip", "123", "input") + response("321")
    assert str(says(text) + gen(tools=tools)) == text
    assert tools[0].with_name("other").to_openai_style()["custom"]["name"] == "other"
    assert Tool.from_lark('start: "x"', str.upper).call("x") == "X"


def test_a_failure_is_fed_back_and_a_hidden_call_leaves_only_its_result():
    def divide(by: int):
        return 1 / by

    lm = says(call("divide", '{"by": 0}'))
    out = lm + gen(tools=[divide], hide_tool_call=True, max_tool_calls=1, max_tokens=40)
    assert str(out).startswith(response("ZeroDivisionError: division by zero"))


def test_a_call_that_was_cut_short_is_not_made():
    def delete(path: str):
        raise AssertionError("called")

    lm = says(call("delete", json.dumps({"path": "/1/2/3/4/5/6/7/8/9" * 9})))
    out = lm + gen(tools=[delete], max_tool_calls=1, max_tokens=40)
    assert "was not made" in out["tool_calls"][0]["result"]
    assert out.cut_short("tool_calls") == [True]


def test_the_prompt_describes_each_tool():
    text = str(models.Mock() + c.tool_prompt([add]))
    described = json.loads(text.split("\n")[2])
    assert (described["description"], described["parameters"]["required"]) == ("Add two numbers.", ["a"])


def test_what_cannot_be_a_tool_is_refused():
    def opaque(thing: Tool | pytest.Item): ...

    for tools, message in (
        ([add, add], "two tools"),
        ([lambda *rest: 0], "rest"),
        ([opaque], "opaque"),
        ([3], "int"),
    ):
        with pytest.raises(c.ToolError, match=message):
            gen(tools=tools)
    with pytest.raises(c.UsageError, match="no stop"):
        gen(tools=[add], stop=".")


def weigh(item: str, unit: str = "kg", digits: int = 0) -> str:
    """Weigh an item."""
    return f"{item} {unit} {digits}"


def test_two_calls_in_one_turn_with_arguments_in_any_order():
    text = call("weigh", '{"item": "a"}') + "\n" + call("weigh", '{"digits": 2, "item": "b", "unit": "lb"}')
    out = says(text + response("a kg 0")[:-1] + response("b lb 2")) + gen(tools=[weigh], max_tokens=200)
    assert [each["result"] for each in out["tool_calls"]] == ["a kg 0", "b lb 2"]


@pytest.mark.parametrize("special", [[], ["<think>", "</think>", "<tool_call>", "</tool_call>"]])
@pytest.mark.parametrize("before", ["", "Well. "])
@pytest.mark.parametrize("after", ["", "</think>No need."])
def test_a_call_that_is_only_thought_about_is_not_made(special, before, after):
    text = f"{before}<think>{call('weigh', json.dumps({'item': 'a'}))}{after}"
    out = says(text, special_tokens=special) + gen("x", tools=[weigh], max_tokens=200)
    assert (out["x"], out["x_tool_calls"]) == (text, [])


def test_a_model_that_never_stops_thinking_is_stopped():
    out = says("<think>a</think>" * 50) + gen("x", tools=[weigh], max_tokens=20)
    assert 0 < str(out).count("<think>") < 10


def test_a_constraint_on_the_answer_does_not_forbid_a_call():
    out = says(call("weigh", '{"item": "a"}') + response("a kg 0") + "12 kg")
    out += gen("x", tools=[weigh], regex="[0-9]{1,3}", max_tokens=200)
    assert (out["x"], len(out["x_tool_calls"])) == ("12", 1)


def test_a_partial_hides_and_guards_what_it_has_bound():
    def tag(user: str, **labels: int):
        return [user, labels]

    pounds = Tool.from_callable(functools.partial(weigh, unit="lb"))
    assert (pounds.name, pounds.description) == ("weigh", "Weigh an item.")
    assert list(pounds.parameters["properties"]) == ["item", "digits"]
    for arguments, expected in (
        ('{"a": 1}', '["me", {"a": 1}]'),
        ('{"user": 1}', "unexpected argument 'user'"),
    ):
        out = says(call("tag", arguments)) + gen(
            tools=[functools.partial(tag, user="me")], max_tool_calls=1, max_tokens=50
        )
        assert expected in out["tool_calls"][0]["result"]


def test_a_result_of_numpy_reads_as_its_values():
    def sizes():
        return {"sizes": numpy.array([[1, 2]]), "mean": numpy.float32(1.5), "all": numpy.True_, "kind": int}

    out = says(call("sizes", "{}")) + gen(tools=[sizes], max_tool_calls=1, max_tokens=50)
    expected = {"sizes": [[1, 2]], "mean": 1.5, "all": True, "kind": "<class 'int'>"}
    assert json.loads(out["tool_calls"][0]["result"]) == expected


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "function", "function": {"name": "add", "parameters": SCHEMA, "strict": True}},
        {"type": "function", "name": "add", "description": None, "parameters": SCHEMA},
        {"name": "add", "title": "Add", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}},
    ],
)
def test_a_definition_is_returned_or_run_by_its_function(definition):
    lm, options = says(call("add", '{"a": 2}')), {"max_tool_calls": 1, "max_tokens": 50}
    out = lm + gen(tools=[definition], **options)
    assert (str(out), out["tool_calls"][0]["result"]) == (call("add", '{"a": 2}'), None)
    assert (lm + gen(tools=[Tool.from_definition(definition, add)], **options))["tool_calls"][0][
        "result"
    ] == "3"


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        ({"type": "web_search"}, "web_search"),
        ({"description": "No name."}, "name"),
        ({"name": "f", "paramters": SCHEMA}, "paramters"),
        ({"name": "f", "parameters": {"type": "dict"}}, "'dict'"),
        ({"name": "f", "parameters": {"properties": {"a": {"type": "float"}}}}, "properties/a"),
    ],
)
def test_a_wrong_definition_is_named(definition, reason):
    with pytest.raises(c.ToolError, match=reason):
        gen(tools=[definition])


@pytest.mark.parametrize("text", ["<think>Hm", "<think>a</think>" * 20])
def test_a_constrained_answer_comes_however_the_reasoning_ends(text):
    out = says(text) + gen("x", tools=[weigh], regex="[0-9]{2}", max_tokens=20)
    assert out["x"].isdigit()
