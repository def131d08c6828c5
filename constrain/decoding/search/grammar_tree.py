"""The token paths that a grammar allows, and the answers that they end in.

A path ends where the grammar or the budget must end, or at a token that leaves the grammar. That token counts
for the longest valid text that ends inside it without breaking a word; else for the text before it, if that
is valid; else for nothing. So each path is counted once.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from constrain._sequences import common_length
from constrain.backends.base import Logits
from constrain.backends.common import check_finite
from constrain.decoding.loop.masks import unpack
from constrain.decoding.loop.sampling import Values, leading
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.encoding import spell, splits_word
from constrain.decoding.prompt.healing import running_past
from constrain.decoding.prompt.token_buffer import TokenState
from constrain.decoding.records import Path, Request
from constrain.decoding.scheduler import Job
from constrain.decoding.search.tree import Branch, TokenTree, add_to, log_sum
from constrain.decoding.settings import Settings
from constrain.errors import VocabularyError
from constrain.grammar.nodes import Node
from constrain.matching import Matcher

_CHILDREN = 32
"""How many tokens of a node become branches at first. Each further visit takes four times as many."""

_OVERRUNS = 16
"""Of the tokens that leave the grammar, only so many of the likeliest are looked into for a valid end."""

_LONGEST_DRAFT = 64
_SHARED_PASS = 8


class Successors(NamedTuple):
    """What can follow a node, with log-probabilities given that node."""

    tokens: Values
    """By token id; minus infinity for those that do not go on with the grammar."""

    endings: dict[bytes, float]


class GrammarTree(TokenTree):
    def __init__(
        self,
        context: Context,
        state: TokenState,
        grammar: Node,
        settings: Settings,
        max_tokens: float = math.inf,
        expected: bytes = b"",
    ) -> None:
        """`expected` is an answer whose nodes all go into the first pass."""
        super().__init__(context, state, settings)
        self._start, self._max_tokens = Matcher(self._vocabulary, grammar), max_tokens
        self._expected = expected
        self._specials = sorted(self._vocabulary.special_ids)
        self._reached: dict[Path, float] = {}
        self._taken: dict[Path, list[int]] = {}
        self.tail_log_prob = 0.0
        """Of the prompt's healed tail, with which every path begins. It is known after the first pass."""

    def drafts(self, path: Path) -> list[Path]:
        matcher = self._matcher_after(self._text(path))
        text = matcher.forced_bytes() if path or not self._expected else self._expected
        spellings: list[Path] = []
        # Only a token that runs past a forced text may be able to spell it.
        with suppress(VocabularyError):
            if not path:
                spellings = self._spellings(text)
            elif not self._is_in_prompt(path):
                spellings = [(*path, *spell(self._backend, text))]
        if matcher.accept_bytes(text) and matcher.must_end:
            spellings = [each[:-1] for each in spellings]
        ends = range(len(path) + 1, len(path) + len(self._own) + _LONGEST_DRAFT)
        spellings += [] if path else [self._own]
        return [each[:end] for each in spellings for end in ends if end <= len(each)]

    def evaluate(self, paths: Sequence[Path]) -> Job[Iterable[Logits]]:
        # A stock model keeps the keys of a feed but not those of a tree, so what all paths share goes there.
        shared = max(common_length(paths[0], paths[-1]) - 1, 0) // _SHARED_PASS * _SHARED_PASS
        feed = self._root if len(self._root) else self._window.fit(self._root)
        for start in range(0, shared, _SHARED_PASS):
            feed = feed.then(paths[0][start : start + _SHARED_PASS])
        rest = [path[shared:] for path in paths]
        rows = (yield Request(self._window.fit(feed, max(map(len, rest))), paths=rest)) or ()
        if not self._reached:
            self._reached[()], rows = 0.0, list(rows)
            self._score_healed_tail(dict(zip(paths, rows, strict=True)))
        return rows

    def _score_healed_tail(self, logits: dict[Path, Logits]) -> None:
        kept, swapped = 0.0, []
        for length, token in enumerate(self._own):
            path = self._own[:length]
            if point := self._healing_points.get(path):
                swaps = running_past(self._vocabulary, point.prefix)
                swapped.append(kept + log_sum(logits[path].log_probs(swaps)))
            kept += float(logits[path].log_probs([token])[0])
        self.tail_log_prob = log_sum([kept, *swapped])

    def branches(self, path: Path, logits: Logits) -> list[Branch]:
        (values, endings), reached = self.successors(path, logits), self._reached[path]
        is_new = path not in self._taken
        branches = [Branch(reached + value, text, None) for text, value in endings.items() if is_new]
        taken = self._taken.setdefault(path, [])
        values[taken] = -np.inf
        for token in leading(values, max(_CHILDREN, 4 * len(taken))).tolist():
            taken.append(token)
            self._reached[*path, token] = log_prob = reached + values.item(token)
            branches.append(self.follow(path, token, log_prob))
        values[taken] = -np.inf
        return [*branches, Branch(reached + log_sum(values), self._text(path), path)]

    def follow(self, path: Path, token: int, log_prob: float) -> Branch:
        """The branch after a valid token. If it cannot end within the budget, it has no probability."""
        path = (*path, token)
        text = self._text(path)
        if self._is_in_prompt(path):
            return Branch(log_prob, text, path)
        matcher = self._matcher_after(text)
        if matcher.must_end or len(path) - common_length(path, self._own) >= self._max_tokens:
            return Branch(log_prob if matcher.can_end else -math.inf, text, None)
        return Branch(log_prob, text, path)

    def successors(self, path: Path, logits: Logits) -> Successors:
        vocabulary, text = self._vocabulary, self._text(path)
        matcher, mask, point = (
            self._matcher_after(text),
            vocabulary.new_mask(),
            self._healing_points.get(path),
        )
        values = logits.numpy().astype(np.float64)
        check_finite(values.max())
        values -= log_sum(values)
        # Inside the prompt, a token is the prompt's own, or a swap that runs past its end.
        leaves = np.full(len(values), not self._is_in_prompt(path))
        if point:
            leaves[running_past(vocabulary, point.prefix)] = True
            matcher.fill_mask_after(point.prefix, mask)
        elif not self._is_in_prompt(path):
            matcher.fill_mask(mask)
        goes_on = unpack(mask, len(values))
        goes_on[self._specials] = False
        if self._is_in_prompt(path):
            goes_on[self._own[len(path)]] = True
        leaving = np.where(leaves & ~goes_on, values, -np.inf)
        endings = self._endings(matcher, text, leaving, len(point.prefix) if point else 0)
        return Successors(np.where(goes_on, values, -np.inf), endings)

    def _endings(self, matcher: Matcher, text: bytes, leaving: Values, healed: int) -> dict[bytes, float]:
        """What the tokens that leave the grammar count for. Their first `healed` bytes are the prompt's."""
        endings: dict[bytes, float] = {}
        tokens = self._vocabulary.tokens
        for token in leading(leaving, _OVERRUNS).tolist():
            is_text = token < len(tokens) and token not in self._vocabulary.special_ids
            if is_text and (head := _valid_head(matcher, tokens[token][healed:])):
                add_to(endings, text + head, leaving.item(token))
                leaving[token] = -np.inf
        if matcher.can_end:
            endings[text] = log_sum(leaving)
        return endings

    def _is_in_prompt(self, path: Path) -> bool:
        return len(path) < len(self._own) and path == self._own[: len(path)]

    def _text(self, path: Path) -> bytes:
        return self._spelled(path)[len(self._tail) :]

    def _matcher_after(self, text: bytes) -> Matcher:
        matcher = self._start.fork()
        matcher.accept_bytes(text)
        return matcher


def _valid_head(matcher: Matcher, data: bytes) -> bytes:
    """The longest head of `data` that completes a valid text and breaks no word. It may be empty."""
    for length in range(matcher.viable_length(data), 0, -1):
        after = matcher.fork()
        after.accept_bytes(data[:length])
        if after.can_end and not splits_word(data, length):
            return data[:length]
    return b""
