"""Random grammars from the verbs, on a random model: every way of running one gives the same valid text."""

import math
import random

import pytest

import constrain as c
from tests.dsl.helpers import Page

TOKENS = ["ab", "ba", "a,", ", ", "é", "aé", "12", "1,", '"a', "[1", "]a"]
WORDS = ["a", "ab", "b,", "é", "1", "12", "", ", "]


def random_grammar(rng, depth):
    name = rng.choice([None, "x", "y"])
    how = rng.choice([{}, {}, {"method": "likelihood", "max_nodes": 1}, {"particles": 2}])
    leaves = [
        lambda: c.text(rng.choice(WORDS)),
        lambda: c.select(rng.sample(WORDS, 3), name, method=rng.choice(["greedy", "likelihood"])),
        lambda: c.regex(rng.choice(["[ab]{1,3}", "[0-9]{0,2}", "é|a,"]), name=name, **how),
        lambda: c.gen(name, stop=rng.choice([",", "ab", None]), max_tokens=rng.randrange(4)),
        lambda: c.gen(name, regex="[ab1]+", suffix=",", max_tokens=3, banned="ba"),
        lambda: c.substring("ab é, 12", name=name),
        lambda: c.json(name, schema={"type": "array", "items": {"type": "integer"}}, max_tokens=5, **how),
    ]
    if not depth:
        return rng.choice(leaves)()
    first, second = (random_grammar(rng, rng.randrange(depth)) for _ in range(2))
    branches = [
        lambda: first + second,
        lambda: c.text("") + f"{first}{rng.choice(WORDS)}{second}",
        lambda: c.select([first, second], name),
        lambda: c.sequence(first, rng.randrange(2), 2),
        lambda: c.capture(first, "z", list_append=True) + second,
        lambda: c.with_temperature(first, 2) + second,
    ]
    return rng.choice(branches)()


def check(seed, path):
    rng = random.Random(seed)
    grammar, prompt = random_grammar(rng, 3), rng.choice(WORDS)
    lm = c.models.Mock(tokens=TOKENS, sampling_params={"seed": seed, "temperature": seed % 2}) + prompt
    out = lm + grammar
    assert grammar.match(str(out).removeprefix(prompt))
    assert (
        b"".join(out.engine.vocabulary.tokens[token] for token in out.compute_token_ids())
        == f"<s>{out}".encode()
    )
    out.save(path)
    for other in (list(lm.stream() + grammar)[-1], lm.map([""], grammar)[0], lm.load(path)):
        assert other.compute_token_ids() == out.compute_token_ids()
        assert [other.get(name) for name in "xyz"] == [out.get(name) for name in "xyz"]
    assert -math.inf < out.log_prob("x", 0) <= 0
    if str(out).isprintable():
        assert Page(out._repr_html_()).text == f"\n{out}"


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_every_way_to_run_a_grammar_agrees(first, tmp_path):
    for seed in range(first, first + 25):
        check(seed, tmp_path / "state")
