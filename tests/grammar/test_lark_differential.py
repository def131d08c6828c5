"""Random grammars against lark's own Earley parser, in both directions."""

import random
import re

import lark
import pytest

from constrain.errors import UnsatisfiableError
from constrain.grammar.build import choice
from constrain.grammar.lark import read_lark
from constrain.grammar.regex.lexeme import read_lexeme
from constrain.grammar.regex.parser import Parser
from constrain.matching import text_matcher
from tests.grammar.oracle import all_texts, lark_accepts, random_regex, tree_matches
from tests.grammar.walks import accepts, walk

pytestmark = pytest.mark.filterwarnings("ignore::constrain.errors.ConstrainWarning")

IGNORED = [
    "",
    '" "',
    "/ +/",
    "/#[^ ]*/",
    '" "\n%ignore /#[^b]*/',
    "/#.*?#/",
    "/( #)+/",
    "/ {1,2}/",
    "/ |  #/",
]


def random_terminal(rng, atoms):
    while True:
        parts = [random_regex(rng, atoms, 2, looks=False) for _ in range(rng.choice([1, 1, 2]))]
        if not any(re.fullmatch(part, "") for part in parts):
            return rng.choice([" ", " | "]).join(f"/{part}/" for part in parts)


def random_expression(rng, depth=2):
    if depth == 0:
        return rng.choice(["A", "B", "A", "B", "item", "start", '"a"', '"b"', '"ab"'])
    first, second = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    operator = rng.choice(["*", "+", "?", "~2", "~1..3"])
    return rng.choice([f"{first} {second}"] * 2 + [f"({first} | {second})", f"({first}){operator}"])


def random_grammar(rng):
    atoms = ["a", "b", "a", "b", "[ab]", "[^a]", " ", "#"]
    ignored = rng.choice(IGNORED)
    return "\n".join(
        [
            f"start: {random_expression(rng)} | {random_expression(rng, 1)} B",
            f"item: {random_expression(rng)} | A A",
            f"A: {random_terminal(rng, atoms)}",
            f"B: {random_terminal(rng, atoms)}",
            f"%ignore {ignored}" if ignored else "",
        ]
    )


@pytest.mark.parametrize("seed", range(25))
def test_the_language_is_that_of_dynamic_complete(seed):
    rng = random.Random(seed)
    while True:
        source = random_grammar(rng)
        try:
            parser = lark.Lark(source, lexer="dynamic_complete", ambiguity="forest")
            node = read_lark(source).node
            text_matcher(node)
            break
        except (lark.GrammarError, UnsatisfiableError):
            continue
    walked = [walk(node, rng, 6, "ab #") for _ in range(10)]
    for text in all_texts("ab #", 3) + rng.sample(all_texts("ab #", 5), 30) + walked:
        assert accepts(node, text) == lark_accepts(parser, text), (source, text)


def lexeme_matches(lexeme, before, text, after):
    def fits(precede, follow):
        if precede and not (holds(precede.ranges, before[-1]) if before else precede.start):
            return False
        state = 0
        for char in after if follow else "":
            state = next(to for to, ranges in follow.dfa.edges(state).items() if holds(ranges, char))
        return follow is None or follow.dfa.labels[state]

    def holds(ranges, char):
        return any(low <= ord(char) <= high for low, high in ranges)

    return any(fits(*neighbours) and tree_matches(body, text) for body, *neighbours in lexeme.variants)


@pytest.mark.parametrize("seed", range(60))
def test_an_ignored_terminal_is_exactly_what_re_matches_among_its_neighbours(seed):
    rng = random.Random(seed)
    atoms = ["a", "b", "a", "b", ".", " ", r"\b", "$"]
    pattern = rng.choice(["", "^", r"\b", "(?<!a)"]) + ".?.?" * (seed % 2) + random_regex(rng, atoms)
    if re.search(r"\(\?<[=!][^)]{2,}", pattern):  # may see two characters back
        pattern = f"..{pattern}"
    check_against_re(pattern, rng)


@pytest.mark.parametrize("seed", range(60))
def test_a_name_between_word_boundaries_is_exactly_what_re_matches(seed):
    rng = random.Random(seed)
    atoms = ["a", "b", "[ab]", r"\w", *rng.choice([[], [], [" "], ["."]])]
    keywords, name = (random_regex(rng, atoms, 2, looks=False) for _ in range(2))
    guards = rng.sample([r"\b", rf"(?!({keywords})\b)", r"(?!ab\b)", "(?!b)"], rng.randrange(3))
    check_against_re(rf"{''.join(guards)}(?:{name})\b", rng)


@pytest.mark.parametrize("seed", range(4))
def test_a_terminal_with_overlapping_alternatives_matches_as_in_re(seed):
    rng = random.Random(seed)
    for _ in range(50):
        parts = [rng.choices(["a", "b", "ab", "a+", "b?", "[ab]{2}", " *"], k=2) for _ in range(3)]
        pattern = "|".join(map("".join, parts))
        lexeme = read_lexeme(choice(Parser(pattern, keep_lazy=True).alternatives()), "the pattern")
        for text in all_texts("ab ", 4):
            found = re.match(pattern, text)
            assert lexeme_matches(lexeme, "", text, "") == bool(found and found[0] == text), (pattern, text)


def check_against_re(pattern, rng):
    (regex,) = Parser(pattern, re.ASCII, keep_lazy=True).alternatives()
    lexeme = read_lexeme(regex, "the pattern", longest=True)
    for before in ["", "a", " ", "ab"]:
        for rest in all_texts("ab ", 2) + rng.sample(all_texts("ab ", 5), 15):
            found = re.compile(pattern, re.ASCII).match(before + rest, len(before))
            ours = [
                rest[:end]
                for end in range(len(rest) + 1)
                if lexeme_matches(lexeme, before, rest[:end], rest[end:])
            ]
            assert ours == ([found[0]] if found else []), (pattern, before, rest)
