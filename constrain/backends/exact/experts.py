"""What a mixture of experts needs besides linear layers: its router's softmax, sum and top-k."""

from typing import Any

import torch
from torch import Tensor

from constrain.backends.exact.rowwise import row_mean
from constrain.errors import ExactnessError


def _check_last(x: Tensor, dim: int | None) -> None:
    if dim not in (-1, x.ndim - 1):
        raise ExactnessError("a router combines something other than one token's scores")


def total(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    _check_last(x, dim)
    result = (row_mean(x) * x.shape[-1]).to(x.dtype)
    return result if keepdim else result.squeeze(-1)


def softmax(
    x: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> Tensor:
    _check_last(x, dim)
    weights = (x.float() - x.amax(-1, keepdim=True)).exp()
    return (weights / total(weights, -1, keepdim=True)).to(dtype or x.dtype)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Ties go to the lowest index. torch breaks them as its algorithm for the shape happens to."""
    _check_last(x, dim)
    values, indices = x.sort(dim=-1, descending=largest, stable=True)
    return torch.return_types.topk((values[..., :k].contiguous(), indices[..., :k].contiguous()))
