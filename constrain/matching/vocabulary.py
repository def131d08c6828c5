"""A model's tokens as bytes, with the caches that all its grammars share."""

import operator
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from constrain._arguments import shown
from constrain.errors import VocabularyError
from constrain.grammar.patterns import PatternCache
from constrain.matching.compiling import Compiler
from constrain.matching.named_tokens import TokenTable
from constrain.native import _engine

DEFAULT_CACHE_BYTES = 256 << 20

# Walks of the trie recurse once for each byte of a token.
_LONGEST_TOKEN = 4096
_LARGEST_SIZE = 1 << 24


class CacheInfo(NamedTuple):
    """The size of a vocabulary's current caches, and the walks of the token trie that filled them."""

    size_in_bytes: int
    walks: int
    dense_walks: int
    nodes_visited: int


class Vocabulary:
    """The bytes of each token id. Share one between matchers and threads: it holds their caches.

    A special token's bytes are its spelling, which no text matches; EOS tokens are special too. `size` is the
    width of the logits. Empty tokens and ids past the end of `tokens` are never allowed. `cache_bytes` bounds
    the shared automata and masks.
    """

    def __init__(
        self,
        tokens: Sequence[bytes],
        eos_ids: Iterable[int] = (),
        special_ids: Iterable[int] = (),
        *,
        size: int | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        self.tokens = _checked_tokens(tokens)
        size = len(self.tokens) if size is None else size
        if not isinstance(size, int | np.integer) or not len(self.tokens) <= size <= _LARGEST_SIZE:
            raise VocabularyError(
                f"size is {shown(size)}; it must be from {len(self.tokens):,} to {_LARGEST_SIZE:,}"
            )
        self.size = int(size)
        if not isinstance(cache_bytes, int) or cache_bytes < 0:
            raise VocabularyError(f"cache_bytes must be a number of bytes, not {shown(cache_bytes)}")
        self.eos_ids = self._checked_ids("eos_ids", eos_ids)
        self.special_ids = frozenset(self._checked_ids("special_ids", special_ids) + self.eos_ids)
        self._cache_bytes = cache_bytes
        self._native = _engine.Vocabulary(self.tokens, self.eos_ids, tuple(self.special_ids), self.size)
        self._patterns = PatternCache(self._native, min(cache_bytes, sys.maxsize))
        self._compiler = Compiler(self._patterns, TokenTable(self.tokens, self.special_ids).resolve)

    @classmethod
    def from_tokenizer(
        cls,
        tokenizer: object,
        *,
        eos_ids: Iterable[int] | None = None,
        size: int | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> Self:
        """The vocabulary of a transformers, tokenizers, tiktoken or SentencePiece tokenizer.

        `eos_ids` are added to the tokenizer's own.
        """
        from constrain.matching.tokenizers import read_tokenizer

        if not isinstance(eos_ids, Iterable | None):
            raise VocabularyError("eos_ids must be a list of token ids")
        table = read_tokenizer(tokenizer)
        all_eos_ids = [*table.eos_ids, *(() if eos_ids is None else eos_ids)]
        return cls(table.tokens, all_eos_ids, table.special_ids, size=size, cache_bytes=cache_bytes)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy for another process, which starts with empty caches."""
        make = partial(type(self), size=self.size, cache_bytes=self._cache_bytes)
        return make, (self.tokens, self.eos_ids, self.special_ids)

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"Vocabulary({self.size:,} tokens, eos_ids={list(self.eos_ids)})"

    @property
    def longest(self) -> int:
        """The bytes in the longest ordinary token."""
        return self._native.longest

    def new_mask(self) -> NDArray[np.int32]:
        """A buffer for `Matcher.fill_mask`."""
        return np.zeros(-(-self.size // 32), dtype=np.int32)

    def starting_with(self, prefix: bytes) -> list[int]:
        """The ordinary tokens that begin with `prefix`, or equal it, by id."""
        return self._native.starting_with(prefix)

    def split(self, data: bytes) -> list[int] | None:
        """The fewest ordinary tokens that spell `data`, or None if none do."""
        return self._native.split(data)

    def cache_info(self) -> CacheInfo:
        patterns = self._patterns.latest
        return CacheInfo(
            patterns.size_in_bytes() + patterns.engine.split_bytes(), *patterns.engine.walk_counts()
        )

    def _checked_ids(self, argument: str, ids: Iterable[int]) -> tuple[int, ...]:
        try:
            unique = tuple(dict.fromkeys(map(operator.index, ids)))
        except TypeError:
            raise VocabularyError(f"{argument} must be a list of token ids") from None
        for token in unique:
            if not 0 <= token < self.size:
                raise VocabularyError(
                    f"{argument} holds {shown(token)}, outside the vocabulary of {self.size:,}"
                )
        return unique


def _checked_tokens(tokens: Sequence[bytes]) -> tuple[bytes, ...]:
    if not isinstance(tokens, Iterable):
        raise VocabularyError(f"tokens must be a list of bytes, not {type(tokens).__name__}")
    checked = tuple(tokens)
    for token, spelling in enumerate(checked):
        if not isinstance(spelling, bytes):
            raise VocabularyError(f"token {token} must be bytes, not {type(spelling).__name__}")
        if len(spelling) > _LONGEST_TOKEN:
            raise VocabularyError(f"token {token} is longer than {_LONGEST_TOKEN:,} bytes")
    if not checked:
        raise VocabularyError("a vocabulary needs at least one token")
    return checked
