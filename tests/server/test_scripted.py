"""Reasoning, tools, and what keeps a server up, on a mock that says what it is told to."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest

from constrain.audit import audit, read_report
from constrain.cli import main
from tests.server.processes import running
from tests.server.scripted import KEY, mock

NUMBER = {"type": "integer", "minimum": 0, "maximum": 99}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": {"a": NUMBER}, "required": ["a"]}},
    }
    for name in ("double", "halve")
]


def call(name, value):
    return f'«tool_call»{{"name": "{name}", "arguments": {{"a": {value}}}}}«/tool_call»'


@pytest.fixture(scope="module")
def server():
    with running("tests.server.scripted", key=KEY) as server:
        yield server


def reply(server, text, structured=None, extra=None, **options):
    """Reasoning, content, calls and the finish reason, once a stream has been seen to give the same."""
    options = {"max_tokens": 150} | options
    [choice] = server.chat(text, structured, extra, **options).choices
    message = choice.message
    calls = [(each.id, each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    whole = getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason
    pieces = [chunk.choices[0] for chunk in server.chat(text, structured, extra, stream=True, **options)]
    deltas = [piece.delta for piece in pieces]
    assert deltas[0].role == "assistant"
    assert whole == (
        "".join(getattr(delta, "reasoning_content", "") for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        [(c.id, c.function.name, c.function.arguments) for delta in deltas for c in delta.tool_calls or ()],
        pieces[-1].finish_reason,
    )
    return *whole[:2], [(name, json.loads(arguments)) for _, name, arguments in calls], whole[3]


def test_reasoning_is_told_from_content(server):
    assert reply(server, "«think»Hm, é.«/think» Yes.") == ("Hm, é.", "Yes.", [], "stop")
    assert reply(server, "one END two", stop="END") == ("", "one", [], "stop")
    opened = {"chat_template_kwargs": {"opened": True}}
    assert reply(server, "«think»Hm.«/think»Yes.", extra=opened) == ("Hm.", "Yes.", [], "stop")


def test_a_constraint_waits_for_the_reasoning_to_end(server):
    text = '«think»Not 7.«/think»["a ", 1]'
    assert reply(server, text, {"json": {"type": "array"}}) == ("Not 7.", '["a ", 1]', [], "stop")
    assert reply(server, "«think»Hm.«/think»no ", {"choice": ["yes ", "no "]})[:2] == ("Hm.", "no ")
    [choice] = server.chat("«think»Hm.«/think»no", {"choice": ["yes", "no"]}).choices
    assert choice.probabilities["no"] > 0.99


def test_json_is_valid_though_reasoning_uses_up_max_tokens(server):
    text = "«think»" + "z" * 100
    reasoning, content, _, reason = reply(server, text, {"json": NUMBER}, max_tokens=20)
    assert (reasoning, reason) == ("z" * 17, "length")
    assert 0 <= json.loads(content) <= 99


def test_reasoning_can_be_turned_off_or_given_a_level(server):
    text, choices = "«think»Hm.«/think»no", {"choice": ["yes", "no"]}
    assert reply(server, text, choices, reasoning_effort="none")[0] == ""
    assert reply(server, text, reasoning_effort="none")[0] == ""
    assert reply(server, text, choices, {"chat_template_kwargs": {"enable_thinking": False}})[0] == ""
    opened = {"chat_template_kwargs": {"opened": True}}
    assert reply(server, "«think»«/think»no", choices, opened, reasoning_effort="none")[:2] == ("", "no")
    leveled = {"chat_template_kwargs": {"leveled": True}}
    low, high = (server.chat("a", extra=leveled, reasoning_effort=each).usage for each in ("low", "minimal"))
    assert low.prompt_tokens < high.prompt_tokens


def test_the_last_message_can_be_continued(server):
    messages = [{"role": "user", "content": "One two"}, {"role": "assistant", "content": "One"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    assert reply(server, messages, extra=extra)[1] == " two"
    assert reply(server, messages, {"choice": [" one", " two"]}, extra)[1] == " two"
    assert reply(server, messages, extra=extra, tools=TOOLS)[1] == " two"


def test_an_audit_of_the_server_asks_for_no_reasoning(server, tmp_path, monkeypatch):
    monkeypatch.setenv("CONSTRAIN_API_KEY", KEY)
    # After reasoning the model names its option. Asked at once, it takes the likelier whatever it was told.
    texts = [f"«think»Hm.«/think»{option}" for option in ("a", "no")]
    cases = [{"messages": [{"role": "user", "content": text}], "select": ["a", "no"]} for text in texts]
    audit(cases, lambda precision: mock().engine, ["fp16", server.url], out=tmp_path)
    reference, served = zip(
        *([run.answer for run in each.runs.values()] for each in read_report(tmp_path).results), strict=True
    )
    assert served == reference != ("a", "no")


def test_tool_calls_follow_tool_choice(server):
    text, both = "«think»Hm.«/think»Wait." + call("double", 2) + call("halve", 8), [{"a": 2}, {"a": 8}]
    calls = list(zip(["double", "halve"], both, strict=True))
    assert reply(server, text, tools=TOOLS) == ("Hm.", "Wait.", calls, "tool_calls")
    assert reply(server, text, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
    assert reply(server, text, tools=TOOLS, tool_choice="none")[1:] == ("Wait.", [], "stop")
    assert reply(server, "No.", tools=TOOLS) == ("", "No.", [], "stop")
    assert reply(server, "No.", tools=TOOLS, tool_choice="required")[2]
    named = {"type": "function", "function": {"name": "halve"}}
    [(name, arguments)] = reply(server, call("double", 200), tools=TOOLS, tool_choice=named)[2]
    assert name == "halve"
    assert 0 <= arguments["a"] <= 99


def test_with_tools_a_constraint_binds_the_content(server):
    assert reply(server, "42", {"json": NUMBER}, tools=TOOLS) == ("", "42", [], "stop")
    assert reply(server, call("halve", 8), {"json": NUMBER}, tools=TOOLS)[1:3] == ("", [("halve", {"a": 8})])


def test_a_reply_goes_back_into_the_conversation(server):
    messages = [{"role": "user", "content": "«think»Hm.«/think»" + call("double", 2) + call("double", 2)}]
    with server.client.chat.completions.stream(model="m", messages=messages, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0].message
    message = server.chat(messages, tools=TOOLS).choices[0].message
    ids = [each.id for each in message.tool_calls]
    assert ids == [each.id for each in streamed.tool_calls]
    assert len(set(ids)) == 2
    messages += [message, *({"role": "tool", "tool_call_id": each, "content": "Four."} for each in ids)]
    assert server.chat(messages, tools=TOOLS).choices[0].message.content == "Four."


def test_all_but_health_needs_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key=KEY + "x").models.list()
    paths = ["/health", "/metrics", "/v1/models"]
    statuses = [
        server.http.get(server.root + path, headers={"Authorization": None}).status_code for path in paths
    ]
    assert statuses == [200, 401, 401]
    assert server.http.get(f"{server.url}/embeddings").json()["error"]["message"] == "Not Found"


def test_a_large_body_is_a_413(server):
    pieces = (b" " * 100_000 for _ in range(6))
    assert server.http.post(f"{server.url}/completions", pieces).status_code == 413
    # The length alone is enough: nothing of this body is sent.
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=60)) as connection:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Length": str(10**9)}
        connection.request("POST", "/v1/completions", headers=headers)
        assert json.load(connection.getresponse())["error"]["code"] == "request_too_large"


def test_a_full_queue_is_a_429_and_clients_that_leave_free_their_rows(server):
    cancelled, left = server.metric("constrain_rows_cancelled"), {"status": "499"}
    before = server.metric("constrain_requests_total", **left)
    with ExitStack() as clients:
        clients.enter_context(server.chat("forever", stream=True, n=2))
        silent = clients.enter_context(closing(HTTPConnection(urlsplit(server.url).netloc)))
        body = json.dumps({"messages": [{"role": "user", "content": "forever"}]})
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        silent.request("POST", "/v1/chat/completions", body, headers)
        server.wait_for("constrain_rows_running", 3)
        clients.enter_context(server.chat("forever", stream=True))
        server.wait_for("constrain_rows_waiting", 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat("Hi")
        assert refusal.value.response.headers["retry-after"] == "1"
    server.wait_for("constrain_rows_cancelled", cancelled + 4)
    assert server.metric("constrain_rows_running") == 0
    assert server.metric("constrain_requests_total", **left) == before + 3
    with server.chat("forever", stream=True):
        assert len(server.chat("Hi", n=3).choices) == 3
    server.wait_for("constrain_rows_running", 0)


def test_a_request_that_fails_harms_no_other(server):
    with server.chat("forever", stream=True, max_tokens=150) as other:
        with pytest.raises(openai.InternalServerError) as failure:
            server.chat("crash")
        assert "secret" not in failure.value.response.text
        with pytest.raises(openai.APIError, match="the server's log has the cause"):
            list(server.chat("crash", stream=True))
        assert "".join(chunk.choices[0].delta.content for chunk in other) == "a" * 150


def test_a_slow_grammar_is_a_400_and_others_are_answered_meanwhile(server):
    patterns = (f"^(?=.*{number})(?=.*a)(?=.*b)(?=.*c)(?!.*d.*e).{{8,40}}$" for number in range(4000))
    slow = {"properties": {f"k{index}": {"pattern": pattern} for index, pattern in enumerate(patterns)}}
    with ThreadPoolExecutor(1) as pool:
        refused, answered = pool.submit(server.chat, "Hi", {"json": slow}), 0
        while not refused.done():
            answered += server.chat("forever", max_tokens=10).choices[0].message.content == "a" * 10
    with pytest.raises(openai.BadRequestError, match="more than 3 s to compile"):
        refused.result()
    assert answered > 2
    assert server.chat("b", {"regex": "a|b"}).choices[0].message.content == "b"


def test_sigterm_drains():
    with running("tests.server.scripted", key=KEY) as server:
        stream = server.chat("forever", stream=True, max_tokens=200)
        server.process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == "a" * 200
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--batch-size", "0"], "--batch-size must be"),
        (["--api-key", ""], "not empty"),
        (["--cache-bytes", "-1"], "--cache-bytes must be"),
        (["--precision", "int3"], "unknown precision"),
        (["--precision", "model.gguf"], "add --no-exact"),
        (["--precision", "http://127.0.0.1/v1"], "only the audit"),
        (["--port", "70000"], "cannot listen"),
        ([], "cannot listen"),
    ],
)
def test_the_command_refuses_bad_flags_before_it_loads_a_model(arguments, words, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "mock", "--port", str(taken.getsockname()[1]), *arguments]) == 2
    assert words in capsys.readouterr().err
