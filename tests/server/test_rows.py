"""One answer's job, with no HTTP around it."""

import json
import math
import pickle
import random

import jsonschema
import pytest

import constrain
from constrain.decoding import Context, Sampling, Settings, generate, limited
from constrain.decoding.scheduler import run_alone
from constrain.server import rows
from constrain.server.compiling import Turn, TurnSource, compile_turn
from tests.chat.templates import ASKED, FAMILIES, turn
from tests.chat.templates import model as chat_model

NESTED = {
    "type": "array",
    "items": {"type": "object", "properties": {"é": {"type": "string", "minLength": 2}}, "required": ["é"]},
}
GRAMMARS = [
    constrain.json(schema=NESTED),
    constrain.regex("[aé🦉]+(zzz)"),
    constrain.gen(stop=["ab", "éa"]),
    constrain.lark('start: word ";" word\nword[max_tokens=3]: /[aé]+z/'),
]


def model():
    """Random logits over few tokens, among them halves of characters."""
    pieces = [*(bytes([byte]) for byte in 'abz;[]{}":, é🦉'.encode()), "ab", "é", '[{"', '"}', "zz"]

    def script(context):
        rng = random.Random(context.data)
        return {piece: rng.random() / len(pieces) for piece in pieces}

    return constrain.models.Mock(tokens=list(dict.fromkeys(pieces)), script=script, exact=True).engine


def streamed(context, node, settings):
    deltas = []
    row = rows.Row(0, context, Turn(node), settings, rows.Wanted(0, False, False, True))
    last = run_alone(context.backend, row.job(deltas.append))
    return [*deltas, last]


@pytest.mark.parametrize("grammar", GRAMMARS, ids=["json", "regex", "stops", "inner budgets"])
def test_the_deltas_add_up_to_the_librarys_answer(grammar):
    context, taken_back = Context(model()).append("Go:"), 0
    for seed in range(40):
        node, settings = limited(grammar.node, 6 + seed % 17), Settings(sampling=Sampling(1, seed=seed))
        deltas, result = streamed(context, node, settings), generate(context, node, settings)
        assert "".join(delta.content for delta in deltas) == result.text
        assert [each.data for delta in deltas for each in delta.logprobs] == [
            each.data for each in result.tokens()
        ]
        taken_back += b"".join(step.data for step in result.steps()) != result.text.encode()
        if grammar is GRAMMARS[0]:
            jsonschema.validate(json.loads(result.text), NESTED)
    assert taken_back


def test_a_token_that_replaces_the_whole_prompt_has_a_log_probability():
    def script(context):
        return {"b": 0.25} if context.text.endswith("zz") else {"zz": 0.5}

    context = Context(constrain.models.Mock(tokens=["zz"], script=script, exact=True).engine).append("z")
    row = rows.Row(
        0, context, Turn(constrain.regex("zb").node), Settings(), rows.Wanted(0, False, False, True)
    )
    delta = run_alone(context.backend, row.job(None))
    assert [each.log_prob for each in delta.logprobs] == pytest.approx([math.log(0.5), math.log(0.25)])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_turn_of_each_format_comes_back_from_its_compiler(family):
    calls = [{"name": "weigh", "arguments": {"item": "a"}}]
    tools = [{"name": "weigh", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}]
    lm = chat_model(FAMILIES[family], [turn(family, [("weigh", {"item": "a"})])]).chat(ASKED, tools)
    context = lm._state.context
    grammar = context.template.grammar()
    where = context.in_reasoning(grammar.format), context.in_content(grammar.format)
    source = TurnSource(
        grammar.format, grammar.specials, (), None, json.dumps(tools), False, True, *where, True, False
    )
    compiled = pickle.loads(pickle.dumps(compile_turn(pickle.loads(pickle.dumps(source)))))
    row = rows.Row(0, context, compiled, Settings(), rows.Wanted(None, False, False, True))
    assert run_alone(context.backend, row.job(None)).tool_calls == calls


@pytest.mark.parametrize("method", ["greedy", "likelihood"])
def test_a_small_choice_and_its_probabilities_take_one_request(method):
    context, options = Context(model()).append("Go:"), ["abz", "aba", "zza"]
    node = limited(constrain.select(options, method=method).node, 9)
    job = rows.Row(0, context, Turn(node), Settings(), rows.Wanted(None, True, True, False)).job(None)
    with pytest.raises(StopIteration) as end:
        job.send(next(job).ask(context.backend))
    result = generate(context, node, Settings())
    assert end.value.value.content == result.text
    assert (
        tuple(end.value.value.extras["probabilities"].values())
        == result.spans[0].option_scores().probabilities
    )


def test_a_constraint_that_is_slow_at_one_token_fails(monkeypatch):
    clock = iter(range(0, 1000, 2))
    monkeypatch.setattr(rows, "thread_time", lambda: next(clock))
    with pytest.raises(constrain.LimitError, match="for one token"):
        streamed(Context(model()), GRAMMARS[1].node, Settings())
