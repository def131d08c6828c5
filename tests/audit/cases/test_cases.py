"""Case files as people save them, and the built-in suites."""

import json
import random

import pytest

from bench.fuzz_cases import READERS
from constrain import select
from constrain.audit import Case, read_cases, suite
from constrain.errors import CaseError, ConstrainWarning, UsageError
from constrain.matching import text_matcher

ROWS = [
    {"id": "pet", "prompt": "Café, or\npet:", "select": [" cat", " dog"], "expected": " cat"},
    {"id": "007", "prompt": "Agent:", "regex": " [0-9]{3}", "expected": " 007"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,select,regex,expected\npet,"Café, or\npet:", cat| dog,, cat\n007,Agent:,, [0-9]{3}, 007\n'


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_cases(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl", "\ufeff\r\n" + LINES.replace("}\n", "}\r\n\r\n")),
        ("a.txt", LINES.encode("utf-16")),
        ("a.jsonl", LINES.replace('"prompt"', '"Prompt"').replace('"select"', '"options"')),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"cases": ROWS}, indent=2)),
        ("a.jsonl", f"```json\n{LINES}```\n"),
        ("a.csv", CSV),
        pytest.param(
            "a.csv", CSV.encode("cp1252"), marks=pytest.mark.filterwarnings("ignore:.*Windows-1252")
        ),
        ("a.csv", CSV.replace(" cat| dog,,", "\"[' cat', ' dog']\",NaN,").replace(":,,", ":,NaN,")),
        ("a.csv", CSV.replace("007,Agent", "\ufeff" + CSV.split("\n")[0] + "\n007,Agent")),
        ("a.jsonl", LINES.replace('"prompt"', '"lark": NaN, "prompt"')),
        ("a.jsonl", "".join("\ufeff" + line + "\n" for line in LINES.splitlines())),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "My cases,,,,\n\n" + CSV.replace("id,prompt", "ID,Prompt ") + ",,,,\n\n"),
        ("a.csv", "sep=;\n" + CSV.replace(",", ";").replace("é;", "é,")),
        ("a.tsv", CSV.replace(",", "\t").replace("é\t", "é,").encode("utf-16")),
        ("a.csv", CSV.replace(" cat| dog", '"["" cat"", "" dog""]"')),
        ("a.csv", CSV.replace("select", "Option 1,Option 2").replace("|", ",").replace("Agent:", "Agent:,")),
    ],
)
def test_every_spelling_gives_the_same_cases(tmp_path, name, content):
    assert read(tmp_path, name, content) == [Case(**row) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"prompt": "x", "select": [\n', r"line 4.*not JSON.*starts on line 3"),
        ("a.jsonl", LINES + '\n{"prompt": "x"}', "line 4: a case needs exactly one of"),
        ("a.jsonl", '{"prompt": "x", "select": ["a"], "regex": "a"}', "has select and regex"),
        ("a.jsonl", '{"select": ["a"]}', "line 1: a case needs either a prompt or messages"),
        ("a.jsonl", '{"prompt": "x", "select": []}', "line 1: select has no options"),
        ("a.jsonl", '{"prompt": "x", "select": "a|b"}', "line 1: select: input should be a valid list"),
        ("a.jsonl", '{"prompt": "x", "regex": "(a"}', "line 1: regex: "),
        ("a.jsonl", '{"prompt": "x", "lark": "start: nothing"}', "line 1: lark: "),
        ("a.jsonl", '{"prompt": "x", "schema": {"type": "text"}}', "line 1: schema: "),
        ("a.jsonl", '{"prompt": "x", "select": ["a"], "expected": "b"}', "not one of the options"),
        ("a.jsonl", '{"prompt": "x", "select": ["a"], "expect": "a"}', "did you mean 'expected'"),
        (
            "a.jsonl",
            '{"prompt": "x", "prompt": "y", "select": ["a"]}',
            "line 1: the key 'prompt' is given twice",
        ),
        ("a.jsonl", '{"prompt": "\\ud800", "select": ["a"]}', "line 1: .*(surrogate|string)"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user"}], "select": ["a"]}',
            "messages: message 0: it needs a role and a content",
        ),
        ("a.jsonl", LINES + LINES, "line 3: the id 'pet' is already used at line 1"),
        ("a.jsonl", '{"prompt": "x", "regex": "[0-9]+", "expected": "abc"}', "does not satisfy the regex"),
        ("a.jsonl", "\n", "there are no cases"),
        ("a.json", json.dumps(ROWS)[:-1], "must end with"),
        ("a.json", "[\n1]", "line 2: a case must be an object"),
        ("a.csv", CSV + "x,Pet:,cat| dog\n", "line 5: cannot tell whether the spaces"),
        ("a.csv", CSV + "x,Pet:,cat | dog\n", "line 5: cannot tell whether the spaces"),
        ("a.csv", CSV + 'x,Pet:,"cat, dog"\n', "line 5: cannot tell the options"),
        ("a.csv", "prompt,select\nYes, or no?,yes|no\n", "line 2: a cell lies outside"),
        ("a.csv", "prompt, select\nPet:,  cat| dog\n", "line 2: cannot tell whether the spaces"),
        ("a.csv", 'prompt,select\n"open,a|b\nnext,a|b\n', "line 2: a quotation mark"),
        ("a.csv", "prompt,Prompt,select\n", "line 1: the column 'prompt' is given twice"),
        ("a.csv", "question,choices\nPet:,a|b\n", "no header names a prompt"),
        ("a.csv", "prompt, option 1, option 2\nPet:,  cat,  dog\n", "line 2: cannot tell whether the spaces"),
        ("a.csv", CSV + "\0", "not text"),
        ("a.csv", CSV.encode("utf-16") + b"x", "not text"),
        ("a.csv", "prompt,select\nPet:,['a' 'b']\n", "line 2: the options .* are not valid"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(CaseError, match=message) as raised:
        read(tmp_path, name, content)
    assert name in str(raised.value)


def test_values_become_text_and_other_columns_are_named(tmp_path):
    rows = [
        {"id": 1, "prompt": "N:", "select": [1, 2.5, True], "expected": 1, "author": "me"},
        {"messages": [{"role": "user", "content": "Hi"}], "schema": {"type": "object"}, "expected": {"a": 1}},
    ]
    with pytest.warns(ConstrainWarning, match="not used: author"):
        first, second = read(tmp_path, "a.json", json.dumps(rows))
    assert (first.id, first.select, first.expected) == ("1", ["1", "2.5", "true"], "1")
    assert (second.id, second.expected) == ("case-002", '{"a": 1}')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"id": 2.50, "prompt": "V:", "select": [1.10, 1.1, 1e3], "expected": 1.10}'),
        ("a.csv", 'id,prompt,select,expected\n2.50,V:,"[1.10, 1.1, 1e3]",1.10\n'),
    ],
)
def test_numbers_keep_their_spelling(tmp_path, name, content):
    wanted = Case(id="2.50", prompt="V:", select=["1.10", "1.1", "1e3"], expected="1.10")
    assert read(tmp_path, name, content) == [wanted]


@pytest.mark.parametrize(
    ("kind", "expected"), [("string", "2024-01-01"), ("string", "12"), ("integer", '"x"')]
)
def test_an_expected_answer_that_the_schema_rules_out_is_named(tmp_path, kind, expected):
    with pytest.warns(ConstrainWarning, match="line 1: expected .* fits the schema"):
        read(tmp_path, "a.jsonl", json.dumps({"prompt": "x", "schema": {"type": kind}, "expected": expected}))


def test_what_counts_as_right():
    pet = Case(prompt="x", select=[" cat\n", " cats\n"], expected="cat")
    assert (pet.is_right(" cat\n"), pet.is_right(" cats\n")) == (True, False)
    assert (pet.opens_right(" cat, I think"), pet.opens_right(" cats")) == (True, False)
    assert not Case(prompt="x", select=["cat", " cat"], expected="cat").is_right(" cat")
    value = Case(prompt="x", schema=True, expected='{"a":1,"b":[2.0]}')
    assert value.is_right('{"b": [2], "a": 1}')
    assert not value.is_right('{"a": true, "b": [2]}')
    assert Case(prompt="x", select=["a"]).is_right("a") is None


@pytest.mark.parametrize("name", ["recall", "classification", "extraction"])
def test_suites_are_seeded_and_their_answers_are_valid(name):
    cases = suite(name, 30)
    assert cases[:5] == suite(name, 5) != suite(name, 5, seed=1)
    for case in cases:
        matcher = text_matcher(case.grammar())
        assert matcher.accept_bytes(case.expected.encode())
        assert matcher.can_end


def test_recall_asks_for_one_of_fifty_codes():
    for case in suite("recall", 10):
        asked = case.prompt.splitlines()[-1]
        assert len(set(case.select)) == 50
        assert asked + case.expected in case.prompt
    with pytest.raises(UsageError, match="entries must be from 2"):
        suite("recall", entries=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("reader", "count"), [("cases", 200), ("reports", 60)])
def test_damaged_files_are_read_faithfully_or_refused(tmp_path, monkeypatch, reader, count):
    monkeypatch.setattr("constrain.audit.report.page.plots", lambda overview: [])
    outcomes = {READERS[reader](tmp_path, random.Random(seed)) for seed in range(count)}
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        (
            "a.tsv",
            'prompt\tselect\n"Hi," I said:\ta|b\n"Open:\ta|b\n5 ft 2"\ta|b\n',
            ['"Hi," I said:', '"Open:', '5 ft 2"'],
        ),
        ("a.md", "| prompt | select |\n|---|:-:|\n| Pet: | a\\|b |\n", ["Pet:"]),
        ("a.md", "prompt|option 1|option 2\n---|---|---\nPet:|a|b\n", ["Pet:"]),
    ],
)
def test_tables_that_are_not_quite_csv(tmp_path, name, content, prompts):
    assert [(case.prompt, case.select) for case in read(tmp_path, name, content)] == [
        (each, ["a", "b"]) for each in prompts
    ]


def test_a_grammar_in_a_prompt_is_refused():
    with pytest.raises(CaseError, match="a grammar stands in its text"):
        Case(prompt=f"Pet: {select(['a', 'b'])}", regex="x")
