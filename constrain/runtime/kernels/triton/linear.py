"""Linear layers, on the weights as torch and bitsandbytes keep them, so that the card holds one copy.

A program multiplies 64 outputs with 64 tokens, and goes through the inputs from first to last.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from constrain.runtime.kernels.interface import FloatWeight, FourBitWeight, Int8Weight, Weight
from constrain.runtime.kernels.triton.launching import launch, launch_by_rows

_TILE = 64
_ALIGNMENT = 16


class Format(NamedTuple):
    """What the matrices of one launch must have in common."""

    kind: Literal["float", "int8", "4bit"]
    inputs: int
    threshold: float = math.inf
    block: int = 0
    code: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: Weight
    format: Format
    values: Tensor
    scales: Tensor
    """A row for each output. Float weights have none, and repeat `values` here."""


def pack(weight: Weight, dtype: torch.dtype, device: torch.device) -> Matrix:
    """Only weights that are misaligned, or in another type or place than the model's, are copied."""
    values = weight.values.to(device, dtype if isinstance(weight, FloatWeight) else None).contiguous()
    if values.data_ptr() % _ALIGNMENT:
        values = values.clone()
    outputs, inputs = values.shape
    match weight:
        case FloatWeight():
            return Matrix(weight, Format("float", inputs), values, values)
        case Int8Weight(_, absmax, threshold):
            scales = absmax.to(device, torch.float32) / 127
            return Matrix(weight, Format("int8", inputs, threshold or math.inf), values, scales[:, None])
        case FourBitWeight(_, absmax, block_size, code):
            # The blocks of bitsandbytes run on from one row into the next, and ours do not.
            block = math.gcd(2 * inputs, block_size, _TILE)
            scales = absmax.to(device, torch.float32)[:, None].expand(-1, block_size // block).contiguous()
            scales = scales.view(-1)[: outputs * 2 * inputs // block].view(outputs, -1)
            return Matrix(weight, Format("4bit", 2 * inputs, 0, block, tuple(code.tolist())), values, scales)


@triton.jit(do_not_specialize=["count"])
def _quantize(
    x: tl.tensor, levels: tl.tensor, outliers: tl.tensor, steps: tl.tensor, threshold: tl.tensor,
    count: tl.tensor, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Splits each row into int8 levels and its own outliers. NaN is one, so that it reaches the result."""
    row = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    feature = tl.arange(0, WIDTH)[None, :]
    place, inside = row[:, None] * SIZE + feature, (row[:, None] < count) & (feature < SIZE)
    values = tl.load(x + place, inside, 0.0).to(tl.float32)
    is_ordinary = tl.abs(values) < threshold
    ordinary = tl.where(is_ordinary, values, 0.0)
    step = tl.div_rn(tl.maximum(tl.max(tl.abs(ordinary), 1), 1e-30), 127.0)
    # Adding 1.5 * 2**23 leaves no bits for a fraction, which rounds to the nearest, ties to even.
    rounded = (tl.div_rn(ordinary, step[:, None]) + 12582912.0) - 12582912.0
    tl.store(levels + place, rounded.to(tl.int8), inside)
    tl.store(outliers + place, tl.where(is_ordinary, 0.0, values), inside)
    tl.store(steps + row, step, row < count)


@triton.jit
def _four_bit_tile(
    values: tl.tensor, scales: tl.tensor, code: tl.tensor, output: tl.tensor, start: tl.tensor,
    INPUTS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pair = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
    packed = tl.load(values + output * (INPUTS // 2) + pair, pair < INPUTS // 2, 0)
    indices = tl.reshape(tl.interleave(packed >> 4, packed & 15), (TILE * DEPTH,)).to(tl.int32)
    # A load for each weight would be staged through shared memory, as the weights themselves are.
    levels = tl.gather(code, indices, 0)
    block = start // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]
    absmax = tl.load(scales + output * (INPUTS // BLOCK) + block, block < INPUTS // BLOCK, 0.0)
    return tl.reshape(tl.reshape(levels, (TILE, DEPTH // BLOCK, BLOCK)) * absmax[:, :, None], (TILE, DEPTH))


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor, levels: tl.tensor, steps: tl.tensor, tiles: tl.tensor, code: tl.tensor, bias: tl.tensor,
    out: tl.tensor, rows: tl.tensor, KIND: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """For int8, `x` holds only the outliers."""
    dtype: tl.constexpr = x.dtype.element_ty
    stored: tl.constexpr = dtype if KIND == "float" else tl.int8 if KIND == "int8" else tl.uint8
    entry = tiles + 3 * tl.program_id(1)
    values = tl.multiple_of(tl.load(entry).to(tl.pointer_type(stored)), 16)
    scales = tl.load(entry + 1).to(tl.pointer_type(tl.float32))
    # A matrix's last tile repeats its last output, into columns that nothing reads.
    output = tl.minimum(tl.arange(0, TILE), tl.load(entry + 2).to(tl.int32) - 1)[:, None]
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    total, whole = tl.full((TILE, TILE), 0, tl.float32), tl.full((TILE, TILE), 0, tl.int32)
    code = tl.load(code + tl.arange(0, 16))
    for start in range(0, INPUTS, DEPTH):
        term = start + tl.arange(0, DEPTH)
        place, inside = token * INPUTS + term[:, None], (token < rows) & (term[:, None] < INPUTS)
        if KIND == "4bit":
            weights = _four_bit_tile(values, scales, code, output, start, INPUTS, BLOCK, TILE, DEPTH)
        else:
            weights = tl.load(values + output * INPUTS + term[None, :], term[None, :] < INPUTS, 0)
        if KIND == "int8":
            whole = tl.dot(weights, tl.load(levels + place, inside, 0), whole, out_dtype=tl.int32)
        total = tl.dot(weights.to(dtype), tl.load(x + place, inside, 0.0), total, input_precision="ieee")
    if KIND == "int8":
        total += whole.to(tl.float32) * tl.load(steps + token, token < rows, 0.0)
        total *= tl.load(scales + output)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    tl.store(out + token * WIDTH + column, total + tl.load(bias + column), token < rows)


class Linear:
    """Matrices of one format that take the same input. One launch serves them all, to fill the card."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._format, device = matrices[0].format, matrices[0].values.device
        self._counts = [len(matrix.values) for matrix in matrices]
        *self._starts, width = accumulate((-(-count // _TILE) * _TILE for count in self._counts), initial=0)
        self._bias = torch.zeros(width, dtype=torch.float32, device=device)
        tiles = []
        for matrix, start, count in zip(matrices, self._starts, self._counts, strict=True):
            if matrix.weight.bias is not None:
                self._bias[start : start + count] = matrix.weight.bias
            first = torch.arange(0, count, _TILE, device=device)
            addresses = [
                each.data_ptr() + first * (each.shape[1] * each.itemsize)
                for each in (matrix.values, matrix.scales)
            ]
            tiles.append(torch.stack([*addresses, (count - first).clamp(max=_TILE)], 1))
        self._tiles = torch.cat(tiles)
        """For each tile of outputs: where its weights and its scales are, and how many outputs it has."""

        self._code = torch.tensor(self._format.code or [0.0] * 16, dtype=torch.float32, device=device)

    def __call__(self, x: Tensor) -> list[Tensor]:
        (kind, inputs, threshold, block, _), rows = self._format, len(x)
        x = levels = steps = x.contiguous()
        if kind == "int8":
            levels, steps = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
            whole, x = x, x.new_empty(x.shape)
            launch_by_rows(_quantize, rows, inputs, whole, levels, x, steps, float(threshold))
        out = x.new_empty(rows, len(self._bias))
        # A card's shared memory holds fewer inputs in float32.
        depth = 128 if x.itemsize == 2 else 64
        shape = {"INPUTS": inputs, "WIDTH": len(self._bias), "BLOCK": block, "TILE": _TILE, "DEPTH": depth}
        # The tokens vary fastest, so the programs that read the same weights run together.
        grid = triton.cdiv(rows, _TILE), len(self._tiles)
        launch(_linear, grid, x, levels, steps, self._tiles, self._code, self._bias, out, rows, kind, **shape)
        return [out.narrow(1, start, count) for start, count in zip(self._starts, self._counts, strict=True)]
