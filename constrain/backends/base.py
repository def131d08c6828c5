"""What the decode loop and the audit need from a model: token ids in, logits out. It needs no torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from constrain.backends.feed import Feed, Shift

if TYPE_CHECKING:
    from constrain.matching import Vocabulary

__all__ = ["Backend", "Batch", "Counters", "Feed", "Identity", "Logits", "Shift", "Stream", "Tokenizer"]


@dataclass(frozen=True, slots=True)
class Identity:
    """Which model this is, for reports and for refusing a state that another model saved."""

    name: str
    revision: str
    """The hub's commit, or "" if there is none."""

    precision: str
    tokenizer_hash: str
    weights_hash: str
    """A digest of a sample of the weights. It tells apart models that have no name or the same name."""

    device: str
    memory_bytes: int
    """What the weights take."""


@dataclass(slots=True)
class Counters:
    """The model's work so far. Answers from the cache add nothing."""

    passes: int = 0
    tokens: int = 0
    seconds: float = 0.0
    """The time that forward passes took. On a GPU, reading it waits for those that are running."""

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = perf_counter()
        yield
        self.seconds += perf_counter() - started


class Logits(Protocol):
    """The next-token logits at one position. They stay on the model's device until `numpy` is called."""

    def best(self, mask: NDArray[np.int32] | None = None) -> tuple[int, float] | None:
        """The top token under the mask and its raw log-probability, or None if the mask is empty.

        The mask is applied on the device. Ties go to the lowest id. A logit of -inf counts as masked. NaN and
        +inf raise `NumericsError`.
        """

    def log_probs(self, tokens: Sequence[int]) -> NDArray[np.float64]:
        """The raw log-probabilities of these tokens."""

    def numpy(self) -> NDArray[np.float32]:
        """All the logits, read-only, as wide as the vocabulary's `size`."""


class RemoteLogits(Logits, Protocol):
    """Logits on another device. The decode loop asks for all that a step needs of them at once."""

    def bring_to_host(self, requests: "Sequence[PickRequest[Self]]") -> list[Logits]:
        """For each request, logits that can answer it at once. It waits for the device one time."""


_Remote = TypeVar("_Remote")


class Draw(NamedTuple):
    """How a token is sampled. `number`, in [0, 1), falls in the share of the token that is drawn."""

    number: float
    temperature: float
    top_k: int
    top_p: float
    min_p: float


@dataclass(frozen=True, slots=True)
class PickRequest(Generic[_Remote]):
    """What a pick will ask of its logits: `best(mask)` and `log_probs([token])`; with no mask, anything."""

    logits: _Remote
    mask: NDArray[np.int32] | None
    token: int = 0
    draw: Draw | None = None
    """If given, the answer may have the token that it draws under the mask, as `drawn`."""


class Stream(Protocol):
    """A private run of the model that neither reads nor writes the backend's cache."""

    def feed(self, ids: Sequence[int]) -> Logits:
        """Evaluate `ids` in exactly one pass, after those fed before."""

    def feed_each(self, ids: Sequence[int]) -> list[Logits]:
        """Like `feed`, with the logits after each of the ids."""

    def fork(self) -> "Stream":
        """An independent copy that goes on from here."""


class Batch(Protocol):
    """Rows that are decoded side by side, by one thread. Drop it to free them."""

    def logits(self, feeds: Sequence[Feed]) -> list[Logits]:
        """The logits after each feed, from one pass where the model allows it.

        A feed that extends one of the last call goes on from there, and a common prefix is evaluated once.
        A row that is left out of a call is freed. The cuts are not kept, so unless the backend is exact, the
        bits are a function of all the calls on this batch, and of nothing else.
        """

    def logits_each(self, feeds: Sequence[Feed], counts: Sequence[int]) -> list[list[Logits]]:
        """Like `logits`, with what `Backend.logits_each` gives for each row."""

    def branches(self, feeds: Sequence[Feed], paths: Sequence[Sequence[Sequence[int]]]) -> list[list[Logits]]:
        """Like `logits`, with what `Backend.branches` gives for each row. The paths ride in the same pass."""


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

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], *, generation_prompt: bool, **variables: Any
    ) -> str:
        """The conversation in the tokenizer's own template. With no template it raises.

        `variables` are the template's, `tools` among them. They are passed only where there are some, and a
        tokenizer need not take them: tools are then described in the system message.
        """


class Backend(Protocol):
    """A model. Safe to call from many threads."""

    @property
    def vocabulary(self) -> "Vocabulary": ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def identity(self) -> Identity: ...

    @property
    def counters(self) -> Counters: ...

    @property
    def exact(self) -> bool:
        """Whether logits depend on the ids alone, whatever the cuts."""

    @property
    def context_size(self) -> int | None:
        """The longest feed, or None. A longer one raises `ContextOverflowError` before the model runs."""

    @property
    def can_shift(self) -> bool:
        """Whether a feed may hold a `Shift`."""

    def logits(self, feed: Feed) -> Logits:
        """The logits after the last id: a function of the feed alone, whatever is cached."""

    def logits_each(self, feed: Feed, count: int) -> list[Logits]:
        """The logits after each of the last `count` ids, which lie in the last pass."""

    def branches(self, feed: Feed, paths: Sequence[Sequence[int]]) -> Iterator[Logits]:
        """The logits after `feed` and each path, in order: a function of the arguments alone.

        The paths are evaluated as one tree, a few hundred nodes to a pass, so keep like paths together.
        An empty path gives `logits(feed)`.
        """

    def batch(self) -> Batch: ...

    def stream(self) -> Stream: ...

    def export_cache(self, feed: Feed) -> dict[str, NDArray[Any]]:
        """Arrays for `safetensors.numpy`, maybe none, that spare `import_cache` evaluating `feed`."""

    def import_cache(self, feed: Feed, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Take back what `export_cache` gave for this feed. Arrays that do not fit raise `StateError`."""

    def clear_cache(self) -> None: ...

    def close(self) -> None:
        """Free the model and the cache. Evaluating afterwards raises `ModelError`."""
