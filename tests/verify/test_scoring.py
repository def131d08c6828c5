"""The scorer's parts against plain, slow computations."""

import math

import numpy as np
import pytest

from constrain import decoding
from constrain.audit import Case, audit, read_report, suite
from constrain.audit.compare.statistics import difference, rate
from constrain.audit.compare.traces import TopKLogProbs
from constrain.backends.mock import MockBackend
from constrain.grammar.regex import read_regex
from constrain.matching import Matcher
from constrain.verify.scorer import Scorer
from constrain.verify.validity import Position
from tests.audit.helpers import run, scripted
from tests.tiny_models import tiny_backend


def normalised(values):
    return values - np.logaddexp.reduce(values)


@pytest.mark.parametrize(
    ("pattern", "is_valid"),
    [
        ("[a-f]{3}", lambda token: set(token) <= set(b"abcdef")),
        ("ab|ac", lambda token: token in (b"a", b"ab", b"ac")),
        ("[ -w]{9}", lambda token: all(32 <= byte <= ord("w") for byte in token)),
    ],
)
def test_best_first_search_equals_a_check_of_every_token(monkeypatch, pattern, is_valid):
    monkeypatch.delattr(Matcher, "fill_mask")
    vocabulary = MockBackend().vocabulary
    valid = np.array(
        [is_valid(t) and i not in vocabulary.special_ids for i, t in enumerate(vocabulary.tokens)]
    )
    for seed in range(20):
        # Whole numbers, so that there are ties.
        values = normalised(np.random.default_rng(seed).normal(0, 1 + seed, vocabulary.size).round())
        ranking = Position(vocabulary, [Matcher(vocabulary, read_regex(pattern))], may_end=False).rank(values)
        second, first = np.sort(values[valid])[-2:]
        assert ranking.top_valid.id == np.where(valid, values, -np.inf).argmax()
        assert ranking.margin == pytest.approx(first - second)
        assert ranking.valid_mass == pytest.approx(np.exp(values[valid]).sum(), rel=1e-3)


def test_the_scorer_feeds_the_prompt_whole_and_then_single_tokens():
    feeds = []
    backend = MockBackend(script=lambda context: feeds.append((context.ids, context.feed.cuts)))
    scorer = Scorer(backend)
    for ids in [(1, 2, 3), (1, 2, 3, 4, 5), (1, 2, 3, 6)]:
        scorer.at(ids)
        assert feeds[-1] == (ids, tuple(range(3, len(ids) + 1)))


def test_the_sketch_gives_nearly_the_whole_kl_and_never_more():
    chance = np.random.default_rng(0)
    reference = normalised(-1.6 * np.log(chance.permutation(50_000) + 1.0))
    other = normalised(reference + chance.normal(0, 0.3, 50_000))
    whole = np.exp(reference) @ (reference - other)
    assert 0.95 * whole < TopKLogProbs.of(reference).divergence(other) <= whole
    assert TopKLogProbs.of(reference).divergence(reference) == 0


def test_intervals_and_the_paired_test():
    # Newcombe's worked example of Wilson's interval (Statistics in Medicine 17, 1998).
    assert (rate(81, 263).low, rate(81, 263).high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert (rate(0, 20).low, rate(0, 20).high) == pytest.approx((0, 0.1611), abs=1e-4)
    assert difference(1, 9, 100).p_value == pytest.approx(2 * 11 / 1024)
    assert difference(0, 0, 100).p_value == 1
    assert math.isfinite(difference(3000, 3100, 10_000).p_value)


def test_the_paired_interval_covers_the_truth():
    samples = np.random.default_rng(0).multinomial(150, [0.03, 0.09, 0.88], 1000).tolist()
    intervals = [difference(gained, lost, 150) for gained, lost, _ in samples]
    assert 0.93 < np.mean([each.low <= -0.06 <= each.high for each in intervals]) < 0.99


def test_a_batched_audit_evaluates_each_token_twice_and_a_shared_prompt_once(tmp_path):
    cases, backend = suite("intents", 60), MockBackend(exact=True)
    audit(cases, lambda name: backend, "p", out=tmp_path, verify=0)
    runs = [result.runs["p"] for result in read_report(tmp_path).results]
    prompts = [decoding.Context(backend).append(case.prompt).ids for case in cases]
    distinct = len({ids[:end] for ids in prompts for end in range(1, len(ids) + 1)})
    steps = sum(len(run.steps) for run in runs)
    assert 2 * distinct <= backend.counters.tokens <= 2 * distinct + 4 * steps
    assert backend.counters.passes < len(cases)


def test_a_free_run_that_keeps_to_the_constrained_one_takes_no_pass():
    case = Case(prompt="Go:", schema={"enum": [{"name": "Ada", "age": 3}, {"name": "Bo", "age": 3}]})
    backend, alone = (MockBackend('<s>Go:{"name": "Ada", "age": 3}', tokens=[]) for _ in range(2))
    result = run(backend, case, probes=0)
    assert result.free_answer == result.answer
    list(decoding.Run(decoding.Context(alone).append(case.prompt), case.grammar(), decoding.Settings()))
    assert backend.counters.passes == alone.counters.passes + len(result.steps)


@pytest.mark.parametrize("heal", [True, False])
def test_the_free_run_writes_what_gen_writes(heal):
    for prompt in ["a", "Say: ", "Then b", "é", "x y z"]:
        for backend in (MockBackend(), MockBackend(bos=None)):
            context, settings = decoding.Context(backend).append(prompt), decoding.Settings(heal=heal)
            free = decoding.generate(context, decoding.gen_node(max_tokens=9), settings).text
            case = Case(prompt=prompt, regex="(?s).*")
            assert run(backend, case, heal=heal, max_tokens=9).free_text == free


@pytest.mark.parametrize(
    ("text", "right"),
    [('{\n    "b": "é",\n    "a": 12\n}', True), ('{"a": 12, "b": "\\u00e9"}', True), ('{"a": 123', False)],
)
def test_free_json_is_right_in_any_layout(text, right):
    case = Case(prompt="Go:", schema={"const": {"a": 12, "b": "é"}}, expected='{"a":12,"b":"é"}')
    result = run(MockBackend(f"<s>Go:{text} and so on", tokens=[]), case)
    assert (result.free_text, result.free_right) == (text, right)


def test_choosing_the_likeliest_option_does_not_read_the_prompt_again():
    backend = tiny_backend(precision="fp16")
    case = Case(prompt="a few words, again and again. " * 4 + "the", select=[f" {c}{c}zq" for c in "abcdefg"])
    result = run(backend, case, probes=0)
    assert backend.counters.tokens < 3 * result.prompt_tokens


def test_an_error_of_one_case_is_its_result():
    result = run(MockBackend(context_size=8), Case(prompt="far too long " * 9, select=["a", "b"]))
    assert "context" in result.error


def test_a_free_run_may_reach_the_end_of_the_context():
    case = Case(prompt="Pet:", select=[" cat", " dog"], expected=" cat")
    result = run(scripted({"Pet:": {"x": 0.6, " cat": 0.3}, "x": {"x": 0.9}}, context_size=6), case)
    assert (result.error, result.answer, result.free_right) == (None, " cat", False)
