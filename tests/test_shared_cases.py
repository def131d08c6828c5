"""Small regexes, option lists and grammars, with texts whose labels were checked against `re` and `lark`."""

import json
from pathlib import Path

import pytest

from constrain import Matcher, Vocabulary, lark, regex, select
from tests.matching.oracle import allowed

VERBS = {"regex": regex, "select": select, "lark": lark}
CASES = json.loads((Path(__file__).parent / "data" / "cases.json").read_text(encoding="utf-8"))
EOS = 256
VOCABULARY = Vocabulary([*(bytes([byte]) for byte in range(256)), b"<eos>"], eos_ids=[EOS])


def passes_every_mask(grammar, text):
    matcher = Matcher(VOCABULARY, grammar)
    return all(token in allowed(matcher) and matcher.accept(token) for token in [*text.encode(), EOS])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["kind"] in VERBS])
def test_masks_and_match_agree_with_the_labels(name):
    case = CASES[name]
    grammar, texts = VERBS[case["kind"]](case["spec"]), case["accept"] + case["reject"]
    assert [text for text in texts if passes_every_mask(grammar, text)] == case["accept"]
    assert [text for text in texts if grammar.match(text) is not None] == case["accept"]
