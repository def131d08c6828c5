"""One text under one grammar: which tokens may come next."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from constrain._arguments import shown
from constrain.errors import UsageError
from constrain.grammar.nodes import Marked, Node
from constrain.matching.compiling import Compiler
from constrain.matching.named_tokens import as_text
from constrain.matching.vocabulary import Vocabulary
from constrain.native import _engine


class HasNode(Protocol):
    """A grammar value of the DSL."""

    @property
    def node(self) -> Node: ...


class Boundary(NamedTuple):
    node: Marked
    closing: bool


class Span(NamedTuple):
    """Offsets are in bytes of `Matcher.text`."""

    node: Marked
    start: int
    end: int


class Matcher:
    """Follows a text token by token. If each byte has a token, none that it allows leads to a dead end.

    Matchers of one vocabulary may run in different threads.
    """

    __slots__ = ("_compiled", "_native", "vocabulary")

    def __init__(self, vocabulary: Vocabulary, grammar: Node | HasNode) -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise UsageError(f"Matcher needs a Vocabulary, not {type(vocabulary).__name__}")
        node = grammar if isinstance(grammar, Node) else getattr(grammar, "node", None)
        if not isinstance(node, Node):
            raise UsageError(f"Matcher needs a grammar such as regex(...), not {type(grammar).__name__}")
        self.vocabulary = vocabulary
        self._compiled = vocabulary._compiler.compile(node)
        self._native = _engine.Matcher(self._compiled.grammar)

    def fill_mask(self, out: NDArray[np.int32]) -> None:
        """Fill `int32[ceil(size / 32)]`: token `t` is bit `t % 32` of word `t // 32`, and 1 is allowed."""
        self._native.fill_mask(out)

    @staticmethod
    def fill_masks(matchers: Sequence["Matcher"], out: NDArray[np.int32]) -> None:
        """Fill one row of `out` for each matcher, in one call."""
        if not isinstance(matchers, Collection) or not all(isinstance(each, Matcher) for each in matchers):
            raise UsageError(f"fill_masks needs a list of matchers, not {shown(matchers)}")
        if np.ndim(out) != 2 or len(out) != len(matchers):
            raise UsageError(f"the masks must have one row for each of the {len(matchers)} matchers")
        _engine.fill_masks([matcher._native for matcher in matchers], out)

    def fill_mask_after(self, prefix: bytes, out: NDArray[np.int32]) -> None:
        """The mask of the tokens that begin with `prefix`, run past it, and go on as allowed here."""
        self._native.fill_mask_after(prefix, out)

    def accept(self, token: int) -> bool:
        """Take the token. If it is not allowed, return False and change nothing."""
        try:
            return self._native.accept(token)
        except TypeError:
            raise _not_a_token(token) from None

    def allows(self, token: int) -> bool:
        """Whether `accept` would take the token. It steps the token's bytes and uses no mask."""
        try:
            return self._native.allows(token)
        except TypeError:
            raise _not_a_token(token) from None

    def accept_bytes(self, data: bytes) -> bool:
        """Take all of `data` as one step, or nothing."""
        return self._native.accept_bytes(data)

    def viable_length(self, data: bytes) -> int:
        """How many leading bytes of `data` could be accepted."""
        return self._native.viable_length(data)

    @property
    def can_end(self) -> bool:
        """Whether the text so far satisfies the grammar."""
        return self._native.can_end()

    @property
    def must_end(self) -> bool:
        """Whether nothing but EOS is allowed."""
        return self._native.must_end()

    def forced_bytes(self) -> bytes:
        """The bytes that every valid continuation begins with, up to a mebibyte."""
        return self._native.forced_bytes()

    def rollback(self, n: int) -> None:
        """Undo the last `n` tokens. A call of `accept_bytes` or `commit` counts as one."""
        if not isinstance(n, int | np.integer) or not 0 <= n < 2**63 or not self._native.rollback(n):
            raise UsageError(f"cannot roll back {shown(n)} tokens: it must be from 0 to the number accepted")

    def fork(self) -> Self:
        """An independent matcher at the same place."""
        twin = object.__new__(type(self))
        twin.vocabulary, twin._compiled = self.vocabulary, self._compiled
        twin._native = _engine.Matcher(self._native)
        return twin

    __copy__ = fork

    def completion(self) -> list[bytes | int]:
        """A shortest way to a valid end, as runs of bytes and ids of special tokens."""
        pieces: list[bytes | int] = []
        for is_byte, run in groupby(self._native.completion(), key=lambda move: move < 256):
            moves = list(run)
            pieces += [bytes(moves)] if is_byte else [move - _engine.SPECIAL_TOKEN for move in moves]
        return pieces

    def boundaries(self) -> list[Boundary]:
        """The marked spans that can open or close exactly here."""
        marked = self._compiled.marked
        return [Boundary(marked[mark // 2], mark % 2 == 1) for mark in self._native.marks_here()]

    def commit(self, boundary: Boundary) -> bool:
        """Keep only the parses that pass this boundary here. If none does, just return False."""
        if not isinstance(boundary, Boundary):
            raise UsageError(f"commit needs one of boundaries(), not {shown(boundary)}")
        opening = self._compiled.mark_of.get(boundary.node)
        return opening is not None and self._native.commit(opening + boundary.closing)

    @property
    def text(self) -> bytes:
        """All that was accepted, with special tokens spelled out, but not the final EOS."""
        ordinary, specials = self._native.transcript()
        pieces, done = [], 0
        for token, offset in specials:
            pieces += [ordinary[done:offset], self.vocabulary.tokens[token]]
            done = offset
        return b"".join([*pieces, ordinary[done:]])

    def spans(self) -> list[Span]:
        """The marked spans of one parse of `text`, in the order in which they close.

        Where there are several parses, earlier parts take as much as they can and earlier alternatives win.
        Before a valid end, the spans still open end with the text.
        """
        if not self._compiled.marked:
            return []
        ordinary, specials = self._native.transcript()
        # The engine counts a special token as one byte.
        places = [offset + index for index, (_, offset) in enumerate(specials)]
        extra = [0, *accumulate(len(self.vocabulary.tokens[token]) - 1 for token, _ in specials)]
        spans, unclosed = [], []
        for mark, offset in self._native.marks_and_offsets():
            offset += extra[bisect_left(places, offset)]
            if mark % 2 == 0:
                unclosed.append((self._compiled.marked[mark // 2], offset))
            else:
                spans.append(Span(*unclosed.pop(), offset))
        end = len(ordinary) + len(specials) + extra[-1]
        return spans + [Span(node, start, end) for node, start in reversed(unclosed)]


def _not_a_token(token: object) -> UsageError:
    return UsageError(f"{shown(token)} is not a token id")


@cache
def _byte_vocabulary() -> Vocabulary:
    vocabulary = Vocabulary([bytes([byte]) for byte in range(256)], cache_bytes=64 << 20)
    vocabulary._compiler = Compiler(vocabulary._patterns, as_text)
    return vocabulary


def text_matcher(grammar: Node | HasNode) -> Matcher:
    """A matcher for text with no model: each byte is a token, and a special token matches its spelling."""
    return Matcher(_byte_vocabulary(), grammar)
