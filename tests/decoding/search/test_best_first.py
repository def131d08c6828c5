"""The search for the likeliest answer, against enumeration."""

import itertools
import math
import random
import re

import numpy as np
import pytest

import constrain as c
from constrain import models
from constrain.backends.base import Feed
from constrain.decoding import score_options
from tests.backends.helpers import uncached
from tests.decoding.search.oracle import enumerated, random_language, toy_model
from tests.dsl.helpers import scripted, spelled
from tests.tiny_models import tiny_backend, tiny_model

CARROT = {">": {"car": 0.6, "bus": 0.3}, "car": {"rot": 0.01, "!": 0.9}}


def likeliest(pattern, **options):
    return c.regex(pattern, name="x", method="likelihood", **options)


@pytest.mark.parametrize("heal", [False, True])
def test_the_answer_is_the_likeliest_text_and_no_bound_is_too_high(heal):
    greedy_misses = 0
    for seed in range(30):
        lm, (texts, prompt) = toy_model(seed, heal=heal), random_language(seed)
        pattern, exact = "|".join(map(re.escape, texts)), enumerated(lm, prompt, texts, heal=heal)
        best = max(exact, key=exact.get)
        for max_nodes in (0, 1, 1000):
            out = lm + prompt + likeliest(pattern, max_nodes=max_nodes)
            answers = out.answers("x")
            assert answers.proved or max_nodes < 1000
            assert out["x"] == best if answers.proved else out["x"] in texts
            assert all(
                weight * answers.valid_mass <= exact[text] * 1.0001 for text, weight in answers.items()
            )
        greedy_misses += (lm + prompt + c.regex(pattern, name="x"))["x"] != best
    assert greedy_misses > 2


def test_a_budget_bounds_the_paths():
    for seed in range(8):
        lm, texts = (
            toy_model(seed),
            ["".join(each) for n in (2, 3, 7) for each in itertools.product("ab", repeat=n)],
        )
        exact = enumerated(lm, ".", texts, heal=True, max_tokens=2)
        out = lm + "." + c.token_limit(likeliest("[ab]{2,3}|[ab]{7}"), 2)
        assert next(iter(out.answers("x"))) == max(exact, key=exact.get)


def test_a_node_with_many_tokens_is_divided_until_the_answer_is_proved():
    lm, letters = models.Mock(heal=False) + "1", "abcdefghijklmnopqrstuvwxyz"
    texts = [a + b for a in letters for b in letters]
    ids, feed = lm.engine.tokenizer.ids, Feed(lm.compute_token_ids())

    def probability(*tokens):
        path = [ids[token.encode()] for token in tokens]
        rows = [lm.engine.evaluate(feed.then(path[:at])) for at in range(len(path))]
        return math.exp(sum(row.log_probs([token])[0] for row, token in zip(rows, path, strict=True)))

    exact = {text: probability(*text) + (probability(text) if text.encode() in ids else 0) for text in texts}
    out = lm + likeliest("[a-z]{2}")
    assert (out["x"], out.answers("x").proved) == (max(exact, key=exact.get), True)
    assert not (lm + likeliest("[a-z]{2}", max_nodes=0)).answers("x").proved


def test_splits_of_one_text_add_up():
    lm = scripted({">": {"ab": 0.3, "a": 0.3, "cd": 0.39}, "a": {"b": 0.99}}, ["ab", "cd"]) + ">"
    out = lm + likeliest("ab|cd")
    assert out["x"] == "ab"
    assert out.answers("x").valid_mass == pytest.approx(0.3 + 0.3 * 0.99 + 0.39, rel=1e-4)


def test_a_last_token_may_run_past_the_text_unless_it_breaks_a_word():
    table = {">": {"4": 0.99}, "4": {"2,": 0.4, "3rd": 0.3, "<s>": 0.05, "5": 0.2}}
    out = scripted(table, ["2,", "3rd"]) + ">" + likeliest("[0-9]+")
    assert out["x"] == "42"
    assert out.answers("x")["4"] * out.answers("x").valid_mass == pytest.approx(0.99 * 0.4, abs=0.002)


@pytest.mark.parametrize(
    ("verb", "value"),
    [
        (lambda **how: c.regex("carrot|bus", name="x", **how), "bus"),
        (lambda **how: c.gbnf('root ::= "carrot" | "bus"', name="x", **how), "bus"),
        (lambda **how: c.lark('start: "carrot" | "bus"', name="x", max_tokens=9, **how), None),
        (lambda **how: c.json("x", schema={"enum": ["carrot", "bus"]}, **how), "bus"),
    ],
)
def test_each_verb_escapes_a_trap(verb, value):
    table = CARROT | {">": {"car": 0.4, "bus": 0.2, '"': 0.3}, '>"': CARROT[">"], "bus": {'"': 0.9}}
    lm = scripted(table, ["car", "rot", "bus"]) + ">"
    assert (lm + verb())["x"].strip('"') == "carrot"
    out = lm + verb(method="likelihood")
    assert (out["x"].strip('"'), out.answers("x").proved, out.cut_short("x")) == ("bus", True, False)
    assert value is None or out.value("x") == value


def test_a_search_in_the_middle_of_a_grammar_heals_the_text_before_it():
    table = {":": {" car": 0.6, " bus": 0.3}, "car": CARROT["car"], ">": {"x": 0.9}, "bus": {"y": 0.9}}
    lm = scripted(table, [" car", "rot", " bus"]) + ">"
    out = lm + (c.gen(max_tokens=1) + ": " + likeliest("carrot|bus") + c.gen("after"))
    assert (out["x"], out["after"], spelled(out)[-4:]) == ("bus", "y", ["x", ":", " bus", "y"])
    assert out.log_prob("x") == pytest.approx(math.log(0.3), abs=1e-5)


def test_forced_text_shares_passes_and_a_long_answer_needs_no_nodes():
    text = '{"first_long_key": "one", "second_long_key": "two"}'
    schema = {"properties": {"first_long_key": {}, "second_long_key": {}}, "type": "object"}
    schema |= {"required": list(schema["properties"]), "additionalProperties": False}
    lm = models.Mock(f"<s>>{text}<s>", force=False, tokens=[]) + ">"
    out = lm + c.json("x", schema=schema, method="likelihood", max_nodes=0)
    assert (out["x"], out.answers("x").proved) == (text, True)
    assert lm.engine.counters.passes < len(text) / 2


@pytest.mark.parametrize("how", [{"method": "likelihood"}, {"particles": 4}])
def test_budgets_give_a_valid_text_and_say_so(how):
    lm = models.Mock("<s>>[1, 2, 3, 4, 5, 6]<s>", force=True) + ">"
    out = lm + c.json("x", schema={"type": "array"}, max_tokens=6, **how)
    assert (out.value("x"), out.cut_short("x")) == ([1, 2], True)
    assert (out.answers("x"), out.answers("x").proved, out.answers("x").valid_mass) == ({}, False, 0)
    out = lm + c.token_limit(c.regex(r"\[[0-9, ]*", name="x", **how), 5)
    assert (out["x"], out.cut_short("x")) == ("[1, 2", True)


@pytest.mark.parametrize("heal", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_large_select_agrees_with_the_scores_of_its_whole_tree(heal, precision):
    for seed in range(4):
        rng, lm = random.Random(seed), toy_model(seed, heal=heal, precision=precision) + "ab"[: 1 + seed % 2]
        options = list({"".join(rng.choices("ab.", k=rng.randint(seed % 4, 9))): 0 for _ in range(40)})
        out = lm + c.select(options, name="x", method="likelihood")
        scores = score_options(lm._state.context, [each.encode() for each in options], lm._state.settings)
        assert out["x"] == options[int(np.argmax(scores.log_probs))]
        assert list(out.probabilities("x").values()) == pytest.approx(scores.probabilities)


@pytest.mark.parametrize("limit", [lambda grammar: grammar, lambda grammar: c.token_limit(grammar, 50)])
def test_a_large_select_leaves_the_rest_of_its_probabilities_for_later(limit):
    options = [f"{first}-{second}-label" for first in "abcdefghi" for second in "abcdefghi"]
    lm = models.Mock("<s>>e-c-label", tokens=[]) + ">"
    out = lm + limit(c.select(options, name="x", method="likelihood"))
    assert out["x"] == "e-c-label"
    assert lm.engine.counters.tokens < 30
    assert max(out.probabilities("x"), key=out.probabilities("x").get) == "e-c-label"
    assert lm.engine.counters.tokens > 500


@pytest.mark.parametrize("grammar", [likeliest("[0-9]+"), c.select(range(100, 400), method="likelihood")])
def test_a_model_that_allows_no_answer_raises(grammar):
    with pytest.raises(c.NumericsError, match="probability zero"):
        models.Mock("<s>>no", force=True) + ">" + grammar


@pytest.mark.parametrize("exact", [False, True])
def test_a_long_answer_has_the_probability_that_plain_transformers_gives(exact):
    lm, model = models.from_backend(tiny_backend(exact=exact), heal=False) + "Code:", tiny_model()
    # No token holds two of these characters, so each text has one split.
    for how in ({"method": "likelihood", "max_nodes": 8}, {"particles": 1}):
        out = lm + c.regex("[#%]{20}", name="x", **how)
        ids, answers, expected = out.compute_token_ids(), out.answers("x"), 0.0
        valid = lm.engine.tokenizer.encode("#%", special=False, at_start=False)
        for end in range(len(ids) - 20, len(ids)):
            weights = np.exp(uncached(model, ids[:end]).astype(float))
            expected += math.log(weights[valid if "particles" in how else ids[end]].sum() / weights.sum())
        assert math.log(answers[out["x"]] * answers.valid_mass) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("how", [{"method": "likelihood", "max_nodes": 2}, {"particles": 2}])
def test_an_empty_prompt_and_a_full_context(how):
    grammar = c.regex("[ab]{12}", name="x", **how)
    assert grammar.match((toy_model(0, bos=None) + grammar)["x"])
    assert grammar.match((toy_model(0, context_size=20, on_overflow="shift") + "." * 19 + grammar)["x"])
    with pytest.raises(c.ContextOverflowError):
        toy_model(0, context_size=4) + "." + grammar


def test_a_rival_that_runs_out_of_context_does_not_cost_the_answer():
    def script(context):
        return {"a": 0.3, "b": 0.6} if context.text.endswith(".") else {"b": 0.98, "c": 0.01}

    @c.guidance
    def program(lm):
        return lm + "." + likeliest("a|b[bc]{30}")

    lm = models.Mock(tokens=[], script=script, context_size=8)
    for out in (lm + program(), *lm.map([program(), program()])):
        assert out["x"] == "a"
        assert not out.answers("x").proved


def test_max_nodes_bounds_a_search_in_which_no_path_ends():
    asked = set()

    def script(context):
        asked.add(context.text)
        return {"a": 0.99, "b": 0.01}

    lm = models.Mock(tokens=[], script=script, heal=False) + ">"
    out = lm + c.token_limit(c.regex("[ab]{40}|c{25}", name="x", method="likelihood", max_nodes=20), 30)
    assert out["x"] == "c" * 25
    assert len(asked) <= 20 + 30


def test_what_a_step_callback_wrote_is_not_searched_away():
    injections = iter([{"injected_text": "7"}])
    config = {"step_every_k": 1, "callback": lambda step: next(injections, None)}
    lm = models.Mock("<s>>4<s>").with_step_config(config) + ">"
    assert (lm + likeliest("[0-9]{1,2}"))["x"] == "47"


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: c.regex("a", method="beam"), c.UsageError, "method must be"),
        (lambda: c.regex("a", method="likelihood", particles=2), c.UsageError, "not both"),
        (lambda: c.regex("a", max_nodes=2), c.UsageError, "needs method"),
        (lambda: c.regex("a", particles=0), c.UsageError, "at least 1"),
        (lambda: c.regex("a", particles=10**9), c.UsageError, "at most"),
        (lambda: c.json(particles=2, temperature=1), c.UsageError, "no temperature"),
        (lambda: c.lark('start: a\na[stop="."]: /.*/', particles=2), c.GrammarError, "a stop"),
        (lambda: c.lark("start: a\na[max_tokens=2]: /.*/", particles=2), c.GrammarError, "max_tokens"),
        (lambda: c.gbnf("root ::= <s>", method="likelihood"), c.GrammarError, "special token"),
        (lambda: (models.Mock() + "a" + c.regex("a|b", name="x")).answers("x"), c.UsageError, "particles"),
    ],
)
def test_refusals(build, error, words):
    with pytest.raises(error, match=words):
        build()
