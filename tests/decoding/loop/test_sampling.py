"""The sampler draws from the masked distribution, and shows how it got there."""

import math
from collections import Counter

import numpy as np
import pytest

from constrain.backends.common import ArrayLogits
from constrain.backends.mock import MockBackend
from constrain.decoding import Sampling, Settings, generate
from constrain.decoding.loop.masks import everything
from constrain.decoding.loop.sampling import Sampler, draw, uniform
from constrain.decoding.prompt.token_buffer import TokenBuffer
from constrain.errors import NumericsError, UsageError
from constrain.matching import Vocabulary
from tests.decoding.toys import gen, run, scripted, select, settings

SHARES = {"!": 0.3, "a": 0.28, "b": 0.21, "c": 0.14, "d": 0.07}
# The 99.9th percentile of the chi-square distribution, by degrees of freedom.
CRITICAL = {1: 10.83, 2: 13.82, 3: 16.27}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [4, 3, 2, 1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"temperature": 1, "top_k": 2}, [4, 3]),
        ({"temperature": 1, "top_p": 0.75}, [4, 3, 2]),
        ({"temperature": 1, "min_p": 0.6}, [4, 3]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [4, 3]),
    ],
)
def test_draws_follow_the_masked_distribution(options, weights):
    model = scripted(list(SHARES), {"": SHARES}, add_bytes=False)
    texts = [run(model, gen(regex="[a-d]{40}"), "!", seed=seed, **options).text for seed in range(25)]
    counts = Counter("".join(texts))
    expected = {letter: 1000 * weight / sum(weights) for letter, weight in zip("abcd", weights, strict=False)}
    assert set(counts) == set(expected)
    assert (
        sum((counts[letter] - mean) ** 2 / mean for letter, mean in expected.items())
        < CRITICAL[len(weights) - 1]
    )


@pytest.mark.parametrize("number", [0.0, 0.5, math.nextafter(1, 0)])
def test_probability_zero_is_never_drawn(number):
    probabilities = np.array([0, 0.1, 0.4, 0, 0.2, 0.3, 0])
    assert probabilities[draw(probabilities, number)] > 0


def test_random_numbers_are_the_same_in_every_release():
    assert uniform(7, 3, 0) == 0.09389822103929824


def test_a_position_that_comes_up_again_gets_a_new_number():
    model = scripted([], {"": {"\n": 0.5, "a": 0.5}})
    seconds = set()
    for seed in range(20):
        first = run(model, gen(stop="\n"), temperature=1, seed=seed)
        seconds.add(generate(first.context, gen(stop="\n"), settings(temperature=1, seed=seed)).text)
    assert len(seconds) > 1


@pytest.mark.parametrize("top_p", [0.3, 0.99])
def test_top_p_on_a_flat_distribution(top_p):
    vocabulary = Vocabulary([b"%d" % number for number in range(1000)])
    logits = ArrayLogits(np.zeros(1000, np.float32))
    sampler = Sampler(vocabulary, Sampling(trace=1000), (-1, 0))
    trace = sampler.pick(logits, everything(vocabulary), TokenBuffer(), 1.0, top_p).trace
    assert [each.token for each in trace.stages["final"] if each.probability] == list(
        range(round(1000 * top_p))
    )


@pytest.mark.parametrize("seed", range(20))
def test_truncation_keeps_what_a_full_sort_keeps(seed):
    generator = np.random.default_rng(seed)
    values = generator.normal(0, generator.choice([0.1, 2, 9]), 600).round(1).astype(np.float32)
    top_k, top_p = int(generator.choice([0, 0, 7, 5000])), float(generator.choice([0, 0.3, 0.95, 0.9999, 1]))
    vocabulary = Vocabulary([b"%d" % number for number in range(600)])
    sampler = Sampler(vocabulary, Sampling(top_k=top_k, trace=600), (-1, 0))
    trace = sampler.pick(ArrayLogits(values), everything(vocabulary), TokenBuffer(), 1.0, top_p).trace
    ranked = sorted(range(600), key=lambda token: -values[token])[: top_k or None]
    totals = np.cumsum([math.exp(values[token]) for token in ranked])
    count = len(ranked) if top_p == 1 else 1 + sum(totals < top_p * totals[-1])
    assert {each.token for each in trace.stages["final"] if each.probability} == set(ranked[:count])


@pytest.mark.parametrize("name", [each for each in Sampling().to_json() if each != "logit_bias"])
@pytest.mark.parametrize(
    "value", [math.nan, True, "1", [1], 10**5000], ids=lambda value: type(value).__name__
)
def test_an_odd_parameter_is_refused_by_name(name, value):
    with pytest.raises(UsageError, match=name):
        Sampling().updated({name: value})


def test_huge_parameters_work_or_raise_a_typed_error():
    model = MockBackend()
    huge = dict.fromkeys(["top_k", "repetition_window", "seed", "trace"], 10**400)
    assert run(model, gen(regex="[a-z]{3}"), temperature=1, presence_penalty=1, **huge).text.isalpha()
    with pytest.raises(UsageError, match="temperature"):
        Sampling(temperature=10**400)
    with pytest.raises(NumericsError, match="overflow"):
        run(model, gen(regex="[ab]{3}"), "a a a ", frequency_penalty=-1e308, temperature=1)


def fixed(logits, **options):
    tokens = ["a", "b", "c", "<s>"]
    return MockBackend(tokens=tokens, add_bytes=False, chat_template=None, script=lambda _: logits, **options)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 1}, {"temperature": 1e-300}])
def test_the_mask_comes_first(options):
    assert run(fixed([50, -2001, -2000, 0]), select(["b", "c"]), "", **options).text == "c"


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 1}, {"presence_penalty": 1}])
def test_ties_go_to_the_lowest_id(options):
    assert run(fixed([0, 1, 1, 0]), select(["c", "b"]), "", **options).text == "b"


@pytest.mark.parametrize("logits", [[math.nan, 0, 0, 0], [0, -math.inf, -math.inf, 0]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_nothing_can_be_chosen_from(logits, temperature):
    with pytest.raises(NumericsError):
        run(fixed(logits), select(["b", "c"]), "", temperature=temperature)


@pytest.mark.parametrize("temperature", [0, 1])
def test_padding_and_empty_tokens_are_never_picked(temperature):
    logits = np.full(70, -30.0)
    logits[[69, 1, 0]] = 50, 40, 1
    model = MockBackend(tokens=["a", ""], add_bytes=False, size=70, script=lambda _: logits)
    assert run(model, gen(max_tokens=3), "", temperature=temperature).text == "aaa"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "aaaa"),
        ({"repetition_penalty": 1.6}, "abaa"),
        ({"repetition_penalty": 1.6, "repetition_window": 1}, "abab"),
        ({"repetition_penalty": 1.6, "repetition_window": 0}, "aaaa"),
        ({"presence_penalty": 2.5}, "abca"),
        ({"frequency_penalty": 0.6}, "aaba"),
        ({"logit_bias": {2: 2.5}}, "cccc"),
    ],
)
def test_penalties(options, text):
    assert run(fixed([3, 2, 1, -9]), gen(regex="[abc]{4}"), "", **options).text == text


def test_the_trace_shows_why_the_less_likely_token_won():
    trace = run(fixed([3, 2, 4, -9]), select(["a", "b"]), "a", repetition_penalty=2, trace=2).steps()[0].trace
    logits = {stage: {each.text: each.logit for each in entries} for stage, entries in trace.stages.items()}
    assert logits["raw"] == {"c": 4, "a": 3, "b": 2}
    assert logits["penalties"] == {"c": -math.inf, "a": 1.5, "b": 2}
    header, _rule, *rows = str(trace).splitlines()
    assert header.split() == ["token", "raw", "mask", "penalties", "truncation", "final"]
    assert rows[2].split()[:3] == ["*", "'b'", "0.0900"]


@pytest.mark.parametrize(
    "changes",
    [
        {"temperature": -1},
        {"top_p": 1.1},
        {"top_k": 1.5},
        {"seed": "7"},
        {"min_p": math.nan},
        {"logit_bias": 3},
        {"typical_p": 1},
    ],
)
def test_bad_sampling_settings_are_named(changes):
    with pytest.raises(UsageError, match=next(iter(changes))):
        Sampling().updated(changes)


def test_a_bias_on_a_token_that_does_not_exist():
    with pytest.raises(UsageError, match="token 9"):
        run(fixed([0, 0, 0, 0]), gen(), "", logit_bias={9: 1})


def test_bad_settings_are_named():
    with pytest.raises(UsageError, match="on_overflow"):
        Settings(on_overflow="drop")
