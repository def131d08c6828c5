"""Lays weights out for the CPU kernels, in panels of 16 outputs that decoding reads from start to end.

| Weights | The order within a panel |
|---|---|
| Floats | input, output |
| int8 | four inputs, output, input |
| 4-bit | eight inputs, four outputs, input i of the first four, output. Input i + 4 is in the high bits. |
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from constrain.runtime.kernels._kernels import Matrix, discard
from constrain.runtime.kernels.interface import FloatWeight, FourBitWeight, Int8Weight, Weight

PANEL = 16
_LARGEST_BLOCK = 64
_CACHE_LINE = 64
_WEIGHTS_AT_ONCE = 1 << 19
"""Weights are converted in parts, so that no second copy of a large one is ever whole."""

_ARENA_BYTES = 1 << 28


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Bytes that begin at a cache line. They take no memory until they are written."""
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


def floats(vector: Tensor) -> NDArray[np.float32]:
    return np.array(vector.detach().float().numpy(), np.float32, order="C")


class Packer:
    """Puts matrices one after another into large arrays, for which numpy asks the system for huge pages."""

    def __init__(self) -> None:
        self._free = aligned_zeros(0)
        self.packed_bytes = 0

    def pack(self, weight: Weight, consume: bool) -> Matrix:
        outputs = len(weight.values)
        bias = None if weight.bias is None else floats(_padded(weight.bias))
        match weight:
            case FloatWeight(values):
                dtype = _narrowest(values)
                data = self._fill(values, dtype, lambda panels: panels.mT, consume)
                return Matrix(str(dtype).removeprefix("torch."), outputs, values.shape[1], data, bias)
            case Int8Weight(values, absmax, threshold):
                data = self._fill(values, torch.int8, _int8_panels)
                scales, limit = floats(_padded(absmax.float()) / 127), threshold or math.inf
                return Matrix("int8", outputs, values.shape[1], data, bias, scales, threshold=limit)
            case FourBitWeight(values, absmax, block_size, code):
                inputs = 2 * values.shape[1]
                # The blocks of bitsandbytes run on from one row into the next, and ours do not.
                block = math.gcd(inputs, block_size, _LARGEST_BLOCK)
                by_row = absmax.repeat_interleave(block_size // block)[: outputs * inputs // block]
                data = self._fill(values, torch.uint8, _four_bit_panels)
                spread = self._fill(by_row.view(outputs, -1), torch.float32, lambda panels: panels.mT)
                return Matrix(
                    "4bit", outputs, inputs, data, bias, spread.view(np.float32), floats(code), block
                )

    def _fill(
        self, values: Tensor, dtype: torch.dtype, arrange: Callable[[Tensor], Tensor], consume: bool = False
    ) -> NDArray[Any]:
        """`arrange` takes [panel, output, input] to the order of the bytes."""
        outputs, width = values.shape
        size = -(-outputs // PANEL) * PANEL * width * dtype.itemsize
        if size > len(self._free):
            self._free = aligned_zeros(max(size, _ARENA_BYTES))
        data, self._free = self._free[:size], self._free[size:]
        self.packed_bytes += size
        targets = torch.from_numpy(data).view(dtype).view(-1, width)
        for part, target in zip(_parts(values), _parts(targets), strict=True):
            arranged = arrange(_padded(part).reshape(-1, PANEL, width))
            target.view(arranged.shape).copy_(arranged)
            if consume and part.is_contiguous():
                # The embeddings can be half of a small quantized model.
                discard(part.view(torch.uint8).numpy())
        return data


def _parts(values: Tensor) -> tuple[Tensor, ...]:
    return torch.split(values, max(_WEIGHTS_AT_ONCE // values.shape[1] // PANEL, 1) * PANEL)


def _padded(rows: Tensor) -> Tensor:
    """With zeros up to a whole number of panels."""
    missing = -len(rows) % PANEL
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows


def _narrowest(values: Tensor) -> torch.dtype:
    """Most float32 weights come from a 16-bit checkpoint. In 16 bits they give the same results, sooner."""
    for dtype in (torch.bfloat16, torch.float16) if values.dtype == torch.float32 else ():
        if all(torch.equal(part.to(dtype).float(), part) for part in _parts(values)):
            return dtype
    return values.dtype


def _int8_panels(panels: Tensor) -> Tensor:
    return torch.unflatten(panels, 2, (-1, 4)).transpose(1, 2)


def _four_bit_panels(panels: Tensor) -> Tensor:
    pairs = panels.reshape(len(panels), 4, 4, -1, 2, 2)
    low, high = pairs[..., 0, :], pairs[..., 1, :]
    quads = torch.stack([low >> 4 | high & 0xF0, low & 0x0F | high << 4], -1).flatten(-2)
    return quads.permute(0, 3, 1, 4, 2)
