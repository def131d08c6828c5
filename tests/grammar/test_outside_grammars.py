"""A Lark grammar that a client sent, as to the vLLM processor, has no way to the server's files."""

import sys

import pytest

from constrain import GrammarError, lark
from constrain.dsl.verbs.formats import lark_from_outside


@pytest.fixture(autouse=True)
def server_folder(tmp_path, monkeypatch):
    """Lark looks beside the main script, and in the working folder."""
    (tmp_path / "inner").mkdir()
    for name in ("private.lark", "common.lark", "inner/private.lark"):
        (tmp_path / name).write_text('INT: "hunter2"')
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "server.py"), raising=False)
    monkeypatch.chdir(tmp_path)


def refusal(module):
    with pytest.raises(GrammarError, match="only lark's own grammars") as caught:
        lark_from_outside(f"%import {module}.INT\nstart: INT")
    return str(caught.value)


@pytest.mark.parametrize("prefix", [".", "", ".inner.", "inner."])
def test_a_file_that_exists_is_refused_like_one_that_does_not(prefix):
    assert refusal(f"{prefix}private") == refusal(f"{prefix}absent")


def test_larks_own_grammars_are_imported_and_no_file_stands_in_for_them():
    grammar = lark_from_outside("%import common.INT\n%import lark.RULE\nstart: INT RULE")
    assert grammar.match("12ab")
    assert not grammar.match("hunter2ab")
    assert "line 1" in refusal(".common")


def test_the_programs_own_grammar_still_imports_from_beside_its_script():
    assert lark("%import .private.INT\nstart: INT").forced_prefix() == "hunter2"
