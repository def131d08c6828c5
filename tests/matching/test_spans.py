"""Where marked spans fall, checked against the groups of `re`."""

import random
import re

from constrain._limits import limits
from constrain.grammar import nodes
from constrain.grammar.nodes import Choice, Literal, Marked, Repeat, Rule, Sequence, Terminal
from constrain.grammar.regex import read_regex
from constrain.matching import Boundary, Matcher, Vocabulary, text_matcher
from tests.matching.oracle import all_strings


def marked(source, label):
    return Marked(Terminal(read_regex(source)), label)


def spans(matcher):
    return [(span.node.label, matcher.text[span.start : span.end]) for span in matcher.spans()]


def spans_of(grammar, data):
    matcher = text_matcher(grammar)
    assert matcher.accept_bytes(data)
    return spans(matcher)


def test_greedy_spans_equal_the_groups_of_re():
    rng = random.Random(0)
    pieces = ["a*", "a+", "[ab]*", "b?", "(?:ab)+", "[ab]{1,2}", "b"]
    compared = 0
    for _ in range(150):
        sources = rng.choices(pieces, k=3)
        grammar = Sequence(tuple(marked(source, index) for index, source in enumerate(sources)))
        for data in all_strings(b"ab", 5):
            if match := re.fullmatch("".join(f"({source})" for source in sources).encode(), data):
                assert spans_of(grammar, data) == list(enumerate(match.groups())), (sources, data)
                compared += 1
    assert compared > 1000


def test_the_earlier_alternative_wins():
    assert spans_of(Choice((marked("a+", "first"), marked("aa", "second"))), b"aa") == [("first", b"aa")]


def test_each_repetition_is_a_span():
    words = Repeat(Sequence((marked("[a-z]+", "word"), Repeat(Literal(b" "), 0, 1))))
    assert spans_of(words, b"one two") == [("word", b"one"), ("word", b"two")]


def test_a_shared_span_that_can_end_anywhere_keeps_few_parses_alive(monkeypatch):
    monkeypatch.setattr(limits, "ambiguity", 30)
    word = marked("[a-z]+", "word")
    assert spans_of(Sequence((word, Repeat(word))), b"a" * 5000) == [("word", b"a" * 5000)]


def test_left_recursion_nests_to_the_left():
    total = Rule("sum")
    total.body = Choice((Marked(Sequence((total, Literal(b"+n"))), "sum"), Literal(b"n")))
    assert spans_of(total, b"n+n+n") == [("sum", b"n+n"), ("sum", b"n+n+n")]


def test_spans_that_are_still_open_end_with_the_text():
    word = marked("[a-z]+;", "word")
    grammar = Marked(Sequence((word, word, Literal(b"."))), "all")
    assert spans_of(grammar, b"ab;c") == [("word", b"ab;"), ("word", b"c"), ("all", b"ab;c")]


def test_a_commit_decides_the_split():
    first = marked(".*", "first")
    matcher = text_matcher(Sequence((Literal(b">"), first, marked("[a-z]*", "second"))))
    assert not matcher.commit(Boundary(first, closing=True))
    matcher.accept_bytes(b">ab")
    assert Boundary(first, closing=True) in matcher.boundaries()
    assert matcher.commit(Boundary(first, closing=True))
    assert not matcher.accept_bytes(b"1")
    matcher.accept_bytes(b"cd")
    assert spans(matcher) == [("first", b"ab"), ("second", b"cd")]
    matcher.rollback(2)
    assert matcher.accept_bytes(b"1")


def test_offsets_count_the_spelling_of_special_tokens():
    special = nodes.Special(b"<sep>")
    grammar = Sequence((Marked(special, "sep"), marked("a+", "text"), Marked(special, "again")))
    matcher = Matcher(Vocabulary([b"<sep>", b"a"], special_ids=[0]), grammar)
    assert all(matcher.accept(token) for token in (0, 1, 1, 0))
    assert spans(matcher) == [("sep", b"<sep>"), ("text", b"aa"), ("again", b"<sep>")]
