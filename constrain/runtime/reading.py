"""Turns a loaded transformers model of a known family into the runtime's `Model`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

from constrain.runtime import lora
from constrain.runtime.kernels._kernels import release_free_memory
from constrain.runtime.kernels.interface import Activation, Kernels, Matrix, PageShape
from constrain.runtime.model import Adapted, Attention, Layer, Model, Norm, Rotary
from constrain.runtime.weights import FLOAT_TYPES, read_weight

_CLASSES = {
    *(f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3")),
    "Gemma3ForConditionalGeneration",
}
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_STOCK_CODE = ("transformers.models.", "transformers.activations", "torch.nn.", "bitsandbytes.nn.")
_RECORDING_HOOKS = "transformers.utils.output_capturing"
"""They stay on a model after one call with `output_hidden_states`, and change no result."""

LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
_NO_WINDOW = 1 << 40


def is_supported(model: Any) -> bool:
    """Whether the runtime computes what this model does. Hooks and patched layers rule it out."""
    model = lora.unwrapped(model)
    if type(model).__name__ not in _CLASSES or model.dtype not in FLOAT_TYPES:
        return False
    body = _body(model)
    modules = [*lora.base_modules(body), *lora.base_modules(model.lm_head)]
    weighted = [module for module in modules if isinstance(module, nn.Linear | nn.Embedding)]
    return (
        all(map(_is_stock, model.modules()))
        and model.device.type in ("cpu", "cuda")
        and all(parameter.device == model.device for parameter in model.parameters())
        and _activation(body.config) in _ACTIVATIONS
        and _is_as_built(model)
        and all(read_weight(module) is not None for module in weighted)
        and all(layer.self_attn.is_causal and layer.self_attn.head_dim % 2 == 0 for layer in body.layers)
        and not any(kind in str(body.rotary_emb.rope_type) for kind in LENGTH_DEPENDENT_ROPE)
    )


def watch(model: Any) -> Callable[[], bool]:
    """A quick test of whether, since this call, hooks, layers, adapters or weights have changed."""
    modules = list(model.modules())
    parts = [each for module in modules for each in (module._forward_hooks, module._forward_pre_hooks)]
    parts += [module._modules for module in modules if module._modules]
    # Torch counts no writes to an inference tensor, and none that go through `data`.
    weights = [weight for weight in model.parameters() if not weight.is_inference()]
    adapted = [*filter(lora.is_lora, modules)]

    def versions() -> list[object]:
        return [*(weight._version for weight in weights), *map(lora.switches, adapted)]

    known, before = [dict(each) for each in parts], versions()
    return lambda: parts != known or versions() != before


def page_shape(model: Any) -> PageShape:
    body = _body(lora.unwrapped(model))
    size = body.layers[0].self_attn.head_dim
    return PageShape(len(body.layers), body.config.num_key_value_heads, size, model.dtype)


def query_heads(model: Any) -> int:
    count: int = _body(lora.unwrapped(model)).config.num_attention_heads
    return count


def read_model(model: Any, kernels: Kernels, *, consume: bool) -> Model:
    """With `consume`, each of `model`'s weights is freed once it is packed, which leaves `model` unusable."""
    return _Reader(lora.unwrapped(model), kernels, consume).read()


def _body(model: Any) -> Any:
    return getattr(model.model, "language_model", model.model)


def _activation(config: Any) -> str:
    name: str = getattr(config, "hidden_activation", None) or config.hidden_act
    return name


def _is_as_built(model: Any) -> bool:
    """The reader takes layers by name, so it would not see one of another kind, or a setting like these."""
    body, config = _body(model), _body(model).config
    kinds = nn.ModuleList, nn.Embedding, nn.Linear, type(ACT2FN[_activation(config)])
    sources = type(body).__module__, "bitsandbytes.nn.modules"
    return (
        all(
            type(each) in kinds or type(each).__module__ in sources
            for each in (*lora.base_modules(body), *lora.base_modules(model.lm_head))
        )
        and len(body.layers) <= config.num_hidden_layers
        and getattr(config, "is_causal", True)
        and config._attn_implementation.endswith(("sdpa", "eager"))
    )


def _is_stock(module: nn.Module) -> bool:
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    if "forward" in vars(module) or any(
        getattr(hook, "__module__", "") != _RECORDING_HOOKS for hook in hooks
    ):
        return False
    if lora.is_lora(module):
        return not module.lora_variant
    return all(code.__module__.startswith(_STOCK_CODE) for code in (type(module), type(module).forward))


class _Reader:
    def __init__(self, model: Any, kernels: Kernels, consume: bool) -> None:
        self._model, self._body, self._kernels, self._consume = model, _body(model), kernels, consume
        self._config = self._body.config
        self._is_gemma = type(model).__name__.startswith("Gemma")

    def read(self) -> Model:
        body, head = self._body, self._model.lm_head
        is_tied = head.weight.is_set_to(body.embed_tokens.weight) and head.bias is None
        size, rotary = head.out_features, cache(self._rotary)
        layers = [
            self._layer(layer, rotary(getattr(layer.self_attn, "layer_type", None))) for layer in body.layers
        ]
        embedding = self._matrix(body.embed_tokens)
        scale = self._config.hidden_size**0.5 if self._is_gemma else 1.0
        return Model(
            kernels=self._kernels,
            embedding=embedding,
            # Gemma rounds its scale to the model's type.
            embedding_scale=body.norm.weight.new_tensor(scale, dtype=self._model.dtype).item(),
            layers=layers,
            final_norm=self._norm(body.norm),
            head=embedding if is_tied and not lora.is_lora(head) else self._matrix(head),
            soft_cap=getattr(self._model.config, "final_logit_softcapping", None) or 0.0,
            vocabulary_size=size,
        )

    def _layer(self, layer: Any, rotary: Rotary) -> Layer:
        # Gemma has a norm on both sides of each block, and its names differ for that.
        after_attention, mlp = self._norm(layer.post_attention_layernorm), layer.mlp
        return Layer(
            attention_norm=self._norm(layer.input_layernorm),
            attention=self._attention(layer.self_attn, rotary),
            attention_output_norm=after_attention if self._is_gemma else None,
            mlp_norm=self._norm(layer.pre_feedforward_layernorm) if self._is_gemma else after_attention,
            gate_and_up=[self._matrix(mlp.gate_proj), self._matrix(mlp.up_proj)],
            activation=_ACTIVATIONS[_activation(self._config)],
            down=self._matrix(mlp.down_proj),
            mlp_output_norm=self._norm(layer.post_feedforward_layernorm) if self._is_gemma else None,
        )

    def _attention(self, attention: Any, rotary: Rotary) -> Attention:
        family, has_norms = self._config.model_type, hasattr(attention, "q_norm")
        window = getattr(self._config if family == "mistral" else attention, "sliding_window", None)
        return Attention(
            query_key_value=[*map(self._matrix, (attention.q_proj, attention.k_proj, attention.v_proj))],
            output=self._matrix(attention.o_proj),
            query_norm=self._norm(attention.q_norm) if has_norms else None,
            key_norm=self._norm(attention.k_norm) if has_norms else None,
            rotary=rotary,
            window=window or _NO_WINDOW,
            scale=attention.scaling,
            soft_cap=(attention.attn_logit_softcapping if family == "gemma2" else None) or 0.0,
        )

    def _rotary(self, layer_type: str | None) -> Rotary:
        """Gemma 3 has one for each type of layer."""
        rotary = self._body.rotary_emb
        prefix = "" if hasattr(rotary, "inv_freq") else f"{layer_type}_"
        frequencies = getattr(rotary, f"{prefix}inv_freq").to("cpu", torch.float32, copy=True)
        return Rotary(frequencies, getattr(rotary, f"{prefix}attention_scaling"))

    def _norm(self, norm: Any) -> Norm:
        weight = norm.weight.detach().float()
        return Norm(self._kernels.pack_vector(weight + self._is_gemma), self._config.rms_norm_eps)

    def _matrix(self, layer: Any) -> Matrix:
        if lora.is_lora(layer):
            pack = self._kernels.pack
            adapters = [(pack(down), pack(up)) for down, up in lora.read_adapters(layer, self._model.dtype)]
            return Adapted(self._matrix(layer.base_layer), adapters)
        weight = read_weight(layer)
        assert weight is not None
        matrix = self._kernels.pack(weight, consume=self._consume)
        if self._consume:
            del weight
            layer.weight.data = layer.weight.data.new_empty(0)
            vars(layer.weight).clear()
            release_free_memory()
        return matrix
