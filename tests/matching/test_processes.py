"""Vocabularies and grammars in other processes."""

import os
import pickle
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import constrain as c
from constrain import grammars, models
from tests.matching.oracle import allowed

TOKENS = [b"<eos>", *(bytes([byte]) for byte in range(256)), b"true", b"SELECT"]


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def chain(length):
    rules = "".join(f'r{n} ::= "a" r{n + 1} | "(" root ")"\n' for n in range(length))
    return c.gbnf(f'root ::= r0\n{rules}r{length} ::= "b"')


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: c.json("x", schema=Tree, max_tokens=50), '{"children": [{"children": []}]}'),
        (lambda: c.gen("x", regex="[a-z]+", stop="."), "word"),
        (lambda: c.lark('start: p::0\np::_ : "a" p::incr([0:2]) %if lt(_, 2) | ""', name="x"), "aa"),
        (lambda: grammars.load("arithmetic", name="x"), "1 + 2"),
        (lambda: c.capture(chain(1500), "x"), "a" * 1500 + "b"),
    ],
    ids=["json", "gen", "parametric", "lark", "deep"],
)
def test_a_pickled_vocabulary_and_grammar_give_the_same_masks_and_values(build, text):
    vocabulary, grammar = c.Vocabulary(TOKENS, [0], size=300), build()
    original = c.Matcher(vocabulary, grammar)
    other_vocabulary, other_grammar = pickle.loads(pickle.dumps((vocabulary, grammar)))
    copy = c.Matcher(other_vocabulary, other_grammar)
    for byte in text.encode():
        assert allowed(copy) == allowed(original)
        assert copy.accept(byte + 1)
        assert original.accept(byte + 1)
    assert other_grammar.match(text).captures == {"x": text}
    if len(text) < 100:
        lm = models.Mock(f"<s>{text}.")
        assert (lm + other_grammar).value("x") == (lm + grammar).value("x")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_fills_masks_leaves_the_child_working():
    words = [f"{number:x}".encode() for number in range(40_000)]
    vocabulary, stop = c.Vocabulary(TOKENS + words, [0]), threading.Event()

    def fill():
        matcher, mask = c.Matcher(vocabulary, c.regex("[0-9a-f]*0[0-9a-f]{20}")), vocabulary.new_mask()
        rng = random.Random(0)
        while not stop.is_set():
            matcher.fill_mask(mask)
            assert matcher.accept(len(TOKENS) + rng.randrange(len(words)))

    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(fill)
        try:
            for _ in range(5):
                if not (child := os.fork()):
                    signal.alarm(20)
                    os._exit(int(not c.Matcher(vocabulary, c.regex("a")).accept_bytes(b"a")))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    filling.result()
