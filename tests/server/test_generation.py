"""`constrain serve` on a tiny model, through OpenAI's client."""

import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import lark
import openai
import pydantic
import pytest
import torch

import constrain
from constrain.audit import audit
from constrain.audit.report.jsonfile import read_report
from tests.server.processes import SERVE, running
from tests.tiny_models import tiny_folder, tiny_model, tiny_tokenizer

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
PETS = ["cat", "cats", "dog", "the fox"]
LIKELIEST = {"choice": PETS, "method": "likelihood"}
SUMS = 'start: INT ("+" INT)~2\nINT: /[0-9]{1,2}/'


@pytest.fixture(scope="module")
def server():
    with running(*SERVE, "--model", tiny_folder(), "--batch-size", 6) as server:
        yield server


@pytest.fixture(scope="module")
def lm():
    return constrain.models.Transformers(tiny_folder(), precision="fp32", exact=True)


def asked(lm, text):
    return lm.chat([{"role": "user", "content": text}])


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def test_it_listens_on_loopback_and_describes_its_model(server):
    assert server.url.startswith("http://127.0.0.1:")
    [model] = server.client.models.list()
    assert (model.id, model.exact, model.max_model_len) == ("m", True, 512)
    assert server.client.models.retrieve("m") == model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_log_probabilities_and_usage_are_those_of_transformers(server):
    tokenizer, pattern = tiny_tokenizer(), {"regex": "[a-z ]{300}"}
    response = server.chat("The cat", pattern, max_tokens=300, logprobs=True, top_logprobs=3)
    [choice] = response.choices
    entries = choice.logprobs.content
    assert "".join(entry.token for entry in entries) == choice.message.content
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "The cat"}], add_generation_prompt=True, tokenize=False
    )
    prompt, answer = tokenizer.encode(text), [tokenizer.encode(entry.token)[0] for entry in entries]
    assert len(answer) > 64
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(prompt), len(answer))
    model = tiny_model()
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1]
    for entry, token, row in zip(entries, answer, logits.log_softmax(1), strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        best = row[: len(tokenizer)].topk(3).values.tolist()
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(best, abs=1e-3)


def test_each_kind_of_constraint_holds(server):
    def answer(structured=None, **options):
        return server.chat("Hi", structured, max_tokens=40, **options).choices[0].message.content

    assert answer({"choice": PETS}) in PETS
    assert re.fullmatch(r"\d{3}-[a-c]+", answer({"regex": r"\d{3}-[a-c]+"}), re.DOTALL)
    lark.Lark(SUMS).parse(answer({"grammar": SUMS}))
    assert re.fullmatch("x[0-3]y?", answer({"grammar": '# A comment.\nroot ::= "x" [0-3] "y"?'}))
    [token] = tiny_tokenizer().encode("a", add_special_tokens=False)
    assert answer({"grammar": f'start: <[{token}]> "!"'}) == "a!"
    for text in (answer({"json": PERSON}), answer({"json": json.dumps(PERSON)})):
        jsonschema.validate(json.loads(text), PERSON)
    for text in (answer({"json_object": True}), answer(response_format={"type": "json_object"})):
        assert isinstance(json.loads(text), dict)


def test_the_client_parses_a_pydantic_model(server, lm):
    class Pet(pydantic.BaseModel):
        tame: bool
        legs: int = pydantic.Field(ge=0, le=8)

    messages = [{"role": "user", "content": "A cat"}]
    response = server.client.chat.completions.parse(model="m", messages=messages, response_format=Pet)
    message = response.choices[0].message
    assert isinstance(message.parsed, Pet)
    assert str(lm.chat([*messages, message, *messages])).count(message.content) == 1


@pytest.mark.parametrize("budget", [14, 17, 23, 40])
def test_json_is_valid_at_max_tokens_and_a_stream_takes_nothing_back(server, budget):
    options = {"response_format": schema_format(PERSON), "max_tokens": budget, "logprobs": True}
    options |= {"temperature": 1, "seed": budget, "n": 4}
    whole = server.chat("Ada", **options)
    chunks = list(server.chat("Ada", **options, stream=True, stream_options={"include_usage": True}))
    assert chunks[-1].usage == whole.usage
    assert whole.usage.completion_tokens <= 4 * budget
    assert "length" in [choice.finish_reason for choice in whole.choices]
    for choice in whole.choices:
        jsonschema.validate(json.loads(choice.message.content), PERSON)
        pieces = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert len(pieces) > 1
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]


def test_sampling_is_that_of_the_library(server, lm):
    shared = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "presence_penalty": 0.5, "frequency_penalty": 0.3}
    ours = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2}
    structured = {"regex": "[a-z ]+"}
    response = server.chat("Hi", structured, ours, **shared, logit_bias={"70": 3}, n=3, max_tokens=12)
    sampled = asked(lm, "Hi").with_sampling_params(shared | ours | {"logit_bias": {70: 3}})
    expected = (sampled + constrain.gen("x", regex="[a-z ]+", n=3, max_tokens=12))["x"]
    assert [choice.message.content for choice in response.choices] == expected
    assert len(set(expected)) > 1


def test_completions_of_several_prompts_with_a_stop(server, lm):
    prompts = ["The quick", "The cat"]
    free = [(lm + prompt + constrain.gen("x", max_tokens=16))["x"] for prompt in prompts]
    response = server.complete(prompts, logprobs=2)
    assert [choice.text for choice in response.choices] == free
    for choice in response.choices:
        assert len(choice.logprobs.tokens) == len(choice.logprobs.top_logprobs) >= bool(choice.text)
        assert choice.logprobs.text_offset == sorted(choice.logprobs.text_offset)
    text, prompt = max(zip(free, prompts, strict=True), key=lambda each: len(each[0]))
    stop = text[-1]
    [cut] = server.complete(prompt, stop=stop).choices
    assert (cut.text, cut.finish_reason) == (text.partition(stop)[0], "stop")
    chunks = server.complete(prompt, stop=[stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == cut.text


@pytest.mark.parametrize("method", ["greedy", "likelihood"])
def test_a_choice_has_probabilities_a_margin_and_an_explanation(server, lm, method):
    [choice] = server.chat("Pet?", {"choice": PETS, "method": method}, {"explain": True}).choices
    out = asked(lm, "Pet?") + constrain.select(PETS, name="pet", method=method)
    expected = out.probabilities("pet")
    assert (choice.message.content, choice.probabilities) == (out["pet"], expected)
    assert choice.outside == expected.outside
    rival = max(share for option, share in expected.items() if option != out["pet"])
    assert choice.margin == pytest.approx(math.log(expected[out["pet"]] / rival))
    explanation = out.explain("pet")
    assert choice.explanation["sentence"] == explanation.sentence.replace("pet", "The answer", 1)
    assert choice.explanation["causes"] == explanation.causes


def test_the_same_bits_come_under_load_and_a_prefix_is_shared(server):
    rng = random.Random(0)
    kinds = [None, {"choice": PETS}, {"json": PERSON}, {"regex": "[a-z]{3,20}"}]
    asks = [
        ("The quick brown fox. " * 8 + str(number), rng.choice(kinds), {"temperature": rng.choice([0, 1])})
        for number in range(24)
    ]

    def answer(ask):
        response = server.chat(*ask, max_tokens=20, logprobs=True, top_logprobs=2)
        return response.choices, response.usage, response.system_fingerprint

    def work():
        return server.metric("constrain_model_passes"), server.metric("constrain_model_tokens")

    start = work()
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(answer, asks))
    middle = work()
    assert together == list(map(answer, asks))
    assert middle[0] - start[0] < work()[0] - middle[0]
    assert middle[1] - start[1] < sum(usage.total_tokens for _, usage, _ in together)


def test_answers_are_those_that_the_audit_recorded(server, tmp_path):
    constraints = [{"select": PETS}, {"regex": "[0-9]+"}, {"schema": PERSON}, {"lark": SUMS}]
    prompts = [{"prompt": "Answer: "}, {"messages": [{"role": "user", "content": "Who?"}]}]
    cases = [prompt | constraint for prompt in prompts for constraint in constraints]
    audit(cases, tiny_folder(), "fp32", out=tmp_path, max_tokens=24, verify=0)
    names = {"select": "choice", "regex": "regex", "schema": "json", "lark": "grammar"}
    for case, result in zip(cases, read_report(tmp_path).results, strict=True):
        structured = {names[key]: value for key, value in case.items() if key in names}
        if "prompt" in case:
            text = server.complete(case["prompt"], structured, max_tokens=24).choices[0].text
        else:
            text = server.chat(case["messages"], structured, max_tokens=24).choices[0].message.content
        assert text == result.runs["fp32"].answer


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"audio": {"voice": "x"}}, "audio: this parameter is not supported"),
        ({"store": True}, "store"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"n": 0}, "n:"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"99999": 1}}, "has 384 tokens"),
        ({"max_tokens": 600}, "do not fit the context of 512"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ({"messages": [{"role": "user", "content": "a " * 600}]}, "do not fit"),
        ({"messages": []}, "at least one"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"reasoning_effort": "high"}, "no levels"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "not a variable"),
        ({"tool_choice": "required"}, "need tools"),
        ({"tools": [{"type": "web_search"}]}, "only tools of type"),
        ({"stop": "}", "response_format": {"type": "json_object"}}, "only to free text"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": schema_format({"$ref": "other.json"})}, "other.json"),
        ({"response_format": schema_format(PERSON), "max_tokens": 2}, "shortest valid text"),
        ({"response_format": schema_format(PERSON), "structured_outputs": {"regex": "a"}}, "not both"),
        ({"structured_outputs": {"regex": "(a"}, "stream": True}, "regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"choice": []}}, "at least one option"),
        ({"structured_outputs": LIKELIEST, "temperature": 1}, "takes no temperature"),
        ({"structured_outputs": LIKELIEST, "logit_bias": {"5": 1}}, "takes no logit_bias"),
        ({"structured_outputs": {"grammar": "start: <[99999999]>"}}, "99999999"),
        ({"structured_outputs": {"choice": list(map(str, range(300)))}}, "at most 256"),
        ({"structured_outputs": {"choice": ["no", "yes " * 3000]}}, "8,192 bytes"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "not supported"),
        ({"structured_outputs": {"grammar": "%import .mine.A\nstart: A"}}, "own"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(server, body, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat("Hi", extra=body)
    assert refusal.value.type == "invalid_request_error"
    assert words in refusal.value.body["message"]


def test_max_context_bounds_the_prompt_and_the_answer():
    with running(*SERVE, "--model", tiny_folder(), "--max-context", 60) as server:
        endless = server.chat("Hi", max_tokens=None, logit_bias={tiny_tokenizer().vocab["a"]: 100})
        assert (endless.usage.total_tokens, endless.choices[0].finish_reason) == (60, "length")
        with pytest.raises(openai.BadRequestError) as refusal:
            server.chat("Hi", max_tokens=60)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[1]",
        b'{"prompt": ',
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "\\ud800": 1}',
        b'{"prompt": "a", "stop": "\\ud800"}',
        b'{"prompt": "a", "structured_outputs": {"choice": ["\\ud800"]}}',
        b'{"prompt": "a", "structured_outputs": {"json": {"const": NaN}}}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": [1, 2]}',
        b'{"prompt": "a", "echo": true}',
    ],
    ids=lambda body: repr(body[-30:]),
)
def test_a_malformed_body_is_a_400(server, body):
    response = server.http.post(
        f"{server.url}/completions", body, headers={"Content-Type": "application/json"}
    )
    assert response.status_code == 400
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_null_is_not_given_and_another_model_is_a_404(server):
    nulls = dict.fromkeys(["stop", "seed", "tools", "temperature", "audio"])
    assert server.chat("Hi", extra=nulls, max_tokens=5).choices == server.chat("Hi", max_tokens=5).choices
    with pytest.raises(openai.NotFoundError, match="the model here is 'm'"):
        server.chat("Hi", extra={"model": "other"})
