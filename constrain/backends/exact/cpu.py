"""Calls the C++ kernels that define the hooks' sums on the CPU. Results are float32."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from constrain.runtime.kernels._kernels import Processor, instruction_sets
from constrain.runtime.kernels.cpu import torch_parallel_for

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def processor_for(instructions: str) -> Processor:
    return Processor(instructions, torch_parallel_for())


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
