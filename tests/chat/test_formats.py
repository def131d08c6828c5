"""Formats read from templates: their grammars and parsers, against what transformers renders."""

import datetime
import json
import random
from functools import reduce
from operator import add
from typing import Literal

import jsonschema
import pydantic
import pytest

import constrain as c
from constrain import Matcher, ReplyFormat, Tool, models
from tests.chat.templates import (
    ASKED,
    FAMILIES,
    OPENING,
    after_prompt,
    each_argument,
    model,
    rendered,
    reply,
    template,
    turn,
)

pytestmark = pytest.mark.filterwarnings("error::constrain.ConstrainWarning")

PROPERTIES = {
    "city": {"type": "string"},
    "city_code": {"type": "string", "pattern": "^[A-Z]{3}$"},
    "day": {"type": "string", "format": "date"},
    "note": {"type": "string", "minLength": 2, "maxLength": 6},
    "unit": {"enum": ["C", "F", 0]},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "rain": {"type": ["boolean", "null"]},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
    "place": {"$ref": "#/$defs/place"},
}
PLACE = {
    "type": "object",
    "properties": {"x": {"type": "number"}, "in": {"$ref": "#/$defs/place"}, "on": {"const": True}},
    "required": ["x"],
    "additionalProperties": False,
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"], "$defs": {"place": PLACE}}
TOOLS = [
    {"type": "function", "function": {"name": "get.weather", "description": "Ask.", "parameters": SCHEMA}},
    {"name": "get", "description": "Nothing.", "inputSchema": {"type": "object", "properties": {}}},
]
GOOD = [
    {"city": "Tromsø"},
    {"days": 3, "city": "12", "rain": None, "unit": "F", "city_code": "OSL"},
    {"city": "it's <b>\n  \\n", "tags": ["a, b", "it's"], "day": "2024-02-29", "note": "a\nb", "unit": 0},
    {"city": "", "place": {"x": -1.5, "in": {"on": True, "x": 2}}, "rain": False, "tags": []},
]
BAD = [
    {},
    {"city": "a", "other": 1},
    {"city": "a", "days": "three"},
    {"city": "a", "days": 10},
    {"city": "a", "unit": "K"},
    {"city": "a", "city_code": "OSLO"},
    {"city": "a", "day": "2023-02-29"},
    {"city": "a", "note": "seven.."},
    {"city": "a", "tags": ["a", "b", "c"]},
    {"city": "a", "tags": [1]},
    {"city": "a", "place": {"x": 1, "in": {}}},
    {"city": "a", "place": {"x": 1, "on": False}},
]


def parsed(calls=(), content="", reasoning=""):
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"content": content, "reasoning": reasoning, "tool_calls": listed}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def lm(family):
    return model(FAMILIES[family]).chat(ASKED, TOOLS)


def test_what_the_template_writes_is_accepted_and_read_back(family, lm):
    several = lm.reply_format().call_separator is not None
    assert several == (family not in ("one bare json object", "channels"))
    turns = [[("get.weather", each)] for each in GOOD] + [[("get", {})]]
    turns += [[("get", {}), ("get.weather", GOOD[1]), ("get", {})]] * several
    grammar = lm.reply_grammar(TOOLS, "required")
    for calls in turns:
        text = after_prompt(lm, turn(family, calls))
        assert lm.parse_reply(text, TOOLS) == parsed(calls)
        matcher = Matcher(lm.engine.vocabulary, grammar)
        assert all(map(matcher.accept, lm.engine.tokenizer.encode(text, special=True, at_start=False)))
        assert matcher.can_end


def test_a_wrong_call_is_rejected_and_stays_in_the_content(family, lm):
    grammar = lm.reply_grammar()
    for call in [("get.wether", GOOD[0]), *(("get.weather", each) for each in BAD)]:
        text = after_prompt(lm, turn(family, [call]))
        assert grammar.match(text) is None, text
        reply = lm.parse_reply(text)
        assert reply["tool_calls"] == []
        assert call[0] in reply["content"]


def test_tool_choice(family, lm):
    weather, get, words = (
        after_prompt(lm, turn(family, *parts))
        for parts in ([[("get.weather", GOOD[0])]], [[("get", {})]], [[], "Hello."])
    )
    if lm.reply_format().call_separator is not None:
        both = after_prompt(lm, turn(family, [("get", {})] * 2))
        assert lm.reply_grammar().match(both)
        assert not lm.reply_grammar(parallel_tool_calls=False).match(both)
    named = {"type": "function", "function": {"name": "get"}}
    for choice, allowed in [
        ("auto", [weather, get, words]),
        ("required", [weather, get]),
        ("none", [words]),
        ("get", [get]),
        (named, [get]),
    ]:
        assert list(filter(lm.reply_grammar(TOOLS, choice).match, [weather, get, words])) == allowed


def test_random_walks_never_stick_and_give_valid_calls(lm):
    rng, vocabulary = random.Random(0), lm.engine.vocabulary
    grammar, checker = lm.reply_grammar(TOOLS, "get.weather"), jsonschema.FormatChecker()
    tokens = [token for token, data in enumerate(vocabulary.tokens) if data.isascii() and len(data) != 2]
    for _ in range(6):
        matcher = Matcher(vocabulary, grammar)
        for _ in range(rng.randrange(200)):
            if not (allowed := [t for t in tokens if t not in vocabulary.eos_ids and matcher.allows(t)]):
                break
            # Closing the present value now and then leads on to other arguments.
            closing = matcher.completion()[:1] if rng.random() < 0.3 else []
            move = closing[0] if closing else rng.choice(allowed)
            assert matcher.accept(move) if isinstance(move, int) else matcher.accept_bytes(move[:12])
        for move in matcher.completion():
            assert matcher.accept(move) if isinstance(move, int) else matcher.accept_bytes(move)
        reply = lm.parse_reply(text := matcher.text.decode())
        assert reply["tool_calls"], text
        assert reply["content"] == "", text
        for call in reply["tool_calls"]:
            jsonschema.validate(
                call["arguments"], SCHEMA | {"additionalProperties": False}, format_checker=checker
            )


def in_pieces(lm, text, rng):
    parser, pieces, start = lm.reply_parser(), [], 0
    while start < len(text):
        pieces.append(parser.feed(text[start : (start := start + rng.choice([1, 1, 2, 7]))]))
    pieces.append(parser.finish())
    return {key: reduce(add, (piece[key] for piece in pieces)) for key in pieces[0]}


def test_the_pieces_of_a_stream_make_no_difference(family, lm):
    rng = random.Random(0)
    whole = after_prompt(lm, turn(family, [("get.weather", GOOD[2])], "So <tool it is.", "Hm."))
    bits = [whole, whole[: len(whole) // 2], "<think>", "</think>", " \n", "a<", "<|im_end|>", "[", "é"]
    for text in [whole, *("".join(rng.choices(bits, k=4)) for _ in range(25))]:
        assert in_pieces(lm, text, rng) == lm.parse_reply(text), text


def test_a_stream_gives_text_as_soon_as_it_is_sure():
    parser = model(FAMILIES["json between markers"]).chat(ASKED, TOOLS).reply_parser()
    assert parser.feed("<think>\nHm, <")["reasoning"] == "Hm,"
    assert parser.feed("3</think>Well <tool") == parsed([], "Well", " <3")
    assert parser.feed("box> it is<|im_end|>") == parsed([], " <toolbox> it is")
    assert parser.finish() == parsed()
    with pytest.raises(c.UsageError, match="finished"):
        parser.feed("more")


@pytest.mark.parametrize("family", ["json between markers", "reasoning opened by the prompt", "channels"])
def test_reasoning_is_told_apart_and_a_call_in_it_is_not_one(family, lm):
    thought = "Maybe " + turn(family, [("get", {})]).rpartition("</think>")[2].strip()
    for calls, content in (([], "No need."), ([("get.weather", GOOD[0])], "")):
        text = after_prompt(lm, turn(family, calls, content, thought))
        assert lm.reply_grammar().match(text)
        assert lm.parse_reply(text) == parsed(calls, content, thought)
        assert lm.parse_reply(text[: text.index(thought) + len(thought)]) == parsed([], "", thought)


def test_no_call_is_read_from_a_late_thought_or_from_inside_a_broken_call():
    family = "a tag for each argument"
    lm, call = model(FAMILIES[family]).chat(ASKED, TOOLS), turn(family, [("get", {})])
    for text in (f"Well. <think>{call}", turn(family, [("get.weather", {"city": call})])[:-30]):
        assert lm.parse_reply(text) == parsed([], text.strip())
    assert lm.parse_reply(f"Well. <think>{call}</think>{call}")["tool_calls"] == [
        {"name": "get", "arguments": {}}
    ]


def test_a_template_that_writes_calls_with_its_reasoning_left_open():
    lm = model(template("<|call|>{{ f | tojson }}", prompt="<think>\n")).chat(ASKED, TOOLS)
    call = '<|call|>{"name": "get", "arguments": {}}'
    for text, expected in [
        (call, parsed([("get", {})])),
        ("Hm.</think>" + call, parsed([("get", {})], "", "Hm.")),
        (call + " or not</think>No.", parsed([], "No.", call + " or not")),
    ]:
        assert lm.reply_grammar().match(text)
        assert lm.parse_reply(text) == in_pieces(lm, text, random.Random(0)) == expected


@pytest.mark.parametrize("family", ["channels"])
def test_the_recipient_may_follow_the_channel(family, lm):
    text = "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}"
    assert lm.reply_grammar().match(text)
    assert lm.parse_reply(text) == parsed([("get", {})])


@pytest.mark.parametrize("writes_empty_content", [False, True])
@pytest.mark.parametrize(
    ("thought", "text", "call"),
    [
        (" to=self<|say|>", " to=user<|say|>", " to={{ f.name }}<|say|>"),
        ("<|part|><|thought|>", "<|part|><|text|>", "<|part|>{{ f.name }}<|args|>"),
    ],
)
def test_reasoning_content_and_calls_that_begin_alike(thought, text, call, writes_empty_content):
    has_text = "true" if writes_empty_content else "m.content"
    source = template(
        call + "{{ f.arguments | tojson }}",
        separator="<|next|>",
        text="{% if m.reasoning_content %}" + thought + "{{ m.reasoning_content }}<|next|>{% endif %}"
        "{% if m.content is not none and " + has_text + " %}" + text + "{{ m.content }}"
        "{{ '<|next|>' if m.tool_calls }}{% endif %}",
    )
    lm, calls = model(source).chat(ASKED, TOOLS), [("get", {})]
    for parts in [([], "Yes.", "Hm."), (calls, "", "Hm."), (calls, "Yes.", "Hm."), (calls, "", "")]:
        written = (
            rendered(source, [*ASKED, reply(*parts)]).rpartition(OPENING)[2].removesuffix("<|im_end|>\n")
        )
        assert lm.parse_reply(written) == parsed(*parts)
        assert lm.reply_grammar().match(written)
        assert bool(lm.reply_grammar(TOOLS, "required").match(written)) == (not parts[1])


def test_a_reasoning_opener_of_several_markers_that_the_prompt_writes():
    opener, closer = "<|open|>think<|sep|>", "<|close|>think<|sep|>"
    text = opener + "{{ m.reasoning_content }}" + closer + "{{ m.content }}"
    lm = model(template("<c>{{ f | tojson }}</c>", text=text, prompt=opener)).chat(ASKED, TOOLS)
    assert lm.reply_format().reasoning_opener == opener
    assert (lm + "Hm." + closer).parse_reply("Yes.") == parsed([], "Yes.")


def test_a_template_that_takes_a_last_message_as_the_start_of_the_reply():
    top = "{% if messages[-1].role == 'assistant' %}{% set messages = messages[:-1] %}{% endif %}"
    lm = model(template("{{ f | tojson }}", "<CALL>[", ", ", "]</CALL>", top=top)).chat(ASKED, TOOLS)
    text = '<CALL>[{"name": "get", "arguments": {}}]</CALL>'
    assert lm.reply_grammar(TOOLS, "required").match(text)
    assert lm.parse_reply(text) == parsed([("get", {})])


def test_an_end_token_that_does_not_look_like_a_marker():
    source = FAMILIES["keys as tags"].replace("<|im_end|>", "]end[")
    lm = models.Mock(chat_template=source).chat(ASKED, TOOLS)
    assert lm.reply_grammar(TOOLS, "required").match(turn("keys as tags", [("get", {})]))


def test_a_template_that_closes_only_several_calls_and_wants_no_content():
    call = "{% if m.content is none %}<|call|>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```<|/call|>"
    lm = model(template(call + "{% if not loop.first %}<|done|>{% endif %}{% endif %}", separator="\n"))
    lm, one = lm.chat(ASKED, TOOLS), "<|call|>get\n```json\n{}\n```<|/call|>"
    for text, count in ((one, 1), (one + "<|done|>", 1), (f"{one}\n{one}<|done|>", 2)):
        assert lm.reply_grammar(TOOLS, "required").match(text)
        assert lm.parse_reply(text) == parsed([("get", {})] * count)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (template(""), "does not write tool calls"),
        (
            template("<c>{{ f.name }}" + each_argument("<a {{ k }}>{{ v | e }}</a>") + "</c>"),
            "cannot be read",
        ),
        (template("<c>{{ f.name }}</c>"), "cannot be read"),
        (
            template(
                "<c>{{ f.name }}{% if f.arguments is string %}<json>{{ f.arguments }}{% else %}"
                + each_argument("<a {{ k }}>{{ v | e }}</a>")
                + "{% endif %}</c>"
            ),
            "cannot be read",
        ),
    ],
)
def test_a_format_that_cannot_be_read_is_named_and_hermes_is_used(source, reason):
    with pytest.warns(c.ConstrainWarning, match=reason):
        lm = model(source).chat(ASKED, TOOLS)
    assert lm.reply_format() == ReplyFormat()
    assert str(lm).count('"get.weather"') == 1
    assert "<tool_call>" in str(lm)


def test_a_format_of_ones_own():
    own = ReplyFormat(call="CALL $name: $arguments;", argument="$key=$value", argument_separator=" ")
    history = [*ASKED, {"role": "assistant", "tool_calls": [{"name": "get", "arguments": {"a": [1]}}]}]
    lm = models.Mock().chat(history, TOOLS, reply_format=own)
    assert "CALL get: a=[1];<|im_end|>" in str(lm)
    assert 'CALL function_name: key="value";' in str(lm)
    assert lm.parse_reply("So. CALL get.weather: city='a' days=2;") == parsed(
        [("get.weather", {"city": "a", "days": 2})], "So."
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"call": "<c>$name</c>"},
        {"call": "$name$arguments"},
        {"call": ()},
        {"argument": "$value $key"},
        {"argument": "$key=$value", "string_argument": "$key=$value"},
        {"quote": "'"},
        {"reasoning_opener": "<r>"},
        {"calls_opener": None},
    ],
)
def test_a_format_that_makes_no_sense_is_refused(fields):
    with pytest.raises(c.UsageError):
        ReplyFormat(**fields)


@pytest.mark.parametrize("family", ["a tag for each argument", "python", "a quote token"])
def test_typed_functions_and_other_keywords(family):
    class Stop(pydantic.BaseModel):
        kind: Literal["bus", "tram"]
        day: datetime.date | None = None

    def plan(stops: list[Stop], name: str | None = None, **limits: int): ...

    lm = model(FAMILIES[family]).chat(ASKED, [plan])
    good = {"stops": [{"kind": "bus", "day": "2024-01-02"}], "name": "x", "names": 1, "nam": 2}
    assert lm.parse_reply(turn(family, [("plan", good)])) == parsed([("plan", good)])
    for bad in ({"stops": [{"kind": "car"}]}, {"stops": [], "cost": "low"}):
        assert lm.reply_grammar().match(turn(family, [("plan", bad)])) is None
    twice = turn(family, [("plan", {"stops": [], "first": 1, "again": 2})]).replace("again", "first")
    assert lm.reply_grammar().match(twice) is None


def test_what_a_format_cannot_enforce_is_refused_by_name():
    lm = model(FAMILIES["a tag for each argument"])
    schema = {"type": "object", "properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}}
    with pytest.raises(c.ToolError, match="dependentRequired"):
        lm.reply_grammar([{"name": "f", "parameters": schema}])
    with pytest.raises(c.ToolError, match="one string"):
        lm.reply_grammar([Tool.from_regex("a", str, name="f")])
    with pytest.raises(c.UsageError, match="tool_choice"):
        lm.reply_grammar(TOOLS, "absent")


def test_a_keyword_with_no_other_spelling_holds_in_json():
    family, schema = (
        "a tag for each argument",
        {"type": "array", "items": {"enum": ["a"]}, "uniqueItems": True},
    )
    lm = model(FAMILIES[family]).chat(ASKED, [{"name": "f", "parameters": {"properties": {"x": schema}}}])
    for value, valid in ((["a"], True), (["a", "a"], False)):
        assert bool(lm.reply_grammar().match(turn(family, [("f", {"x": json.dumps(value)})]))) == valid
        assert valid or not lm.reply_grammar().match(turn(family, [("f", {"x": value})]))


def test_tool_prompt_decides_the_format_of_a_reply():
    with c.system():
        lm = model(FAMILIES["python"]) + c.tool_prompt(TOOLS)
    assert lm.chat(ASKED).reply_format() == ReplyFormat()
