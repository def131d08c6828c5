"""llguidance's additions to Lark, as guidance programs use them."""

import re

import pytest

from constrain import GrammarError, SchemaError, lark, models
from constrain.grammar.lark import read_lark
from constrain.matching import Matcher, Vocabulary
from tests.grammar.oracle import all_texts
from tests.grammar.walks import accepts


@pytest.mark.parametrize(
    ("source", "alphabet", "pattern"),
    [
        ('start: "a"{2} "b"{,1} my-rule{1,}\nmy-rule: MY-C{1,2}\nMY-C: "c"', "abc", "aab?c+"),
        ('%llguidance {"allow_initial_skip": false}\nstart: "a"+\n%ignore " "', "a ", "(a *)+"),
        ('start: /a*/ "" "b"', "ab", "a*b"),
        ('start: A\nA: /[ab]+/ & ~/.*aa.*/ | "c"', "abc", "(?!.*aa)[ab]+|c"),
        ('start: A\nA: /../ & ~"a"+ & /a./', "ab", "a."),
        ('start: A\nA: %regex {"substring_chunks": ["a", "bb", "a"]}', "ab", "a?|a?bba?"),
        ('start: %regex {"substring_words": "aa b"}', "ab ", "aa|(aa)? b?|b?"),
        ('start: %regex {"substring_chars": "aab"}', "ab", "a{0,2}b?"),
        ('start: head "c"*\nhead[lazy]: TEXT "ab"\nTEXT: /.*/', "abc", "((?!ab).)*abc*"),
        ('start: head\nhead[suffix="aba"]: /.*/', "ab", "((?!aba).)*aba"),
        ("start: head\nhead[suffix=END]: /a*/\nEND: /b+|c/", "abc", "a*[bc]"),
        (
            '%llguidance {"ignore_once": true}\nstart: "a" "b"\n%ignore / {1,2}/',
            "ab ",
            " {0,2}a {0,2}b {0,2}",
        ),
        (r"%llguidance {}" + "\n" + r'start: /\x2e/ "\/" /^a$/', "./a", r"\./a"),
        ('start: "#" "//" /&~<a>{1}/ // <b> & %json {', "#", "#//&~<a>"),
    ],
)
def test_languages(source, alphabet, pattern):
    grammar = lark(source)
    for text in [*all_texts(alphabet, 9 - len(alphabet) - (len(alphabet) > 2)), "#//&~<a>"]:
        assert accepts(grammar, text) == bool(re.fullmatch(pattern, text)), text


def test_a_schema_in_a_grammar():
    grammar = lark(
        'start: NAME "(" arguments ")"\n'
        'arguments: %json {\n  "type": "object", "properties": {"n": {"maximum": 5}}, "required": ["n"]\n}\n'
        "NAME: /[a-z]+/\n%ignore /#.*/\n%ignore /[ \\n]/",
        name="call",
    )
    text = 'f( # why\n {"n": 4} )'
    assert (models.Mock(f"<s>{text}") + grammar).value("call").children[1].children == ['{"n": 4}']
    assert not accepts(grammar, 'f({"n": 6})')
    assert not accepts(grammar, 'f(#{"n": 4})')


def test_a_special_token_is_not_its_spelling():
    vocabulary = Vocabulary([b"a", b"<|end|>", b"<|end|>", b"</s>"], eos_ids=[3], special_ids=[2])
    matcher = Matcher(vocabulary, lark('start: "a" <|end|>'))
    assert [matcher.accept(token) for token in (0, 1, 2)] == [True, False, True]


def test_captures_leave_out_ignored_text_and_the_suffix():
    grammar = lark(
        'start: key "=" whole\nkey[capture="k"]: /[a-z]+/\nwhole[capture]: value\n'
        'value[capture, suffix=/[;.]/, stop_capture="end"]: /[0-9]+/\n%ignore " "'
    )
    assert grammar.match("  ab = 12; ").captures == {"k": "ab", "value": "12", "end": ";", "whole": "12;"}
    assert grammar.match("ab = 12 ;") is None


def test_stop_is_left_out():
    grammar = lark('start: word "!"\nword[capture, stop="END", stop_capture="why"]: /.*/')
    result = models.Mock("<s>oakENDx") + grammar
    assert (str(result), result["word"], result["why"]) == ("oak!", "oak", "END")


def test_max_tokens_cuts_a_rule_short():
    result = models.Mock("<s>123456789") + lark('start: digits "!"\ndigits[max_tokens=3]: /[0-9]+/')
    assert str(result) == "123!"


def test_temperature_applies_to_its_rule():
    grammar = lark("start: hot\nhot[temperature=1000]: /[0-9]{12}/")
    texts = {str(models.Mock().with_sampling_params({"seed": seed}) + grammar) for seed in range(3)}
    assert len(texts) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('root ::= "a"', "line 1, column 6: ::= belongs to GBNF"),
        ("start: @other", "line 1, column 8: references to other grammars"),
        ("start: %int_ranges {}", "line 1, column 8: %int_ranges is not supported"),
        ('%llguidance {"allow_invalid_utf8": true}', "line 1, column 1: the option allow_invalid_utf8"),
        ('start: %json {\n  "type" 1}', "line 2, column 10: %json needs JSON"),
        ("start: %json {\n}\n%ignore )", "line 3, column 9: unexpected ')'"),
        ('start: %regex {"other": 1}', "line 1, column 8: %regex takes one of"),
        (
            "start: A\nA: <think>",
            "line 2, column 4: a schema, token, nested grammar or parameter cannot be part",
        ),
        ('start: "a" & "b"', "line 1, column 12: & and ~ belong in terminals"),
        ('start: A\nA: "a" &', "line 2, column 8: & or ~ lacks an operand"),
        ('start: A\nA: ("a" & "a") /.*?b/', "line 2, column 1: &, ~ and %regex cannot"),
        ('start[nope]: "a"', "line 1, column 1: unknown option nope"),
        ('start[max_tokens=-1]: "a"', "line 1, column 1: max_tokens needs a whole number"),
        ('start[stop="a", suffix="b"]: "a"', "stop and suffix exclude each other"),
        (
            'start[lazy]: other\nother: "a"',
            "line 1, column 1: a rule with lazy, stop or suffix can hold only",
        ),
        ('start: A\nA[lazy]: "a"', "line 2, column 1: only the rules"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(source, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        lark(source)


def test_a_bad_schema_is_placed_in_the_grammar():
    with pytest.raises(SchemaError, match=r"line 2, column 4: in this %json, .*minimum"):
        lark('start: a\na: %json {"minimum": "x"}')


@pytest.mark.parametrize("source", ["start: %json {}", 'start[max_tokens=1]: "a"', 'start[stop="b"]: "a"'])
def test_nothing_is_dropped_where_no_one_can_honour_it(source):
    with pytest.raises(GrammarError, match="cannot be used here"):
        read_lark(source)
