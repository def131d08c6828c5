"""Reads the LoRA adapters that peft has put on a model. It needs no import of peft."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from constrain.runtime.kernels.interface import FloatWeight

_LAYERS = {
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.bnb.Linear4bit",
    "peft.tuners.lora.bnb.Linear8bitLt",
}
_RANK_MULTIPLE = 16


def unwrapped(model: Any) -> Any:
    """The model inside a `PeftModel`, whose forward pass adds nothing for LoRA. Any other, as it is."""
    is_wrapper = type(model).__module__ == "peft.peft_model" and model.active_peft_config.peft_type == "LORA"
    return model.get_base_model() if is_wrapper else model


def is_lora(module: nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in _LAYERS


def base_modules(module: Any) -> Iterator[nn.Module]:
    """Like `module.modules()`, as they were before the adapters came."""
    if is_lora(module):
        module = module.base_layer
    yield module
    for child in module.children():
        yield from base_modules(child)


def switches(layer: Any) -> tuple[object, ...]:
    """All that peft can change about a layer without touching a weight or a module."""
    return layer.disable_adapters, layer.merged, *layer.active_adapters, *layer.scaling.values()


def read_adapters(layer: Any, dtype: torch.dtype) -> list[tuple[FloatWeight, FloatWeight]]:
    """The two matrices of each adapter in use. The second holds the scale, and zeros fill up the rank."""
    pairs = []
    for name in () if layer.disable_adapters or layer.merged else layer.active_adapters:
        if name in layer.lora_A:
            down, up, scale = layer.lora_A[name].weight.data, layer.lora_B[name], layer.scaling[name]
            missing, bias = -len(down) % _RANK_MULTIPLE, None if up.bias is None else up.bias.data * scale
            first = FloatWeight(pad(down, (0, 0, 0, missing)).to(dtype))
            pairs.append((first, FloatWeight(pad(up.weight.data * scale, (0, missing)).to(dtype), bias)))
    return pairs
