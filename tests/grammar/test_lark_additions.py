"""Lazy rules beside free text, tokens by id, parametric and nested grammars, and indentation."""

import ast
import itertools
import random
import re
import sysconfig
from pathlib import Path

import lark
import pytest

import constrain as c
from constrain import models
from constrain.errors import GrammarError, LimitError, VocabularyError
from constrain.matching import text_matcher
from tests.matching.oracle import allowed

CALL = 'call: open /[0-9]+/ "!"\nANY: /(.|\\n)*/\n'
TOOL_GRAMMARS = [
    'start: call* rest\nrest: ANY\nopen[lazy]: ANY "<n"\n' + CALL,
    'start: call* rest\nrest[capture]: ANY\nopen[suffix="<n"]: ANY\n' + CALL,
    'start: (ANY | call)*\nopen[lazy]: ANY "<n"\n' + CALL,
    'start: "" tail\ntail: call tail | ANY\nopen[lazy]: ANY "<n"\n' + CALL,
]


def texts(alphabet, longest):
    return [
        "".join(each) for length in range(longest + 1) for each in itertools.product(alphabet, repeat=length)
    ]


@pytest.mark.parametrize("source", TOOL_GRAMMARS)
def test_after_a_lazy_trigger_the_call_is_enforced(source):
    grammar = c.lark(source)
    for text in texts("<n1!", 6):
        assert bool(grammar.match(text)) == (not re.search("<n(?![0-9]+!)", text)), text


@pytest.mark.parametrize(
    "source", [*TOOL_GRAMMARS, 'start: "1!" call | /1./ ANY\nopen[lazy]: ANY "<n"\n' + CALL]
)
def test_masks_beside_a_lazy_rule_are_those_of_stepping(source):
    vocabulary, rng = c.Vocabulary([text.encode() for text in texts("<n1!", 5)]), random.Random(0)
    matcher = c.Matcher(vocabulary, c.lark(source))
    for _ in range(8):
        mask = allowed(matcher)
        assert mask == set(filter(matcher.allows, range(len(vocabulary))))
        matcher.accept(rng.choice(sorted(mask)))


def test_a_model_cannot_leave_a_call_that_it_has_opened():
    lm = models.Mock("<s>hi <n?") + c.lark(TOOL_GRAMMARS[1], name="all", max_tokens=12)
    assert re.match("hi <n[0-9]+!", lm["all"])


def test_text_that_is_no_rival_of_a_lazy_rule_may_hold_its_ending():
    grammar = c.lark('start: open ANY "."\nopen[lazy]: ANY "<n"\nANY: /.*/')
    assert grammar.match("a<n b<n.")


@pytest.mark.parametrize(
    "source",
    [
        'start: r\nr[suffix="x", suffix="y"]: /[a-z]*/',
        '%llguidance {"allow_initial_skip": "false"}\nstart: "a"',
        'start: %json {"x-guidance": {"whitespace": false}}',
        'start: %json {"x-guidance": {"whitespace_flexible": "no"}}',
        "start: <[5-3]>",
        "start: <[^3]>",
        'start: p\np::_ : "a"',
        'start: p::0x1\np: "a"',
        'start: p::set_bit(64)\np::_ : "a"',
        'start: p::0\np::_ : "a" %if eq([3:3], 1)',
        'start: p::0\np::_ : "a" %if true "b"',
        'start: %lark { start: "a"',
    ],
)
def test_a_mistake_is_refused_with_its_place(source):
    with pytest.raises(GrammarError, match=r"line \d, column \d"):
        c.lark(source)


def test_the_options_of_a_json_are_kept():
    options = '{"whitespace_flexible": false, "item_separator": ", "}'
    grammar = c.lark(f'start: %json {{"type": "array", "x-guidance": {options}}}')
    assert [bool(grammar.match(text)) for text in ("[1, 2]", "[1,2]", "[1 ,  2]")] == [True, False, False]


def test_the_dialect_has_the_word_and_space_classes_of_llguidance():
    for text, pattern, in_dialect in [
        ("हिंदी", r"\w+", True),
        ("e\u0301", r"\w+", True),
        ("\x1c", r"\s", False),
    ]:
        assert bool(c.lark(f"%llguidance {{}}\nstart: /{pattern}/").match(text)) == in_dialect
        assert (
            bool(c.lark(f"start: /{pattern}/").match(text)) == bool(re.fullmatch(pattern, text)) != in_dialect
        )


@pytest.mark.parametrize(
    "read", [lambda body: c.lark(f"start: {body}"), lambda body: c.gbnf(f"root ::= {body}")]
)
def test_tokens_by_id_and_by_spelling(read):
    vocabulary = c.Vocabulary([b"<eos>", b"<a>", b"<b>", b"x", b"y", b"</t>"], [0], [1, 2])

    def after(body, *tokens):
        matcher = c.Matcher(vocabulary, read(body))
        assert all(map(matcher.accept, tokens))
        return allowed(matcher)

    assert after("<[1]>") == {1}
    assert after("<[2-3,5]>") == {2, 3, 5}
    assert after("</t> <a>", 5) == {1}
    assert after("<[^2,4]>* <[2]>", 3) == {2, 3, 5}
    assert after("<[*]>+") == {3, 4, 5}
    assert after("!</t>* </t> <b>", 3, 5) == {2}
    with pytest.raises(VocabularyError, match="6 is outside"):
        after("<[6]>")
    with pytest.raises(VocabularyError, match="without a model"):
        read("<[1]>").match("x")


def test_lark_may_name_an_added_token_that_is_not_special():
    lm = models.Mock("<s><think>hm", tokens=["<think>"])
    assert (lm + c.lark('start: <think> "hm"', name="x"))["x"] == "<think>hm"


@pytest.mark.parametrize(
    ("rules", "holds"),
    [
        (
            'p::_ : "" %if is_ones([0:3])\n'
            + "".join(
                f' | "{letter}" p::set_bit({bit}) %if bit_clear({bit})\n' for bit, letter in enumerate("abc")
            ),
            lambda text: sorted(text) == ["a", "b", "c"],
        ),
        (
            'p::_ : "a" p::incr([0:3]) %if lt([0:3], 3) | "b" p::incr([3:5])'
            '\n | "c" p::decr([0:3]) %if not(is_zeros([0:3]))'
            '\n | "" %if and(eq([0:3], 0), or(ge([3:5], 3), bit_count_eq(_, 0)))',
            lambda text: (
                all(0 <= text[:cut].count("a") - text[:cut].count("c") <= 3 for cut in range(9))
                and text.count("a") == text.count("c")
                and text.count("b") not in (1, 2)
            ),
        ),
    ],
)
def test_parametric_rules(rules, holds):
    grammar = c.lark(f"start: p::0x0\n{rules}")
    assert [text for text in texts("abc", 6) if bool(grammar.match(text)) != holds(text)] == []


def test_a_parameter_with_too_many_values_is_refused():
    with pytest.raises(LimitError, match="parametric rules"):
        c.lark('start: p::0\np::_ : "a" p::incr(_) | ""')


def test_a_nested_grammar_has_its_own_rules_and_ignored_text():
    grammar = c.lark(
        'start: item "," %lark {\nstart: item{2}\nitem: "b"\n%ignore "_"\n}\nitem: "a"\n%ignore " "'
    )
    assert [bool(grammar.match(text)) for text in ("a , b_b", "a,b b", "a_,bb", "a,aa")] == [
        True,
        False,
        False,
        False,
    ]


@pytest.fixture(scope="module")
def python():
    return c.lark(
        Path(lark.__file__).parent / "grammars" / "python.lark", start="file_input", whole_words=True
    )


@pytest.mark.parametrize("name", ["bisect", "colorsys", "fnmatch", "graphlib", "sched"])
def test_the_python_grammar_of_lark_takes_files_of_the_standard_library(python, name):
    matcher = text_matcher(python)
    assert matcher.accept_bytes(Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text("utf-8").encode())
    assert matcher.can_end


def test_indentation_is_that_of_python(python):
    rng, verdicts = random.Random(0), set()
    lines = ["if a:", "if a:", "b = (1,\n  2)", "pass", "pass", "else:", "# note", ""]
    for _ in range(1500):
        levels = [0, *(rng.randrange(2) for _ in range(rng.randrange(5)))]
        text = "".join(f"{'    ' * level}{rng.choice(lines)}\n" for level in levels)
        try:
            valid = bool(ast.parse(text))
        except SyntaxError:
            valid = False
        verdicts.add(valid)
        assert bool(python.match(text)) == valid, text
    assert verdicts == {True, False}


def test_an_indented_grammar_has_a_parse_tree_and_any_unit():
    source = (
        "start: tree\ntree: /[a-z]/ _NL [_INDENT tree+ _DEDENT]\n_NL: /(\\n\\t*)+/\n%declare _INDENT _DEDENT"
    )
    text = "a\n\tb\n\t\tc\n\td\n"
    tree = (models.Mock(f"<s>{text}") + c.lark(source, indent="\t", name="x", max_tokens=len(text))).value(
        "x"
    )
    assert [child.children[0] for child in tree.children[0].children[1:]] == ["b", "d"]
    assert not c.lark(source, indent="\t").match("a\n\t\tb\n")
