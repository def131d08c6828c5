"""A feed: token ids, and how the program cuts them into forward passes. Logits depend on nothing else."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import NamedTuple

from constrain.errors import UsageError


class Shift(NamedTuple):
    """Forget `dropped` tokens after the first `head`, and move the later ones up as they are."""

    head: int
    dropped: int


Step = tuple[int, ...] | Shift
"""The ids of one pass, or a shift."""


class Feed:
    """An immutable chain of steps. Extending, hashing and comparing take no longer as it grows."""

    __slots__ = ("_length", "is_shifted", "key", "last", "parent")

    parent: "Feed | None"
    """This feed without its last step. None if it is empty."""

    last: Step
    key: bytes
    """A digest of all the steps, the same in every process."""

    is_shifted: bool
    """Whether any step is a shift."""

    _length: int

    def __init__(self, ids: Sequence[int] = (), cuts: Sequence[int] | None = None) -> None:
        """`cuts` holds the offsets at which a pass ends, ascending to `len(ids)`. By default, one pass."""
        self.parent, self.last, self.key, self._length = None, (), b"", 0
        self.is_shifted = False
        if not len(ids) and not cuts:
            return
        ends = [len(ids)] if cuts is None else list(cuts)
        spans = list(zip([0, *ends], ends, strict=False))
        if ends[-1:] != [len(ids)] or any(start >= end for start, end in spans):
            raise UsageError(f"the cuts of a feed must ascend and end at its length, {len(ids)}")
        whole = Feed.from_steps(ids[start:end] for start, end in spans)
        self.parent, self.last, self.key, self._length = whole.parent, whole.last, whole.key, len(ids)

    @staticmethod
    def from_steps(steps: Iterable[Sequence[int] | Shift]) -> "Feed":
        feed = Feed()
        for step in steps:
            feed = feed.shifted(*step) if isinstance(step, Shift) else feed.then(step)
        return feed

    def then(self, ids: Sequence[int]) -> "Feed":
        """This feed and one more pass."""
        if not len(ids):
            return self
        return self._child(tuple(map(int, ids)), b"pass", self._length + len(ids))

    def then_each(self, ids: Sequence[int]) -> "Feed":
        """This feed and a pass for each id, so that paths which begin alike share passes in a cache."""
        feed = self
        for id_ in ids:
            feed = feed.then([id_])
        return feed

    def shifted(self, head: int, dropped: int) -> "Feed":
        """This feed and a `Shift`. A pass must follow before there are logits."""
        if head < 0 or dropped < 0 or head + dropped > self._length:
            raise UsageError(f"cannot drop {dropped} tokens after the first {head} of {self._length}")
        return self._child(Shift(head, dropped), b"shift", self._length - dropped) if dropped else self

    def truncated(self, length: int) -> "Feed":
        """The feed of the first `length` ids. It takes time in proportion to the steps that it takes back."""
        feed = self
        while feed.parent is not None and len(feed) > length:
            if isinstance(feed.last, Shift):
                return feed.shifted(length, len(feed) - length)
            if len(feed.parent) < length:
                return feed.parent.then(feed.last[: length - len(feed.parent)])
            feed = feed.parent
        return feed

    def _child(self, step: Step, kind: bytes, length: int) -> "Feed":
        child = object.__new__(Feed)
        child.parent, child.last, child._length = self, step, length
        child.is_shifted = self.is_shifted or isinstance(step, Shift)
        child.key = blake2b(self.key + array("q", step).tobytes(), digest_size=16, person=kind).digest()
        return child

    @property
    def steps(self) -> list[Step]:
        """Every step, oldest first."""
        steps, feed = [], self
        while feed.parent is not None:
            steps.append(feed.last)
            feed = feed.parent
        return steps[::-1]

    @property
    def ids(self) -> tuple[int, ...]:
        """The ids in the context, which leaves out those that a shift dropped. It walks the whole chain."""
        ids: list[int] = []
        for step in self.steps:
            if isinstance(step, Shift):
                del ids[step.head : step.head + step.dropped]
            else:
                ids += step
        return tuple(ids)

    @property
    def cuts(self) -> tuple[int, ...]:
        """The offsets into `ids` at which a pass ends, from the last shift on. It walks the whole chain."""
        cuts, feed = [], self
        while feed.parent is not None:
            cuts.append(len(feed))
            if isinstance(feed.last, Shift):
                break
            feed = feed.parent
        return tuple(cuts[::-1])

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feed) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[object, ...]:
        # Pickle would otherwise recurse once per step.
        return Feed.from_steps, (self.steps,)

    def __repr__(self) -> str:
        return f"<Feed of {self._length} ids in {len(self.steps)} steps>"
