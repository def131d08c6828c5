"""The probability of each option of a select, from one evaluation of the options' shared token tree.

The tree holds the tokenizer's split of each option: after the prompt's own tokens, and from each healing
point. Every token at every node either leads to another node or ends a path. A path counts for the longest
option that its text begins with, unless that option ends in mid-word inside a token; otherwise it lies
outside. So each path is counted once, and the options and the outside add up to 1.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrain.backends.base import Logits
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.encoding import splits_word
from constrain.decoding.prompt.healing import heals_in_one_pass, running_past
from constrain.decoding.prompt.token_buffer import TokenState
from constrain.decoding.records import Path, Request
from constrain.decoding.scheduler import Job, run_alone
from constrain.decoding.search.best_first import BestFirst
from constrain.decoding.search.tree import Branch, TokenTree, log_sum
from constrain.decoding.settings import Settings
from constrain.errors import GrammarError, NumericsError

_ALL_IMPOSSIBLE = "the model gives probability zero to every option"
_NO_OPTION = -1
SMALL_TREE = 32
"""The nodes up to which all options of a select are evaluated at once."""


class _Node(NamedTuple):
    """The tokens whose probabilities count after one path."""

    tokens: list[int]
    """Its children, then those that end the path and count for an option, then healing's swaps."""

    children: list[Path]
    owners: NDArray[np.int32]
    """For each token that ends the path, the index of its option."""


@dataclass(frozen=True, slots=True)
class OptionScores:
    """In the order of the options. Of equal options, the first has all their probability."""

    log_probs: tuple[float, ...]
    """The log-probability that the model, left free, goes on with each option."""

    @property
    def probabilities(self) -> tuple[float, ...]:
        """The probabilities given that one of the options comes. They add up to 1."""
        total = log_sum(self.log_probs)
        return tuple(math.exp(each - total) for each in self.log_probs)

    @property
    def outside(self) -> float:
        """The probability that none of the options comes."""
        return max(0.0, -math.expm1(log_sum(self.log_probs)))

    @property
    def best(self) -> int:
        """The index of the likeliest option; the first, in a tie."""
        return int(np.argmax(self.log_probs))

    @property
    def margin(self) -> float | None:
        """How far the likeliest option leads the next, if another is possible."""
        best, *others = sorted(self.log_probs, reverse=True)
        return best - others[0] if others and math.isfinite(others[0]) else None


def score_options(context: Context, options: Sequence[bytes], settings: Settings) -> OptionScores:
    """Score the options as continuations of `context`, by the model's raw probabilities."""
    tree = OptionTree(context, context.finished().state, options, settings)
    return tree.scores(run_alone(context.backend, tree.ask()))


class OptionTree(TokenTree):
    """The paths after which logits are needed. They, and the texts here, begin at the first healing point."""

    def __init__(
        self, context: Context, state: TokenState, options: Sequence[bytes], settings: Settings
    ) -> None:
        if not options:
            raise GrammarError("select needs at least one option")
        super().__init__(context, state, settings)
        self._options, self._reached = options, {Path(): 0.0}
        self._indexes: dict[bytes, int] = {}
        for index, option in enumerate(options):
            self._indexes.setdefault(self._tail + option, index)
        self._texts = sorted(self._indexes)
        self._children: dict[Path, set[int]] = {(): set()}
        self._grow(self._own)
        for text, following in zip(self._texts, [*self._texts[1:], b""], strict=True):
            # An option's last token needs logits after it only if a longer option may follow.
            has_longer = len(following) > len(text) and following.startswith(text)
            for spelling in self._spellings(text[len(self._tail) :]):
                self._grow(spelling if has_longer else spelling[:-1])
        self.paths = sorted(self._children)
        self._heals_in_one_pass = heals_in_one_pass(context, list(self._healing_points.values())) and all(
            path[: len(self._own)] == self._own[: len(path)] for path in self.paths
        )

    def _grow(self, path: Path) -> None:
        for length, token in enumerate(path):
            self._children[path[:length]].add(token)
            self._children.setdefault(path[: length + 1], set())

    @property
    def request(self) -> Request:
        """One request for the logits after every path."""
        return self._from_root(self.paths)

    def _from_root(self, paths: Sequence[Path]) -> Request:
        return Request(self._window.fit(self._root, max(map(len, self.paths))), paths=paths)

    def _requests(self, paths: Sequence[Path]) -> list[Request]:
        """Requests for these logits that go on from the passes which a run makes anyway."""
        own = len(self._own)
        feed = self._window.fit(self._buffer.feed, max(map(len, self.paths)) - own)
        if not (self._heals_in_one_pass and len(feed.last) > own):
            return [self._from_root(paths)]
        later = [path[own:] for path in paths if len(path) > own]
        return [Request(feed, own + 1)] * (not paths[0]) + [Request(feed, paths=later)] * bool(later)

    def evaluate(self, paths: Sequence[Path]) -> Job[Iterable[Logits]]:
        answers = []
        for request in self._requests(paths):
            answers.append((yield request) or ())
        return chain.from_iterable(answers)

    def ask(self) -> Job[Iterable[Logits]]:
        """The logits after every path."""
        return self.evaluate(self.paths)

    def likeliest(self) -> Job[bytes]:
        """The best option by `scores`, from only those nodes that could change which it is."""
        search = BestFirst(self)
        if not (yield from search.run()):
            raise NumericsError(_ALL_IMPOSSIBLE)
        return max(self._options, key=lambda option: search.found.get(option, -math.inf))

    def drafts(self, path: Path) -> list[Path]:
        if not path:
            return [self._own[: length + 1] for length in range(len(self._own))]
        drafts = []
        while len(self._children[path]) == 1:
            drafts.append(path := (*path, *self._children[path]))
        return drafts

    def branches(self, path: Path, logits: Logits) -> list[Branch]:
        tokens, children, owners = self._node(path)
        values = logits.log_probs(tokens[: len(children) + len(owners)]) + self._reached[path]
        self._reached.update(zip(children, values[: len(children)].tolist(), strict=True))
        ends = values[len(children) :]
        return [Branch(self._reached[child], self._shortest_answer(child), child) for child in children] + [
            Branch(log_sum(ends[owners == owner]), self._options[owner], None) for owner in np.unique(owners)
        ]

    def _shortest_answer(self, path: Path) -> bytes:
        """What every option that a path may yet count for begins with."""
        text = self._spelled(path)
        passed = self._option_so_far(path, text)
        return text[len(self._tail) :] if passed == _NO_OPTION else self._options[passed]

    def scores(self, rows: Iterable[Logits]) -> OptionScores:
        """The scores, from the logits after each path."""
        reached: dict[Path, float] = {(): 0.0}
        totals = np.full(len(self._options), -np.inf)
        past_prompt = -math.inf
        for path, logits in zip(self.paths, rows, strict=True):
            tokens, children, owners = self._node(path)
            values, end = logits.log_probs(tokens) + reached[path], len(children) + len(owners)
            reached.update(zip(children, values[: len(children)].tolist(), strict=True))
            np.logaddexp.at(totals, owners, values[len(children) : end])
            if end < len(tokens):
                past_prompt = np.logaddexp(past_prompt, log_sum(values[end:]))
        if totals.max() == -math.inf:
            raise NumericsError(_ALL_IMPOSSIBLE)
        # With healing, each path begins with the prompt's tail, so divide by the probability of that tail.
        given = np.logaddexp(past_prompt, reached[self._own])
        return OptionScores(tuple(np.minimum(totals - given, 0.0).tolist()))

    def _node(self, path: Path) -> _Node:
        children, owners = list(self._children[path]), self._owners(path)
        owners[children] = _NO_OPTION
        ends, healing_point = np.flatnonzero(owners != _NO_OPTION), self._healing_points.get(path)
        swaps = running_past(self._vocabulary, healing_point.prefix) if healing_point else []
        return _Node(children + ends.tolist() + swaps, [(*path, token) for token in children], owners[ends])

    def _owners(self, path: Path) -> NDArray[np.int32]:
        """For each token, the option that it counts for if it ends a path at this node."""
        vocabulary, healing_point = self._vocabulary, self._healing_points.get(path)
        text = self._spelled(path)
        owners = np.full(vocabulary.size, _NO_OPTION, np.int32)
        if healing_point and self._tail in self._indexes:
            owners[running_past(vocabulary, healing_point.prefix)] = self._indexes[self._tail]
        elif len(text) >= len(self._tail):
            owners[:] = self._option_so_far(path, text)
        # In sorted order, a longer option comes after its prefixes and takes their tokens over.
        for at in range(bisect_right(self._texts, max(text, self._tail)), len(self._texts)):
            option = self._texts[at]
            if not option.startswith(text):
                break
            for token in vocabulary.starting_with(option[len(text) :]):
                if not splits_word(vocabulary.tokens[token], len(option) - len(text)):
                    owners[token] = self._indexes[option]
        return owners

    def _option_so_far(self, path: Path, text: bytes) -> int:
        """The longest option that a path has completed already."""
        edges = {len(self._tail), *accumulate(len(self._vocabulary.tokens[token]) for token in path)}
        for end in range(len(text), len(self._tail) - 1, -1):
            if text[:end] in self._indexes and (end in edges or not splits_word(text, end)):
                return self._indexes[text[:end]]
        return _NO_OPTION
