"""The forward pass of the Llama family on a CPU, with the same arithmetic in far fewer calls.

For a small model, transformers' layers of Python cost about as much as reading the weights. This pass gives
the very same bits. It steps aside whenever someone has put a hook on the model, as exact mode does.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import contains, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, functional

Attend = Callable[[Any, Tensor, Tensor, Tensor], Tensor]
"""From an attention module and its queries, keys and values to the result, [1, token, head, feature]."""

_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_HOOKS, _PRE_HOOKS = itemgetter("_forward_hooks"), itemgetter("_forward_pre_hooks")
_FEW_ROWS = range(5, 65)
"""For this many rows, MKL is a tenth to a fifth faster with the weight on the left of the product."""


class LeanPass:
    def __init__(self, model: Any) -> None:
        self._model = model
        # Linear layers are checked as they are called.
        self._skipped = [vars(module) for module in model.modules() if not isinstance(module, Linear)]

    @staticmethod
    def suits(model: Any) -> bool:
        return (
            type(model).__name__ in _CLASSES
            and model.config.hidden_act == "silu"
            and all(parameter.is_cpu for parameter in model.parameters())
        )

    @property
    def usable(self) -> bool:
        return self._model.config._attn_implementation == "sdpa" and not (
            any(map(_HOOKS, self._skipped))
            or any(map(_PRE_HOOKS, self._skipped))
            or any(map(contains, self._skipped, repeat("forward")))
        )

    def __call__(
        self, ids: Sequence[int], positions: Tensor, rows: Sequence[int], attend: Attend, packed: bool = False
    ) -> Tensor:
        """The logits at `rows`. A `packed` pass has no stock counterpart whose bits it must match."""
        body, linear = self._model.model, _linear_for_few_rows if packed else _linear
        hidden = body.embed_tokens(torch.tensor([ids]))
        cos, sin = body.rotary_emb(hidden, position_ids=positions)
        # Each feature is paired with the one half a head away. The pair's sign goes into the sine.
        cos, sin = cos.view(len(ids), 1, 2, -1), sin.view(len(ids), 1, 2, -1).clone()
        sin[:, :, 0].neg_()
        hidden = hidden[0]
        for layer in body.layers:
            parts = layer._modules
            normed = _norm(parts["input_layernorm"], hidden)
            hidden = hidden + _attention(parts["self_attn"], normed, cos, sin, attend, linear)
            mlp, normed = parts["mlp"]._modules, _norm(parts["post_attention_layernorm"], hidden)
            gate = functional.silu(linear(mlp["gate_proj"], normed), inplace=True)
            hidden += linear(mlp["down_proj"], gate.mul_(linear(mlp["up_proj"], normed)))
        return linear(self._model.lm_head, _norm(body.norm, hidden)[list(rows)])


def _is_hooked(attributes: dict[str, Any]) -> bool:
    return bool(_HOOKS(attributes) or _PRE_HOOKS(attributes) or "forward" in attributes)


def _linear(module: Any, x: Tensor) -> Tensor:
    if type(module) is not Linear or _is_hooked(vars(module)):
        result: Tensor = module(x.unsqueeze(0))[0]
        return result
    parameters: dict[str, Any] = module._parameters
    return functional.linear(x, parameters["weight"], parameters["bias"])


def _linear_for_few_rows(module: Any, x: Tensor) -> Tensor:
    plain = type(module) is Linear and module._parameters["bias"] is None and not _is_hooked(vars(module))
    if plain and x.shape[0] in _FEW_ROWS and x.dtype == torch.float32:
        return torch.mm(module._parameters["weight"], x.T).T.contiguous()
    return _linear(module, x)


def _norm(module: Any, x: Tensor) -> Tensor:
    weight = module._parameters["weight"]
    if x.dtype == torch.float32:
        return torch.rms_norm(x, x.shape[-1:], weight, module.variance_epsilon)
    return torch.rms_norm(x.float(), x.shape[-1:], None, module.variance_epsilon).to(x.dtype).mul_(weight)


def _attention(
    module: Any, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, linear: Callable[[Any, Tensor], Tensor]
) -> Tensor:
    parts, count, width = module._modules, len(cos), module.head_dim
    query, key, value = linear(parts["q_proj"], x), linear(parts["k_proj"], x), linear(parts["v_proj"], x)
    heads = query.shape[1] // width
    if "q_norm" in parts:
        query = _norm(parts["q_norm"], query.view(count, -1, width))
        key = _norm(parts["k_norm"], key.view(count, -1, width))
    both = torch.cat((query, key), 1).view(count, -1, 2, width // 2)
    turned = both.flip(2).mul_(sin).add_(both.mul_(cos)).view(1, count, -1, width).transpose(1, 2)
    query, key = turned.tensor_split((heads,), 1)
    mixed = attend(module, query, key, value.view(1, count, -1, width).transpose(1, 2))
    return linear(parts["o_proj"], mixed.reshape(count, -1))
