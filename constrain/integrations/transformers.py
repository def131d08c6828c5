"""A logits processor for transformers' `generate`.

A row's state is looked up from its tokens and not from its place in the batch, so beams may move and drafts
may be taken back.
"""

import inspect
import math
import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor

from constrain._sequences import common_length
from constrain.dsl.values.grammars import Grammar
from constrain.errors import NumericsError, UsageError, VocabularyError
from constrain.integrations.masking import Follower, check_maskable, masked
from constrain.matching import Matcher, Vocabulary

__all__ = ["ConstrainLogitsProcessor"]


class ConstrainLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Keeps what `generate` writes within a grammar. It can be used again, and from several threads.

    Args:
        grammar: One for all prompts, or a list with one for each prompt of the batch.
        tokenizer: The model's tokenizer, or a `Vocabulary`. To a tokenizer's own EOS are added those that
            `generate` stops at.
    """

    supports_continuous_batching = False

    def __init__(self, grammar: Grammar | Sequence[Grammar], tokenizer: Any) -> None:
        grammars = grammar if isinstance(grammar, list | tuple) else [grammar]
        if not grammars:
            raise UsageError("the list of grammars is empty")
        self._grammars = [check_maskable(each) for each in grammars]
        self._tokenizer = tokenizer
        self._threads = threading.local()
        # A grammar that this vocabulary cannot follow fails now, and not in the middle of a call.
        self._start(None)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows, config = input_ids.tolist(), _calling_config()
        run: _Run | None = getattr(self._threads, "run", None)
        if run is None or run.config is not config or (config is None and not run.leads_to(rows)):
            run = self._threads.run = _Run(self._start(config), rows, config)
        run.move_to(rows)
        return run.mask(scores)

    def _start(self, config: GenerationConfig | None) -> list[Matcher]:
        vocabulary = self._tokenizer
        if not isinstance(vocabulary, Vocabulary):
            stops = getattr(config, "eos_token_id", None)
            vocabulary = _vocabulary(self._tokenizer, [] if stops is None else np.ravel(stops).tolist())
        return [Matcher(vocabulary, grammar) for grammar in self._grammars]


class _Run:
    """The rows of one call of `generate`. The rows of one prompt, such as its beams, lie side by side."""

    def __init__(
        self, matchers: list[Matcher], rows: list[list[int]], config: GenerationConfig | None
    ) -> None:
        if len(rows) % len(matchers):
            raise UsageError(f"{len(matchers)} grammars do not fit a batch of {len(rows)} rows")
        self._vocabulary = matchers[0].vocabulary
        if not self._vocabulary.eos_ids:
            raise VocabularyError("there is no EOS token to end the text with; pass eos_token_id to generate")
        self.config = config
        self._rows, self._prompt_length = rows, len(rows[0])
        self._rows_per_grammar = len(rows) // len(matchers)
        self._followers = [
            Follower(matchers[row // self._rows_per_grammar].fork()) for row in range(len(rows))
        ]

    def leads_to(self, rows: list[list[int]]) -> bool:
        """Whether each row is one of the last call, or a start of one past the prompt, and a token more."""
        length = len(rows[0]) - 1
        if len(rows) != len(self._rows) or length < self._prompt_length:
            return False
        return {tuple(row[:-1]) for row in rows} <= {tuple(row[:length]) for row in self._rows}

    def move_to(self, rows: list[list[int]]) -> None:
        if len(rows) != len(self._rows):
            raise UsageError("this decoding method changes the number of rows, which cannot be followed")
        generated = [row[self._prompt_length :] for row in rows]
        sources = [self._source(index, tokens) for index, tokens in enumerate(generated)]
        self._followers = [
            self._followers[source] if source == index else self._followers[source].fork()
            for index, source in enumerate(sources)
        ]
        for follower, tokens in zip(self._followers, generated, strict=True):
            follower.truncate(common_length(follower.tokens, tokens))
            for token in tokens[len(follower.tokens) :]:
                follower.push(token)
        self._rows = rows

    def _source(self, index: int, tokens: list[int]) -> int:
        """The row of the last call that this one grew from, or else its own, which can be wound back."""
        first, before = index - index % self._rows_per_grammar, tokens[:-1]
        candidates = (index, *range(first, first + self._rows_per_grammar))
        return next((row for row in candidates if self._followers[row].tokens == before), index)

    def mask(self, scores: torch.Tensor) -> torch.Tensor:
        masks = np.stack([self._vocabulary.new_mask() for _ in self._followers])
        for follower, mask in zip(self._followers, masks, strict=True):
            follower.fill_mask(mask)
        result = masked(scores, masks)
        blocked = (result.amax(1) == -math.inf).cpu().numpy()
        is_open = np.array([follower.is_open for follower in self._followers])
        # One beam may die, as long as another of its prompt goes on.
        beams = (-1, getattr(self.config, "num_beams", None) or 1)
        if ((blocked & is_open).reshape(beams).any(1) & (blocked | ~is_open).reshape(beams).all(1)).any():
            raise NumericsError(
                "a setting of generate, such as min_new_tokens, forbids every token that the grammar allows"
            )
        # Sampling needs a finite score in every row, even in one that has ended.
        for row in np.flatnonzero(blocked & ~is_open).tolist():
            result[row, self._vocabulary.eos_ids[0]] = 0.0
        return result


def _calling_config() -> GenerationConfig | None:
    """The configuration that the outermost running `generate` made for itself, or None outside one.

    transformers does not tell a processor when a call begins, and the tokens cannot: one call's output may be
    the next one's prompt. This object is new for each call, and an assistant's calls nest inside it.
    """
    frame, outermost = inspect.currentframe(), None
    while frame is not None:
        if frame.f_code.co_qualname == "GenerationMixin.generate":
            outermost = frame
        frame = frame.f_back
    return None if outermost is None else outermost.f_locals.get("generation_config")


def _vocabulary(tokenizer: Any, eos_ids: Iterable[int]) -> Vocabulary:
    if not hasattr(tokenizer, "all_special_ids"):
        raise UsageError(f"expected a transformers tokenizer or a Vocabulary, not {type(tokenizer).__name__}")
    return _read_vocabulary(tokenizer, len(tokenizer), frozenset(eos_ids) - {tokenizer.eos_token_id})


@lru_cache(maxsize=4)
def _read_vocabulary(tokenizer: Any, length: int, eos_ids: frozenset[int]) -> Vocabulary:
    """Shared between processors, since it holds the masks' caches. Adding tokens changes `length`."""
    return Vocabulary.from_tokenizer(tokenizer, eos_ids=sorted(eos_ids))
