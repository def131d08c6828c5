"""The scorer's parts against plain, slow computations."""

import math

import numpy as np
import pytest

from constrain import decoding
from constrain.audit import Case, suite
from constrain.audit.examination import examine
from constrain.audit.free import run_free
from constrain.audit.records import Settings
from constrain.audit.scorer import Scorer
from constrain.audit.statistics import difference, rate
from constrain.audit.trails import Sketch, Trail
from constrain.audit.validity import Position
from constrain.backends.mock import MockBackend
from constrain.decoding import Context, generate, limited
from constrain.grammar.regex import read_regex
from constrain.matching import Matcher
from tests.audit.helpers import rounded, run, scripted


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
    assert 0.95 * whole < Sketch.of(reference).divergence(other) <= whole
    assert Sketch.of(reference).divergence(reference) == 0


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


@pytest.mark.parametrize("name", ["recall", "classification", "extraction"])
def test_an_audit_does_at_most_three_times_the_work_of_plain_generation(name):
    settings = Settings(model="mock", probes=0, max_tokens=24)
    reference, audited, plain = rounded("a"), rounded("f"), rounded("f")
    for case in suite(name, 4):
        trail = Trail()
        examine(reference, case, settings, trail=trail)
        examine(audited, case, settings, trail)
        context, grammar = Context(plain).append(case.prompt), case.grammar()
        assert generate(context, limited(grammar, 24), decoding.Settings(jump_forward=False)).tokens
        run_free(context, grammar, decoding.Settings(), max_tokens=24, enough=len(case.expected.strip()))
    assert plain.counters.tokens < audited.counters.tokens <= 3 * plain.counters.tokens
    assert plain.counters.passes < audited.counters.passes <= 3 * plain.counters.passes


def test_an_error_of_one_case_is_its_result():
    result = run(MockBackend(context_size=8), Case(prompt="far too long " * 9, select=["a", "b"]))
    assert "context" in result.error


def test_a_free_run_may_reach_the_end_of_the_context():
    case = Case(prompt="Pet:", select=[" cat", " dog"], expected=" cat")
    result = run(scripted({"Pet:": {"x": 0.6, " cat": 0.3}, "x": {"x": 0.9}}, context_size=6), case)
    assert (result.error, result.answer, result.free_right) == (None, " cat", False)
