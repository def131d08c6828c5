"""GBNF against a brute-force expansion of its rules, and its Lark form against the same."""

import random
import re

import pytest

from constrain import GrammarError, UnsatisfiableError
from constrain.grammar import nodes
from constrain.grammar.build import bottom_up
from constrain.grammar.gbnf import gbnf_to_lark, read_gbnf
from constrain.grammar.lark import read_lark
from constrain.matching import text_matcher
from tests.grammar.oracle import all_texts
from tests.grammar.walks import accepts

LONGEST = 5
LISTS = r"""
# Nested lists of words.
root ::= item
item ::= word | "[" ws ( item ("," ws item)* )?
    "]"
word ::= "'" ( [^'\\\x00-\x1F] | "\\" ["'\\] )* "'" ws |
    [a-z\u00e9-]{1,3}
ws ::= ([ \t\n] ws)?
"""


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def random_expression(rng, names, depth):
    """Its text, and a function from the short texts of each rule to its own."""
    if depth == 0:
        text, texts = rng.choice([('"a"', {"a"}), ('"ab"', {"ab"}), ("[ab]", {"a", "b"}), ('""', {""})])
        name = rng.choice(names)
        return rng.choice([(text, lambda rules: texts), (name, lambda rules: rules[name])])
    (left, first), (right, second) = (random_expression(rng, names, rng.randrange(depth)) for _ in range(2))
    operator, low, high = rng.choice([("*", 0, 6), ("+", 1, 6), ("?", 0, 1), ("{2}", 2, 2), ("{1,2}", 1, 2)])

    def repeated(rules):
        rounds = [{""}]
        for _ in range(high):
            rounds.append(joined(rounds[-1], first(rules)))
        return set().union(*rounds[low:])

    return rng.choice(
        [
            (f"{left} {right}", lambda rules: joined(first(rules), second(rules))),
            (f"({left} | {right})", lambda rules: first(rules) | second(rules)),
            (f"({left}){operator}", repeated),
        ]
    )


@pytest.mark.parametrize("seed", range(80))
def test_random_grammars(seed):
    rng, names = random.Random(seed), ["root", "start", "Start-"]
    rules = {name: random_expression(rng, names[rng.randrange(3) :], 4) for name in names}
    texts = {name: set() for name in names}
    while texts != (grown := {name: expand(texts) for name, (_, expand) in rules.items()}):
        texts = grown
    source = "\n".join(f"{name} ::= {text}" for name, (text, _) in rules.items())
    for read in (read_gbnf, lambda source: read_lark(gbnf_to_lark(source)).node):
        try:
            node = read(source)
            accepted = {text for text in all_texts("ab", LONGEST) if accepts(node, text)}
        except UnsatisfiableError:
            accepted = set()
        assert accepted == texts["root"], source


@pytest.mark.parametrize("read", [read_gbnf, lambda source: read_lark(gbnf_to_lark(source)).node])
@pytest.mark.parametrize("source", [LISTS, "\ufeff" + LISTS.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_grammar_as_people_write_it(read, source):
    node = read(source)
    assert all(accepts(node, text) for text in ["é-a", "[]", "[ 'a\\'🦉' ,\n[b]]"])
    assert not any(accepts(node, text) for text in ["abcd", "[a,]", "'\n'", "'\\a'"])


def test_all_that_is_regular_becomes_a_terminal():
    tree = list(bottom_up(read_gbnf(LISTS)))
    assert {node.name for node in tree if isinstance(node, nodes.Rule)} == {"root", "item"}
    assert not any(isinstance(node, nodes.Chars | nodes.Literal) for node in tree)
    assert isinstance(read_gbnf(LISTS, start="word"), nodes.Terminal)


def test_special_tokens():
    node = read_gbnf("root ::= <think> .* </think>")
    assert {each.listed[0] for each in bottom_up(node) if isinstance(each, nodes.Tokens)} == {
        b"<think>",
        b"</think>",
    }
    assert text_matcher(node).accept_bytes(b"<think>a\n</think>")


def test_llguidance_takes_the_lark_form():
    llguidance = pytest.importorskip("llguidance")
    assert llguidance.LLMatcher.validate_grammar(gbnf_to_lark(LISTS)) == ""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('a ::= "a"', "no rule named root"),
        ("root ::= a\n\na ::= b", "line 3, column 7: b is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2, column 1: root is defined twice"),
        ('root: "a"', "line 1, column 1: unexpected 'root: \"a\"'; a rule is name ::="),
        ('root ::= ("a"\nb ::= "b"', "line 1, column 10: this ( is never closed"),
        ('root ::= "a")', "line 1, column 13: unexpected ')'"),
        ('root ::= "a', 'line 1, column 10: this " is never closed'),
        ("root ::= [a-", "line 1, column 10: this [ is never closed"),
        ("root ::= [z-a]", "line 1, column 11: this range runs backwards"),
        (r"root ::= [\d]", r"line 1, column 11: unknown or incomplete escape \d"),
        (r'root ::= "\UFFFFFFFF"', "line 1, column 11: this code point is past"),
        ("root ::= *", "line 1, column 10: nothing to repeat"),
        ('root ::= "a"{3,2}', "line 1, column 13: the counts run backwards"),
        ('root ::= "a"{x}', "line 1, column 13: expected counts"),
        ("root ::= !</think>", "line 1, column 10: all tokens but some"),
    ],
)
def test_faults_are_named_and_placed(source, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        read_gbnf(source)
