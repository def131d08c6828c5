"""The runtime's kernels on the CPU. A call records an operation in C++, where whole passes then run."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from constrain.runtime.kernels._kernels import Graph, Matrix, Page, instruction_sets
from constrain.runtime.kernels.interface import PAGE_SIZE, Batch, PageShape, Weight
from constrain.runtime.kernels.packing import PANEL, Packer, aligned_zeros, floats


@cache
def torch_parallel_for() -> int:
    """The address of the C function that runs work on torch's threads."""
    # Elsewhere than on Windows, a symbol is also looked for in the libraries that a library uses.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0


class CpuPage(Page):
    def __init__(self, size: int) -> None:
        self.data = aligned_zeros(size)
        super().__init__(self.data)


class CpuKernels(Graph):
    """For one model, and one thread at a time."""

    def __init__(self, shape: PageShape) -> None:
        element = str(shape.dtype).removeprefix("torch.")
        super().__init__(instruction_sets()[0], torch_parallel_for(), element, *shape[:3])
        self._shape, self.packer = shape, Packer()
        features = shape.head_size + _whole_panels(shape.head_size)
        self.page_bytes = shape.layers * shape.heads * PAGE_SIZE * features * shape.dtype.itemsize

    def pack(self, weight: Weight, *, consume: bool = False) -> Matrix:
        return self.packer.pack(weight, consume)

    def pack_vector(self, vector: Tensor) -> NDArray[np.float32]:
        return floats(vector)

    def compile(self, forward: Callable[[], int], width: int) -> Callable[[Batch], Tensor]:
        forward()

        def run(batch: Batch) -> Tensor:
            ids, positions, tables = np.array(batch[:3], np.int64)
            logits = np.empty((len(batch.wanted), _whole_panels(width)), np.float32)
            wanted, threads = np.array(batch.wanted, np.int64), torch.get_num_threads()
            self.run(ids, positions, tables, batch.pages, batch.copies, wanted, logits, threads)
            return torch.from_numpy(logits[:, :width])

        return run

    def new_page(self) -> CpuPage:
        return CpuPage(self.page_bytes)

    def read_page(self, page: CpuPage) -> Tensor:
        return torch.stack(self._sides(page))

    def write_page(self, page: CpuPage, block: Tensor) -> None:
        for side, values in zip(self._sides(page), block, strict=True):
            side[:, :, : values.shape[2]] = values

    def _sides(self, page: CpuPage) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values, each [layer, head, token, feature]."""
        layers, heads, size, dtype = self._shape
        numbers = torch.from_numpy(page.data).view(dtype).view(layers, heads, -1)
        keys, values = numbers[..., : size * PAGE_SIZE], numbers[..., size * PAGE_SIZE :]
        return (
            torch.unflatten(keys, 2, (size, PAGE_SIZE)).mT,
            torch.unflatten(values, 2, (PAGE_SIZE, -1))[..., :size],
        )


def _whole_panels(width: int) -> int:
    return -(-width // PANEL) * PANEL
