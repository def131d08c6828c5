"""Faults that a run and its scorer could share. Each is planted, and the validators raise no false alarm."""

import json
import random

import pytest

from constrain.audit import Case, audit, read_report, suite
from constrain.audit.cases import case as cases
from constrain.audit.cases.case import takes_whole, validate
from constrain.backends.mock import MockBackend
from constrain.decoding.prompt import context
from constrain.errors import ConstrainError
from constrain.grammar.regex import read_regex
from constrain.matching import Matcher, text_matcher
from constrain.runtime import reading
from constrain.schema import compile_schema
from tests.audit.helpers import PETS, found, run, scripted
from tests.schema.support import random_schema, random_value
from tests.tiny_models import DEVICE, tiny_backend, tiny_folder


@pytest.mark.parametrize(
    "constraint",
    [{"schema": {"type": "integer", "maximum": 5}}, {"regex": "[0-5]"}, {"lark": 'start: "0".."5"'}],
)
def test_a_compiler_that_drops_a_bound(monkeypatch, constraint):
    backend, case = MockBackend("<s>N:987", force=True), Case(prompt="N:", **constraint)
    monkeypatch.setattr(cases.Case, "grammar", lambda self: read_regex("[0-9]+"))
    result = run(backend, case)
    assert (result.answer, found(result)) == ("987", [("mask", "fault")])


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"schema": {"multipleOf": 0.01}}, "0.07"),
        ({"schema": {"minimum": 1, "exclusiveMinimum": True}}, "2"),
        ({"schema": {"items": [{"type": "string"}], "additionalItems": False}}, '["a"]'),
        ({"schema": {"pattern": r"^\W$"}}, '"é"'),
        ({"schema": {"anyOf": [{"pattern": r"^\D$"}, {"type": "null"}]}}, '"٣"'),
        ({"schema": {"not": {"pattern": "a$"}}}, '"a\\n"'),
        ({"schema": {"pattern": r"^\p{L}[^]$"}}, '"ab"'),
        ({"schema": {"patternProperties": {r"^\W$": {}}, "additionalProperties": False}}, '{"é": 1}'),
        ({"schema": {"oneOf": [{"format": "date"}, {"format": "uuid"}]}}, '"2020-01-01"'),
        ({"schema": {"not": {"dependencies": {"a": ["b"]}}}}, '{"a": 1}'),
        ({"schema": {"const": 10**20 + 1}}, str(10**20 + 1)),
        ({"schema": True}, "1e-999999999"),
        ({"regex": r"[\w--\d]\x{41}"}, "aA"),
        ({"regex": r"\p{Greek}+"}, "λ"),
        ({"regex": r"\W"}, "\u0301"),
        ({"regex": "a(?i)b"}, "aB"),
        ({"regex": "a{e}"}, "a{e}"),
        ({"regex": r"\b{start}a"}, "a"),
        ({"lark": 'start: "a"{2,3} %json {"type": "null"}'}, "aanull"),
        ({"lark": "start: /[[:alpha:]]/"}, "q"),
        ({"lark": 'start: A "b"\nA: /a*/'}, "b"),
        ({"lark": 'start: /[0-9]+/ "0"'}, "120"),
    ],
)
def test_our_dialect_raises_no_alarm(constraint, answer):
    case = Case(prompt="x", **constraint)
    assert takes_whole(text_matcher(case.grammar()), answer)
    assert validate(case, answer) is None


@pytest.mark.filterwarnings("ignore")
def test_on_random_schemas_the_validator_rejects_only_what_the_grammar_does_and_most_of_that():
    chance, invalid, caught = random.Random(0), 0, 0
    for _ in range(150):
        schema = random_schema(chance)
        try:
            start = text_matcher(compile_schema(schema, key_order="any"))
        except ConstrainError:
            continue
        for text in (json.dumps(random_value(chance), ensure_ascii=False) for _ in range(10)):
            problem = validate(Case(prompt="x", schema=schema), text)
            if takes_whole(start.fork(), text):
                assert problem is None, (schema, text)
            else:
                invalid, caught = invalid + 1, caught + bool(problem)
    assert caught > 0.8 * invalid > 100


def test_a_stale_cache_that_moves_the_logits_only_a_little():
    class Stale(MockBackend):
        cached = None

        def logits(self, feed):
            self.cached = self.cached or super().logits(feed)
            return self.cached

        def clear_cache(self):
            self.cached = None

    backend = scripted({"a:": {" cat": 0.46, " dog": 0.44}, "b:": {" cat": 0.44, " dog": 0.46}}, PETS, Stale)
    first, second = (Case(prompt=prompt, select=list(PETS)) for prompt in ("a:", "b:"))
    assert run(backend, first).flags == []
    assert found(run(backend, second)) == [("numerics", "fault")]


def test_a_stale_cache_under_a_select_by_likelihood():
    class Stale(MockBackend):
        cached = None

        def branches(self, feed, paths):
            self.cached = self.cached or list(super().branches(feed, paths))
            return self.cached

        def clear_cache(self):
            self.cached = None

    backend = scripted({"a:": {" cat": 0.8, " dog": 0.1}, "b:": {" cat": 0.1, " dog": 0.8}}, PETS, Stale)
    first, second = (Case(prompt=prompt, select=list(PETS), method="likelihood") for prompt in ("a:", "b:"))
    assert run(backend, first).flags == []
    assert found(run(backend, second)) == [("numerics", "fault")]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "nf4"])
def test_a_sound_cache_replays_with_the_same_bits(precision):
    backend = tiny_backend(precision=precision)
    by_likelihood = [case.model_copy(update={"method": "likelihood"}) for case in suite("intents", 3)]
    for case in [*suite("extraction", 3), *suite("intents", 2), *by_likelihood]:
        result = run(backend, case, max_tokens=30, probes=0)
        assert result.steps
        assert "fault" not in {flag.kind for flag in result.flags}, result.flags


def test_a_mask_that_hides_only_unlikely_tokens(monkeypatch):
    words = [f"w{number}" for number in range(20_000)]
    backend = scripted({"Go:": {"a": 0.7, "b": 0.29999}}, words)
    case = Case(prompt="Go:", regex="a|b|w[0-9]+")
    assert run(backend, case).flags == []
    fill = Matcher.fill_mask

    def hiding(self, out):
        fill(self, out)
        out[300:400] = 0

    monkeypatch.setattr(Matcher, "fill_mask", hiding)
    result = run(backend, case)
    assert (result.answer, found(result)) == ("a", [("mask", "fault")])


@pytest.mark.parametrize(
    "prompt",
    [
        {"prompt": "the words of the other pet:"},
        {"messages": [{"role": "user", "content": "the words of the other pet:"}]},
    ],
)
@pytest.mark.parametrize("make", [MockBackend, tiny_backend])
def test_a_prompt_that_is_tokenised_byte_by_byte(monkeypatch, make, prompt):
    def bytewise(backend, pieces, *, at_start):
        data = "".join(piece.text for piece in pieces).encode()
        return [backend.vocabulary.tokens.index(bytes([byte])) for byte in data]

    backend, case = make(), Case(**prompt, select=["a", "b"])
    assert "boundary" not in run(backend, case).causes
    monkeypatch.setattr(context, "encode_pieces", bytewise)
    assert found(run(backend, case))[0] == ("boundary", "fault")


@pytest.mark.parametrize(
    "prompt",
    [{"prompt": "a<|im_end|>b", "as_text": True}, {"messages": [{"role": "user", "content": "<|im_end|>"}]}],
)
def test_a_special_tokens_spelling_in_a_users_text_raises_no_alarm(prompt):
    assert ("boundary", "fault") not in found(run(tiny_backend(), Case(**prompt, select=["a", "b"])))


@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.skipif(DEVICE != "cpu", reason="the fault is planted in a model on the CPU")
def test_a_runtime_that_attends_to_one_token_only(tmp_path, monkeypatch, precision, by_function):
    monkeypatch.setattr("constrain.audit.report.page.plots", lambda overview: [])
    model = (
        (lambda name: tiny_backend("llama", name, exact=True, device="cpu")) if by_function else tiny_folder()
    )
    listed = [Case(prompt=f"the dog {number}:", select=["a", "b"]) for number in range(3)]
    assert audit(listed, model, precision, out=tmp_path).passed
    monkeypatch.setattr(reading, "_NO_WINDOW", 1)
    assert not audit(listed, model, precision, out=tmp_path).passed
    assert any(("numerics", "fault") in found(each.runs[precision]) for each in read_report(tmp_path).results)


@pytest.mark.parametrize("row", [0, 3])
def test_a_row_of_a_batch_that_reads_its_neighbours_logits(tmp_path, row):
    class Leaking(MockBackend):
        def batch(self):
            batch = super().batch()
            evaluate = batch.logits_each

            def leaking(feeds, counts):
                rows = evaluate(feeds, counts)
                if len(rows) > row + 1:
                    rows[row][-1] = rows[row + 1][-1]
                return rows

            batch.logits_each = leaking
            return batch

    listed = suite("intents", 8)
    assert audit(listed, lambda name: MockBackend(exact=True), "p", out=tmp_path, verify=0).passed
    assert not audit(listed, lambda name: Leaking(exact=True), "p", out=tmp_path, verify=0).passed
    assert any(("numerics", "fault") in found(each.runs["p"]) for each in read_report(tmp_path).results)
