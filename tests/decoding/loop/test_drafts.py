"""Drafts copied from earlier text save passes and change no token."""

import random

import pytest

from constrain import UsageError, gen, models, regex, select
from constrain.backends.mock import MockBackend
from tests.backends.helpers import cold

TEXT = "the quick brown fox jumps over the lazy dog, and the quick brown cat naps by the naïve 🦉 all day"
PROMPT = f"Repeat: {TEXT}\n"


def quoting(answer, **options):
    return MockBackend(f"<s>{PROMPT}{answer}", **options)


def outcome(backend, grammar, prompt=PROMPT, **options):
    backend.clear_cache()
    before = backend.counters.passes
    out = models.from_backend(backend, **options) + prompt + grammar + "!" + gen(max_tokens=2)
    return (out.compute_token_ids(), out["x"], out.log_prob("x")), backend.counters.passes - before


@pytest.mark.parametrize(
    ("exact", "draft", "drafts"),
    [(False, None, False), (False, True, True), (True, None, True), (True, False, False)],
)
def test_a_quotation_takes_few_passes_if_drafts_are_on(exact, draft, drafts):
    backend, grammar = quoting(TEXT + "\n", exact=exact), gen("x", stop="\n")
    plain, passes = outcome(backend, grammar, draft=False)
    found, fewer = outcome(backend, grammar, draft=draft)
    assert found == plain
    assert found[1] == TEXT
    assert fewer < passes / 3 if drafts else fewer == passes


@pytest.mark.parametrize("seed", range(12))
def test_a_model_that_leaves_the_draft_writes_the_same(seed):
    generator = random.Random(seed)
    answer = "".join(TEXT[(at := generator.randrange(80)) : at + generator.randrange(40)] for _ in range(4))
    grammars = [
        gen("x", max_tokens=generator.randrange(1, 40)),
        gen("x", stop=generator.choice(["lazy", "ps ", ","]), max_tokens=30) + gen(max_tokens=9),
        gen("x", regex="[a-z ]{9,40}") + " the quick " + regex("[a-z ]{20}"),
    ]
    sampling = {"seed": seed, "temperature": generator.choice([0, 15])}
    backend = quoting(answer, context_size=200)
    for grammar in grammars:
        drafted, plain = (
            outcome(backend, grammar, draft=on, sampling_params=sampling) for on in (True, False)
        )
        assert drafted[0] == plain[0]


@pytest.mark.parametrize("draft", [True, False])
def test_the_head_of_a_cut_token_does_not_pass_for_the_draft(draft):
    following = {"": "abcdefghijkl", "abcdefghijkl": "mn", "abcdefghijklmn": "cat,"}

    def script(context):
        return {following.get(context.text.rpartition("#")[2], "<s>"): 0.9}

    lm = models.Mock(tokens=[*following.values(), "cat", "cats"], script=script, exact=True, draft=draft)
    out = lm + "abcdefghijklmncat zzzzzzz#" + (gen("x", stop=",") + gen("y", regex="q*")) + "s"
    assert [lm.engine.vocabulary.tokens[token] for token in out.compute_token_ids()[-2:]] == [b"cat", b"s"]
    assert any(step.ahead for step in out._state.history.run.result.steps()) == draft


def test_a_select_keeps_the_passes_of_free_generation():
    backend, grammar = quoting(TEXT, cut_noise=1.0), select([TEXT, TEXT[:-3] + "night"], name="x")
    assert outcome(backend, grammar, draft=True) == outcome(backend, grammar, draft=False)


@pytest.mark.gpu
def test_under_exact_a_draft_changes_no_bit():
    backend, prompt = cold("llama", "fp16", exact=True), "a" * 16 + "abbaabab" * 3 + "."
    grammar, results = gen("x", regex="a{14}[ab]{16}"), []
    for draft in (True, False):
        lm, tokens = models.from_backend(backend, draft=draft), backend.counters.tokens
        backend.clear_cache()
        rows = [lm + prompt + grammar, *lm.map([prompt, prompt[5:]], grammar)]
        results.append(
            ([(row.compute_token_ids(), row.log_prob("x")) for row in rows], backend.counters.tokens - tokens)
        )
    assert results[0][0] == results[1][0]
    assert results[0][1] > results[1][1]


@pytest.mark.parametrize("options", [{"draft": "yes"}, {"draft": 1}, {"draft": True, "on_overflow": "shift"}])
def test_wrong_settings(options):
    with pytest.raises(UsageError, match="draft"):
        models.Mock(**options)
