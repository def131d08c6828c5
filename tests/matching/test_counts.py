"""Counted repeats with lengths, formats and forbidden parts: refused when built, or else never."""

import itertools
import json
import random
import re

import pytest

import constrain as c
from bench.vocabularies import load_tokenizer
from constrain.errors import BudgetError, LimitError, UnsatisfiableError
from constrain.grammar.nodes import ANY_CHAR, Difference, Intersection, Length, Terminal
from constrain.grammar.regex import read_regex
from constrain.matching import text_matcher
from tests.matching.counted import is_valid, random_string_schema, walk


@pytest.fixture(scope="module")
def llama():
    tokenizer = load_tokenizer("llama3")
    return tokenizer, c.Vocabulary(tokenizer.tokens, [tokenizer.eos_id], tokenizer.special_ids)


def string(**keywords):
    return lambda: c.json(schema={"type": "string", **keywords})


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (string(pattern=r"^(?!.*\.\.)(/[\w.-]{1,255})+$", maxLength=4096), '"/usr/share/a.txt"'),
        (
            string(pattern=r"^(?!.*--)([a-z0-9-]{1,63}\.){1,127}[a-z]{2,63}$", maxLength=253),
            '"my.example.org"',
        ),
        (string(pattern=r".{1,64}@.{1,255}", format="email", maxLength=254), '"someone@example.org"'),
        (
            string(pattern=r"^(?=^.{1,200}$)(^(?:(?!\d+\.)[a-z0-9_-]{1,63}\.?)+[a-z]{2,}$)"),
            '"my.example.org"',
        ),
        (string(pattern=r"^(\S+\s+){299,499}\S+$", maxLength=4000), '"Only three words'),
        (string(pattern=r"^(\w{1,20} ){1,200}$", minLength=1000), '"All is'),
        (lambda: c.gen(regex=r"(\w{1,20}[ .]){1,200}", banned="sorry"), "All is well."),
        (lambda: c.gen(regex=r"(\w{1,20}[ .]){30,200}", banned="sorry", stop="END"), "All is"),
        (
            lambda: c.gen(regex=r"(?!.*--)(\S{1,20} ){1,255}[a-z]{1,20}", banned="no", stop="END"),
            "All is well",
        ),
    ],
)
def test_real_patterns_need_little_search_and_memory(llama, build, text):
    tokenizer, vocabulary = llama
    before, mask = vocabulary.cache_info().size_in_bytes, vocabulary.new_mask()
    matcher = c.Matcher(vocabulary, build())
    for token in tokenizer.encode(text):
        matcher.fill_mask(mask)
        assert mask[token >> 5] >> (token & 31) & 1
        assert matcher.accept(token)
    assert matcher.accept_bytes(b"".join(matcher.completion()))
    assert matcher.can_end
    assert vocabulary.cache_info().size_in_bytes - before < 100 << 20


@pytest.mark.parametrize("seed", [*range(24), 112])
def test_what_is_built_can_be_finished(llama, seed):
    rng = random.Random(seed)
    schema = random_string_schema(rng)
    try:
        matcher = c.Matcher(llama[1], c.json(schema=schema))
    except UnsatisfiableError:
        return
    assert is_valid(schema, json.loads(walk(matcher, rng)))


@pytest.fixture(scope="module")
def llama_mock(llama):
    tokenizer, special = llama[0], set(llama[0].special_ids)
    return c.models.Mock(tokens=[each for id_, each in enumerate(tokenizer.tokens) if id_ not in special])


@pytest.mark.parametrize("seed", range(20))
def test_a_budget_is_refused_at_the_start_or_closes_a_valid_text(llama_mock, seed):
    rng = random.Random(seed)
    schema, budget = random_string_schema(rng) | {"minLength": rng.choice([5, 35])}, rng.choice([12, 40])
    try:
        grammar = c.json("x", schema=schema, max_tokens=budget)
    except UnsatisfiableError:
        return
    before = llama_mock.engine.counters.passes
    try:
        assert is_valid(schema, (llama_mock + grammar).value("x"))
    except BudgetError:
        assert llama_mock.engine.counters.passes == before


def test_hundreds_of_counted_words_are_generated_within_a_length():
    schema = {"type": "string", "pattern": r"^(\S+\s+){299,499}\S+$", "maxLength": 4000}
    text = (c.models.Mock() + c.json("x", schema=schema)).value("x")
    assert 300 <= len(text.split()) <= 500
    assert len(text) <= 4000


@pytest.mark.parametrize("low", [0, 5])
def test_what_would_explode_near_its_length_is_refused_when_built(low):
    words = [{"pattern": f"w{letter}x"} for letter in "abcdefghijklmnopqrst"]
    with pytest.raises(LimitError, match=r"limits\.search_states"):
        c.json(schema={"type": "string", "minLength": low, "maxLength": 200, "allOf": words})


TEXTS = ["".join(letters) for length in range(8) for letters in itertools.product('aé"', repeat=length)]


def random_regex(rng, depth=2):
    if not depth:
        return rng.choice(["a", "é", '"', "[aé]", '[aé"]', 'a"'])
    first, second, low = random_regex(rng, depth - 1), random_regex(rng, depth - 1), rng.randrange(4)
    counted = f"({first}){{{low},{rng.choice(['', low, low + 1, low + 3])}}}"
    return rng.choice([counted, counted + second, second + counted, f"({counted}|{second})"])


def check_exactly(start, valid):
    """Every prefix, and the shortest ending after it, against the whole language written out."""
    endings = {}
    for text in valid:
        for cut in range(len(text) + 1):
            endings[text[:cut]] = min(endings.get(text[:cut], 99), len(text) - cut)
    for prefix, shortest in endings.items():
        matcher = start.fork()
        assert matcher.accept_bytes(prefix)
        assert len(b"".join(matcher.completion())) == shortest
        for byte in 'aé"\\'.encode():
            assert matcher.allows(byte) == (prefix + bytes([byte]) in endings)


@pytest.mark.parametrize("seed", range(150))
def test_lengths_and_searches_are_exact(seed):
    rng = random.Random(seed)
    base, also, never = random_regex(rng), f".*{random_regex(rng, 1)}.*", f".*{random_regex(rng)}a"
    low, high = sorted([rng.randrange(6), rng.randrange(3, 8)])
    node, pattern = read_regex(base), f"^({base})$"
    if seed % 3:
        node = Difference(Intersection((node, read_regex(also))), read_regex(never))
        pattern = f"^(?={also}$)(?!{never}$)({base})$"
    valid = [text for text in TEXTS if low <= len(text) <= high and re.search(pattern, text)]
    schema = {"type": "string", "pattern": pattern, "minLength": low, "maxLength": high}
    if not valid:
        with pytest.raises(UnsatisfiableError):
            c.json(schema=schema)
        return
    check_exactly(
        text_matcher(Terminal(Length(node, low, high, ANY_CHAR))), [text.encode() for text in valid]
    )
    check_exactly(
        text_matcher(c.json(schema=schema)), [json.dumps(text, ensure_ascii=False).encode() for text in valid]
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_lookahead_in_a_loop_of_counts_matches_as_in_re(seed):
    rng = random.Random(seed)
    pattern = f'((?!a+"){random_regex(rng, 1)}[aé]{{1,3}}"?){{1,3}}'
    try:
        start = text_matcher(c.regex(pattern))
    except UnsatisfiableError:
        start = text_matcher(c.regex("x"))
    for text in TEXTS[:1100]:
        matcher = start.fork()
        assert (matcher.accept_bytes(text.encode()) and matcher.can_end) == bool(re.fullmatch(pattern, text))


def test_the_ending_of_many_owed_keys_is_the_shortest():
    names = [f"key{number}" for number in range(600)]
    schema = {"type": "object", "required": names, "additionalProperties": {"type": "integer"}}
    ending = b"".join(text_matcher(c.json(schema=schema, key_order="any")).completion())
    assert len(ending) == len(json.dumps(dict.fromkeys(names, 0)))
    assert json.loads(ending) == dict.fromkeys(names, 0)
