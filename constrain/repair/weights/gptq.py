"""Rounds one matrix onto a grid of bitsandbytes, so that its outputs on given inputs move least.

This is GPTQ (Frantar et al., 2022): columns are rounded one by one, and the later ones make up for the error.
"""

from typing import NamedTuple

import torch
from bitsandbytes.functional import get_4bit_type
from torch import Tensor

_DAMPING = 0.1
"""The pull towards the original weights, in median diagonals of the Hessian. It keeps the fit general."""

_JITTER = 1e-4
"""A few features are thousands of times the rest, and float32's error in their products must not show."""

_SCALE_FACTORS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)
_COLUMNS_AT_ONCE = 128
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
        self._block = None if is_int8 else 64
        ascending, self._codes = self.levels.sort(stable=True)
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


def round_matrix(weight: Tensor, hessian: Tensor, drift: Tensor, grid: Grid) -> Rounded:
    """The matrix Q on the grid that brings Q x close to the wanted outputs y.

    `hessian` is the sum of x xᵀ over the inputs, and `drift` that of (y - `weight` x) xᵀ.
    """
    energy = hessian.diagonal()
    damped = hessian + torch.diag(_DAMPING * energy.median() + _JITTER * energy + _TINY)
    # Columns are rounded from the last to the first, so the strongest inputs have the most left to help them.
    order = energy.argsort(stable=True)
    factor = torch.linalg.cholesky(damped[order][:, order].double()).float()
    best = weight.clone()
    best[:, order] += torch.cholesky_solve(drift.T[order], factor).T
    scales = _search_scales(best, damped.diagonal(), grid)
    codes = torch.empty_like(best, dtype=torch.uint8)
    codes[:, order] = _round_columns(best.T[order], grid.spread(scales, best).T[order], factor, grid).T
    return Rounded(codes.contiguous(), scales)


def _search_scales(weight: Tensor, importance: Tensor, grid: Grid) -> Tensor:
    """Clipping a block's largest weight can buy a finer grid for those that matter."""
    blocks, importance = grid.blocks(weight), grid.blocks(importance.expand_as(weight))
    candidates = blocks.new_tensor(_SCALE_FACTORS)[:, None] * blocks.abs().amax(1).clamp_min(_TINY)
    errors = []
    for scales in candidates[:, :, None]:
        error = blocks - grid.levels[grid.nearest(blocks / scales)] * scales
        errors.append((error.square_() * importance).sum(1))
    return candidates.gather(0, torch.stack(errors).argmin(0)[None])[0]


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
