"""Echo and notebook HTML."""

import pytest

from constrain import gen, select, silent
from constrain.dsl.lm import display
from tests.dsl.helpers import Page, says, scripted


@pytest.fixture(autouse=True)
def _fresh_console():
    display._console.cache_clear()
    yield
    display._console.cache_clear()


def test_echo_writes_each_addition_once(capsys):
    lm = says("Q: 🦉 [b]x[/b]STOP", echo=True)
    out = lm + "Q: " + gen(stop="STOP")
    with silent():
        out += "hidden"
    lm.echo = False
    lm + "quiet"
    assert capsys.readouterr().out == "Q: 🦉 [b]x[/b]"


def test_echo_tells_the_sources_apart_and_passes_no_control_code(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    says("\x1b[2J1", echo=True) + "\x1b[2J" + (select(["1", "2"]) + "!")
    assert capsys.readouterr().out == "\x1b[2m\\x1b[2J\x1b[0m\x1b[1;32m1\x1b[0m\x1b[36m!\x1b[0m"


def test_html_is_escaped_and_shows_probabilities():
    lm = scripted({"<i>": {"<script>": 0.25}}, ["<script>"])
    out = lm + "<i>" + (select(["<script>", "b"]) + "é") + "</i>"
    page = Page(out._repr_html_())
    assert (page.tags, page.text) == ({"pre", "span"}, "\n" + str(out))
    assert page.titles[0] == "generated, probability 0.25"
    assert [title.partition(",")[0] for title in page.titles] == ["generated", "forced"]
