"""Masks, forced bytes and completions equal those of the brute-force oracle."""

import random

import pytest

from constrain.errors import UnsatisfiableError
from constrain.grammar import nodes
from constrain.matching import Matcher, Vocabulary
from tests.matching import random_grammars
from tests.matching.oracle import TooLarge, all_strings, allowed, ids_in, language, prefixes

LONG_TOKENS = [b"a" * 9, b"a" * 12, b"ab" * 5, b"abcabcabca", b"ac,bc,ac", b"c,c,", b"bbc,bbc", b"bac,bbc,"]
TOKENS = [b"<eos>", b"", b"ab", *all_strings(b"abc,", 3), b"abab", b"aaaa", b"cabc", *LONG_TOKENS]
EOS = 0

WARM = Vocabulary(TOKENS, [EOS])
EVICTED = Vocabulary(TOKENS, [EOS], cache_bytes=0)


def vocabularies():
    return [Vocabulary(TOKENS, [EOS]), WARM, EVICTED]


def expected_mask(text, texts, viable):
    ordinary = {token for token in range(2, len(TOKENS)) if text + TOKENS[token] in viable}
    return ordinary | ({EOS} if text in texts else set())


def expected_forced(text, texts):
    endings = [whole[len(text) :] for whole in texts if whole.startswith(text)]
    first, last = min(endings), max(endings)
    return first[: next((at for at in range(len(first)) if first[at] != last[at]), len(first))]


def check_finite_grammar(grammar, texts, rng, shortest=True):
    if not texts:
        with pytest.raises(UnsatisfiableError):
            Matcher(WARM, grammar)
        return
    viable = prefixes(texts)
    for vocabulary in vocabularies():
        matcher, text = Matcher(vocabulary, grammar), b""
        while True:
            expected = expected_mask(text, texts, viable)
            assert allowed(matcher) == expected, text
            assert {token for token in range(len(TOKENS)) if matcher.allows(token)} == expected
            assert (matcher.can_end, matcher.must_end) == (text in texts, expected == {EOS})
            assert matcher.forced_bytes() == expected_forced(text, texts)
            finished = text + b"".join(matcher.completion())
            assert finished in texts
            if shortest:
                assert len(finished) == min(len(whole) for whole in texts if whole.startswith(text))
            check_mask_after_prefix(matcher, text, viable, rng.choice([b"a", b"ab", b"c,", b"zz"]))
            token = rng.choice(sorted(expected))
            if token == EOS:
                break
            assert matcher.accept(token)
            text += TOKENS[token]


def check_mask_after_prefix(matcher, text, viable, prefix):
    mask = matcher.vocabulary.new_mask()
    matcher.fill_mask_after(prefix, mask)
    longer = [token for token, data in enumerate(TOKENS) if data.startswith(prefix) and data != prefix]
    assert ids_in(mask) == {token for token in longer if text + TOKENS[token][len(prefix) :] in viable}


def finite_cases(build, seed, count):
    rng = random.Random(seed)
    while count:
        grammar = build(rng)
        try:
            texts = language(grammar, longest=200, alphabet=b"abc,")
        except TooLarge:
            continue
        count -= 1
        yield grammar, texts, rng


def bounded(pattern):
    return nodes.Intersection((pattern, nodes.Repeat(nodes.ANY_CHAR, 0, 5)))


@pytest.mark.parametrize("seed", range(4))
def test_patterns(seed):
    rng = random.Random(seed)
    for _ in range(100):
        pattern = random_grammars.pattern(rng, 3, finite=False)
        check_finite_grammar(bounded(pattern), language(pattern, longest=5), rng)


@pytest.mark.parametrize("seed", range(4))
def test_finite_grammars(seed):
    def build(rng):
        return random_grammars.grammar(rng, 3, finite=True)

    for case in finite_cases(build, seed, 60):
        check_finite_grammar(*case)


@pytest.mark.parametrize("seed", range(4))
def test_members(seed):
    def build(rng):
        return nodes.Sequence((random_grammars.members(rng), nodes.Literal(b"cc")))

    for case in finite_cases(build, seed, 100):
        check_finite_grammar(*case, shortest=False)


def test_many_members():
    def build(rng):
        return nodes.Sequence((random_grammars.many_members(rng), nodes.Literal(b"cc")))

    for grammar, texts, rng in finite_cases(build, 0, 5):
        for _ in range(3):
            check_finite_grammar(grammar, texts, rng)


@pytest.mark.parametrize("seed", range(4))
def test_recursive_grammars(seed):
    """An endless language is written out to a length. A mask must hold what that shows to be viable, and
    all else in it must lead to a text of the language."""
    rng, longest = random.Random(seed), 7
    for _ in range(40):
        grammar = random_grammars.recursive_grammar(rng)
        try:
            texts = language(grammar, longest)
        except TooLarge:
            continue
        if not texts:
            continue
        viable = prefixes(texts)
        matcher, text = Matcher(rng.choice(vocabularies()), grammar), b""
        while True:
            mask, known = allowed(matcher), expected_mask(text, texts, viable)
            assert mask == {token for token in range(len(TOKENS)) if matcher.allows(token)}
            assert known <= mask
            assert (EOS in mask) == (text in texts)
            for token in mask - known:
                branch = matcher.fork()
                assert branch.accept(token)
                ending = b"".join(branch.completion())
                assert len(text + TOKENS[token] + ending) > longest
                assert branch.accept_bytes(ending)
                assert branch.can_end
            token = rng.choice(sorted(known))
            if token == EOS:
                break
            matcher.accept(token)
            text += TOKENS[token]


def test_open_ended_keys_never_repeat():
    key = nodes.Sequence((nodes.Repeat(nodes.Chars(((ord("a"), ord("b")),))), nodes.Literal(b"c")))
    named = (nodes.NamedMember(b"ac", nodes.NOTHING), nodes.NamedMember(b"bc", nodes.EMPTY))
    others = (nodes.OtherMember(key, nodes.EMPTY),)
    grammar = nodes.Members(named, others, nodes.EMPTY, nodes.Literal(b","), ordered=False)

    def is_viable(text):
        *done, last = text.split(b",")
        done += [last] if last.endswith(b"c") else []
        shaped = all(key.endswith(b"c") and key.count(b"c") == 1 for key in done) and b"c" not in last[:-1]
        return shaped and len(set(done)) == len(done) and b"ac" not in done

    rng = random.Random(0)
    for vocabulary in vocabularies() * 10:
        matcher, text = Matcher(vocabulary, grammar), b""
        for _ in range(15):
            expected = {token for token in range(2, len(TOKENS)) if is_viable(text + TOKENS[token])}
            assert allowed(matcher) - {EOS} == expected, text
            token = rng.choice([token for token in sorted(expected) if len(TOKENS[token]) < 4])
            assert matcher.accept(token)
            text += TOKENS[token]


def test_rollback_and_fork_equal_a_fresh_replay():
    rng = random.Random(0)
    for grammar, texts, _ in finite_cases(lambda rng: random_grammars.grammar(rng, 3, finite=True), 9, 30):
        if not texts:
            continue
        viable = prefixes(texts)
        matcher, taken = Matcher(WARM, grammar), []
        for _ in range(20):
            text = b"".join(TOKENS[token] for token in taken)
            options = sorted(expected_mask(text, texts, viable) - {EOS})
            before = matcher.fork()
            if options and rng.random() < 0.7:
                taken.append(rng.choice(options))
                assert matcher.accept(taken[-1])
            else:
                count = rng.randint(0, len(taken))
                matcher.rollback(count)
                del taken[len(taken) - count :]
            assert allowed(before) == expected_mask(text, texts, viable)
            assert matcher.text == b"".join(TOKENS[token] for token in taken)
            assert allowed(matcher) == expected_mask(matcher.text, texts, viable)
