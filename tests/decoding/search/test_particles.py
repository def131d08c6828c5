"""Sequential Monte Carlo, against enumeration."""

import re
from collections import Counter

import numpy as np
import pytest

import constrain as c
from constrain import models
from tests.decoding.search.oracle import enumerated, random_language, toy_model
from tests.dsl.helpers import scripted


def seeded(lm, seed):
    return lm.with_sampling_params({"seed": seed})


@pytest.mark.parametrize("heal", [False, True])
def test_weights_and_valid_mass_approach_the_exact_ones(heal):
    for seed in range(6):
        lm, (texts, prompt) = toy_model(seed, heal=heal), random_language(seed)
        exact = enumerated(lm, prompt, texts, heal=heal)
        out = lm + prompt + c.regex("|".join(map(re.escape, texts)), name="x", particles=3000)
        answers, total = out.answers("x"), sum(exact.values())
        assert answers.valid_mass == pytest.approx(total, rel=0.03)
        assert sum(abs(answers.get(text, 0) - exact[text] / total) for text in exact) < 0.04
        assert out["x"] in answers
        assert not answers.proved


def test_the_valid_mass_of_three_particles_is_unbiased():
    lm, texts = toy_model(3), ["aab.", "ab.ba", "b", "bbbb", ".a.a"]
    grammar = c.regex("|".join(map(re.escape, texts)), name="x", particles=3)
    masses = [(seeded(lm, seed) + "a" + grammar).answers("x").valid_mass for seed in range(150)]
    error = np.std(masses) / np.sqrt(len(masses))
    assert 0 < error < np.mean(masses) / 12
    assert np.mean(masses) == pytest.approx(
        sum(enumerated(lm, "a", texts, heal=True).values()), abs=4 * error
    )


def test_samples_are_right_where_plain_masking_is_far_off():
    # The model likes to begin with `a`, but then seldom goes on as the constraint demands.
    table = {">": {"a": 0.9, "b": 0.1}, "a": {"x": 0.01, "!": 0.99}, "b": {"x": 0.9, "!": 0.1}}
    lm, seeds = scripted(table | {"x": {"y": 0.5, "z": 0.5}}) + ">", range(150)
    masked, sampled = (
        c.gen("x", regex="[ab]x[yz]", temperature=1),
        c.regex("[ab]x[yz]", name="x", particles=50),
    )
    firsts = [Counter((seeded(lm, seed) + each)["x"][0] for seed in seeds) for each in (masked, sampled)]
    assert firsts[0]["b"] / len(seeds) == pytest.approx(0.1, abs=0.08)
    assert firsts[1]["b"] / len(seeds) == pytest.approx(0.09 / 0.099, abs=0.08)
    assert (lm + sampled).answers("x").valid_mass == pytest.approx(0.099, rel=0.01)


def test_a_seed_decides_the_sample_whatever_ran_before(tmp_path):
    lm, grammar = models.Mock(cut_noise=0.5) + "Code: ", c.regex("[a-z]{2}[0-9]{20}", name="x", particles=5)
    first = lm + grammar
    assert (seeded(lm, 1) + grammar)["x"] != first["x"]
    assert (lm + grammar).answers("x") == first.answers("x")
    first.save(tmp_path / "state")
    loaded = lm.load(tmp_path / "state")
    assert list(loaded.answers("x").items()) == list(first.answers("x").items())
    assert vars(loaded.answers("x")) == vars(first.answers("x"))
    assert (loaded + grammar)["x"] == (first + grammar)["x"] != first["x"]


@pytest.mark.parametrize("how", [{"particles": 100}, {"method": "likelihood", "max_nodes": 20}])
def test_rows_of_a_batch_equal_single_runs(how):
    lm, grammar = toy_model(0, exact=True), c.regex("[ab.]{6}", name="x", **how)
    prompts = ["a", "b.", ".ab"]
    for prompt, row in zip(prompts, lm.map(prompts, grammar), strict=True):
        alone = lm + prompt + grammar
        assert (row.compute_token_ids(), row.answers("x")) == (alone.compute_token_ids(), alone.answers("x"))
