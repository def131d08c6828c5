"""What the decode loop and the audit need from a model: token ids in, logits out. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from constrain.matching import Vocabulary


@dataclass(frozen=True, slots=True)
class Feed:
    """Token ids, and how the program cuts them into forward passes.

    `cuts` holds the offsets at which a pass ends, ascending, the last being `len(ids)`. A backend's logits
    are a function of the feed alone, whatever it has cached.
    """

    ids: tuple[int, ...] = ()
    cuts: tuple[int, ...] = ()

    def then(self, ids: Sequence[int]) -> "Feed":
        """This feed and one more pass."""
        if not ids:
            return self
        return Feed((*self.ids, *ids), (*self.cuts, len(self.ids) + len(ids)))


class Logits(Protocol):
    """The next-token logits at one position. They stay on the model's device until `numpy` is called."""

    def best(self, mask: NDArray[np.int32] | None = None) -> tuple[int, float] | None:
        """The top token under the mask and its raw log-probability, or None if the mask is empty.

        The mask is applied on the device. Ties go to the lowest id. NaN raises `NumericsError`.
        """

    def numpy(self) -> NDArray[np.float32]:
        """All the logits, read-only, as wide as the vocabulary's `size`."""


class Stream(Protocol):
    """A private run of the model that neither reads nor writes the backend's cache."""

    def feed(self, ids: Sequence[int]) -> Logits:
        """Evaluate `ids` in exactly one pass, after those fed before."""


class Tokenizer(Protocol):
    """Text to token ids."""

    @property
    def start_ids(self) -> tuple[int, ...]:
        """What the tokenizer itself puts before a prompt: a BOS, or nothing."""

    def encode(self, text: str, *, special: bool, at_start: bool) -> list[int]:
        """The tokenizer's own split of `text`, without `start_ids`.

        The spelling of a special token becomes that token only if `special`. Unless `at_start`, the ids spell
        exactly `text`: SentencePiece adds no leading space.
        """

    def render_chat(self, messages: Sequence[Mapping[str, str]], *, generation_prompt: bool) -> str:
        """The conversation in the tokenizer's own template. With no template it raises."""


class Backend(Protocol):
    """A model. Safe to call from many threads."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def exact(self) -> bool:
        """Whether logits depend on the ids alone, whatever the cuts."""

    def logits(self, feed: Feed) -> Logits:
        """The logits after the last id."""

    def stream(self) -> Stream: ...
