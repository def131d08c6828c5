"""Valid, faithful and repeatable, on random toy vocabularies and models whose logits depend on the cuts."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest

from constrain.backends.base import Feed
from constrain.backends.mock import MockBackend
from constrain.decoding import Context, Run, generate, limited, tempered
from constrain.errors import BudgetError
from constrain.grammar.nodes import Literal, Repeat
from constrain.matching import Boundary, Matcher
from tests.decoding.toys import gen, generate_many, join, run, select, settings

LETTERS = "ab ,"
PATTERNS = ["a+", "[ab]*", "[ab]{2,4}", "(ab|b)+,", "[a ]+b", "b?", "a[ab ]*a"]


def word(rng, low=1, high=4):
    return "".join(rng.choices(LETTERS, k=rng.randint(low, high)))


def random_model(rng, **options):
    tokens = [*LETTERS, *dict.fromkeys(word(rng, 2) for _ in range(rng.randint(0, 25)))]
    precision = options.pop("precision", None) or rng.choice(["fp32", "int8"])
    return MockBackend(tokens=tokens, add_bytes=False, chat_template=None, precision=precision, **options)


def random_grammar(rng, depth=3):
    """A node, and a regex for every text that it may give."""
    kind = rng.choice(
        ["text", "gen", "stop", "options"] + ["join", "join", "select", "repeat", "limit", "heat"] * depth
    )
    if kind == "text":
        text = word(rng)
        return Literal(text.encode()), text
    if kind == "gen":
        pattern = rng.choice(PATTERNS)
        return gen(regex=pattern, max_tokens=rng.randint(2, 5)), f"(?:{pattern})"
    if kind == "stop":
        pattern, suffix = (
            rng.choice([*PATTERNS, "[ab]{2}", *["[ab ,]*"] * 4]),
            rng.choice(["", "", word(rng)]),
        )
        ending = {"stop": word(rng, 1, 3), "suffix": suffix, "stop_name": rng.choice([None, "stop"])}
        limit = rng.randint(0 if pattern == "[ab ,]*" else 2, 5)
        node = gen(regex=pattern, max_tokens=limit, steer=rng.random() < 0.2, **ending)
        return node, f"(?:{pattern}){suffix}"
    if kind == "options":
        options = [word(rng, 0) for _ in range(rng.randint(1, 4))]
        return select(options, method=rng.choice(["greedy", "likelihood"])), f"(?:{'|'.join(options)})"
    node, pattern = random_grammar(rng, depth - 1)
    if kind == "repeat":
        return Repeat(node, 1, 2), f"(?:{pattern}){{1,2}}"
    if kind == "limit":
        return limited(node, rng.randint(2, 7)), pattern
    if kind == "heat":
        return tempered(node, 1.0), pattern
    other, other_pattern = random_grammar(rng, depth - 1)
    if kind == "join":
        return join(node, other), pattern + other_pattern
    return select([node, other]), f"(?:{pattern}|{other_pattern})"


def spelling(context):
    return b"".join(context.backend.vocabulary.tokens[token] for token in context.finished().ids[1:]).decode()


@pytest.mark.parametrize("seed", range(8))
def test_every_result_is_valid_and_its_ids_spell_it(seed):
    rng, finished = random.Random(seed), 0
    for _ in range(60):
        (grammar, pattern), prompt = random_grammar(rng), word(rng, 0, 6)
        try:
            result = run(random_model(rng, cut_noise=0.5), grammar, prompt, seed=seed)
        except BudgetError:
            continue
        finished += 1
        assert re.fullmatch(pattern, result.text)
        assert spelling(result.context) == result.context.text == prompt + result.text
        assert b"".join(token.data for token in result.tokens()).decode() == result.text
    assert finished > 45


@pytest.mark.parametrize("seed", range(4))
def test_a_budget_holds_and_leaves_alone_what_fits(seed):
    rng = random.Random(seed)
    for _ in range(60):
        model, pattern, limit = random_model(rng), rng.choice(PATTERNS), rng.randint(3, 6)
        roomy = run(model, gen(regex=pattern, max_tokens=60), "a")
        tight = run(model, gen(regex=pattern, max_tokens=limit), "a")
        assert re.fullmatch(pattern, tight.text)
        assert sum(step.kind != "kept" for step in roomy.steps()) > limit or tight.text == roomy.text
        assert len(tight.tokens()) <= limit or tight.steps()[-1].kind == "end"
        assert tight.cut_short or tight.text == roomy.text


def plain_greedy(model, ids, count):
    """Greedy generation, written with nothing of the decode loop."""
    feed = Feed(ids)
    for _ in range(count):
        token = int(np.argmax(model.evaluate(feed).numpy()))
        if token in model.vocabulary.eos_ids:
            break
        feed = feed.then([token])
    return feed.ids


@pytest.mark.parametrize("seed", range(3))
def test_free_generation_without_healing_is_plain_greedy(seed):
    rng = random.Random(seed)
    for _ in range(30):
        model, prompt = random_model(rng, cut_noise=1.0, precision="int8"), word(rng, 0, 300)
        result = run(model, gen(max_tokens=8), prompt, heal=False)
        assert result.context.finished().ids == plain_greedy(model, Context(model).append(prompt).ids, 8)


@pytest.mark.parametrize("heal", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_select_equals_free_generation_bit_for_bit(seed, heal):
    rng = random.Random(seed)
    for _ in range(60):
        model, prompt = random_model(rng, cut_noise=2.0), word(rng, 0, 8)
        free = run(model, gen(max_tokens=rng.randint(1, 6)), prompt, heal=heal)
        rivals = [
            free.text[: rng.randint(0, len(free.text))] + word(rng, 0) for _ in range(rng.randint(0, 5))
        ]
        if free.cut_short:
            # The model would have gone on, and may do so into a longer option.
            rivals = [rival for rival in rivals if not rival.startswith(free.text)]
        chosen = run(model, select([*rivals, free.text]), prompt, heal=heal)
        assert (chosen.text, chosen.context.finished().ids) == (free.text, free.context.finished().ids)
        assert [token.log_prob for token in chosen.tokens()] == [token.log_prob for token in free.tokens()]


@pytest.mark.parametrize(("cut_noise", "jump_forward"), [(0.0, True), (2.0, False)])
def test_a_grammar_that_the_free_text_satisfies_changes_no_token(cut_noise, jump_forward):
    rng = random.Random(1)
    for _ in range(80):
        model, prompt = random_model(rng, cut_noise=cut_noise, exact=not cut_noise), word(rng, 0, 8)
        free = run(model, gen(max_tokens=10), prompt)
        pattern = "".join(rng.choice([letter, letter, letter, "[ab ,]"]) for letter in free.text)
        assert (
            run(model, gen(regex=pattern), prompt, jump_forward=jump_forward).context.finished().ids
            == free.context.finished().ids
        )


def test_an_inspected_run_tells_enough_to_rebuild_its_masks():
    rng, checked = random.Random(2), 0
    for _ in range(120):
        model, (grammar, _) = random_model(rng), random_grammar(rng, 2)
        try:
            steps = list(Run(Context(model).append(word(rng)), grammar, settings(), inspect=True))
        except BudgetError:
            continue
        for step in steps:
            if step.mask is not None and not step.may_end:
                checked += 1
                allowed = {
                    token
                    for token in range(len(model.vocabulary))
                    if step.mask[token >> 5] >> (token & 31) & 1
                }
                assert allowed - model.vocabulary.special_ids == valid_tokens(model.vocabulary, grammar, step)
    assert checked > 100


def valid_tokens(vocabulary, grammar, step):
    matchers = [Matcher(vocabulary, grammar)]
    for move in step.moves:
        assert matchers[0].commit(move) if isinstance(move, Boundary) else matchers[0].accept_bytes(move)
    if step.overrun_grammar:
        matchers.append(Matcher(vocabulary, step.overrun_grammar[0]))
        assert matchers[1].accept_bytes(step.overrun_grammar[1])
    valid = {step.own} - {None}
    for (token, data), matcher in product(enumerate(vocabulary.tokens), matchers):
        rest = data.removeprefix(step.prefix) if data.startswith(step.prefix) else b""
        if rest and token not in vocabulary.special_ids and matcher.viable_length(rest) == len(rest):
            valid.add(token)
    return valid


def programs(rng, count):
    while count:
        grammar, _ = random_grammar(rng, 2)
        try:
            run(random_model(rng), grammar, "")
        except BudgetError:
            continue
        count -= 1
        yield word(rng, 0, 6), grammar


def outcome(result):
    return result.text, result.context.finished().feed, result.tokens()


def test_threads_and_restores_change_nothing():
    rng = random.Random(3)
    model = random_model(rng, cut_noise=1.0)
    heat = settings(temperature=0.8, seed=4, repetition_penalty=1.2)
    base = generate(Context(model).append(word(rng, 250, 250)), select(["abab,", "bbba,"]), heat).context
    jobs = [(text, limited(grammar, 30)) for text, grammar in programs(rng, 32)]

    def branch(job, start=base):
        try:
            return outcome(generate(start.append(job[0]), job[1], heat))
        except BudgetError:
            return None

    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(branch, jobs))
    restored = Context.from_json(model, base.to_json())
    assert threaded == [branch(job) for job in jobs] == [branch(job, restored) for job in jobs]
    assert sum(each is not None for each in threaded) > 25


@pytest.mark.parametrize("seed", range(3))
def test_an_exact_batch_equals_single_runs(seed):
    rng = random.Random(seed)
    model, heat = random_model(rng, exact=True), settings(temperature=0.5 * seed)
    jobs = [(Context(model).append(text), grammar, heat) for text, grammar in programs(rng, 50)]
    results = dict(generate_many(jobs, batch_size=7))
    assert sorted(results) == list(range(50))
    for index, job in enumerate(jobs):
        if isinstance(results[index], BudgetError):
            with pytest.raises(BudgetError):
                generate(*job)
        else:
            single = generate(*job)
            assert (results[index].context.finished().ids, results[index].tokens()) == (
                single.context.finished().ids,
                single.tokens(),
            )
