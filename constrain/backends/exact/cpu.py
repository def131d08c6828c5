"""Calls the C++ kernels in `native/`, which define exact mode's sums on the CPU. Results are float32."""

import ctypes
import sys

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from constrain.backends.exact._kernels import Processor, instruction_sets

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def processor_for(instructions: str) -> Processor:
    # Elsewhere than on Windows, a symbol is also looked for in the libraries that a library uses.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    return Processor(instructions, ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0)


_processor = processor_for(instruction_sets()[0])


def reads(tensor: Tensor) -> bool:
    """Whether the kernels can read this tensor. A subclass may keep its numbers in a form of its own."""
    return tensor.is_cpu and tensor.dtype in _DTYPES and type(tensor) in _PLAIN_TYPES


def linear(x: Tensor, weight: Tensor) -> Tensor:
    x = x.float().contiguous()
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    if not x.numel() or not out.numel():
        return out.zero_()
    _processor.linear(to_dlpack(x), to_dlpack(weight), to_dlpack(out), torch.get_num_threads())
    return out


def row_mean(x: Tensor) -> Tensor:
    x = x.float().contiguous()
    out = x.new_empty((*x.shape[:-1], 1))
    if out.numel():
        _processor.row_means(to_dlpack(x), to_dlpack(out), torch.get_num_threads())
    return out


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, cap: float
) -> Tensor:
    """`mask` is added to the scores, and hides a key with minus infinity. A `cap` of zero is none."""
    batch, heads, queries, width = query.shape
    query = _with_dense_rows(query.float())
    out = query.new_empty((batch, queries, heads, width))
    inputs = to_dlpack(query), to_dlpack(key), to_dlpack(value)
    biases = None if mask is None else to_dlpack(_with_dense_rows(mask))
    _processor.attend(*inputs, biases, causal, scale, cap, to_dlpack(out), torch.get_num_threads())
    return out


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
