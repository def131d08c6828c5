"""Attention that no padding, later token, batch mate or kind of cache can change by a bit.

On the CPU our own kernel adds in the order of the keys. Elsewhere the sums are made free of rounding.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from constrain.backends.exact import cpu
from constrain.backends.exact.unrounded import unrounded_attention
from constrain.errors import ExactnessError


# Dispatching through the active torch function mode suspends it for the body.
@wrap_torch_function(lambda module, query, *args, **kwargs: (query,))
def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers. The mask is Boolean or additive, as for sdpa and eager."""
    _refuse_unsupported(key, value, options)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal) and query.shape[2] > 1
    scaling = query.shape[3] ** -0.5 if scaling is None else scaling
    if not (cpu.reads(query) and cpu.reads(key) and cpu.reads(value)):
        return unrounded_attention(query, key, value, attention_mask, causal, scaling, softcap), None
    biases = None if attention_mask is None else _biases(attention_mask[..., : key.shape[2]])
    return cpu.attend(query, key, value, biases, causal, scaling, softcap or 0.0).to(query.dtype), None


def _biases(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, -torch.inf).float()
    return torch.where(mask > torch.finfo(mask.dtype).min, mask.float(), -torch.inf)


def _refuse_unsupported(key: Tensor, value: Tensor, options: dict[str, Any]) -> None:
    if key.shape != value.shape:
        raise ExactnessError("exact attention needs keys and values of one width")
    if options.get("dropout"):
        raise ExactnessError("dropout is on; call model.eval()")
    for name in ("s_aux", "position_bias", "output_attentions"):
        if options.get(name) is not None and options[name] is not False:
            raise ExactnessError(f"exact attention does not support {name}")
