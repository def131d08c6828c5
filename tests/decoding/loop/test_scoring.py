"""Option scores, against an enumeration of everything that a toy model could write."""

import math
import random

import numpy as np
import pytest

from constrain.backends.base import Feed
from constrain.backends.mock import MockBackend
from constrain.decoding import Context, Select, limited, score_options
from constrain.errors import UsageError
from tests.decoding.toys import (
    captures,
    gen,
    generate_many,
    join,
    run,
    scripted,
    select,
    settings,
    span_of,
    spelled,
)


def continuations(model, ids, depth):
    """Every run of `depth` tokens, with its probability."""
    if not depth:
        yield (), 1.0
        return
    weights = np.exp(model.evaluate(Feed(ids)).numpy().astype(float))
    for token, probability in enumerate(weights / weights.sum()):
        for rest, more in continuations(model, (*ids, token), depth - 1):
            yield (token, *rest), probability * more


def enumerated(model, prompt, options, heal):
    """Scores by their definition: see docs/decoding.md."""
    tokens = [token.decode() for token in model.vocabulary.tokens]

    def split(text):
        return tuple(model.tokenizer.encode(text, special=False, at_start=False))

    def text_of(ids):
        return "".join(tokens[token] for token in ids)

    own = split(prompt) if heal else ()
    tail = text_of(own)
    splits = {(own + split(option), option) for option in options}
    for keep in range(len(own)):
        for option in options:
            rest = split(text_of(own[keep:]) + option)
            if len(text_of(own[:keep] + rest[:1])) > len(tail):
                splits.add((own[:keep] + rest, option))
    nodes = {own[:end] for end in range(len(own) + 1)}
    for ids, option in splits:
        has_longer = any(other != option and other.startswith(option) for other in options)
        nodes |= {ids[:end] for end in range(len(ids) + has_longer)}

    start = model.tokenizer.start_ids + (() if heal else split(prompt))
    totals, given = dict.fromkeys(options, 0.0), 0.0
    for ids, probability in continuations(model, start, max(map(len, nodes)) + 1):
        path = next(ids[:end] for end in range(len(ids) + 1) if ids[:end] not in nodes)
        text = text_of(path)
        edges = {len(text_of(path[:end])) for end in range(len(path) + 1)}
        if not text.startswith(tail) or (len(tail) in edges and path[: len(own)] != own):
            continue
        given += probability
        for option in sorted(options, key=len, reverse=True):
            end = len(tail + option)
            if text.startswith(tail + option) and (
                end in edges or not option or not text[end - 1 : end + 1].isalnum()
            ):
                totals[option] += probability
                break
    return [totals[option] / given for option in options]


@pytest.mark.parametrize("heal", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_scores_equal_enumeration(heal, precision):
    rng = random.Random(0)

    def word(low, high):
        return "".join(rng.choices("a.", k=rng.randint(low, high)))

    for _ in range(25):
        tokens = list(dict.fromkeys(["a", ".", word(2, 2), word(2, 3), word(3, 3)]))
        model = MockBackend(tokens=tokens, add_bytes=False, chat_template=None, precision=precision)
        prompt, options = word(1, 2), list(dict.fromkeys(word(0, 2) for _ in range(3)))
        scores = score_options(
            Context(model).append(prompt), [each.encode() for each in options], settings(heal)
        )
        expected = enumerated(model, prompt, options, heal)
        assert np.exp(scores.log_probs) == pytest.approx(expected, abs=1e-6)
        assert scores.outside == pytest.approx(1 - sum(expected), abs=1e-6)


CARROT = {">": {"car": 0.6, "bus": 0.3}, "car": {"rot": 0.01, "!": 0.9}}


def test_likelihood_is_not_trapped_by_the_first_token():
    model = scripted(["car", "rot", "bus"], CARROT)
    assert run(model, select(["carrot", "bus"])).text == "carrot"
    result = run(model, select(["carrot", "bus"], method="likelihood"))
    assert (result.text, spelled(result.context)) == ("bus", [">", "bus"])
    span = span_of(result, Select)
    assert np.exp(span.option_scores().log_probs) == pytest.approx([0.006, 0.3], rel=1e-4)
    assert span.option_scores().outside == pytest.approx(0.694, rel=1e-4)
    assert span.log_prob() == pytest.approx(math.log(0.3), abs=1e-5)


def test_an_option_does_not_get_the_probability_of_a_longer_one_or_of_another_word():
    table = {">": {"7": 0.5, "7,": 0.1, "7th": 0.3}, "7": {"0": 0.8}}
    scores = score_options(
        Context(scripted(["7,", "7th"], table)).append(">"), [b"7", b"70", b"7"], settings()
    )
    assert np.exp(scores.log_probs) == pytest.approx([0.1 + 0.5 * 0.2, 0.5 * 0.8, 0], rel=1e-4)


def test_likelihood_in_the_middle_of_a_grammar_heals_the_text_before_it():
    table = {":": {" car": 0.6, " bus": 0.3}, "car": CARROT["car"], ">": "x", "bus": "y"}
    model = scripted([" car", "rot", " bus"], table)
    grammar = join(
        gen(max_tokens=1), ": ", select(["carrot", "bus"], "pick", method="likelihood"), gen("after")
    )
    result = run(model, grammar)
    assert captures(result) == {"pick": "bus", "after": "y"}
    assert spelled(result.context) == [">", "x", ":", " bus", "y"]
    assert span_of(result, Select).before().text == ">x: "


def test_likelihood_overrules_a_token_that_runs_through_a_whole_option():
    table = {":": {" a": 0.3, " b": 0.25, " b.": 0.2}}
    grammar = join(select(["x", "y"]), ": ", select(["a", "b"], method="likelihood"))
    assert run(scripted([" a", " b", " b."], table), grammar).text == "x: b"


def test_likelihood_takes_the_best_option_that_fits_the_budget():
    model = scripted([], {">": {"a": 0.6, "b": 0.2}, "a": "a", "b": "b"})
    result = run(model, limited(select(["aaa", "bb", "c"], method="likelihood"), 2))
    assert (result.text, result.cut_short) == ("bb", True)


def test_many_options_take_one_pass_beyond_the_prompt():
    model = MockBackend(precision="int8")
    score_options(Context(model).append(">"), [b"%d." % number for number in range(200)], settings())
    assert model.counters.passes == 2


def test_a_batch_classifies_with_probabilities_in_one_pass():
    model, labels = scripted(["ye", "ax"], {"a": "ye", "ye": "t"}), select(["yes", "yet", "no"])
    jobs = [(Context(model).append(f"ticket {number} a"), labels, settings()) for number in range(8)]
    scores = {index: span_of(result, Select).option_scores() for index, result in generate_many(jobs)}
    assert model.counters.passes == 1
    assert scores[3].log_probs == pytest.approx(
        score_options(jobs[3][0], [b"yes", b"yet", b"no"], settings()).log_probs
    )


def test_likelihood_needs_plain_options():
    with pytest.raises(UsageError, match="plain texts"):
        select(["a", gen()], method="likelihood")
