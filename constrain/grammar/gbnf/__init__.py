"""llama.cpp's GBNF grammars, read into the grammar tree or rewritten as Lark."""

import os

from constrain.errors import GrammarError, UsageError
from constrain.grammar.depth import deeply
from constrain.grammar.gbnf.fold import Folder
from constrain.grammar.gbnf.parser import Parser
from constrain.grammar.gbnf.to_lark import Writer
from constrain.grammar.nodes import Node
from constrain.grammar.source import Source, brief, read_source

__all__ = ["gbnf_to_lark", "read_gbnf"]


def read_gbnf(source: str | os.PathLike[str], *, start: str = "root") -> Node:
    """Read a grammar from its text, or from its file if `source` is a path."""
    if not isinstance(start, str):
        raise UsageError(f"start must be the name of one rule, not {type(start).__name__}")
    text = read_source(source)
    return deeply(lambda: _folded(text, start).root, "the grammar")


def gbnf_to_lark(source: str | os.PathLike[str]) -> str:
    """The same grammar in llguidance's dialect of Lark."""
    text = read_source(source)
    return deeply(lambda: Writer(_folded(text, "root")).text(), "the grammar")


def _folded(source: Source, start: str) -> Folder:
    rules = Parser(source).rules()
    if start not in rules:
        raise GrammarError(f"the grammar has no rule named {brief(start)}")
    return Folder(rules[start])
