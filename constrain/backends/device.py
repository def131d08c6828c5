"""What crosses between the host and a model's device. Only `download` waits for a pass that is running."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from constrain.backends.base import Counters


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """`array` on the device. On the CPU the two share their memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        # A copy from ordinary memory would wait for all the work that is queued.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_indices(indices: Any, device: torch.device) -> torch.Tensor:
    return upload(np.array(indices, np.int64), device)


def download(tensor: torch.Tensor) -> NDArray[Any]:
    array: NDArray[Any] = tensor.cpu().numpy()
    return array


def masked(logits: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    """A copy of `logits` with -inf where a row's int32 bitmask has no bit, or has ended."""
    width = logits.shape[1]
    if missing := -(-width // 32) - words.shape[1]:
        words = torch.nn.functional.pad(words, (0, missing))
    hidden = (words[:, :, None] & _bits(words.device)) == 0
    return logits.masked_fill(hidden.flatten(1)[:, :width], -math.inf)


@cache
def _bits(device: torch.device) -> torch.Tensor:
    return upload((1 << np.arange(32)).astype(np.int32), device)


class CudaCounters(Counters):
    """A call returns once its pass is launched, so the card is asked later how long the pass took."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._running: deque[tuple[torch.Event, torch.Event]] = deque()
        super().__init__()

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = self._mark()
        yield
        self._running.append((start, self._mark()))
        self._add_up(wait=False)

    @property
    def seconds(self) -> float:
        self._add_up(wait=True)
        return self._seconds

    @seconds.setter
    def seconds(self, value: float) -> None:
        self._add_up(wait=True)
        self._seconds = value

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _add_up(self, *, wait: bool) -> None:
        with self._lock:
            while self._running and (wait or self._running[0][1].query()):
                start, end = self._running.popleft()
                end.synchronize()
                self._seconds += start.elapsed_time(end) / 1000
