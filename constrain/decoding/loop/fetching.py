"""Asks for a forward pass only where the logits of the last one do not reach.

A pass may hold a draft. It is closed only once the output has followed the draft to its end. If the output
departs from it, the pending ids go in again with what follows.
"""

from collections.abc import Callable, Sequence
from itertools import islice

from constrain.backends.base import Logits
from constrain.decoding.prompt.overflow import Window
from constrain.decoding.prompt.token_buffer import TokenBuffer
from constrain.decoding.records import Path, Request
from constrain.decoding.scheduler import Job
from constrain.decoding.spans.output import Output

_LONGEST_DRAFT = 64


class LogitsFetcher:
    """Gets the logits at the end of an output's buffer, from the last pass if that holds them."""

    def __init__(self, output: Output, window: Window) -> None:
        self._output = output
        self._window = window
        self._asked = TokenBuffer()
        self._rows: list[Logits] = []
        self._tree: dict[Path, Logits] = {}
        self._root = 0

    def learn(self, tree: dict[Path, Logits]) -> None:
        """Take the logits after some paths from where the buffer ends now."""
        self._tree, self._root = tree, len(self._output.buffer)

    def forget(self) -> None:
        """Free the logits. A result keeps its decoder for long."""
        self._rows, self._tree = [], {}

    def read(self, draft: Callable[[], Sequence[int]]) -> Job[tuple[Logits, tuple[int, ...]]]:
        """The logits, and the later ids that shared their pass."""
        buffer = self._output.buffer
        # Ids that the model did not pick always get a new pass, which closes them. Read from a draft's pass,
        # they would stay pending, and later text would tokenise them again only because there was a draft.
        if self._output.tokens and buffer.pending and not self._output.ends_in_a_pick:
            self.forget()
        if self._tree:
            path = tuple(islice(reversed(buffer), len(buffer) - self._root))[::-1]
            if path in self._tree:
                return self._tree[path], ()
        if not self._holds(buffer):
            self.forget()
            room = min(self._window.room(len(buffer)), _LONGEST_DRAFT)
            ahead = draft()[:room] if buffer.pending else ()
            self._asked = buffer.extended(ahead)
            self._rows = list((yield Request(self._window.fit(self._asked.feed), len(ahead) + 1)) or ())
        left = len(self._asked) - len(buffer)
        if not left:
            self._output.buffer = buffer.cut()
        return self._rows[-1 - left], self._asked.pending[len(buffer.pending) :] if left else ()

    def _holds(self, buffer: TokenBuffer) -> bool:
        asked = self._asked
        if not 0 <= len(asked) - len(buffer) < len(self._rows):
            return False
        if not buffer.pending:
            return buffer.closed == asked.feed
        return buffer.closed == asked.closed and buffer.pending == asked.pending[: len(buffer.pending)]
