"""Sums, norms and activations whose result for a row does not depend on the rest of the tensor.

Activations are built from `exp` and `erf`, since torch's fused ones round differently in a kernel's vector
body and in its scalar tail.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from constrain.backends.exact import cpu
from constrain.errors import ExactnessError

_ONE = torch.tensor(1.0, dtype=torch.float32, device="cpu")


def unrounded_mean(x: Tensor) -> Tensor:
    """The mean of each row of float32, after rounding it to a grid on which float64 adds without error."""
    shift = x.abs().amax(-1, keepdim=True).mul_(4.0)
    return (x + shift).sub_(shift).sum(-1, keepdim=True, dtype=torch.float64).div_(x.shape[-1]).float()


def row_mean(x: Tensor) -> Tensor:
    """The mean over the last dimension, in float32, with that dimension kept."""
    return cpu.row_mean(x) if cpu.reads(x) else unrounded_mean(x.float())


def mean(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim not in (-1, x.ndim - 1):
        raise ExactnessError("the model takes a mean that is not over one token's features")
    result = row_mean(x).to(x.dtype)
    return result if keepdim else result.squeeze(-1)


def rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _normalize(x.float(), normalized_shape, weight, eps).to(x.dtype)


def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    result = _normalize(x.float() - row_mean(x), normalized_shape, weight, eps)
    return (result if bias is None else result.add_(bias)).to(x.dtype)


def _normalize(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    if len(shape) != 1:
        raise ExactnessError("the model normalises over more than one dimension")
    result = x / row_mean(x * x).add_(eps).sqrt_()
    return result if weight is None else result.mul_(weight)


def _one_plus_exp(x: Tensor) -> Tensor:
    # Overflow and underflow are far slower than the common path, and change nothing that shows.
    return x.clamp_(-80.0, 80.0).exp_().add_(_ONE)


def sigmoid(x: Tensor) -> Tensor:
    return _one_plus_exp(-x.float()).reciprocal_().to(x.dtype)


def silu(x: Tensor, inplace: bool = False) -> Tensor:
    wide = x.float()
    divisor = _one_plus_exp(-wide)
    result = torch.div(wide, divisor, out=divisor)
    return x.copy_(result) if inplace else result.to(x.dtype)


def tanh(x: Tensor) -> Tensor:
    return _one_plus_exp(x.float() * -2.0).reciprocal_().mul_(2.0).sub_(1.0).to(x.dtype)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    wide = x.float()
    if approximate == "none":
        return (wide * math.sqrt(0.5)).erf_().add_(1.0).mul_(wide).mul_(0.5).to(x.dtype)
    inner = (wide * wide).mul_(0.044715).add_(1.0).mul_(wide).mul_(-2.0 * math.sqrt(2.0 / math.pi))
    return (wide / _one_plus_exp(inner)).to(x.dtype)


def rsqrt(x: Tensor) -> Tensor:
    return x.float().rsqrt().to(x.dtype)


def power(x: Tensor, exponent: float) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (2, 3, -0.5):
        raise ExactnessError("the model takes a power other than a square, a cube or an inverse root")
    if exponent == -0.5:
        return rsqrt(x)
    return x * x if exponent == 2 else (x.float() * x).mul_(x).to(x.dtype)
