"""A server as a candidate: our own, llama.cpp's, and one that misbehaves as it is told to."""

import json
import os
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from constrain import ModelError, UsageError, models
from constrain.audit import audit, read_report
from constrain.audit.report.verdict import findings
from constrain.audit.run.remote import client
from constrain.audit.run.replay import replay
from constrain.cli import main
from tests.conftest import SMOLLM
from tests.server.processes import SERVE, llama_server, running

KEY = "sk-sesame-123"
AGE = {"type": "object", "properties": {"age": {"type": "integer", "maximum": 99}}, "required": ["age"]}
PROMPTS = [
    {"prompt": "Ada, 36, has a pet:"},
    {"messages": [{"role": "user", "content": "Ada, 36, has a cat."}]},
]
PETS = {"select": [" cat", ' "dog"\\', " émeu"]}
TOOLS = [{"name": "note_age", "inputSchema": AGE}, {"name": "wait"}]
CALLED = [
    {"role": "user", "content": "Ada is 36."},
    {"role": "assistant", "tool_calls": [{"name": "note_age", "arguments": {"age": 36}}]},
    {"role": "tool", "content": "Noted."},
]
CHATS = [
    {"messages": CALLED, "tools": TOOLS, "tool_choice": "note_age", "parallel_tool_calls": False},
    {"messages": CALLED, "tools": TOOLS},
    {"messages": CALLED, "tools": TOOLS, "template_variables": {"unused": 1}, **PETS},
    {"messages": [CALLED[0], {"role": "assistant", "content": "A"}], "continue_final_message": True, **PETS},
]
PET = {"prompt": "Pet:", "select": ["cat", "dog"]}


def cases(*constraints):
    return [prompt | constraint for prompt in PROMPTS for constraint in constraints]


def test_our_own_server_gives_the_references_answers_and_the_key_is_not_written(
    tmp_path, monkeypatch, capsys
):
    kinds = [
        PETS,
        PETS | {"method": "likelihood"},
        {"regex": "[a-z]{2,9}"},
        {"schema": AGE},
        {"lark": 'start: "a"~1..3'},
    ]
    (tmp_path / "cases.json").write_text(json.dumps(cases(*kinds) + CHATS))
    with running(*SERVE, "--model", "mock", key=KEY) as server:
        monkeypatch.delenv("CONSTRAIN_API_KEY", raising=False)
        with pytest.raises(ModelError, match=r"401.*set CONSTRAIN_API_KEY"):
            audit([PET], "mock", server.url, out=tmp_path / "refused")
        monkeypatch.setenv("CONSTRAIN_API_KEY", KEY)
        arguments = ["--precisions", f"fp32,ours={server.url}", "--max-tokens", "90", "--out", str(tmp_path)]
        assert main(["audit", str(tmp_path / "cases.json"), "--model", "mock", *arguments]) == 0
        report = read_report(tmp_path)
        assert replay(report, report.results[0].case.id, "ours").reproduced
    figures = report.precisions[1].figures
    assert (figures.cases, figures.errors, figures.against.changed.count) == (14, 0, 0)
    assert figures.served.repeats_agree.count == 14
    assert figures.served.noise.max == 0
    assert figures.served.shift.max < 1e-4
    assert figures.served.same_top.count == figures.served.same_top.total > 10
    printed = capsys.readouterr().out
    assert "Not checked, since a server does not show them" in printed
    assert "Its vocabulary" not in printed
    assert KEY not in printed + "".join(path.read_text() for path in tmp_path.glob("*.*"))


@pytest.mark.model
def test_llama_server_is_close_to_transformers(tmp_path, smollm):
    program = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    if program is None:
        pytest.skip("llama-server is neither on the path nor in LLAMA_SERVER")
    pytest.importorskip("gguf")
    from tests.backends.llamacpp.gguf_files import write_gguf

    write_gguf(tmp_path / "model.gguf", smollm.model, smollm.hf_tokenizer, "smollm")
    given = cases(PETS, {"schema": AGE | {"additionalProperties": False}}, {"regex": "[0-9]"})
    with llama_server(program, tmp_path / "model.gguf", "--ctx-size", 1024, "--threads", 1) as url:
        overview = audit(given, SMOLLM, ["fp32", url], out=tmp_path, max_tokens=30, verify=0)
    figures = overview.precisions[1].figures
    assert (figures.faults, figures.errors, figures.against.changed.total) == (0, 2, 4)
    assert "no field for a constraint of the kind regex" in figures.first_error
    assert figures.served.shift.count >= 4
    assert 0 < figures.served.shift.median < 0.2


@contextmanager
def fake(answer, models=("m",), owner="someone"):
    """`answer(body, count)` gives a status, a body and headers for the `count`th request of a prompt."""
    counts = Counter()

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body, headers=()):
            data = json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            self.reply(200, {"data": [{"id": name, "owned_by": owner} for name in models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            counts[body.get("prompt")] += 1
            self.reply(*answer(body, counts[body.get("prompt")]))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # A reply to a client that has given up fails.
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def said(text, reason="stop"):
    return 200, {"choices": [{"text": text, "finish_reason": reason}]}


@pytest.fixture
def waits(monkeypatch):
    """The seconds that each retry would have slept."""
    slept = []
    monkeypatch.setattr("urllib3.util.retry.time", type("Clock", (), {"sleep": slept.append}))
    return slept


def test_it_waits_as_told_and_backs_off(tmp_path, waits):
    busy = [(429, {}, {"Retry-After": "7"}), (503, {}), (502, {})]
    with fake(lambda body, count: busy[count - 1] if count <= 3 else said("cat")) as url:
        assert audit([PET], "mock", url, out=tmp_path).passed
    assert waits[0] == 7
    assert 1 <= waits[1] < waits[2] <= 2.5


def test_a_server_that_stays_busy_stops_the_candidate_and_the_audit_resumes(tmp_path, waits):
    given, asked = [PET, PET | {"prompt": "Other:"}], Counter()

    def answer(body, count):
        asked[body["prompt"]] = count
        return (429, {}) if body["prompt"] == "Other:" and count <= 7 else said("cat")

    with fake(answer) as url:
        first = audit(given, "mock", ["fp32", url], out=tmp_path, probes=0)
        assert "429" in first.precisions[1].error
        assert not first.passed
        assert audit(given, "mock", ["fp32", url], out=tmp_path, probes=0).passed
    assert asked == {"Pet:": 1, "Other:": 8}


def test_a_request_that_times_out_is_tried_again(tmp_path, waits, monkeypatch):
    release = threading.Event()

    def answer(body, count):
        if count == 1:
            release.wait()
        return said("cat")

    monkeypatch.setattr(client, "_TIMEOUT", 1)
    with fake(answer) as url:
        try:
            assert audit([PET], "mock", url, out=tmp_path).passed
        finally:
            release.set()


def test_the_report_tells_of_invalid_changing_and_refused_answers(tmp_path, monkeypatch):
    monkeypatch.setenv("CONSTRAIN_API_KEY", KEY)

    def answer(body, count):
        if "logprobs" in body or body["prompt"] == "refused":
            return 400, {"error": {"message": f"not for {KEY}"}}
        return said(["cat", "dog"][count % 2]) if body["prompt"] == "fickle" else said("A hamster")

    given = [PET | {"prompt": prompt} for prompt in ("refused", "fickle", "ignored")]
    with fake(answer) as url:
        overview = audit(given, "mock", ["fp32", url], out=tmp_path)
    refused, fickle, ignored = (result.runs[url] for result in read_report(tmp_path).results)
    assert "400" in refused.error
    assert KEY not in refused.error
    assert ("numerics", "warning") in [(flag.cause, flag.kind) for flag in fickle.flags]
    assert [(flag.cause, flag.kind) for flag in ignored.flags] == [("mask", "fault"), ("precision", "note")]
    assert overview.precisions[1].decision.verdict == "do not ship"
    assert "and its log-probabilities against the reference" in findings(overview)[1]
    assert "the same text in 1 of 2 cases" in findings(overview)[1]


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("wait", "{}", "rules out"),
        ("note_age", '{"age": 3', "not JSON"),
        ("note_age", '{"age": 300}', "maximum"),
    ],
)
def test_a_wrong_call_is_a_fault(tmp_path, name, arguments, words):
    message = {"tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]}
    with fake(lambda body, count: (200, {"choices": [{"message": message}]})) as url:
        audit(CHATS[:1], "mock", url, out=tmp_path)
    [flag] = read_report(tmp_path).results[0].runs[url].flags
    assert (flag.kind, words in flag.detail) == ("fault", True)


def test_a_shift_is_the_largest_move_of_a_top_token(tmp_path):

    top = (models.Mock(heal=False) + "Pet:")._state.context
    logits = top.backend.logits(top.feed)
    best, log_prob = logits.best()
    spelled = top.backend.vocabulary.tokens[best].decode()
    logprobs = {"tokens": ["cat"], "top_logprobs": [{spelled: log_prob - 0.25, "another": -0.001}]}
    with fake(lambda body, count: (200, {"choices": [{"text": "cat", "logprobs": logprobs}]})) as url:
        served = audit([PET], "mock", ["fp32", url], out=tmp_path, heal=False).precisions[1].figures.served
    assert served.shift.max == pytest.approx(0.25, abs=1e-4)
    assert (served.same_top.count, served.same_top.total) == (0, 1)


@pytest.mark.parametrize(
    ("response", "words"),
    [
        ((307, {}, {"Location": "/v2/completions"}), "with 307"),
        ((200, {"choices": []}), "not in OpenAI's form"),
    ],
)
def test_a_redirect_or_a_strange_response_stops_the_candidate(tmp_path, response, words):
    with fake(lambda body, count: response) as url, pytest.raises(ModelError, match=words):
        audit([PET], "mock", url, out=tmp_path)


def test_the_model_and_the_field_of_the_constraint_follow_the_servers_list(tmp_path):
    bodies = []
    with fake(lambda body, count: bodies.append(body) or said("a.b"), ["m", "n"], "sglang") as url:
        with pytest.raises(ModelError, match="name one after a #"):
            audit([PET], "mock", url, out=tmp_path)
        audit([PET | {"select": ["a.b", "c"]}], "mock", f"{url}#n", out=tmp_path, probes=0)
    assert [(body["model"], body["regex"]) for body in bodies] == [("n", r"a\.b|c")]


@pytest.mark.parametrize(
    "url", [f"http://me:{KEY}@127.0.0.1/v1", f"http://127.0.0.1/v1?key={KEY}", "http://"]
)
def test_a_url_that_may_hold_a_secret_is_refused_unquoted(tmp_path, url):
    with pytest.raises(UsageError, match="a key goes in") as refusal:
        audit([PET], "mock", ["fp32", url], out=tmp_path)
    assert KEY not in str(refusal.value)


def test_a_server_cannot_run_a_program(tmp_path):
    with fake(lambda body, count: said("")) as url, pytest.raises(UsageError, match="neither run a program"):
        audit([{"a": 1}], "mock", url, out=tmp_path, program=lambda lm, row: lm)
