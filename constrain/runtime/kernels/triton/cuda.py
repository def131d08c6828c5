"""All that the kernels need of CUDA itself. On a CPU, under Triton's interpreter, there is nothing to do."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        """Triton launches on the current device and stream, which the caller may have changed."""
        with torch.inference_mode(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            if self.device.type == "cuda":
                stream = torch.cuda.current_stream()
                if self._stream is not None and self._stream != stream:
                    stream.wait_stream(self._stream)
                self._stream = stream
            yield

    def send(self, array: NDArray[np.int64], target: Tensor) -> None:
        """Fill the start of `target`. A copy from ordinary memory would wait for all the queued work."""
        source = torch.from_numpy(array)
        target[: len(array)].copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)

    def capture(self, run: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """A function that repeats the launches of `run`, and the tensor that each repetition fills."""
        # A graph that is collected during a capture would end it.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        # When a capture fails, torch does not leave its stream. The outer context does.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),  # type: ignore[no-untyped-call]
        ):
            result = run()
        return graph.replay, result
