"""Token ids on their way to the model: passes that are already cut, and ids that wait for the next one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from constrain.backends.base import Feed


@dataclass(frozen=True, slots=True)
class TokenBuffer:
    """Immutable. It never holds a shift: an overflow is dealt with when the model is asked."""

    closed: Feed = field(default_factory=Feed)
    pending: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.closed) + len(self.pending)

    def __reversed__(self) -> Iterator[int]:
        yield from reversed(self.pending)
        feed = self.closed
        while feed.parent is not None:
            yield from reversed(feed.last)
            feed = feed.parent

    @property
    def feed(self) -> Feed:
        return self.closed.then(self.pending)

    def extended(self, ids: Iterable[int]) -> "TokenBuffer":
        return TokenBuffer(self.closed, (*self.pending, *ids))

    def cut(self) -> "TokenBuffer":
        """This buffer with a pass ending here."""
        return TokenBuffer(self.feed)

    def truncated(self, length: int) -> "TokenBuffer":
        """The first `length` ids. If that is inside a pass, the kept ids of that pass are pending again."""
        closed, pending = self.closed, self.pending
        while closed.parent is not None and len(closed) > length:
            closed, pending = closed.parent, tuple(closed.last)
        return TokenBuffer(closed, pending[: length - len(closed)])


class TokenState(NamedTuple):
    """A context as the decode loop needs it."""

    buffer: TokenBuffer
    sealed: int = 0
    """How many ids healing must leave alone, because the model chose the last of them freely."""

    retokenize_count: int = 0
    """How many ids at the end the model did not pick. They are tokenised again with the text that follows."""

    rng_position: tuple[int, int] = (-1, 0)
    """The position of the last random number, and how often sampling has gone back over old positions."""
