"""Rounds matrices onto a grid of bitsandbytes, so that their outputs on given inputs move least.

This is GPTQ (Frantar et al., 2022): columns are rounded one by one, and the rest make up for each error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from bitsandbytes.functional import get_4bit_type
from torch import Tensor

BLOCK_SIZE = 64

_DAMPING = 0.1
"""The pull towards the original weights, in median diagonals of the Hessian. It keeps the fit general."""

_JITTER = 1e-4
"""A few features are thousands of times the rest, and float32's error in their products must not show."""

_SCALE_FACTORS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)
_TABLE_STEPS = 2048
_COLUMNS_AT_ONCE = 48
_TINY = 1e-12


class Rounded(NamedTuple):
    codes: Tensor
    """[output, input], each an index into the grid's levels."""

    scales: Tensor
    """One for each block."""


class Grid:
    """A weight is one of the `levels` times the scale of its block. Blocks run on across rows."""

    def __init__(self, precision: str, device: torch.device) -> None:
        is_int8 = precision == "int8"
        levels = torch.arange(-127, 128) / 127 if is_int8 else get_4bit_type(precision, device="cpu")
        self.levels: Tensor = levels.to(device)
        self._block = None if is_int8 else BLOCK_SIZE
        self._codes = self.levels.argsort(stable=True)
        ascending = self.levels[self._codes]
        self._edges = (ascending[1:] + ascending[:-1]) / 2

    def nearest(self, values: Tensor) -> Tensor:
        return self._codes[torch.bucketize(values, self._edges)]

    def blocks(self, matrix: Tensor) -> Tensor:
        """[block, weight], with zeros after the last weight."""
        size = self._block or matrix.shape[1]
        return torch.nn.functional.pad(matrix.flatten(), (0, -matrix.numel() % size)).view(-1, size)

    def spread(self, scales: Tensor, like: Tensor) -> Tensor:
        """The scale of each weight of a matrix."""
        return scales.repeat_interleave(self._block or like.shape[1])[: like.numel()].view(like.shape)

    def values(self, rounded: Rounded) -> Tensor:
        return self.levels[rounded.codes.long()] * self.spread(rounded.scales, rounded.codes)


def round_matrices(
    weights: Sequence[Tensor], hessian: Tensor, correlation: Tensor, grid: Grid
) -> list[Rounded]:
    """For matrices that read the same inputs x, those on the grid that come closest to the wanted outputs y.

    `hessian` is the sum of x xᵀ. With W the matrices stacked, `correlation` is the sum of (y - W x) xᵀ.
    """
    energy, heights = hessian.diagonal(), [len(each) for each in weights]
    damped = hessian + torch.diag(_DAMPING * energy.median() + _JITTER * energy + _TINY)
    # Columns are rounded from last to first, so the strongest inputs have the most left to help them.
    order = energy.argsort(stable=True)
    factor = torch.linalg.cholesky(damped[order][:, order].double()).float()
    best = torch.cat(list(weights))
    best[:, order] += torch.cholesky_solve(correlation.T[order], factor).T
    parts = torch.split(best, heights)
    scales = [_search_scales(part, damped.diagonal(), grid) for part in parts]
    spread = torch.cat([*map(grid.spread, scales, parts)])
    codes = _round_columns(best.T[order], spread.T[order], factor, grid)[order.argsort()].T
    return [
        Rounded(part.contiguous(), each)
        for part, each in zip(torch.split(codes, heights), scales, strict=True)
    ]


def _search_scales(weight: Tensor, importance: Tensor, grid: Grid) -> Tensor:
    """Clipping a block's largest weight can buy a finer grid for those that matter."""
    blocks, importance = grid.blocks(weight), grid.blocks(importance.expand_as(weight))
    largest = blocks.abs().amax(1).clamp_min(_TINY)
    # The error of a weight depends only on its share of the largest, so a table holds it for each factor.
    factors = blocks.new_tensor(_SCALE_FACTORS)[:, None]
    shares = torch.linspace(-1, 1, 2 * _TABLE_STEPS + 1, device=blocks.device)
    tables = (shares - grid.levels[grid.nearest(shares / factors)] * factors).square()
    places = ((blocks / largest[:, None] + 1) * _TABLE_STEPS + 0.5).int().flatten()
    errors = [(table.index_select(0, places).view_as(blocks) * importance).sum(1) for table in tables]
    return largest * factors[torch.stack(errors).argmin(0), 0]


def _round_columns(columns: Tensor, scales: Tensor, factor: Tensor, grid: Grid) -> Tensor:
    """With H = L Lᵀ the loss is |Lᵀ e|², and its term k holds only the errors of the columns from k on."""
    feedback = (factor / factor.diagonal()).T.contiguous()
    errors, codes = torch.zeros_like(columns), torch.empty_like(columns, dtype=torch.uint8)
    for stop in range(len(columns), 0, -_COLUMNS_AT_ONCE):
        start = max(stop - _COLUMNS_AT_ONCE, 0)
        wanted = columns[start:stop] + feedback[start:stop, stop:] @ errors[stop:]
        for k in reversed(range(start, stop)):
            column = wanted[k - start] + feedback[k, k + 1 : stop] @ errors[k + 1 : stop]
            codes[k] = code = grid.nearest(column / scales[k])
            errors[k] = columns[k] - grid.levels[code] * scales[k]
    return codes
