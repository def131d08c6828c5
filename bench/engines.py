"""One interface over constrain, llguidance, GLRMask and xgrammar, so that benchmarks treat them alike.

Making an engine sets up its vocabulary. `compile_*` gives a grammar, and `start` a cursor at its beginning;
either raises `Refused`. Every engine gets free whitespace and one thread.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.vocabularies import Tokenizer


class Refused(Exception):
    """The engine does not take this grammar."""


class Cursor(NamedTuple):
    """The engine's own methods, bound in advance so that no wrapper of ours is timed."""

    fill_mask: Callable[[], object]  # writes into the engine's `mask`
    accept: Callable[[int], bool]


@contextmanager
def _refusing(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise Refused(str(error)) from error


def _new_mask(tokenizer: Tokenizer) -> np.ndarray:
    return np.zeros((len(tokenizer.tokens) + 31) // 32, dtype=np.int32)


class Constrain:
    name = "constrain"

    def __init__(self, tokenizer: Tokenizer, key_order: str = "declared", **vocabulary_options: Any) -> None:
        from constrain.errors import ConstrainError
        from constrain.grammar.lark import read_lark
        from constrain.grammar.regex import read_regex
        from constrain.matching import Matcher, Vocabulary
        from constrain.schema import compile_schema

        refusing = _refusing(ConstrainError)
        self.vocabulary = Vocabulary(
            tokenizer.tokens, [tokenizer.eos_id], tokenizer.special_ids, **vocabulary_options
        )
        self.mask = _new_mask(tokenizer)
        self.compile_schema = refusing(partial(compile_schema, whitespace_flexible=True, key_order=key_order))
        self.compile_regex = refusing(read_regex)
        self.compile_lark = refusing(lambda text: read_lark(text).node)
        self.new_matcher = refusing(partial(Matcher, self.vocabulary))

    def start(self, grammar: Any) -> Cursor:
        matcher = self.new_matcher(grammar)
        return Cursor(partial(matcher.fill_mask, self.mask), matcher.accept)


class LLGuidance:
    name = "llguidance"

    def __init__(self, tokenizer: Tokenizer) -> None:
        from llguidance import LLMatcher
        from llguidance.tiktoken import lltokenizer_from_encoding

        self._matcher_type = LLMatcher
        self._tokenizer = lltokenizer_from_encoding(tokenizer.encoding, eos_token=tokenizer.eos_id)
        self.mask = _new_mask(tokenizer)
        self._latest: tuple[str, Any] | None = None
        self._buffer = (self.mask.ctypes.data, self.mask.nbytes)
        self.compile_regex = LLMatcher.grammar_from_regex
        self.compile_lark = LLMatcher.grammar_from_lark

    def forget(self) -> None:
        """Free the latest matcher now, and not while the next grammar is being timed."""
        self._latest = None

    def compile_schema(self, schema: Any) -> str:
        with _refusing(ValueError):
            return self._matcher_type.grammar_from_json_schema(json.dumps({} if schema is True else schema))

    def start(self, grammar: str) -> Cursor:
        if self._latest and self._latest[0] is grammar and not self._latest[1].is_error():
            # It keeps the lexer that it has built, as ours keeps its parser.
            matcher = self._latest[1]
            matcher.reset()
        else:
            matcher = self._matcher_type(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise Refused(matcher.get_error())
        self._latest = grammar, matcher
        return Cursor(partial(matcher.unsafe_compute_mask_ptr, *self._buffer), matcher.consume_token)

    def allows(self, grammar: str, tokens: list[int]) -> bool:
        """Whether each token is in its mask."""
        fill_mask, accept = self.start(grammar)
        for token in tokens:
            fill_mask()
            if not (self.mask[token >> 5] >> (token & 31) & 1 and accept(token)):
                return False
        return True


class GLRMask:
    name = "GLRMask"

    def __init__(self, tokenizer: Tokenizer) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", "1")
        import glrmask

        special = set(tokenizer.special_ids)
        ordinary = {token: text for token, text in enumerate(tokenizer.tokens) if token not in special}
        self._glrmask = glrmask
        self._vocabulary = glrmask.Vocab.from_id_to_bytes(ordinary)
        self.mask = _new_mask(tokenizer)

    def compile_schema(self, schema: Any) -> Any:
        with _refusing(ValueError):
            grammar = self._glrmask.Grammar.from_json_schema(json.dumps(schema))
            return grammar.compile(self._vocabulary, mask_strategy=self._glrmask.MaskStrategy.FAST_MASKS)

    def start(self, grammar: Any) -> Cursor:
        state = grammar.start()
        return Cursor(partial(state.fill_mask, self.mask), state.commit_token)


class XGrammar:
    def __init__(self, tokenizer: Tokenizer, dynamic: bool = False, key_order: str = "declared") -> None:
        import torch
        import xgrammar

        self.name = "xgrammar, dynamic" if dynamic else "xgrammar"
        tokens = list(tokenizer.tokens)
        for special in tokenizer.special_ids:
            tokens[special] = b""  # xgrammar's mark of a special token
        info = xgrammar.TokenizerInfo(tokens, stop_token_ids=[tokenizer.eos_id])
        self._compiler = xgrammar.GrammarCompiler(
            info, max_threads=1, cache_limit_bytes=1 << 30, enable_dynamic_compilation=dynamic
        )
        self._any_order = key_order == "any"
        self._matcher_type = xgrammar.GrammarMatcher
        self.mask = _new_mask(tokenizer)
        self._tensor = torch.from_numpy(self.mask).unsqueeze(0)
        self.compile_regex = _refusing(RuntimeError)(self._compiler.compile_regex)
        self.compile_lark = _refusing(RuntimeError)(self._compiler.compile_lark)

    def compile_schema(self, schema: Any) -> Any:
        with _refusing(RuntimeError, ValueError):
            return self._compiler.compile_json_schema(
                json.dumps(schema), any_whitespace=True, strict_mode=False, any_order=self._any_order
            )

    def start(self, grammar: Any) -> Cursor:
        matcher = self._matcher_type(grammar)
        return Cursor(partial(matcher.fill_next_token_bitmask, self._tensor), matcher.accept_token)


Engine = Constrain | LLGuidance | GLRMask | XGrammar
