"""A batch as one array of integers, so that one transfer brings it to the card."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from constrain.runtime.kernels.interface import Batch


class Inputs(NamedTuple):
    """Views of that array. A page is its address."""

    ids: Tensor
    positions: Tensor
    tables: Tensor
    wanted: Tensor
    runs: Tensor
    """The first token of each run, and the end of the last. A run's tokens share a block table."""

    copies: Tensor
    """How many there are, and then the source, the target and the count of each."""

    pages: Tensor


class Layout(NamedTuple):
    """How many of each there is room for. A CUDA graph has one layout, to which its batches are padded."""

    tokens: int
    wanted: int
    runs: int
    copies: int

    @property
    def _sizes(self) -> list[int]:
        return [*[self.tokens] * 3, self.wanted, self.runs + 1, 3 * self.copies + 1]

    @property
    def _starts(self) -> list[int]:
        # Triton compiles another binary for an address that is no multiple of 16 bytes.
        return np.cumsum([0, *(size + size % 2 for size in self._sizes)]).tolist()  # type: ignore[no-any-return]

    @property
    def length_without_pages(self) -> int:
        return self._starts[-1]

    def write(self, batch: Batch, runs: Sequence[int]) -> NDArray[np.int64]:
        """Each part is padded with its last number.

        So the last token is repeated, and stores the same keys again, and the added runs are empty.
        """
        copies = [(source.address, target.address, count) for source, target, count in batch.copies]
        parts = [*batch[:3], batch.wanted or [0], runs, [len(copies), *chain.from_iterable(copies)]]
        starts = self._starts
        array = np.empty(starts[-1] + len(batch.pages), np.int64)
        for part, start, end in zip(parts, starts, starts[1:], strict=False):
            array[start:end] = part[-1]
            array[start : start + len(part)] = part
        array[starts[-1] :] = [page.address for page in batch.pages]
        return array

    def read(self, array: Tensor) -> Inputs:
        *starts, end = self._starts
        parts = [array[start : start + size] for start, size in zip(starts, self._sizes, strict=True)]
        return Inputs._make([*parts, array[end:]])


def find_runs(tables: Sequence[int], longest: int) -> list[int]:
    """`Inputs.runs`, for these tokens."""
    starts = [0]
    for token, table in enumerate(tables):
        if table != tables[starts[-1]] or token - starts[-1] == longest:
            starts.append(token)
    return [*starts, len(tables)]
