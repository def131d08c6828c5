"""Exact forward passes for the int8 and 4-bit layers of bitsandbytes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from constrain.backends.exact.linear import linear
from constrain.backends.exact.tiles import in_tiles
from constrain.errors import ExactnessError

_FUSED_TILE = 16
_EXACT_TERMS = 1024
"""This many products of two int8 numbers add up to at most 2**24, which float32 holds without rounding."""
_CPU_MULTIPLIES_INT8 = bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def int8_forward(layer: Any, x: Tensor) -> Tensor:
    """LLM.int8 with the outliers of each row chosen from that row alone."""
    # The layer's first stock pass moves these from the parameter to the state.
    weight, scales = layer.weight.CB, layer.weight.SCB
    if weight is None or scales is None:
        weight, scales = layer.state.CB, layer.state.SCB
    if weight is None or layer.state.has_fp16_weights:
        raise ExactnessError("an int8 layer keeps 16-bit weights; load it without llm_int8_has_fp16_weight")

    rows = x.reshape(-1, x.shape[-1]).float()
    outliers = None
    if layer.state.threshold > 0:
        large = rows.abs() >= layer.state.threshold
        if len(columns := large.any(0).nonzero().squeeze(1)):
            outliers = _outlier_product(rows[:, columns] * large[:, columns], weight[:, columns])
            rows = rows.masked_fill(large, 0.0)
    steps = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(127.0)
    result = _int8_product((rows / steps).round_().to(torch.int8), weight).float().mul_(steps)
    if outliers is not None:
        result.add_(outliers)
    result.mul_(scales / 127.0)
    if layer.bias is not None:
        result.add_(layer.bias.to(x.dtype))
    return result.to(x.dtype).view(*x.shape[:-1], -1)


def _outlier_product(outliers: Tensor, weight: Tensor) -> Tensor:
    """Multiples of 2**-12 times int8 weights add up exactly, so other rows' columns add only zeros."""
    return (outliers.mul_(4096.0).round_().double() @ weight.double().T).float().div_(4096.0)


def _int8_product(rows: Tensor, weight: Tensor) -> Tensor:
    if rows.is_cpu and not _CPU_MULTIPLIES_INT8:
        # Here bitsandbytes may multiply in plain float32, which can round.
        return multiply(rows, weight)
    product: Tensor = torch.ops.bitsandbytes.int8_linear_matmul.default(rows, weight)
    return product


def multiply(rows: Tensor, weight: Tensor) -> Tensor:
    """The int32 product of int8 `rows` and the transpose of an int8 `weight`."""
    parts = zip(torch.split(rows, _EXACT_TERMS, -1), torch.split(weight, _EXACT_TERMS, -1), strict=True)
    products = [torch.nn.functional.linear(left.float(), right.float()).int() for left, right in parts]
    return sum(products[1:], products[0])


def four_bit_forward(layer: Any, x: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    if x.is_cpu and getattr(layer, "support_avx512bf16_for_cpu", False):
        # On these processors the layer repacks its weight into a form that only its own kernel reads.
        return in_tiles(partial(type(layer).forward, layer), x, _FUSED_TILE)
    dtype = layer.compute_dtype or x.dtype
    weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(dtype)
    return linear(x.to(dtype), weight, layer.bias).to(x.dtype)
