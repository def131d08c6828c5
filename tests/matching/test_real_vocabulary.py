"""Masks over a real vocabulary, where the shortcuts for dense states come into play."""

import codecs
import random

import pytest
import regex

from bench.vocabularies import load_tokenizer
from constrain.grammar.nodes import Sequence, Terminal
from constrain.grammar.regex import read_regex
from constrain.matching import Matcher, Vocabulary
from tests.matching.oracle import allowed


@pytest.fixture(scope="module")
def vocabulary():
    # Every fourth token and all the single bytes: enough to be sliced, and quick to check one by one.
    tokens = load_tokenizer("llama3").tokens[:128_000]
    return Vocabulary([b"<eos>", *tokens[:256], *tokens[256::4]], eos_ids=[0])


def whole_characters(data):
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        text = decoder.decode(data)
    except UnicodeDecodeError:
        return None
    return None if decoder.getstate()[0] else text


@pytest.mark.parametrize(
    "terminals",
    [
        [r'[^"\\\x00-\x1f]*"', r"[ \n]*,"],
        [r'[^"]{2,9}"', ":"],
        [r"[^\n]{140,150}", r"\n"],
        [r"[ \n]+", r"[A-Za-z_][A-Za-z0-9_]*", r"\(\)?"],
        [r"[a-z]{1,12}", r"[a-z ]{0,4}\."],
        [r"[^ ]+", " ", r"[^q]*q"],
        [r"[A-Za-z_.-]{1,9}", r"\("],
        [r"[A-Z_][a-z]{0,6}", r"( [^ ]+){1,3}"],
        [r'[a-z. ]*"', r"[^a]*"],
        [r" |[A-Z ]*[0-9]", r"[^\t]*"],
        [r'[);]|[^\n"]{1,5}"', r"\n+|[a-z]"],
    ],
)
def test_masks_equal_partial_matching_by_the_regex_module(vocabulary, terminals):
    oracle = regex.compile("".join(f"(?:{source})" for source in terminals))
    grammar = Sequence(tuple(Terminal(read_regex(source)) for source in terminals))
    texts = {token: whole_characters(data) for token, data in enumerate(vocabulary.tokens) if token}
    texts = {token: text for token, text in texts.items() if text is not None}
    matcher, text, rng = Matcher(vocabulary, grammar), "", random.Random(0)
    for _ in range(4):
        mask = allowed(matcher)
        expected = {token for token, more in texts.items() if oracle.fullmatch(text + more, partial=True)}
        assert mask & texts.keys() == expected
        assert mask == {token for token in range(len(vocabulary)) if matcher.allows(token)}
        if not expected:
            break
        token = rng.choice(sorted(expected))
        matcher.accept(token)
        text += texts[token]


def test_a_long_count_costs_no_walk_for_each_token(vocabulary):
    matcher = Matcher(vocabulary, Terminal(read_regex("[^!]{3000,5000}!")))
    before = vocabulary.cache_info().walks
    for _ in range(500):
        assert allowed(matcher)
        assert matcher.accept_bytes(b"word ")
    assert vocabulary.cache_info().walks - before == 1
