"""Audits of conversations, and of tool calls in each model's own format."""

import json
import runpy
from pathlib import Path

import pytest

from constrain import ReplyFormat, gen
from constrain.audit import Case, audit, read_cases, read_report
from constrain.audit.run.replay import replay
from constrain.cli import main as command
from constrain.errors import CaseError
from tests.audit.helpers import found, run
from tests.chat.templates import ASKED, FAMILIES, OPENING, after_prompt, model, rendered, reply, turn
from tests.verify.test_causes import plant_mask

pytestmark = pytest.mark.usefixtures("no_plots")

HERMES = "json between markers"
A, B = ("weigh", {"item": "a", "digits": 2}), ("weigh", {"item": "b", "digits": 2})


def weigh(item: str, digits: int = 0) -> str:
    """Weigh an item."""
    return item


def listed(*calls):
    return [{"name": name, "arguments": arguments} for name, arguments in calls]


def asking(expected=None, **fields):
    return Case(messages=ASKED, tools=[weigh], expected=expected and json.dumps(expected), **fields)


def saying(family, text, **options):
    return model(FAMILIES[family], [text], **options).engine


@pytest.mark.parametrize(
    ("family", "exact"), [(HERMES, False), ("channels", True), ("a quote token", True), ("python", True)]
)
def test_calls_are_compared_in_the_models_format(tmp_path, family, exact):
    def load(name):
        return saying(family, turn(family, [A if name == "good" else B], "", "Hm."), exact=exact)

    overview = audit([asking(listed(A))], load, "good,bad", out=tmp_path, verify=0)
    good, bad = read_report(tmp_path).results[0].runs.values()
    assert (json.loads(good.answer), json.loads(bad.answer)) == (listed(A), listed(B))
    assert (good.right, good.free_right, bad.right, bad.free_answer) == (True, True, False, bad.answer)
    assert good.reply == after_prompt(model(FAMILIES[family]).chat(ASKED), turn(family, [A], "", "Hm."))
    assert (overview.passed, good.flags) == (True, [])
    # Up to the argument, the candidate agrees on the reference's ids, past any special tokens.
    assert "a" in good.steps[bad.flags[0].step].pick.text
    assert "b" in bad.on_reference[bad.flags[0].step].top_valid.text
    changed = {name: each.changed.count for name, each in overview.precisions[1].figures.fields.items()}
    assert changed == {"tools called": 0, "weigh.digits": 0, "weigh.item": 1}


def test_a_candidate_that_has_parted_is_still_scored_inside_the_call(tmp_path):
    def load(name):
        return saying(HERMES, turn(HERMES, [A], name))

    audit([asking()], load, "Yes,No", out=tmp_path, verify=0)
    reference, candidate = read_report(tmp_path).results[0].runs.values()
    forced = [
        (step.pick, candidate.on_reference[at]) for at, step in enumerate(reference.steps) if step.forced
    ]
    assert len(forced) > 5
    assert all(ours.top_valid.text[0] == pick.text[0] for pick, ours in forced)


@pytest.mark.parametrize("family", ["a special token inside each tag", "reasoning opened by the prompt"])
def test_a_random_model_that_must_call_has_no_fault(family):
    result = run(model(FAMILIES[family]).engine, asking(tool_choice="required"), max_tokens=90, probes=0)
    assert {kind for _, kind in found(result)} == {"note"}
    assert {call["name"] for call in json.loads(result.answer)} == {"weigh"}


def test_a_wrong_mask_is_a_fault(monkeypatch):
    plant_mask(monkeypatch, 1)
    assert ("mask", "fault") in found(run(saying(HERMES, turn(HERMES, [A])), asking(tool_choice="required")))


def test_words_and_a_call_that_is_only_thought_about_are_no_call():
    text = turn(HERMES, [], "No need.", turn(HERMES, [A]))
    result = run(saying(HERMES, text), Case(messages=ASKED, tools=[weigh], expected="[]"))
    assert (result.answer, result.reply, result.right, result.flags) == ("[]", text, True, [])


ANY_ITEM = {"name": "weigh", "schema": {"required": ["item"]}}


@pytest.mark.parametrize(
    ("expected", "calls", "right"),
    [
        ("weigh", [A], True),
        ("weigh", [A, B], False),
        ("weigh", [], False),
        ({"name": "weigh", "arguments": {"digits": 2.0, "item": "a"}}, [A], True),
        ({"name": "weigh", "arguments": {"item": "a"}}, [A], False),
        (reply([A], as_text=True)["tool_calls"], [A], True),
        (listed(B, A), [A, B], True),
        (listed(A, A), [A, B], False),
        ([ANY_ITEM, *listed(A)], [A, B], True),
        ([{"name": "weigh", "schema": {"properties": {"item": {"enum": ["b", "c"]}}}}], [A], False),
    ],
)
def test_which_calls_are_right(expected, calls, right):
    case = Case(messages=ASKED, tools=[weigh], expected="weigh") if expected == "weigh" else asking(expected)
    case.check()
    assert case.is_right(json.dumps(listed(*calls))) is right


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"expected": "wiegh"}, "'wiegh', which is no tool"),
        ({"expected": '{"name": "weigh", "args": {}}'}, "arguments or a schema, not .'args'"),
        ({"expected": '{"name": "weigh", "schema": {"type": "text"}}'}, "the schema of the expected call"),
        ({"expected": "[3]"}, "must be a dict"),
        ({"expected": "[]", "tool_choice": "required"}, "0 calls"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "auto", "regex": "a"}, "only where tools are the constraint"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "must have the type 'object'"),
        ({"tools": [3]}, "tools: a tool is made from"),
        ({"messages": None, "prompt": "Hi"}, "tools needs messages"),
        ({"continue_final_message": True}, "can be continued"),
        ({"reply_format": {"call": "x"}}, r"must hold \$name"),
        ({"observed": "x"}, "cannot be explained"),
    ],
)
def test_a_case_that_cannot_work_is_refused(fields, message):
    with pytest.raises(CaseError, match=message):
        Case(**{"messages": ASKED, "tools": [weigh]} | fields).check()


def test_a_file_takes_all_that_chat_does_and_its_report_replays(tmp_path):
    source = FAMILIES[HERMES] + "{{ 'QUIET' if enable_thinking is false }}"
    tools = [
        {
            "type": "function",
            "function": {"name": "weigh", "description": "", "parameters": {"type": "object"}},
        }
    ]
    result = {"role": "tool", "tool_call_id": "c00001000", "content": "2 kg"}
    given = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        reply([A], "", "Hm.", True),
        result,
    ]
    rows = [
        {"messages": given, "tools": tools, "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [*ASKED, reply([], "It is")], "continue_final_message": True},
        {"messages": [{"role": "developer", "content": "Be brief."}, *ASKED]},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row | {"select": ["1", "2"]}) for row in rows))
    seen = set()

    def load(name):
        return model(source, script=lambda context: seen.add(context.text)).engine

    assert audit(tmp_path / "a.jsonl", load, "fp32", out=tmp_path).passed
    assert rendered(source, [*ASKED, reply([A], "", "Hm."), result], tools, True) + "QUIET" in seen
    assert any(text.endswith(OPENING + "It is") for text in seen)
    report = read_report(tmp_path)
    assert [each.case for each in report.results] == read_cases(tmp_path / "a.jsonl")
    assert replay(report, "case-001", model=load).reproduced


def test_a_format_of_ones_own_is_used_and_saved(tmp_path):
    own = ReplyFormat(call="<use $name>$arguments</use>", call_separator=None)
    backend = saying(HERMES, '<use weigh>{"item": "a", "digits": 2}</use>')
    audit([asking(listed(A), reply_format=own)], lambda name: backend, "fp32", out=tmp_path)
    [result] = read_report(tmp_path).results
    assert (result.case.reply_format, result.runs["fp32"].right) == (own, True)


def test_a_data_set_may_name_the_tool_for_each_request(tmp_path, monkeypatch, no_child):
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text("text,tool\nHalt,stop\nOn,go\n")
    Path("tools.json").write_text('[{"name": "stop"}, {"name": "go"}]')
    flags = [
        "--messages",
        '[{"role": "user", "content": "{text}"}]',
        "--answer",
        "tool",
        "--tools",
        "@tools.json",
    ]
    flags += ["--tool-choice", "required", "--template-variables", '{"enable_thinking": false}']
    assert (
        command(
            ["audit", "data.csv", "--model", "mock", "--precisions", "fp32", "--max-tokens", "60", *flags]
        )
        == 0
    )
    results = read_report("audit").results
    assert sorted(each.case.expected for each in results) == ["go", "stop"]
    for each in results:
        names = [call["name"] for call in json.loads(each.runs["fp32"].answer)]
        assert each.runs["fp32"].right == (names == [each.case.expected])
        assert each.case.template_variables == {"enable_thinking": False}


def test_a_program_may_call_tools(tmp_path):
    def program(lm, row):
        return lm.chat(ASKED, [weigh]) + gen("x", tools=[weigh], max_tokens=99)

    def load(name):
        return model(
            FAMILIES[HERMES], [turn(HERMES, [A if name == "good" else B], "", "Hm."), "Done."]
        ).engine

    assert audit([{}], load, "good,bad", out=tmp_path, program=program).passed
    good, bad = read_report(tmp_path).results[0].runs.values()
    assert json.loads(good.answer) == {"x": "Done.", "x_tool_calls": [listed(A)[0] | {"result": "a"}]}
    assert bad.flags[-1].detail.endswith("is x_tool_calls.")


def test_the_example_audits_questions_in_the_form_of_bfcl(tmp_path, no_child):
    parameters = {"type": "dict", "properties": {"to": {"type": "float"}, "by": {"type": "array"}}}
    row = {"id": "simple_1", "question": [ASKED], "function": [{"name": "go.to", "parameters": parameters}]}
    truth = [{"go.to": {"to": [1.0, 2.5], "by": ["", ["a", "b"]]}}]
    (tmp_path / "q.jsonl").write_text(json.dumps(row | {"ground_truth": truth}))
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/audit_tools.py"))["main"]
    overview = main([str(tmp_path / "q.jsonl"), "--model", "mock", "--out", str(tmp_path)])
    assert overview.passed
    assert "format of Hermes, since the chat template" in (tmp_path / "summary.md").read_text()
    [result] = read_report(tmp_path).results
    tried = [{"to": 1}, {"to": 2.5, "by": ["a", "b"]}, {"to": 1, "by": ["a"]}, {"to": 3}, {}]
    rights = [result.case.is_right(json.dumps(listed(("go.to", each)))) for each in tried]
    assert rights == [True, True, False, False, False]
