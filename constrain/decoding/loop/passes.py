"""When the model is asked, and how forced text shares a pass.

Text that is decided is fed as a *draft*, in the same pass as the token before it. The logits at each of its
places are still read, so the model's own top token wins wherever it is valid. If it departs from the draft,
the pass is never closed, and its ids go in again with what follows. Text that the output seems to be copying
can be a draft too.
"""

import codecs
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from constrain.backends.base import Backend, Logits
from constrain.decoding.prompt.encoding import spell
from constrain.decoding.prompt.overflow import Window
from constrain.decoding.prompt.token_buffer import TokenBuffer
from constrain.decoding.records import DecodeGenerator, Path, Request
from constrain.decoding.spans.output import Output
from constrain.errors import VocabularyError
from constrain.matching import Matcher

_LONGEST_DRAFT = 64
_LONGEST_FORCED = 1024
"""How many bytes of forced text are split at a time."""

_ECHOES = (48, 24, 12)
"""If this many bytes at the end have been seen before, twice as many after them are drafted."""


class Forecast(NamedTuple):
    """The tokenizer's split of the text that must come next."""

    forced: tuple[int, ...] = ()
    likely: tuple[int, ...] = ()
    """The rest of it, from where an allowed token could run past the text. The model chooses there."""

    def after(self, token: int) -> "Forecast":
        return Forecast(self.forced[1:], self.likely) if self.forced[:1] == (token,) else Forecast()


def forecast(backend: Backend, matcher: Matcher) -> Forecast:
    text = matcher.forced_bytes()[:_LONGEST_FORCED]
    if not text or not (ids := _split(backend, text)):
        return Forecast()
    vocabulary = backend.vocabulary
    after, mask = matcher.fork(), vocabulary.new_mask()
    after.accept_bytes(text)
    for index, token in enumerate(ids):
        if len(text) < vocabulary.longest:
            after.fill_mask_after(text, mask)
            if np.count_nonzero(mask):
                return Forecast(ids[:index], ids[index:])
        text = text[len(vocabulary.tokens[token]) :]
    return Forecast(ids)


def copied(backend: Backend, matcher: Matcher, prompt: bytes, output: bytearray) -> tuple[int, ...]:
    """The ids of what followed the output's end the last time, as far as the grammar allows it."""
    for length in _ECHOES:
        if len(output) < length:
            continue
        for text, end in ((output, len(output) - 1), (prompt, len(prompt))):
            if (at := text.rfind(output[-length:], 0, end)) >= 0:
                rest = bytes(text[at + length : at + 3 * length])
                rest = rest[: matcher.viable_length(rest)]
                # The last token may be only the start of one.
                return _split(backend, codecs.utf_8_decode(rest, "ignore", False)[0].encode())[:-1]
    return ()


def _split(backend: Backend, text: bytes) -> tuple[int, ...]:
    try:
        return tuple(spell(backend, text))
    except VocabularyError:
        # Only a token that runs past the text can spell it.
        return ()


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

    def read(self, draft: Callable[[], Sequence[int]]) -> DecodeGenerator[tuple[Logits, tuple[int, ...]]]:
        """The logits, and the later ids that shared their pass."""
        buffer = self._output.buffer
        # An id that was not picked gets a new pass, or a draft would decide whether it is tokenised again.
        if self._output.tokens and buffer.pending and not self._output.ends_in_a_pick:
            self.forget()
        if (
            self._tree
            and (path := tuple(islice(reversed(buffer), len(buffer) - self._root))[::-1]) in self._tree
        ):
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
