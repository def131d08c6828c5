"""A torch function mode that lets through only the operations that it knows to be exact, or can replace.

Modes belong to a thread, so other threads run the same model with torch's own kernels meanwhile.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from constrain.backends.exact import experts, rowwise
from constrain.backends.exact.linear import linear
from constrain.errors import ExactnessError

Function = Callable[..., Any]

_KEEP_NUMBERS = """
    __get__ __set__ __getitem__ __setitem__ __len__ __iter__ __bool__ __int__ __float__ __hash__ __repr__
    __format__ __deepcopy__ _has_compatible_shallow_copy_type as_strided as_tensor bfloat16 broadcast_tensors
    broadcast_to cat chunk clone concat concatenate contiguous copy cpu cuda data_ptr detach diag dim double
    element_size embedding empty_like expand expand_as fill flatten flip float full_like gather get_device
    half index_copy index_fill index_put index_select int is_complex is_contiguous is_floating_point is_pinned
    item long masked_fill masked_scatter movedim narrow ndimension new new_empty new_full new_ones new_tensor
    new_zeros numel ones_like pad permute pin_memory repeat repeat_interleave requires_grad reshape reshape_as
    result_type roll scatter select size split split_with_sizes squeeze stack storage_offset stride swapaxes t
    take_along_dim tensor tensor_split tile to tolist transpose tril triu type type_as unbind unflatten unfold
    unsqueeze untyped_storage view view_as where zero zeros_like
"""
_COMPARE = """
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ abs all amax amin any argmax argmin bool clamp clamp_max
    clamp_min clip eq equal ge gt isfinite isinf isnan le lt max maximum min minimum nan_to_num ne nonzero
    relu relu6 sign
"""
_ROUND_EACH_NUMBER = """
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__ __truediv__ __rtruediv__
    __itruediv__ __rdiv__ __idiv__ __floordiv__ __neg__ add ceil cos div erf exp floor leaky_relu log mul
    multiply neg outer reciprocal round sin sqrt square sub true_divide
"""
_EXACT = {
    name + in_place
    for name in (_KEEP_NUMBERS + _COMPARE + _ROUND_EACH_NUMBER).split()
    for in_place in ("", "_")
}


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


def _refuse(name: str) -> None:
    raise ExactnessError(f"the model calls {name}, whose rounding may depend on the shape of the batch")


def _by_function(by_name: dict[str, Function]) -> dict[Function, Function]:
    return {
        getattr(owner, name): replacement
        for name, replacement in by_name.items()
        for owner in (torch, Tensor, functional)
        if hasattr(owner, name)
    }


_REPLACEMENTS = _by_function(
    {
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
)


class ExactOperations(TorchFunctionMode):
    needed = False
    """Whether any operation has been replaced."""

    replacements = _REPLACEMENTS

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        # Whole numbers, such as the positions counted from a mask, are exact as they are.
        if name not in _EXACT and _has_floats((*args, *kwargs.values())) and not _is_ours(func):
            if func not in self.replacements:
                _refuse(name)
            func, self.needed = self.replacements[func], True
        return func(*args, **kwargs)


class MixtureOperations(ExactOperations):
    """For routers and experts, where a row is one token's. Elsewhere a sum could run over padded keys."""

    replacements = _REPLACEMENTS | _by_function(
        {
            # An expert adds to each of its tokens once, and the experts come in the order of their numbers.
            "index_add_": Tensor.index_add_,
            "softmax": experts.softmax,
            "sum": experts.total,
            "topk": experts.topk,
        }
    )


def _has_floats(arguments: Iterable[object]) -> bool:
    return any(
        (each.is_floating_point() or each.is_complex())
        if isinstance(each, Tensor)
        else isinstance(each, list | tuple) and _has_floats(each)
        for each in arguments
    )


def _is_ours(function: Function) -> bool:
    """The exact layers and attention are dispatched through the mode, which suspends it for them."""
    return (getattr(getattr(function, "func", function), "__module__", None) or "").startswith(__package__)
