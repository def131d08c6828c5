"""Lark's own features: files, imports, lookarounds, ignored text, parse trees and errors."""

import random
import re
from importlib.resources import files

import lark
import pytest

from constrain import (
    ConstrainWarning,
    GrammarError,
    MatchError,
    UnsatisfiableError,
    UsageError,
)
from constrain.grammar.lark import read_lark
from constrain.matching import text_matcher
from tests.grammar.oracle import all_texts, lark_accepts
from tests.grammar.walks import accepts, walk

BUNDLED = files("lark") / "grammars"
COMMON = re.findall(r"^([A-Z]\w*) ?:", (BUNDLED / "common.lark").read_text(), re.MULTILINE)
CALCULATOR = """
?start: sum
?sum: product | sum "+" product -> add
?product: atom | product "*" atom -> multiply
?atom: NUMBER | call | "(" sum ")"
call: NAME "(" [_separated{sum, ","}] ")" [SIGN mark]
mark: "!" | "?" "?"~0..2
_separated{item, separator}: item (separator item)*
SIGN: "+" | "-"
%import common (NUMBER, WS)
%import common.CNAME -> NAME
%ignore WS
"""


def node_of(source, **options):
    return read_lark(source, **options).node


@pytest.mark.parametrize(
    ("source", "alphabet"),
    [
        ('start: /[0-9]+/ "0"', "01"),
        ('start: "a".."b"~2..3 "C"i?', "abcC"),
        ('start: t{t{"a"}}\nt{x}: x | "b" x x', "ab"),
        ('start: each{twice, A}\neach{f, x}: f{x}+\ntwice{x}: x x\nA.2: "a" | "b"', "ab"),
        ('start: a A\na: "a"\nA: "a"\n%extend a: "b"\n%extend A: "c"', "abc"),
        ('%import common (INT, DIGIT)\n%override DIGIT: "a"\nstart: INT', "a1"),
        ("%import common.ESCAPED_STRING\nstart: ESCAPED_STRING", '"\\a'),
        ("%import common.C_COMMENT\nstart: C_COMMENT", "/*"),
        ('start: A\nA: /a|b/ "c"', "abc"),
        (r'start: /\x2e/ "\\" /a b/x', ".\\ab"),
        ('start: "a" "\\n" "a"\n%ignore /\\s+/', "a \n"),
        ('start: "a"~51..53 | "b"~0..2\n%ignore " "', "ab "),
        ('start: start start | "a" |', "ab"),
    ],
)
def test_features_mean_what_they_do_in_lark(source, alphabet):
    parser, node = lark.Lark(source, lexer="dynamic_complete"), node_of(source)
    walked = [walk(node, random.Random(seed), 8, alphabet) for seed in range(5)]
    for text in all_texts(alphabet, {2: 6, 3: 5, 4: 4}[len(alphabet)]) + walked:
        assert accepts(node, text) == lark_accepts(parser, text), text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", COMMON)
def test_all_of_common_loads(name):
    source = f"%import common.{name}\nstart: {name}"
    parser, node, rng = lark.Lark(source, lexer="dynamic_complete"), node_of(source), random.Random(0)
    assert all(lark_accepts(parser, walk(node, rng, 8, '"\\*/.e1')) for _ in range(10))


def test_larks_own_grammar_accepts_every_lark_file():
    node = node_of(BUNDLED / "lark.lark")
    paths = [path for folder in (BUNDLED, files("constrain.grammars")) for path in folder.iterdir()]
    texts = {path: path.read_text() for path in paths if path.name.endswith(".lark")}
    assert len(texts) >= 9
    assert [name for name, text in texts.items() if not accepts(node, text)] == []
    assert not accepts(node, "a: (b\n")


@pytest.mark.parametrize(("file", "start"), [("lark.lark", "start"), ("python.lark", "eval_input")])
def test_walks_through_larks_grammars_parse_in_lark(file, start):
    node, rng = node_of(BUNDLED / file, start=start), random.Random(0)
    parser = lark.Lark(
        (BUNDLED / file).read_text(), start=start, lexer="dynamic_complete", ambiguity="forest"
    )
    for _ in range(6):
        text = walk(node, rng, 20, "ab01 \n#/\"'\\:|()")
        assert lark_accepts(parser, text), text


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        (r'start: (/a\b/ | /\bb/ | " ")+', r"(a\b|\bb| )+"),
        (r'start: (/a(?!bb)/ | "b" | /(?<=b) /)+', r"(a(?!bb)|b|(?<=b) )+"),
        (r'start: (/a(?=.* )/ | "b")~2..5 " "?', r"(a(?=.* )|b){2,5} ?"),
        (r'start: (/^a/ | /b$/ | " "){3,}', r"(^a|b$| ){3,}".replace("^", "").replace("$", "")),
        (r'start: (/^a/ | /b$/ | " ")~1..6', r"(^a|b$| ){1,6}"),
        ('start: /a+(?!b)/ /[ab]/\n%ignore " "', " *a+(?!b) *[ab] *"),
    ],
)
def test_lookarounds_see_the_neighbouring_terminals(source, pattern):
    node = node_of(source)
    for text in all_texts("ab ", 6):
        assert accepts(node, text) == bool(re.fullmatch(pattern, text)), text
    assert all(re.fullmatch(pattern, walk(node, random.Random(seed), 6, "ab ")) for seed in range(20))


def test_a_comment_cannot_begin_where_its_line_could_not_end():
    node = node_of('start: "a" "=" "b" "\\n"\n%ignore /#.*/')
    assert accepts(node, "a=b# note\n")
    assert text_matcher(node).viable_length(b"a# note\n") == 1


def test_a_name_that_excludes_many_keywords():
    keywords = "if else while for return break continue class def import lambda with"
    node = node_of(
        f'start: NAME ("=" NAME)+\nNAME: /(?!({keywords.replace(" ", "|")})\\b)[a-z]+/\n%ignore " "'
    )
    assert accepts(node, "i=iffy = whil= x")
    assert not any(accepts(node, f"a = {keyword}") for keyword in keywords.split())


def test_whole_words_keeps_a_keyword_from_running_into_a_name():
    source = 'start: "SELECT" (NAME | "*") "FROM" NAME\nNAME: /\\w+/\n%ignore " "'
    loose, strict = node_of(source), node_of(source, whole_words=True)
    for text in ["SELECTx FROM t", "SELECT éFROM t", "SELECT x FROMt"]:
        assert accepts(loose, text)
        assert not accepts(strict, text)
    assert accepts(strict, "SELECT*FROM t")
    assert accepts(strict, " SELECT x  FROM t ")
    with pytest.raises(UnsatisfiableError, match="line 1, column 1: no text matches"):
        node_of('start: "a" "b"', whole_words=True)


def test_a_shadowed_alternative_is_pointed_out():
    with pytest.warns(ConstrainWarning, match="line 2, column 1: as in Lark, A never matches 'ab'"):
        assert not accepts(node_of("start: A\nA: /a|ab/"), "ab")
    assert accepts(node_of("%llguidance {}\nstart: A\nA: /a|ab/"), "ab")


@pytest.mark.parametrize("text", ["1", "12 + 345*(6+7)", "f() * gh(1, 2.5)-!", " f(g(1)+?) "])
@pytest.mark.parametrize("header", ["", "%llguidance {}"], ids=["by lark", "from spans"])
def test_parse_trees_are_larks(header, text):
    assert read_lark(header + CALCULATOR).parse(text, text_matcher) == lark.Lark(CALCULATOR).parse(text)


def test_priorities_settle_an_ambiguous_tree():
    grammar = read_lark('start: low | high\nlow: "a"\nhigh.2: "a"')
    assert grammar.parse("a", text_matcher).children[0].data == "high"
    with pytest.raises(MatchError):
        grammar.parse("b", text_matcher)


@pytest.mark.parametrize(
    ("source", "text", "children"),
    [
        ('start: A "0"\nA: /[0-9]+/', "120", ["12"]),
        ("start: A\nA: /\\p{Lu}+/", "ÉA", ["ÉA"]),
        ("start: A B\nA: /a*/\nB: /b/", "b", ["", "b"]),
        ("start: " + "A? " * 40 + '\nA: "a"', "aa", ["a", "a"]),
    ],
    ids=["split", "property", "empty", "options"],
)
def test_trees_that_larks_usual_parser_cannot_make(source, text, children):
    assert read_lark(source).parse(text, text_matcher).children == children


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_and_their_imports_read_however_they_are_saved(tmp_path, encoding, newline):
    (tmp_path / "parts").mkdir()
    for name, text in {
        "main.lark": '%import .parts.pair.pair\nstart: pair \\\n  "é" // note\n  | "x"',
        "parts/pair.lark": '%import .word.WORD\npair: WORD "=" WORD\n',
        "parts/word.lark": "WORD: /[a-z]+/\n",
    }.items():
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert accepts(node_of(tmp_path / "main.lark"), "a=bcé")
    assert accepts(node_of("%import word.WORD\nstart: WORD", base_path=tmp_path / "parts"), "abc")


def test_a_grammar_saved_in_windows_1252_reads_with_a_warning(tmp_path):
    (tmp_path / "main.lark").write_bytes('start: "café" | "5 €"\r\n'.encode("cp1252"))
    with pytest.warns(ConstrainWarning, match="Windows-1252"):
        node = node_of(tmp_path / "main.lark")
    assert accepts(node, "café")
    assert accepts(node, "5 €")


@pytest.mark.parametrize(
    ("imported", "message"),
    [
        (b"\n\nA: /a(/", "other.lark, line 3, column 6: this ( is never closed"),
        (b"\nA: ]", "other.lark, line 2, column 4: unexpected ']'"),
        (b'\nA: "\x81\x00"', "other.lark is not text"),
        (b"%import .other.A", "other.lark imports itself"),
    ],
)
def test_faults_in_an_import_name_its_file(tmp_path, imported, message):
    (tmp_path / "other.lark").write_bytes(imported)
    with pytest.raises(GrammarError, match=re.escape(message)):
        node_of("%import .other.A\nstart: A", base_path=tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no rule named start"),
        ('start: "a"\n  | other', "line 2, column 5: other is not defined"),
        ("start: A\nA: B", "line 2, column 4: Terminal used but not defined: B"),
        ('start: "a"\n%ignore WS', "line 2, column 9: WS is not defined"),
        ('start: ("a"\n', "line 1, column 12: unexpected end of line"),
        ('start "a"', "line 1, column 7: unexpected"),
        ('start: "a"{1,2} )', "line 1, column 17: unexpected ')'"),
        ('start: a\nA: ("a" | {2}"b")', "line 2, column 11: unexpected"),
        ('start: "a"\nstart: "b"', "line 2, column 1: Rule 'start' defined more than once"),
        ('start: A\nA: "a" A', "line 2, column 1: Recursion in terminal 'A'"),
        ('start: A\nA: b\nb: "b"', "Rules aren't allowed inside terminals"),
        (r"start: /(a)\1/", "line 1, column 12: backreferences"),
        ('start: "a" /(?<=aa)b/', "line 1, column 12: a lookbehind can see only one character"),
        ('start: "a"~3..2', "line 1, column 11: the counts run backwards"),
        ('start: "ab".."c"', "line 1, column 8: a range needs two single characters"),
        (r'start: "\x4"', "line 1, column 8: this string has a malformed escape"),
        ('start: t{"a", "b"}\nt{x}: x', "line 2, column 1: t takes 1 template arguments"),
        ("%import nowhere.A\nstart: A", "line 1, column 9: cannot find nowhere.lark"),
        ("%import common.NOPE\nstart: NOPE", "line 1, column 16: NOPE is not defined"),
        (
            "start: _INDENT\n%declare _INDENT",
            "line 1, column 8: _INDENT needs a terminal for line ends",
        ),
        ('start: "a" start', "line 1, column 1: no text matches the rule start"),
        ("start: " + "x" * 5000, "line 1, column 8: xxx"),
    ],
    ids=lambda value: value[:25],
)
def test_faults_are_named_and_placed(source, message):
    with pytest.raises(GrammarError, match=re.escape(message)) as raised:
        node_of(source)
    assert len(str(raised.value)) < 160


def test_wrong_sources(tmp_path):
    with pytest.raises(UsageError, match="not bytes"):
        node_of(b'start: "a"')
    with pytest.raises(GrammarError, match=r"cannot read .*missing\.lark"):
        node_of(tmp_path / "missing.lark")
