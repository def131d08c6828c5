"""Linear layers in plain torch, for any device.

A matrix library picks its order of summation by the shapes of a call, so each weight is only ever multiplied
with tiles of one height. Some libraries sum the rows at a tile's edge in another order than the rest. The
height is therefore the tallest at which a test finds all rows alike.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

TILE_HEIGHTS = (64, 48, 32, 16, 8, 4, 2, 1)
_LARGEST_PANEL = 1 << 26
"""Weights per call, which bounds the memory of the test."""
_ALIGNMENT = 64
_ROUNDS = 32


class _Layout(NamedTuple):
    """Everything but the row count by which a library may choose its kernel."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int
    dtype: torch.dtype
    device: torch.device
    settings: object


def tiled_linear(x: Tensor, weight: Tensor) -> Tensor:
    results = []
    for panel in torch.split(weight, max(_LARGEST_PANEL // weight.shape[1] // 256, 1) * 256):
        place = panel.stride(), panel.data_ptr() % _ALIGNMENT
        height = _height(_Layout(panel.shape, *place, panel.dtype, panel.device, _settings()))
        results.append(in_tiles(partial(functional.linear, weight=panel), x, height))
    return results[0] if len(results) == 1 else torch.cat(results, -1)


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, height: int) -> Tensor:
    """`function` of the rows of `x`, called on tiles of one shape, one layout and one alignment."""
    rows = x.reshape(-1, x.shape[-1])
    results = []
    for part in torch.split(rows, height):
        tile = part.new_zeros(height, rows.shape[1])
        tile[: len(part)] = part
        results.append(function(tile)[: len(part)])
    return torch.cat(results).view(*x.shape[:-1], results[0].shape[1])


def _settings() -> object:
    matmul = torch.backends.cuda.matmul
    reductions = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
    return torch.get_num_threads(), matmul.fp32_precision, reductions


@lru_cache(maxsize=256)
def _height(layout: _Layout) -> int:
    weight, rows = _cancelling(layout)

    def sums_rows_alike(height: int) -> bool:
        products = (functional.linear(row.repeat(height, 1), weight).nan_to_num_() for row in rows)
        return all(bool((sums == sums[0]).all()) for sums in products)

    return next(filter(sums_rows_alike, TILE_HEIGHTS))


def _cancelling(layout: _Layout) -> tuple[Tensor, Tensor]:
    """A weight and rows whose products cancel in pairs, leaving only the sums' rounding error.

    That error is a fingerprint of the order. With ordinary numbers, rounding the result to 16 bits hides it.
    """
    (outputs, inputs), patterns = layout.shape, 61
    count, half = patterns + _ROUNDS, inputs // 2
    random = torch.Generator().manual_seed(0)
    normal = partial(torch.randn, generator=random, dtype=torch.float32, device="cpu")
    terms = normal(count, half) * normal(count, half).mul(2.0).exp().clamp(max=32)
    shuffled = terms[:, torch.randperm(half, generator=random, device="cpu")]
    shuffled[:patterns] *= -1
    # An odd term out is about as small as the error, so that it shows when it is added and hides nothing.
    terms = torch.cat([terms, shuffled, normal(count, inputs % 2) / 256], 1)
    # Thirds fill every bit, so that the products round in float64 too.
    terms = terms.to(layout.device, layout.dtype) / 3

    offset = layout.misalignment // layout.dtype.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    weight = terms.new_empty(offset + span).as_strided(layout.shape, layout.strides, offset)
    for start in range(0, outputs, patterns):
        weight[start : start + patterns] = terms[: min(patterns, outputs - start)]
    return weight, terms[patterns:]
