"""Reads the weights of a transformers layer, as torch or bitsandbytes keeps them. Nothing is changed."""

from typing import Any

import torch
from torch import Tensor

from constrain.runtime.kernels.interface import FloatWeight, FourBitWeight, Int8Weight, Weight

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def read_weight(layer: Any) -> Weight | None:
    """Those of a linear layer or an embedding, or None if they are in a form that the kernels do not read."""
    weight, bias = layer.weight, getattr(layer, "bias", None)
    if getattr(layer, "in_features", weight.shape[-1]) % 8:
        return None
    match type(layer).__name__:
        case "Linear8bitLt":
            # The layer's first stock pass moves these from the parameter to the state.
            holder = layer.state if weight.CB is None or weight.SCB is None else weight
            if holder.CB is None or layer.state.has_fp16_weights:
                return None
            return Int8Weight(holder.CB, holder.SCB, layer.state.threshold, bias)
        case "Linear4bit":
            state = weight.quant_state
            if state is None or getattr(state, "packing_format_for_cpu", False):
                return None
            values = weight.data.reshape(-1).view(torch.uint8).view(layer.out_features, -1)
            return FourBitWeight(values, block_scales(state), state.blocksize, state.code, bias)
    is_plain = type(weight) is torch.nn.Parameter and weight.dtype in FLOAT_TYPES
    return FloatWeight(weight.data, bias) if is_plain else None


def block_scales(state: Any) -> Tensor:
    """The `absmax` of a 4-bit weight, which double quantization has quantized in its turn."""
    scales: Tensor = state.absmax
    if state.nested:
        from bitsandbytes.functional import dequantize_blockwise

        scales = dequantize_blockwise(scales, state.state2) + state.offset
    return scales
