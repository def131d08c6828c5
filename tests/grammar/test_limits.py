"""Deep, huge and damaged input ends in a grammar or in a typed error, never in a crash or a hang."""

import random
import sys

import pytest

from constrain import GrammarError, LimitError, UsageError, gbnf, gbnf_to_lark, lark, limits
from constrain.grammar.regex import read_ecmascript, read_regex
from tests.grammar.fuzzing import READERS, fault_in, mutant
from tests.grammar.walks import accepts

NESTED = {
    "regex": lambda depth: read_regex("(a" * depth + ")?" * depth),
    "lookarounds": lambda depth: read_ecmascript("^" + "(a(?!b)" * (depth - 1) + ")?" * (depth - 1) + "$"),
    "class": lambda depth: read_regex("[a&&" * depth + "[a]" + "]" * depth + "+"),
    "lark rule": lambda depth: lark("start: " + '("a" ' * depth + ")?" * depth + '\n%ignore " "'),
    "lark terminal": lambda depth: lark("start: A\nA: " + '("a" ' * depth + ")?" * depth),
    "gbnf": lambda depth: gbnf("root ::= " + '("a" ' * depth + ")?" * depth),
    "gbnf as lark": lambda depth: lark(gbnf_to_lark("root ::= " + '("a" ' * depth + ")?" * depth)),
}


@pytest.mark.parametrize("reader", NESTED)
def test_nesting_works_up_to_the_limit_and_is_refused_past_it(reader):
    before = sys.getrecursionlimit()
    assert accepts(NESTED[reader](limits.nesting), "aaa")
    with pytest.raises(
        LimitError, match=r"column \d+: past the limit of 1,000; raise constrain\.limits\.nesting"
    ):
        NESTED[reader](limits.nesting + 1)
    assert sys.getrecursionlimit() == before


def test_the_nesting_limit_can_be_raised(monkeypatch):
    monkeypatch.setattr(limits, "nesting", 3000)
    assert accepts(NESTED["gbnf"](3000), "a" * 3000)


def test_long_chains_of_rules_meet_no_limit():
    count = 1500
    rules = [(f"r{number}", f'"a" r{number + 1}') for number in range(count)] + [(f"r{count}", '"b"')]
    assert accepts(lark("\n".join(f"{name}: {body}" for name, body in rules), start="r0"), "a" * count + "b")
    assert accepts(
        gbnf("\n".join(f"{name} ::= {body}" for name, body in rules), start="r0"), "a" * count + "b"
    )


def test_rules_that_double_each_other():
    rules = "".join(f'r{number} ::= r{number + 1} r{number + 1} | "c"\n' for number in range(60))
    assert accepts(gbnf(rules + 'r60 ::= "a"', start="r0"), "ccc")


def test_large_counts_stay_rolled_up():
    grammar = lark('start: WORD~3..1000000 | /[0-9]{1,100000}/\nWORD: /[a-z]+\\b/ | "-"\n%ignore " "')
    assert accepts(grammar, "a b-")
    assert not accepts(grammar, "a bc")


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ('start: t{"a"}\nt{x}: x | t{u{x}}\nu{x}: x', "nesting"),
        (
            'start: t0{"a"}\nu{x}: x\nv{x}: x\nt40{x}: x\n'
            + "".join(f"t{n}{{x}}: t{n + 1}{{u{{x}}}} t{n + 1}{{v{{x}}}}\n" for n in range(40)),
            "search_states",
        ),
        ('start: T0\nT40: "a"\n' + "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(40)), "search_states"),
        ("start: /(a|b)*a(a|b){30}/", "search_states"),
    ],
    ids=["endless template", "doubling templates", "doubling terminals", "exponential terminal"],
)
def test_explosions_name_their_limit(monkeypatch, source, limit):
    monkeypatch.setattr(limits, "search_states", 100_000)
    with pytest.raises(LimitError, match=f"limits.{limit}"):
        lark(source)


@pytest.mark.parametrize("reader", READERS)
def test_damaged_input(reader):
    rng = random.Random(2)
    for _ in range(250):
        text = mutant(reader, rng)
        assert fault_in(reader, text, rng) is None, text


@pytest.mark.parametrize(("reader", "name"), [(lark, "my grammars/sql.lark"), (gbnf, "C:/a.gbnf")])
def test_a_file_name_in_a_string_gets_a_hint(reader, name):
    with pytest.raises(GrammarError, match="for a file, pass Path"):
        reader(name)


@pytest.mark.parametrize("argument", ["start", "base_path"])
def test_a_list_where_lark_itself_takes_one_is_refused(argument):
    with pytest.raises(UsageError, match=argument):
        lark('start: "a"', **{argument: ["start"]})
