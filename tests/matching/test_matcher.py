"""The matcher's interface: special tokens, EOS, odd vocabularies, bad arguments and limits."""

import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from constrain._limits import limits
from constrain.errors import LimitError, UnsatisfiableError, UsageError, VocabularyError
from constrain.grammar import automata, nodes
from constrain.grammar.nodes import Choice, Literal, Repeat, Rule, Sequence, Terminal
from constrain.grammar.regex import read_regex
from constrain.matching import Matcher, Vocabulary, text_matcher
from tests.matching.oracle import all_strings, allowed, ids_in

BYTES = [bytes([byte]) for byte in range(256)]


def pattern(source):
    return Terminal(read_regex(source))


def accepts(grammar, data):
    matcher = text_matcher(grammar)
    return matcher.accept_bytes(data) and matcher.can_end


def test_a_character_can_span_tokens():
    matcher = Matcher(Vocabulary(BYTES), pattern("[🦀-🦉]"))
    assert all(matcher.accept(byte) for byte in b"\xf0\x9f\xa6")
    assert allowed(matcher) == set(range(0x80, 0x8A))


def test_any_character_is_exactly_well_formed_utf8():
    leads = [
        bytes([lead, second])
        for lead in range(0x7F, 0x100)
        for second in (0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0)
    ]
    for data in [lead + tail for lead in leads for tail in (b"", b"\x80", b"\xbf\xbf")]:
        text = data.decode(errors="replace")
        assert automata.matches(nodes.ANY_CHAR, data) == (len(text) == 1 and text.encode() == data), data


def test_character_ranges_hold_exactly_their_code_points():
    edges = [0x41, 0x7F, 0x80, 0x7FF, 0x800, 0xFFF, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x3FFFF, 0x10FFFE]
    probes = {edge + step for edge in edges for step in (-1, 0, 1)} - {0xD800, 0xDFFF}
    for low in edges:
        for high in edges:
            node = nodes.Chars(((low, high),))
            found = {point for point in probes if automata.matches(node, chr(point).encode())}
            assert found == {point for point in probes if low <= point <= high}


@pytest.mark.parametrize("modulus", [1, 7, 25, 1024])
def test_digit_multiples(modulus):
    multiples = nodes.Intersection((read_regex("[1-9][0-9]{0,3}"), nodes.DigitMultiple(modulus)))
    assert automata.list_texts(multiples, 10_000) == sorted(
        b"%d" % n for n in range(modulus, 10_000, modulus)
    )


def test_an_endless_pattern_is_not_listed():
    assert automata.list_texts(read_regex("a+"), 100) is None
    assert automata.is_empty(nodes.Intersection((read_regex("a+"), read_regex("(ab)+"))))


def test_a_special_token_is_not_its_spelling():
    vocabulary = Vocabulary([b"<|end|>", b"<", b"|", b"end", b"<|end|>", b"1"], special_ids=[0])
    assert allowed(Matcher(vocabulary, pattern("[<|>a-z]+"))) == {1, 2, 3, 4}
    matcher = Matcher(vocabulary, Sequence((Literal(b"1"), nodes.Special(b"<|end|>"), Literal(b"end"))))
    assert matcher.forced_bytes() == b"1"
    assert matcher.completion() == [b"1", 0, b"end"]
    assert matcher.accept(5)
    assert allowed(matcher) == {0}
    assert not matcher.accept(4)
    assert matcher.accept(0)
    assert matcher.accept(3)
    assert matcher.text == b"1<|end|>end"
    with pytest.raises(VocabularyError, match="'<other>' is not a special token"):
        Matcher(vocabulary, nodes.Special(b"<other>"))


def test_every_eos_is_allowed_at_the_end_alone():
    vocabulary = Vocabulary([b"a", b"b", b"</s>", b"ab", b"c", b"<eot>"], eos_ids=[2, 5])
    matcher = Matcher(vocabulary, pattern("ab+"))
    assert allowed(matcher) == {0, 3}
    assert not matcher.accept(5)
    assert matcher.accept(3)
    assert allowed(matcher) == {1, 2, 5}
    assert matcher.accept(5)
    assert (allowed(matcher), matcher.accept(1), matcher.text) == ({2, 5}, False, b"ab")
    matcher.rollback(1)
    assert allowed(matcher) == {1, 2, 5}


def test_empty_tokens_and_ids_past_the_tokenizer_are_never_allowed():
    vocabulary = Vocabulary([*BYTES[65:101], b""], size=70)
    matcher = Matcher(vocabulary, nodes.ANY_TEXT)
    assert allowed(matcher) == set(range(36))
    assert not matcher.accept(36)
    assert not matcher.accept(69)


def test_vocabularies_share_no_masks():
    grammar = pattern("a")
    assert allowed(Matcher(Vocabulary([b"a", b"b"]), grammar)) == {0}
    assert allowed(Matcher(Vocabulary([b"b", b"a"]), grammar)) == {1}


def test_a_branch_that_no_token_can_spell_is_not_entered():
    vocabulary = Vocabulary([b"a", b"b", b"c"])
    assert allowed(Matcher(vocabulary, nodes.Options((b"ax", b"bc")))) == {1}
    with pytest.raises(VocabularyError, match="no tokens for the bytes"):
        Matcher(vocabulary, Literal(b"ax"))


def test_a_grammar_that_matches_nothing_is_refused():
    endless = Rule("endless")
    endless.body = Sequence((Literal(b"a"), endless))
    with pytest.raises(UnsatisfiableError):
        text_matcher(endless)


def test_terminals_are_not_greedy():
    assert accepts(Sequence((pattern("[0-9]+"), Literal(b"0"))), b"120")


def test_split_takes_the_fewest_tokens():
    vocabulary = Vocabulary([b"a", b"ab", b"abc", b"cde", b"d", b"e"])
    assert vocabulary.split(b"abcde") == [1, 3]
    assert vocabulary.split(b"abx") is None
    assert vocabulary.starting_with(b"ab") == [1, 2]


def test_the_batch_call_fills_a_row_for_each_matcher():
    vocabulary = Vocabulary(BYTES)
    masks = np.ones((2, 8), dtype=np.int32)
    Matcher.fill_masks([Matcher(vocabulary, pattern(source)) for source in ("[ab]", "z")], masks)
    assert [ids_in(row) for row in masks] == [{97, 98}, {122}]


def read_only():
    mask = np.zeros(8, dtype=np.int32)
    mask.flags.writeable = False
    return mask


@pytest.mark.parametrize(
    "mask",
    [
        np.zeros(7, dtype=np.int32),
        np.zeros(9, dtype=np.int32),
        np.zeros(4, dtype=np.int64),
        np.zeros(8, dtype=np.float32),
        np.zeros(8, dtype=">i4"),
        np.zeros(16, dtype=np.int32)[::2],
        np.zeros(33, dtype=np.uint8)[1:].view(np.int32),
        read_only(),
        bytearray(32),
        [0] * 8,
        None,
    ],
)
def test_a_wrong_buffer_is_refused(mask):
    with pytest.raises(UsageError, match="the mask must"):
        Matcher(Vocabulary(BYTES), nodes.ANY_TEXT).fill_mask(mask)


@pytest.mark.parametrize("token", [-1, 256, 2**31 + 97, 2**70, "a", 97.5, None])
def test_a_wrong_token_id_is_refused(token):
    matcher = Matcher(Vocabulary(BYTES), nodes.ANY_TEXT)
    for method in (matcher.accept, matcher.allows):
        with pytest.raises(UsageError, match="token id"):
            method(token)
    assert matcher.accept(np.int64(97))


@pytest.mark.parametrize("count", [-1, 2, 1.0, 2**70])
def test_a_wrong_rollback_changes_nothing(count):
    matcher = Matcher(Vocabulary(BYTES), nodes.ANY_TEXT)
    matcher.accept(97)
    with pytest.raises(UsageError, match="cannot roll back"):
        matcher.rollback(count)
    assert matcher.text == b"a"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": ["a"]}, "token 0 must be bytes"),
        ({"tokens": []}, "at least one token"),
        ({"tokens": [b"a"], "eos_ids": [1]}, "eos_ids holds 1"),
        ({"tokens": [b"a"], "special_ids": 0}, "special_ids must be a list"),
        ({"tokens": [b"a", b"b"], "size": 1}, "size is 1"),
    ],
)
def test_a_wrong_vocabulary_is_refused(arguments, message):
    with pytest.raises(VocabularyError, match=message):
        Vocabulary(**arguments)


def test_too_much_ambiguity_names_its_limit_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(limits, "ambiguity", 50)
    pairs = Rule("pairs")
    pairs.body = Choice((Sequence((pairs, pairs)), Literal(b"a")))
    matcher = Matcher(Vocabulary(BYTES), pairs)
    with pytest.raises(LimitError, match=r"raise constrain\.limits\.ambiguity"):
        matcher.accept_bytes(b"a" * 100)
    assert matcher.accept_bytes(b"aa")
    assert matcher.text == b"aa"


def test_a_search_that_is_too_large_names_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "search_states", 1000)
    same = nodes.Difference(read_regex("(a|b)*a(a|b){20}"), read_regex("[abc]*a[ab]{20}"))
    with pytest.raises(LimitError, match=r"raise constrain\.limits\.search_states"):
        Matcher(Vocabulary(BYTES), same)


@pytest.fixture
def default_ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def ctrl_c_soon():
    sender = subprocess.Popen(
        ["sh", "-c", f"read go; sleep 0.1; kill -INT {os.getpid()}"], stdin=subprocess.PIPE
    )
    sender.stdin.close()
    with pytest.raises(KeyboardInterrupt):
        yield
    sender.wait()


@pytest.mark.usefixtures("default_ctrl_c")
def test_ctrl_c_interrupts_a_mask_and_changes_nothing():
    """Left alone, this mask searches millions of states before the token `c` is refused."""
    endless = nodes.Difference(read_regex("d|c(a|b)*a(a|b){30}"), read_regex("c[abc]*a[ab]{30}"))
    vocabulary = Vocabulary([b"a", b"b", b"c", b"d"])
    matcher = Matcher(vocabulary, endless)
    with ctrl_c_soon():
        matcher.fill_mask(vocabulary.new_mask())
    assert vocabulary.cache_info().size_in_bytes < 100 << 20
    assert matcher.accept(3)
    assert matcher.can_end


@pytest.mark.usefixtures("default_ctrl_c")
def test_ctrl_c_interrupts_a_search():
    """Left to run to its limit, this search fills hundreds of megabytes."""
    endless = nodes.Difference(read_regex("(a|b)*a(a|b){30}"), read_regex("[abc]*a[ab]{30}"))
    vocabulary = Vocabulary(BYTES)
    with ctrl_c_soon():
        Matcher(vocabulary, endless)
    assert vocabulary.cache_info().size_in_bytes < 100 << 20


def test_many_distinct_items_are_completed():
    key = read_regex('[a-c]{0,5}"')
    items = nodes.Members(
        (), (nodes.OtherMember(key, nodes.EMPTY),), Literal(b'"'), Literal(b","), False, low=200
    )
    (text,) = text_matcher(items).completion()
    assert text.split(b",") == [b'"%s"' % word for word in [b"", *all_strings(b"abc", 5)][:200]]


@pytest.mark.parametrize(
    ("nesting", "message"), [(100, r"raise constrain\.limits\.nesting"), (10**6, "the stack")]
)
def test_a_pattern_that_is_too_deep_is_refused(monkeypatch, nesting, message):
    monkeypatch.setattr(limits, "nesting", nesting)
    deep = Literal(b"a")
    for _ in range(20_000):
        deep = Repeat(Choice((deep, Literal(b"b"))), 1, 2)
    with pytest.raises(LimitError, match=message):
        accepts(Terminal(deep), b"a")


def test_deep_nesting_and_long_right_recursion_stay_within_the_ambiguity_limit(monkeypatch):
    monkeypatch.setattr(limits, "ambiguity", 30)
    value, items = Rule("value"), Rule("items")
    value.body = Choice((Literal(b"1"), Sequence((Literal(b"["), items, Literal(b"]")))))
    items.body = Choice((value, Sequence((value, Literal(b","), items))))
    matcher = Matcher(Vocabulary(BYTES), value)
    assert matcher.accept_bytes(b"[" * 5000 + b"1," * 20_000)
    assert matcher.completion() == [b"1" + b"]" * 5000]


def test_terminals_that_overlap_keep_few_parses_alive(monkeypatch):
    """`a` is either terminal, so the readings double with each byte; the places in the rule do not."""
    monkeypatch.setattr(limits, "ambiguity", 1000)
    first, second = pattern("[ab]"), pattern("[ac]")
    either = [Choice((Sequence((first,)), Sequence((second,)))) for _ in range(31)]
    tail = Rule("tail", Sequence((Repeat(either[0]), first, *either[1:])))
    assert accepts(Sequence((tail, Literal(b"."), tail, Literal(b"."))), b"a" * 60 + b"." + b"a" * 31 + b".")


@pytest.mark.parametrize("ordered", [True, False])
def test_many_optional_members_take_little_memory(monkeypatch, ordered):
    monkeypatch.setattr(limits, "grammar_bytes", 16 << 20)
    keys = [b"%d:" % (number * 7919) for number in range(1000)]
    named = tuple(nodes.NamedMember(key, nodes.Marked(Literal(b"x"), key), False, ()) for key in keys)
    matcher = Matcher(Vocabulary(BYTES), nodes.Members(named, (), nodes.EMPTY, Literal(b","), ordered))
    assert matcher.accept_bytes(b"x,".join(keys[:-1]) + b"x")
    assert matcher.viable_length(b"," + keys[1]) <= len(keys[1])
    assert matcher.accept_bytes(b"," + keys[-1] + b"x")
    assert matcher.must_end
    assert [span.node.label for span in matcher.spans()] == keys


def test_a_runaway_grammar_harms_no_other(monkeypatch):
    monkeypatch.setattr(limits, "grammar_bytes", 4 << 20)
    vocabulary = Vocabulary(BYTES)
    bystander = Matcher(vocabulary, pattern("[a-z]{1,50}"))
    runaway = nodes.Difference(read_regex("(a|b)*a(a|b){30}"), read_regex("[abc]*a[ab]{30}"))
    with pytest.raises(LimitError, match=r"raise constrain\.limits\.grammar_bytes"):
        Matcher(vocabulary, runaway)
    assert bystander.accept_bytes(b"hello")
    for number in range(3000):
        assert Matcher(
            vocabulary, Literal(b"%d is a number, and the number is %d" % (number, number))
        ).forced_bytes()


def test_a_count_of_something_optional_is_not_unrolled(monkeypatch):
    monkeypatch.setattr(limits, "ambiguity", 30)
    matcher = Matcher(Vocabulary(BYTES), Repeat(Repeat(Literal(b"a"), 0, 1), 0, 10_000))
    assert matcher.viable_length(b"a" * 10_001) == 10_000


def test_a_taken_key_may_begin_another():
    numbers = (nodes.OtherMember(read_regex("0|[1-9][0-9]*"), nodes.EMPTY),)
    items = nodes.Members(
        (nodes.NamedMember(b"0.5", nodes.EMPTY),), numbers, nodes.EMPTY, Literal(b","), False
    )
    matcher = Matcher(Vocabulary(BYTES), items)
    assert matcher.accept_bytes(b"0.5,0,")
    assert allowed(matcher) == set(b"123456789")


def test_text_where_bytes_belong_and_a_wrong_limit_are_refused():
    vocabulary = Vocabulary(BYTES)
    matcher = Matcher(vocabulary, nodes.ANY_TEXT)
    for method in (matcher.accept_bytes, matcher.viable_length, vocabulary.split, vocabulary.starting_with):
        with pytest.raises(UsageError, match="expected bytes"):
            method("a")
    with pytest.raises(UsageError, match="one row for each"):
        Matcher.fill_masks([matcher, matcher], np.zeros((8, 2), dtype=np.int32))
    with pytest.raises(UsageError, match=r"limits\.ambiguity must be a number"):
        limits.ambiguity = "many"


def test_caches_stay_within_their_budget():
    budget = 1 << 20
    vocabulary = Vocabulary(all_strings(b"abcd", 5), cache_bytes=budget)
    sizes = []
    for count in range(1, 1500):
        matcher = Matcher(vocabulary, pattern(f"[ab]{{1,{count}}}(c|d{{{count}}})+"))
        assert allowed(matcher)
        sizes.append(vocabulary.cache_info().size_in_bytes)
    assert budget / 2 < max(sizes) < 1.5 * budget


def test_threads_share_a_grammar():
    """Its parser, predictions and tree of keys are all built on demand, by whichever thread is first."""
    keys = [key + b":" for key in all_strings(b"abc", 4)]
    value = Rule("value")
    named = tuple(nodes.NamedMember(key, value, False, ()) for key in keys)
    members = nodes.Members(named, (), nodes.EMPTY, Literal(b","), False)
    value.body = Choice((pattern("[ab]+"), Sequence((Literal(b"("), members, Literal(b")")))))
    tokens = all_strings(b"abc:,()", 2)

    def walk(vocabulary, seed):
        matcher, rng, masks = Matcher(vocabulary, value), random.Random(seed), []
        matcher.accept_bytes(b"(a:(")
        while len(masks) < 40 and (mask := allowed(matcher)):
            masks.append((mask, matcher.completion()))
            Matcher.fill_masks([matcher, matcher.fork()], np.stack([vocabulary.new_mask()] * 2))
            matcher.accept(rng.choice(sorted(mask)))
        return masks

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(partial(walk, Vocabulary(tokens)), range(8)))
    assert together == [walk(Vocabulary(tokens), seed) for seed in range(8)]


def test_threads_write_known_masks_while_the_cache_is_dropped():
    tokens, grammar = all_strings(b"abc", 4), pattern("([ab]{1,9}c){1,50}")

    def walk(start, seed):
        matcher, rng, found = start.fork(), random.Random(seed), []
        masks = np.stack([start.vocabulary.new_mask()] * 16)
        for _ in range(40):
            Matcher.fill_masks([matcher, start] * 8, masks)
            found.append(masks.tobytes())
            matcher.accept(rng.choice(sorted(allowed(matcher))))
        return found

    with ThreadPoolExecutor(4) as threads:
        together = list(
            threads.map(partial(walk, Matcher(Vocabulary(tokens, cache_bytes=0), grammar)), range(4))
        )
    assert together == [walk(Matcher(Vocabulary(tokens), grammar), seed) for seed in range(4)]


def test_threads_share_a_vocabulary():
    tokens = all_strings(b"abc", 4)
    sources = [f"(a|bc?){{2,{count}}}c" for count in range(3, 40)]

    def masks(vocabulary):
        found = []
        for source in sources:
            matcher = Matcher(vocabulary, Repeat(pattern(source), 1))
            for _ in range(5):
                found.append(allowed(matcher))
                matcher.accept(max(found[-1]))
        return found

    shared, results = Vocabulary(tokens, cache_bytes=200_000), []
    threads = [threading.Thread(target=lambda: results.append(masks(shared))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [masks(Vocabulary(tokens))] * 8


def test_the_process_can_exit_while_a_daemon_thread_fills_masks():
    program = """
import threading
from constrain import Matcher, Vocabulary, regex

vocabulary = Vocabulary([b"a"])
matcher, mask, started = Matcher(vocabulary, regex("a+")), vocabulary.new_mask(), threading.Event()

def fill():
    started.set()
    while True:
        matcher.fill_mask(mask)

threading.Thread(target=fill, daemon=True).start()
started.wait()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (ended.returncode, ended.stderr) == (0, b"")
