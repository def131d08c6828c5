"""Lengths, patterns and formats. Formats are checked against Python's own parsers."""

import datetime
import ipaddress
import itertools
import json
import random
import re
import uuid
from urllib.parse import urlsplit

import pytest

from bench.schema_walks import walk
from constrain.schema import compile_schema
from tests.schema.support import BYTES, acceptor, check, dumps


@pytest.mark.parametrize(
    "pattern", ["^[ab]+$", "^a[ab]{1,3}b$", "ab", "^(ab)*$", "^a*b*$", '^a"?', "^(a|bbb)$"]
)
@pytest.mark.parametrize(("low", "high"), [(0, 2), (1, 9), (3, 4), (4, 4)])
def test_a_pattern_and_lengths_hold_together(pattern, low, high):
    accepts = acceptor({"type": "string", "pattern": pattern, "minLength": low, "maxLength": high})
    for length in range(6):
        for text in map("".join, itertools.product('ab"', repeat=length)):
            assert accepts(dumps(text)) == (low <= length <= high and bool(re.search(pattern, text))), text


def test_a_pattern_sees_the_decoded_text():
    check({"pattern": r"^\\n$"}, [r'"\\n"'], [r'"\n"'])
    check({"pattern": '^[^"]+$'}, ['"a"', r'"\u0001"'], [r'"\""', r'"\u0022"', '"\x01"'])


def test_half_a_surrogate_pair_is_never_written():
    check(
        {"type": "string"}, [r'"\ud83e\udd89"', r'"\uD7FF\/"'], [r'"\ud83e"', r'"\udd89"', r'"\ud83e\u0041"']
    )


def test_long_strings_in_long_arrays_keep_both_bounds():
    schema = {"type": "array", "maxItems": 400, "items": {"type": "string", "maxLength": 5000}}
    check(schema, [dumps(["é" * 5000]), dumps([""] * 400)], [dumps(["é" * 5001]), dumps([""] * 401)])
    check({"maxLength": 100_000}, [dumps("a" * 100_000)], [dumps("a" * 100_001)])


def parses(parser, text):
    try:
        parser(text)
    except ValueError:
        return False
    return True


def test_dates_follow_the_calendar():
    accepts = acceptor({"format": "date"})
    for year, month, day in itertools.product(
        [0, 4, 1900, 2000, 2023, 2024, 2100], range(14), [0, *range(28, 33)]
    ):
        text = f"{year:04}-{month:02}-{day:02}"
        assert accepts(dumps(text)) == parses(datetime.date.fromisoformat, text), text


def test_ipv6_agrees_with_ipaddress():
    accepts, rng = acceptor({"format": "ipv6"}), random.Random(0)
    parts = ["0", "ab", "FFFF", "1", "c0", "", "", "12345", "1.2.3.4"]
    texts = [
        ":".join(rng.choices(parts, [4, 4, 4, 4, 4, 3, 2, 0.2, 1], k=rng.randint(2, 9))) for _ in range(4000)
    ]
    valid = [text for text in texts if parses(ipaddress.IPv6Address, text)]
    assert len(valid) > 200
    assert [text for text in texts if accepts(dumps(text))] == valid


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "parser"),
    [
        ("date-time", lambda text: datetime.datetime.fromisoformat(text.upper()).utcoffset().days),
        ("time", lambda text: datetime.time.fromisoformat(text.upper())),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", uuid.UUID),
        ("uri", urlsplit),
        ("regex", re.compile),
    ],
)
def test_python_parses_what_a_format_generates(name, parser):
    grammar, rng = compile_schema({"type": "string", "format": name}), random.Random(0)
    for _ in range(60):
        text = json.loads(walk(BYTES, grammar, rng, 30))
        assert parses(parser, text), text


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("duration", ["P1Y2M", "PT36H", "P2W", "P1DT1S"], ["P", "PT", "P1S", "P1Y2W", "1D"]),
        ("email", ["a.b+c@d-e.org", '"a b"@c', "a@[10.0.0.1]"], ["a", "a..b@c", "a@-b", "a@b.", "é@c"]),
        (
            "hostname",
            ["a-b.c", "a" * 63, "a." * 126 + "a"],
            ["", "-a", "a.xn--b", "a_b", "a" * 64, "a." * 127 + "a"],
        ),
        ("uri", ["https://u@[::1]:80/a%20b?c#d", "urn:a:b"], ["/a", "http://a b", "http://a/%2", "http://é"]),
        ("uri-reference", ["", "../a?b", "#c"], ["a b", "\\a", ":a"]),
        ("iri", ["http://é.fr/ü"], ["é", "http://é fr"]),
        ("uri-template", ["/a/{b,c:3}{?d*}"], ["/{a", "{}"]),
        ("json-pointer", ["", "/a~0/0"], ["a", "/~2"]),
        ("relative-json-pointer", ["0#", "12/a"], ["/a", "01"]),
        ("regex", [r"^(a|[b-d]+){1,3}\.$"], ["(a", "[a", "*", "[z-a]", "a{3,1}"]),
    ],
)
def test_formats(name, valid, invalid):
    check({"format": name}, [*map(dumps, valid), "5"], map(dumps, invalid))


def test_an_unknown_format_is_an_annotation():
    check({"type": "string", "format": "colour"}, ['"?"'], ["5"])


def test_many_patterns_at_once_are_all_enforced():
    words = [f"{letter}{digit}" for letter in "abc" for digit in "123"]
    schema = {"type": "string", "allOf": [{"not": {"not": {"pattern": word}}} for word in words]}
    check(schema, [f'"{"".join(words)}"'], [f'"{"".join(words[1:])}"', f'"{"".join(words[:-1])}"'])
    check(schema | {"not": {"pattern": "[abc]"}}, [], [f'"{"".join(words)}"', '""'])
