"""Lark grammars, and llguidance's dialect of them, read into the grammar tree."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lark import Lark
from lark.exceptions import LarkError, UnexpectedInput

from constrain._arguments import shown
from constrain.errors import UnsatisfiableError, UsageError
from constrain.grammar.budget import Budget
from constrain.grammar.build import choice
from constrain.grammar.depth import deeply
from constrain.grammar.lark import trees
from constrain.grammar.lark.contexts import Contexts
from constrain.grammar.lark.loader import Loader
from constrain.grammar.lark.neighbours import Neighbours
from constrain.grammar.lark.options import ApplyOptions, RuleOptions
from constrain.grammar.lark.rules import CompileSchema, Rules
from constrain.grammar.lark.terminals import Word
from constrain.grammar.lark.weave import Foreign, Weaver
from constrain.grammar.nodes import NOTHING, Node
from constrain.grammar.source import Source, read_source

__all__ = ["LarkGrammar", "RuleOptions", "read_lark"]

_LEXERS = ("dynamic", "dynamic_complete")


class LarkGrammar:
    """A loaded grammar. `node` is its tree."""

    def __init__(
        self,
        loader: Loader,
        start: str,
        whole_words: bool,
        indent: str,
        compile_schema: CompileSchema | None,
        apply_options: ApplyOptions | None,
    ) -> None:
        self._grammar, self._notes = loader.load(), loader.notes
        self._loader = loader
        self._start = start
        self._whole_words = whole_words
        self._indent = indent
        self._callbacks = compile_schema, apply_options
        self.node = self._woven(for_tree=False)
        if self.node is NOTHING:
            raise UnsatisfiableError(str(self._notes.error(f"no text matches the rule {start}", start)))

    def __reduce__(self) -> tuple[object, ...]:
        """It is read again, since lark's parsers do not pickle."""
        return LarkGrammar, (self._loader, self._start, self._whole_words, self._indent, *self._callbacks)

    def _woven(self, for_tree: bool) -> Node:
        rules = Rules(self._grammar, self._notes, *self._callbacks, self._nested, for_tree)
        start = self._start_rule = rules.start(self._start)
        indentation = rules.indentation(start, self._indent)
        self._is_indented = indentation is not None
        budget = Budget("the rules and lookarounds of the grammar")
        contexts = Contexts(rules.words, self._whole_words, budget)
        options = self._notes.grammar_options
        weaver = Weaver(contexts, rules.ignored, bool(options.get("ignore_once")), budget, indentation)
        return weaver.weave(start, initial_gap=bool(options.get("allow_initial_skip", True)))

    def _nested(self, source: Source) -> Foreign:
        inner = LarkGrammar(
            self._loader.nested(source), "start", self._whole_words, self._indent, *self._callbacks
        )
        first = Neighbours(inner._start_rule).first[inner._start_rule]
        texts = [variant.body for word in first if isinstance(word, Word) for variant in word.variants]
        texts += [word.first for word in first if isinstance(word, Foreign) and word.first]
        return Foreign(inner.node, choice(texts))

    def parse(self, text: str, text_matcher: Callable[[Node], trees.Matcher]) -> Any:
        """The `lark.Tree` of a text that matches. `text_matcher` is that of `constrain.matching`.

        Lark's own parser makes it where it can, so that priorities settle ambiguity as they do there.
        """
        return deeply(lambda: self._parse(text, text_matcher), "the parse tree")

    def _parse(self, text: str, text_matcher: Callable[[Node], trees.Matcher]) -> Any:
        for parser in self._lark_parsers:
            # Lark 1.3 raises a RuntimeError on some texts that end in ignored text.
            with suppress(UnexpectedInput, RuntimeError):
                return parser.parse(text)
        return trees.from_spans(text_matcher(self._marked), text.encode(), self._start)

    @cached_property
    def _marked(self) -> Node:
        return self._woven(for_tree=True)

    @cached_property
    def _lark_parsers(self) -> list[Lark]:
        """The first takes the longest match of each terminal, which is what people expect, if that parses."""
        if (
            self._notes.extended
            or self._is_indented
            or self._whole_words
            or trees.too_large_for_lark(self._grammar)
        ):
            return []
        try:
            return [Lark(self._grammar, start=self._start, lexer=lexer) for lexer in _LEXERS]
        except (LarkError, re.error, ValueError):
            return []


def read_lark(
    source: str | os.PathLike[str],
    *,
    start: str = "start",
    base_path: str | os.PathLike[str] | None = None,
    whole_words: bool = False,
    indent: str = "    ",
    compile_schema: CompileSchema | None = None,
    apply_options: ApplyOptions | None = None,
    reads_files: bool = True,
) -> LarkGrammar:
    """Read a grammar from its text, or from its file if `source` is a path.

    `%import` looks in `base_path`, or beside the file; without `reads_files`, only in lark's own grammars.
    With `whole_words`, two terminals cannot meet inside a word. `compile_schema` makes the tree of a `%json`,
    and `apply_options` that of a rule with options for decoding; without them, these are refused.
    """
    if not isinstance(start, str):
        raise UsageError(f"start must be the name of one rule, not {type(start).__name__}")
    if not isinstance(base_path, str | os.PathLike | None):
        raise UsageError(f"base_path must be the path of one folder, not {type(base_path).__name__}")
    if not isinstance(indent, str) or not indent or indent.strip(" \t"):
        raise UsageError(f"indent must be some spaces or tabs, not {shown(indent)}")
    text = read_source(source)
    folder = Path(base_path) if base_path is not None else text.path.parent if text.path else None

    def load() -> LarkGrammar:
        loader = Loader(text, folder, reads_files)
        return LarkGrammar(loader, start, whole_words, indent, compile_schema, apply_options)

    return deeply(load, "the grammar")
