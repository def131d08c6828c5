"""The regex reader against `re`, and the ECMAScript reader against that language's rules."""

import json
import random
import re
import shutil
import subprocess

import pytest

from constrain import GrammarError, LimitError, UsageError, limits
from constrain.grammar import automata, nodes
from constrain.grammar.regex import read_ecmascript, read_regex
from tests.grammar.oracle import all_texts, random_regex, tree_matches

ATOMS = ["a", "b", "a", "b", ".", "[^a]", "\n", "^", "$", r"\b", r"\B"]
TEXTS = [*all_texts("ab\n", 3), "abab", "aaba", "ba\nb"]
ODD_CHARACTERS = (
    "aAbkKsSzZ09_-]^\\ \t\n\r\x00\x08\x1c\x85\xa0éÉßẞſKİıǅςσΣ٣²\u0345\u2028\ufeff中🦉𐐀𐐨\U0010ffff"
)


def matches(node, text):
    return automata.matches(node, text.encode())


@pytest.mark.parametrize("seed", range(10))
def test_random_patterns_mean_what_they_do_in_re(seed):
    rng = random.Random(seed)
    for _ in range(25):
        pattern = random_regex(rng, [*ATOMS, r"\Z"], rng.choice([2, 3, 4]))
        flags = re.ASCII | rng.choice([0, re.MULTILINE, re.DOTALL])
        node, oracle = read_regex(pattern, flags=flags), re.compile(pattern, flags)
        for text in TEXTS:
            assert tree_matches(node, text) == bool(oracle.fullmatch(text)), (pattern, flags, text)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_random_patterns_are_searched_as_in_node():
    rng = random.Random(0)
    patterns = [random_regex(rng, ATOMS, rng.choice([2, 3, 4])) for _ in range(200)]
    patterns += [
        r"\d",
        r"\s",
        r"\S",
        r"\w",
        r"^\W$",
        "^.$",
        r"^\p{Lu}$",
        r"^[^\p{L}\s]$",
        r"\cJ",
        "^[^]$",
        "[]",
    ]
    patterns += [r"\u{1F989}", r"\ud83e\udd89", r"^[\ud801\udc00-\ud83e\udd89]$", r"\p{Script=Greek}", r"\0"]
    texts = [*TEXTS, *ODD_CHARACTERS]
    script = """const [patterns, texts] = JSON.parse(require("fs").readFileSync(0, "utf8"));
        // Starting at code points only: V8 would also try the middle of a surrogate pair.
        const search = (p, t) => new RegExp(`^[^]*(?:${p})`, "u").test(t);
        console.log(JSON.stringify(patterns.map(p => texts.map(t => search(p, t)))));"""
    answer = subprocess.run(
        ["node", "-e", script],
        input=json.dumps([patterns, texts]),
        capture_output=True,
        text=True,
        check=True,
    )
    for pattern, expected in zip(patterns, json.loads(answer.stdout), strict=True):
        assert [matches(read_ecmascript(pattern), text) for text in texts] == expected, pattern


@pytest.mark.parametrize("flags", [0, re.I, re.A, re.I | re.A, re.S])
@pytest.mark.parametrize(
    "pattern",
    [
        r".",
        r"\d",
        r"\D",
        r"\s",
        r"\S",
        r"\w",
        r"\W",
        r"[^\W\d]",
        r"[a-z]",
        r"[^k]",
        r"s",
        r"ß",
        r"İ",
        r"σ",
        r"ǆ",
        r"𐐀",
        r"[]a]",
        r"[^]a]",
        r"[a\-z]",
        r"[a-]",
        r"[-a]",
        r"[\^\\]",
        r"[\b]",
        r"\0",
        r"\101",
        r"[\0-\40]",
        r"\x41",
        r"\u00e9",
        r"\U0001F989",
        r"\N{OWL}",
        r"[\w-]",
        r"[^\x00-\x7f]",
        r"(?i:k)",
        r"(?-i:k)",
        r"(?s:.)",
        r"\ud800",
        r"[\ud7ff-\ue000]",
    ],
)
def test_single_characters_match_as_in_re(pattern, flags):
    node, oracle = read_regex(pattern, flags=flags), re.compile(pattern, flags)
    for char in ODD_CHARACTERS:
        assert matches(node, char) == bool(oracle.fullmatch(char)), char


@pytest.mark.parametrize(
    "pattern",
    [
        "a{",
        "a{,}",
        "a{,2}",
        "a{}",
        "a{1,b}",
        "ab(?#c)*",
        "(?x) a b # c\n +",
        r"(?x)a\ [ ]",
        "(?P<n>a)|",
        "a*+a",
        "a*+b",
        "[ab]{1,2}+b",
        "a?+a",
        "a$\n",
        r"a\.b+",
        "]}",
        "()*",
        "(|a)+b",
        "((?!ab).)*",
        "((?!b)[ab]){2,3}",
    ],
)
def test_syntax_is_that_of_re(pattern):
    for text in [*all_texts("ab", 4), "a{", "a{}", "a{1,b}", "a  ", "a\n", "a.bb", "]}"]:
        assert matches(read_regex(pattern), text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    ("read", "pattern", "good", "bad"),
    [
        (read_regex, r"\p{Lu}\pL\P{Greek}\p{^N}", "Éßa-", "Éßα-"),
        (read_regex, r"[[:alpha:][:digit:]]+[[:^space:]]", "a1!", "é1!"),
        (read_regex, r"[a-z&&[^aeiou]][\w--\d]", "xé", "aé"),
        (read_regex, r"[a-z--[b-y]]+", "az", "ab"),
        (read_regex, r"\x{1F989}\u{e9}(?<name>a)\z", "🦉éa", "🦉ea"),
        (read_regex, r"a(?i)b(?-u:\w)", "aBc", "aBé"),
        (read_regex, r".\b{start}.+\b{end}", " ab", "a b"),
        (read_regex, r"\w+(?<!ab|c)", "ba", "aab"),
        (read_ecmascript, r"^[\w-.]+\@\_\y$", "a-.@_y", "a,@_y"),
        (read_ecmascript, r"^{a}]a{,2}$", "{a}]aa", "{a}]aaa"),
        (read_ecmascript, r"\Aa\z", "a", "AaZ"),
        (read_ecmascript, r"(?i)^abc$", "aBc", "abc\n"),
        (read_ecmascript, r"^[[:a]]$", ":]", "a"),
        (read_ecmascript, r"^a|b$", "xb", "ba"),
    ],
)
def test_spellings_that_re_lacks(read, pattern, good, bad):
    assert matches(read(pattern), good)
    assert not matches(read(pattern), bad)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?=.*[A-Z])(?=.*\d)\w{8,5000}$", "A" * 4999 + "1", "A" * 5000 + "1"),
        (r"^(?=.{1,253}$)((?!-)[a-z-]{1,63}(?<!-)\.)+[a-z]{2,6}$", "a-b.com", "a-.com"),
        (r"^((25[0-5]|(2[0-4]|1\d|[1-9]|)\d)(\.(?!$)|$)){4}$", "1.2.30.255", "1.2.3.4."),
        (r"^[a-z](?:[a-z]|-(?!-)){0,254}(?<!-)$", "a-" * 127 + "a", "a-" * 127 + "aa"),
        (r"^(?:\b\w+\b\s*){1,100}$", "ab " * 100, "ab " * 101),
        (r"^<a>(?:(?!</a>).){0,100}</a>$", "<a></a</a>", "<a></a></a>"),
    ],
    ids=["password", "host", "address", "slug", "words", "tag"],
)
def test_lookarounds_among_large_counts(pattern, good, bad):
    assert matches(read_ecmascript(pattern), good)
    assert not matches(read_ecmascript(pattern), bad)


def test_trees_are_simple_and_shared():
    anchored = read_ecmascript("^[a-z]{2,8}$")
    assert (type(anchored), anchored.body.ranges, anchored.low, anchored.high) == (
        nodes.Repeat,
        ((97, 122),),
        2,
        8,
    )
    first, _, last = read_ecmascript("ab").parts
    assert first is last is nodes.ANY_TEXT
    assert read_regex(r"\w+").body is read_regex(r"\w*").body


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a)\1", "column 4: backreferences"),
        (r"(?P<n>a)(?P=n)", "column 9: backreferences"),
        (r"(?<n>a)\k<n>", "column 8: backreferences"),
        ("(a)(?(1)b)", "column 4: conditional"),
        ("(?>a)", "column 1: atomic"),
        ("(ab)++", "column 5: a possessive"),
        ("ab(c", "column 3: this ( is never closed"),
        ("ab)", "column 3: this ) closes nothing"),
        ("a[bc", "column 2: this [ is never closed"),
        ("[z-a]", "column 2: this range runs backwards"),
        (r"[\d-z]", "column 2: a range needs"),
        ("a**", "column 3: nothing to repeat"),
        ("a{3,2}", "column 2: the counts run backwards"),
        ("a{" + "9" * 5000 + "}", "column 2: a count cannot exceed"),
        ("a\\", "column 2: the pattern ends in a backslash"),
        (r"\q", r"column 1: unknown escape \q"),
        (r"\x4", r"column 1: incomplete escape \x"),
        (r"\U00110000", "column 1: this code point is past"),
        (r"a\p{Nope}", "column 2: unknown Unicode property 'Nope'"),
        ("(?x)a\n (?z)", "line 2, column 2: unknown kind of group"),
        ("a" * 10_000 + "(", "column 10001"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named_and_placed(pattern, message):
    with pytest.raises(GrammarError, match=re.escape(message)) as raised:
        read_regex(pattern)
    assert len(str(raised.value)) < 160


def test_wrong_arguments():
    with pytest.raises(UsageError, match="not bytes"):
        read_regex(b"a")
    with pytest.raises(UsageError, match="flags"):
        read_regex("a", flags=re.LOCALE)


def test_an_automaton_that_explodes_names_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "search_states", 20_000)
    with pytest.raises(LimitError, match=r"limits\.search_states"):
        read_regex("(a(?=.{30}b)|b)*")
