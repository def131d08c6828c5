"""Every call that worked in a release still works. A release's fixture is never changed."""

import json
from itertools import takewhile
from pathlib import Path

import pytest

from tests.surface import surface

RELEASES = sorted((Path(__file__).parent / "data").glob("surface-*.json"))


def positional(parameters):
    return [text.partition("=")[0] for text in takewhile(lambda text: text[0] != "*", parameters)]


def breaks(old, new):
    """Whether a call that fitted the `old` parameters could fail under the `new`, or mean something else."""
    old_names, new_names = ({text.partition("=")[0] for text in side} for side in (old, new))
    lost = [text for text in old if text not in new and text not in new_names and text != "*"]
    needed = [text for text in new if text not in old_names and "=" not in text and text[0] != "*"]
    return bool(lost or needed) or positional(new)[: len(positional(old))] != positional(old)


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a b=1 * c=2", False),
        ("a=0 b=1 d=3 * c=2 e=4", False),
        ("a b=1 c=2", False),
        ("a b=2 * c=2", True),
        ("a b * c=2", True),
        ("a * b=1 c=2", True),
        ("a d=3 b=1 * c=2", True),
        ("a b=1 * c=2 e", True),
        ("a b=1", True),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks(["a", "b=1", "*", "c=2"], new.split()) == broken


def test_nothing_released_is_gone_or_changed():
    assert RELEASES
    now = surface()
    for release in RELEASES:
        released = json.loads(release.read_text(encoding="utf-8"))
        assert [name for name in released if name not in now] == []
        assert {name: now[name] for name, old in released.items() if breaks(old, now[name])} == {}
