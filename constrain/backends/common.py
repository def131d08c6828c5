"""Parts that backends share: logits in a numpy array, the checks on a feed, and a batch run row by row."""

import math
from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from constrain import _arguments
from constrain.backends.base import Backend, Feed, Logits, Shift
from constrain.errors import ContextOverflowError, NumericsError, UsageError
from constrain.runtime.kernels._kernels import total_weight


class ArrayLogits:
    """`Logits` on the host. It takes the array over."""

    __slots__ = ("_log_total", "_top", "_top_value", "_values")

    def __init__(self, values: NDArray[np.float32], log_total: float | None = None) -> None:
        self._values = values = np.ascontiguousarray(values, np.float32)
        values.flags.writeable = False
        # Reducing all rows of a pass now is quicker than doing each between two steps of the decoder.
        self._top = int(values.argmax())
        self._top_value = top = values.item(self._top)
        if log_total is None:
            log_total = top + math.log(total_weight(values, top)) if math.isfinite(top) else top
        self._log_total = log_total

    def best(self, mask: NDArray[np.int32] | None = None) -> tuple[int, float] | None:
        token, value, values = self._top, self._top_value, self._values
        check_finite(value)
        if mask is not None and not holds(mask, token):
            if not len(tokens := tokens_of(mask, len(values))):
                return None
            token = int(tokens[values[tokens].argmax()])
            value = values.item(token)
        return None if value == -math.inf else (token, value - self._log_total)

    def log_probs(self, tokens: Sequence[int]) -> NDArray[np.float64]:
        check_finite(self._top_value)
        return np.subtract(self._values[np.asarray(tokens, np.intp)], self._log_total, dtype=np.float64)

    def numpy(self) -> NDArray[np.float32]:
        return self._values


class RowByRow:
    """The `Batch` of a model that cannot evaluate rows together."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def logits(self, feeds: Sequence[Feed]) -> list[Logits]:
        return [self._backend.logits(feed) for feed in feeds]

    def logits_each(self, feeds: Sequence[Feed], counts: Sequence[int]) -> list[list[Logits]]:
        return [self._backend.logits_each(feed, count) for feed, count in zip(feeds, counts, strict=True)]

    def branches(self, feeds: Sequence[Feed], paths: Sequence[Sequence[Sequence[int]]]) -> list[list[Logits]]:
        return [list(self._backend.branches(feed, tree)) for feed, tree in zip(feeds, paths, strict=True)]


def holds(mask: NDArray[np.int32], token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def tokens_of(mask: NDArray[np.int32], size: int) -> NDArray[np.intp]:
    """The ids below `size` that a mask allows, ascending."""
    words = mask.nonzero()[0]
    if 4 * len(words) > len(mask):
        return np.unpackbits(mask.view(np.uint8), count=size, bitorder="little").view(np.bool_).nonzero()[0]
    bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").view(np.bool_).nonzero()[0]
    tokens: NDArray[np.intp] = words[bits >> 5] << 5 | bits & 31
    return tokens[tokens < size]


def check_finite(top: float) -> None:
    """Raise unless the largest logit, which is NaN if any logit is, can be chosen from."""
    if not math.isfinite(top):
        raise NumericsError(f"the model's top logit is {top}; if it overflowed in fp16, use bf16 or fp32")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error or its cause is a failed allocation. On a CPU torch has no type for that."""
    if error is None:
        return False
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or "can't allocate memory" in str(error) or is_out_of_memory(error.__cause__)


def check_size(name: str, value: object, least: int, below: float = math.inf) -> int:
    return _arguments.check_count(name, value, least, below)


def check_feed(feed: Feed, context_size: int | None) -> None:
    """Raise unless there are logits after `feed`."""
    if not len(feed):
        raise UsageError("the model needs at least one token to go on from: add a prompt")
    if isinstance(feed.last, Shift):
        raise UsageError("a pass must follow a shift before there are logits")
    check_length(len(feed), context_size)


def check_ids(ids: Sequence[int], count: int) -> None:
    if not len(ids) or min(ids) < 0 or max(ids) >= count:
        raise UsageError(f"a pass needs one or more token ids from 0 to {count - 1}")


def check_count(feed: Feed, count: int) -> None:
    if not 1 <= count <= len(feed.last):
        raise UsageError(f"cannot give logits at {count} positions of a pass of {len(feed.last)} ids")


def check_paths(feed: Feed, paths: Sequence[Sequence[int]], context_size: int | None) -> None:
    check_feed(feed, context_size)
    check_length(len(feed) + max(map(len, paths), default=0), context_size)


def check_length(length: int, context_size: int | None) -> None:
    if context_size is not None and length > context_size:
        raise ContextOverflowError(
            f"the text is {length:,} tokens long and the model's context holds {context_size:,}; "
            'shorten it, or set on_overflow to "recompute" or "shift"'
        )


def hash_tokens(tokens: Iterable[bytes]) -> str:
    """The `tokenizer_hash` of a vocabulary's tokens."""
    spelled = b"".join(len(token).to_bytes(4, "little") + token for token in tokens)
    return blake2b(spelled, digest_size=8).hexdigest()
