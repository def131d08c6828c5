"""A torch function mode that replaces or refuses each operation whose rounding the shapes can change.

Modes belong to a thread, so other threads run the same model with torch's own kernels meanwhile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from constrain.backends.exact import rowwise
from constrain.backends.exact.linear import linear
from constrain.errors import ExactnessError

Function = Callable[..., Any]

_REFUSED = """
    addbmm addcdiv addcmul addmv baddbmm batch_norm bilinear bmm conv1d conv2d cumprod cumsum dot einsum elu
    group_norm grouped_mm _grouped_mm index_add index_add_ lerp log_softmax logsigmoid logsumexp mish mm mv
    norm normalize prod scaled_dot_product_attention scatter_add scatter_add_ softmax softplus std sum
    tensordot var
"""


def _addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight.T, bias)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Only an outer product, as rotary embeddings take, has no sum in it."""
    if left.shape[-1] != 1 or min(left.ndim, right.ndim) < 2:
        _refuse("matmul")
    return left * right


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p:
        raise ExactnessError("dropout is on; call model.eval()")
    return x


def _refuse(name: str, *args: Any, **kwargs: Any) -> None:
    raise ExactnessError(f"the model calls {name}, whose rounding depends on the shape of the batch")


def _replacements() -> dict[Function, Function]:
    by_name: dict[str, Function] = {name: partial(_refuse, name) for name in _REFUSED.split()}
    by_name |= {
        "__matmul__": _matmul,
        "__pow__": rowwise.power,
        "addmm": _addmm,
        "dropout": _dropout,
        "gelu": rowwise.gelu,
        "layer_norm": rowwise.layer_norm,
        "linear": linear,
        "matmul": _matmul,
        "mean": rowwise.mean,
        "pow": rowwise.power,
        "rms_norm": rowwise.rms_norm,
        "rsqrt": rowwise.rsqrt,
        "sigmoid": rowwise.sigmoid,
        "silu": rowwise.silu,
        "tanh": rowwise.tanh,
    }
    return {
        getattr(owner, name): replacement
        for name, replacement in by_name.items()
        for owner in (torch, Tensor, functional)
        if hasattr(owner, name)
    }


_REPLACEMENTS = _replacements()


class ExactOperations(TorchFunctionMode):
    needed = False
    """Whether any operation has been replaced."""

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Whole numbers, such as the positions counted from a mask, are exact as they are.
        if func in _REPLACEMENTS and not (args and _is_whole(args[0])):
            func = _REPLACEMENTS[func]
            self.needed = True
        return func(*args, **kwargs) if kwargs else func(*args)


def _is_whole(argument: object) -> bool:
    return isinstance(argument, Tensor) and not argument.is_floating_point()
