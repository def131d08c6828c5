"""What the model is fed once the text has outgrown its context: a head, and a tail that slides in steps.

The window is a function of the full feed, so it is the same after a restore, and the cache serves it between
slides.
"""

import sys

from constrain.backends.base import Backend, Feed
from constrain.backends.common import check_length
from constrain.decoding.prompt.token_buffer import TokenBuffer
from constrain.decoding.settings import Settings
from constrain.errors import UsageError


def _default_start(backend: Backend) -> tuple[int, ...]:
    """What a model with no BOS goes on from when there is no text: the token that separates documents."""
    if not backend.vocabulary.eos_ids:
        raise UsageError("the model needs at least one token to go on from: add a prompt")
    return backend.vocabulary.eos_ids[:1]


def non_empty(backend: Backend, buffer: TokenBuffer) -> TokenBuffer:
    return buffer if len(buffer) else buffer.extended(_default_start(backend))


class Window:
    """Maps the feeds of one run to feeds that the model can take."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._size = backend.context_size or sys.maxsize
        self._policy, self._head = settings.on_overflow, settings.keep_head
        self._slide = (self._size - self._head) // 2
        self._known: dict[Feed, Feed] = {}
        if self._policy == "shift" and not backend.can_shift:
            raise UsageError('this model cannot shift its cache; use on_overflow="recompute"')
        if self._policy != "error" and self._slide < 1:
            raise UsageError(f"keep_head={self._head} leaves no room in a context of {self._size:,} tokens")

    def check(self, length: int) -> None:
        """Raise if a text this long is an error."""
        if self._policy == "error":
            check_length(length, self._size)

    def room(self, length: int) -> int:
        """How many more ids may share a pass with the last of `length` ids."""
        return max(0, self._size - length if self._policy == "error" else self._slide - 1)

    def fit(self, feed: Feed, spare: int = 0) -> Feed:
        """`feed` as the model gets it, with room for `spare` more ids."""
        if 0 < (length := len(feed)) <= self._size - spare:
            return feed
        self.check(length + spare)
        if not length:
            return Feed(_default_start(self._backend))
        beyond = []
        while len(feed) > self._size and feed not in self._known and feed.parent is not None:
            beyond.append(feed)
            feed = feed.parent
        window = self._known.get(feed, feed)
        for each in reversed(beyond):
            window = self._known[each] = self._extended(window, tuple(each.last))
        return self._extended(window, (), spare)

    def _extended(self, window: Feed, ids: tuple[int, ...], spare: int = 0) -> Feed:
        excess = len(window) + len(ids) + spare - self._size
        if excess <= 0:
            return window.then(ids)
        head, dropped = self._head, -(-excess // self._slide) * self._slide
        if self._policy == "shift" and ids and head + dropped <= len(window):
            return window.shifted(head, dropped).then(ids)
        every = window.ids + ids
        return Feed(every[:head] + every[head + dropped :])
