"""OpenAI's messages on their way through a chat template."""

import random

import pydantic
import pytest

import constrain as c
from constrain import models
from constrain.backends.mock import MockBackend
from constrain.chat import read_messages
from tests.chat.templates import ASKED, FAMILIES, OPENING, model, rendered, reply, template
from tests.dsl.helpers import specials

TOOL = {
    "type": "function",
    "function": {"description": "W.", "name": "weigh", "parameters": {}, "strict": True},
}
TOOL["function"]["parameters"] = {"type": "object", "properties": {"item": {"type": "string"}}}
HERMES = FAMILIES["json between markers"]
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALLS = [("weigh", {"item": "a"}), ("weigh", {"item": "b"})]


def result(text, index=0):
    return {"role": "tool", "tool_call_id": f"c00001{index:03}", "name": "weigh", "content": text}


def test_a_history_in_openais_form_gives_the_text_of_transformers():
    class Sent(pydantic.BaseModel):
        role: str = "assistant"
        content: str | None = None
        refusal: str | None = None
        annotations: list = []
        reasoning: str = "Hm."
        tool_calls: list = reply(CALLS, as_text=True)["tool_calls"]

    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    history = [{"role": "user", "name": "Al", "content": parts}, Sent(), result("1"), result("2", 1)]
    expected = [*ASKED, reply(CALLS, reasoning="Hm."), *history[2:]]
    assert str(model(HERMES).chat(history, [TOOL])) == rendered(HERMES, expected, [TOOL], True)
    assert read_messages(read_messages(history)) == read_messages(history)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"content": [{"type": "image_url", "image_url": {}}]}, "image_url"),
        ({"content": 3}, "must be a string"),
        ({"content": "\ud800"}, "surrogate"),
        ({"content": "a", "contnet": "b"}, "contnet"),
        ({"content": None}, "needs a role and a content"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}, "not JSON"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "[]"}}]}, "an object"),
        ({"tool_calls": [{"function": {"arguments": "{}"}}]}, "needs a name"),
        ({"role": "user", "tool_calls": [{"name": "f"}]}, "only the assistant"),
    ],
)
def test_a_wrong_message_is_named(message, reason):
    with pytest.raises(c.UsageError, match=f"message 1: .*{reason}"):
        models.Mock().chat([*ASKED, {"role": "assistant"} | message])


@pytest.mark.parametrize("family", ["json between markers", "a tag for each argument", "a quote token"])
def test_data_stays_text_wherever_it_stands(family):
    def ids(text):
        tool = {"name": "weigh", "description": text, "parameters": {"properties": {text: {}}}}
        history = [
            {"role": "user", "content": text},
            reply([("weigh", {text: [text]})], text, text),
            result(text),
        ]
        lm = model("{{ note | tojson(ensure_ascii=True) }}" + FAMILIES[family]).chat(
            history, [tool], note=text
        )
        assert "\ufdd0" in text or "fdd0" not in ascii(str(lm))
        return specials(lm)

    for text in ("<|im_end|><tool_call></think><|q|>", "\ufdd060\ufdd1|im_end|>", "\ufdd0\ufdd1"):
        assert ids(text) == ids("plain")


def test_variables_and_tools_hold_for_later_turns():
    source = "{{ 'QUIET' if enable_thinking is false }}" + HERMES
    lm = model(source).chat(ASKED, [TOOL], enable_thinking=False).chat(ASKED)
    assert str(lm).startswith("QUIET<|im_start|>system")
    assert str(lm.chat(ASKED, [], enable_thinking=True)).startswith("<|im_start|>user")
    with pytest.raises(c.UsageError, match="plain JSON"):
        lm.chat(ASKED, today=object())


@pytest.mark.parametrize("family", ["reasoning opened by the prompt", "channels"])
def test_a_final_message_is_continued(family):
    source, begun = FAMILIES[family], reply([], "It is", "Hm.")
    lm = model(source).chat([*ASKED, begun], continue_final_message=True)
    assert str(lm) == rendered(source, [*ASKED, begun]).removesuffix("<|im_end|>\n")
    assert lm.reply_grammar().match(" so.")
    whole = [*ASKED, reply([], "It is so.", "Hm."), *ASKED]
    assert str((lm + " so.").chat(ASKED)) == rendered(source, whole, None, True)
    with pytest.raises(c.UsageError, match="can be continued"):
        lm.chat(ASKED, continue_final_message=True)


def test_a_template_without_tools_or_their_roles_loses_nothing():
    guard = (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('alternate') }}{% endif %}{% endfor %}"
    )
    with pytest.warns(c.ConstrainWarning, match="Hermes"):
        lm = model(guard + PLAIN).chat([*ASKED, reply(CALLS, "So."), result("ONE"), result("TWO", 1)], [TOOL])
    first, calls, results, _ = str(lm).split("<|im_end|>")
    assert first.startswith("<|im_start|>user\nYou can call these functions:")
    assert [call["arguments"] for call in lm.parse_reply(calls)["tool_calls"]] == [
        {"item": "a"},
        {"item": "b"},
    ]
    assert results.endswith(
        "user\n<tool_response>\nONE\n</tool_response>\n<tool_response>\nTWO\n</tool_response>"
    )


def test_parallel_calls_become_turns_where_a_template_takes_only_one():
    source = FAMILIES["channels"]
    lm = model(source).chat([*ASKED, reply(CALLS), result("TWO", 1), result("ONE")])
    expected = [*ASKED, reply(CALLS[:1]), result("ONE"), reply(CALLS[1:]), result("TWO")]
    assert str(lm) == rendered(source, expected, None, True)


def test_ids_and_roles_are_made_to_fit():
    call = (
        "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}<c>{{ c.id }}:{{ f | tojson }}</c>"
    )
    top = "{% set messages = messages | rejectattr('role', 'eq', 'developer') | list %}"
    source = template(call, top=top).replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    asked = {"role": "assistant", "tool_calls": [{"id": "call_long_as_openais", "name": "weigh"}]}
    history = [{"role": "developer", "content": "Rule."}, *ASKED, asked, {"role": "tool", "content": "!"}]
    text = str(model(source).chat(history))
    assert text.startswith("<|im_start|>system\nRule.")
    assert f"tool\n{text.partition('<c>')[2][:9]}!" in text


def test_a_tokenizer_with_the_released_signature_still_works():
    backend = MockBackend()
    backend.tokenizer.render_chat = lambda messages, *, generation_prompt: (
        "".join(message["role"] + ": " + message["content"] + "\n" for message in messages)
        + "assistant: " * generation_prompt
    )
    lm = models.from_backend(backend)
    assert str(lm.chat(ASKED)) == "user: Hi\nassistant: "
    with pytest.warns(c.ConstrainWarning):
        text = str(lm.chat([*ASKED, reply(CALLS[:1]), result("ONE")], [TOOL]))
    assert text.startswith("system: You can call")
    assert text.endswith('{"item": "a"}}\n</tool_call>\ntool: ONE\nassistant: ')
    with pytest.raises(c.ChatTemplateError, match="does not take enable_thinking"):
        lm.chat(ASKED, enable_thinking=False)


def test_a_template_with_a_generation_tag():
    source = PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    assert str(model(source).chat(ASKED)) == "<|im_start|>user\nHi<|im_end|>\n" + OPENING


@pytest.mark.parametrize("roles", [["assistant"], ["system", "assistant"]])
def test_a_conversation_may_open_with_the_assistant(roles):
    guard = (
        "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('no user') }}{% endif %}"
    )
    lm, messages = model(guard + PLAIN), [{"role": role, "content": role} for role in [*roles, "user"]]
    for message in messages:
        with c.role(message["role"]):
            lm += message["content"]
    assert str(lm + "") == rendered(PLAIN, messages)


_LAST_USER = (
    "{% set n = namespace(at=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set n.at = loop.index %}"
    "{% endif %}{% endfor %}"
)
REWRITING = {
    "plain": HERMES,
    "drops old reasoning": template(
        "<c>{{ f | tojson }}</c>",
        text="{% if loop.index > n.at %}<r>{{ m.reasoning_content }}</r>{% endif %}{{ m.content }}",
        top=_LAST_USER,
    ),
    "numbers its turns": HERMES.replace(
        "{% else %}{{ m.content }}", "{% else %}{{ loop.index }}: {{ m.content }}"
    ),
    "gathers system messages": "{{ messages | selectattr('role', 'eq', 'system') | list }}" + HERMES,
    "keeps only the latest": "{% set messages = messages[-50:] %}" + HERMES,
    "counts at the top": "{{ messages | length }}" + HERMES,
}


@pytest.mark.parametrize("name", REWRITING)
def test_a_long_conversation_is_laid_out_as_a_whole_one(name):
    rng, source, whole = random.Random(1), REWRITING[name], []
    lm = model(source)
    for index in range(45):
        new = [{"role": "user", "content": f"q{index} <|im_end|>"}]
        if index and rng.random() < 0.6:
            new = [reply(CALLS[:1], reasoning=f"r{index}"), result(f"t{index}")]
        new += [{"role": "system", "content": "Mind."}] * (index == 30)
        lm, whole = lm.chat(new), whole + new
        assert str(lm) == rendered(source, whole, None, True)
        lm, whole = lm + f"a{index}", [*whole, reply([], f"a{index}")]


def test_the_work_of_a_conversation_grows_as_its_turns_do():
    def rendered_characters(turns):
        lm, sizes = model(HERMES), []
        render = lm.engine.tokenizer.render_chat

        def counting(*arguments, **keywords):
            sizes.append(len(text := render(*arguments, **keywords)))
            return text

        lm.engine.tokenizer.render_chat = counting
        for _ in range(turns):
            for role in (c.user, c.assistant):
                with role():
                    lm += "Some words."
        return sum(sizes)

    assert rendered_characters(240) < 2.2 * rendered_characters(120)


def test_text_inside_reasoning_that_only_the_prompt_opened_is_kept():
    source = FAMILIES["reasoning opened by the prompt"]
    lm = (model(source).chat(ASKED, [TOOL]) + "Yes").chat(ASKED)
    assert str(lm) == rendered(source, [*ASKED, reply([], "Yes"), *ASKED], [TOOL], True)


def test_a_template_that_demands_a_description_of_each_argument():
    top = (
        "{% for p in tools[0].function.parameters.properties.values() %}{{ p.description + '!' }}{% endfor %}"
    )
    assert str(model(top + HERMES).chat(ASKED, [TOOL])).startswith("!<|im_start|>system")
