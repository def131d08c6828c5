"""Chooses the exact forward pass of each innermost module of a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from constrain.backends.exact.linear import linear
from constrain.backends.exact.operations import ExactOperations, MixtureOperations
from constrain.backends.exact.quantized import four_bit_forward, int8_forward

Forward = Callable[..., Any]


def exact_forward(module: nn.Module) -> Forward | None:
    """What replaces the forward pass of `module`, or None if it needs no change of its own."""
    kind = type(module)
    if kind.__name__.endswith("Experts") and hasattr(kind.forward, "__wrapped__"):
        # transformers wraps a plain loop over the experts in a choice of grouped kernels.
        return partial(_with_operations, MixtureOperations, partial(kind.forward.__wrapped__, module))
    if next(module.children(), None) is not None or isinstance(module, nn.Embedding | nn.Identity):
        return None
    own: Forward = vars(module).get("_old_forward", module.forward)
    function = getattr(own, "__func__", None)
    if function is nn.Linear.forward:
        return partial(_linear, module)
    if function is Conv1D.forward:
        return partial(_transposed_linear, module)
    if getattr(function, "__module__", "").startswith("bitsandbytes"):
        quantized = {"Linear8bitLt.forward": int8_forward, "Linear4bit.forward": four_bit_forward}
        if (forward := quantized.get(getattr(function, "__qualname__", ""))) is not None:
            return partial(forward, module)
    return partial(
        _with_operations, MixtureOperations if kind.__name__.endswith("Router") else ExactOperations, own
    )


def _linear(module: Any, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


def _transposed_linear(module: Any, x: Tensor) -> Tensor:
    return linear(x, module.weight.T, module.bias)


def _with_operations(mode: type[ExactOperations], forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Norms and activations keep their own code, which differs a little between families."""
    with mode():
        return forward(*args, **kwargs)
