"""What the decode loop asks of a model, and what it tells of each pick."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from constrain.backends.base import Backend, Feed, Logits, PickRequest, RemoteLogits
from constrain.grammar.nodes import Node
from constrain.matching import Boundary

Mask = NDArray[np.int32]
Move: TypeAlias = bytes | int | Boundary
"""What a matcher takes: text, a special token, or a commit."""

Kind = Literal["chosen", "forced", "kept", "end", "closing", "scored"]


Path = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Request:
    """Asks for logits: after `feed` and each of `paths`, or else after its last `positions` ids."""

    feed: Feed
    positions: int = 1
    paths: Sequence[Path] = ()

    def ask(self, backend: Backend) -> Iterable[Logits]:
        if self.paths:
            return backend.branches(self.feed, self.paths)
        if self.positions == 1:
            return [backend.logits(self.feed)]
        return backend.logits_each(self.feed, self.positions)

    def as_tree(self) -> "Request":
        """The same request in terms of paths."""
        if self.paths:
            return self
        ahead = tuple(self.feed.last)[len(self.feed.last) - self.positions + 1 :]
        root = self.feed.truncated(len(self.feed) - len(ahead))
        return Request(root, paths=[ahead[:length] for length in range(self.positions)])


class Entry(NamedTuple):
    """A token after one stage of the sampler."""

    token: int
    text: str
    logit: float
    probability: float


@dataclass(frozen=True, slots=True)
class Trace:
    """The leading tokens, and the pick, after each stage of the sampler. It prints as a table."""

    stages: dict[str, tuple[Entry, ...]]
    """By name: raw, mask, penalties, truncation and final. A token that a stage removed has probability 0."""

    pick: int

    def __str__(self) -> str:
        # rich takes a while to import, and few programs print a trace.
        from constrain._tables import as_plain_text, new_table

        rows = []
        for entries in zip(*self.stages.values(), strict=True):
            first = entries[0]
            cells = [
                f"{each.probability:.4f} ({each.logit:.2f})" if each.probability else "-" for each in entries
            ]
            rows.append(["*" * (first.token == self.pick), repr(first.text), *cells])
        return as_plain_text(new_table(["", "token", *self.stages], rows))


@dataclass(frozen=True, slots=True)
class Step:
    """One pick. A later stop or budget may still take its text back."""

    feed: Feed
    """What the model had seen before the pick."""

    token: int
    kind: Kind
    """Where the token came from.

    - `chosen`: the sampler picked it.
    - `forced`: it is the tokenizer's own split of forced text.
    - `kept`: it is the prompt's own token, which healing left in place.
    - `end`: the sampler picked it, and it ended a span.
    - `closing`: it completes a span that ran out of its budget.
    - `scored`: it spells a text that was chosen as a whole.
    """

    data: bytes
    """The bytes that it added to the text. For an `end`, that is a head of the token, often empty."""

    log_prob: float | None = None
    """The token's raw log-probability, or None if the model was not asked."""

    ahead: tuple[int, ...] = ()
    """Later ids that shared the last pass of `feed`."""

    prefix: bytes = b""
    """While healing, the rest of the prompt. A pick is `own`, or begins with these bytes and is longer."""

    own: int | None = None
    may_end: bool = False
    """Whether a span could end here, which makes every token a legal pick."""

    temperature: float = 0.0
    trace: Trace | None = None

    # The rest is filled in only for a run that is inspected, and never kept in a result.
    logits: Logits | None = field(default=None, repr=False, compare=False)
    mask: Mask | None = field(default=None, repr=False, compare=False)
    moves: tuple[Move, ...] = field(default=(), repr=False, compare=False)
    """What brings a new matcher to where the pick was made."""

    overrun_grammar: tuple[Node, bytes] | None = field(default=None, repr=False, compare=False)
    """A token that runs past a span's end is valid if a matcher of this node takes it after this text."""


class Token(NamedTuple):
    """A token that stayed in the output."""

    id: int
    data: bytes
    """Its part of the output, which for a healed token leaves out the prompt's part."""

    log_prob: float | None
    forced: bool


Question: TypeAlias = Request | PickRequest[RemoteLogits]
