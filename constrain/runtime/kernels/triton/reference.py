"""What each Triton kernel should compute, in plain torch and float64, for one sequence from its start."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from constrain.runtime.kernels.interface import Activation, FloatWeight, FourBitWeight, Int8Weight, Weight

_OUTPUTS_AT_ONCE = 1024


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    parts = x.double().reshape(len(x), -1, len(weight))
    return (parts * (parts.square().mean(2, keepdim=True) + epsilon).rsqrt() * weight).flatten(1)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.double()[:, None].chunk(2, 2)
    first, second = x.double().reshape(len(x), -1, angles.shape[1]).chunk(2, 2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 2).flatten(1)


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    x = gate.double()
    return (functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")) * up


def linear(x: Tensor, weight: Weight) -> Tensor:
    rows = _quantized(x.float(), weight.threshold) if isinstance(weight, Int8Weight) else x.double()
    parts = torch.split(torch.arange(len(weight.values), device=weight.values.device), _OUTPUTS_AT_ONCE)
    result = torch.cat([rows @ _dequantized(weight, part, x.dtype).to(rows).T for part in parts], 1)
    return result if weight.bias is None else result + weight.bias.to(result)


def _quantized(x: Tensor, threshold: float) -> Tensor:
    is_ordinary = x.abs() < (threshold or math.inf)
    top = (x.abs() * is_ordinary).amax(1, keepdim=True).clamp(min=1e-30)
    # On a GPU torch divides by a Python number inexactly, which would round a tie the other way.
    step = top / torch.full_like(top, 127)
    return torch.where(is_ordinary, (x / step).round().double() * step, x)


def _dequantized(weight: Weight, outputs: Tensor, dtype: torch.dtype) -> Tensor:
    values = weight.values[outputs]
    match weight:
        case FloatWeight():
            return values.to(dtype)
        case Int8Weight(_, absmax):
            return values.double() * absmax[outputs, None] / 127
        case FourBitWeight(_, absmax, block_size, code):
            levels = code.to(values.device)[torch.stack([values >> 4, values & 15], 2).flatten(1).long()]
            places = outputs[:, None] * levels.shape[1] + torch.arange(levels.shape[1], device=values.device)
            return (levels * absmax[places // block_size]).to(dtype)


def attend(
    query: Tensor, key: Tensor, value: Tensor, size: int, window: int, scale: float, cap: float
) -> Tensor:
    count, heads = len(query), key.shape[1] // size
    queries = query.double().reshape(count, heads, -1, size)
    keys, values = (each.double().reshape(count, heads, size) for each in (key, value))
    scores = torch.einsum("qhgf,khf->hgqk", queries, keys) * scale
    if cap:
        scores = torch.tanh(scores / cap) * cap
    positions = torch.arange(count, device=query.device)
    distance = positions[:, None] - positions
    weights = scores.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(3)
    return torch.einsum("hgqk,khf->qhgf", weights, values).flatten(1)
