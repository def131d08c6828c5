"""How much of a loaded model is really quantized."""

from typing import Any

from constrain.audit.records import Loaded


def describe_weights(model: Any, loaded: Loaded) -> None:
    """Note in `loaded` the share of a transformers model's weights that have fewer than 16 bits."""
    quantized, plain = 0, dict[int, Any]()
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if _is_quantized_layer(module):
            quantized += module.in_features * module.out_features
        else:
            plain |= {id(each): each for each in own if _is_plain(each)}
    if not quantized:
        return
    total = quantized + sum(each.numel() for each in plain.values())
    loaded.quantized_share = quantized / total
    # Convolutions have three dimensions too, but are small.
    if (experts := sum(each.numel() for each in plain.values() if each.ndim == 3) / total) > 0.05:
        loaded.notes.append(
            f"Its fused experts, {experts:.0%} of its weights, were left unquantized, so this says little "
            "of a checkpoint in which they are."
        )


def note_unpacked(loaded: Loaded) -> None:
    """Where transformers has no kernel for a checkpoint, as for FP8 on a CPU, it turns it into floats."""
    from transformers import PreTrainedConfig

    if loaded.precision not in ("fp32", "fp16", "bf16"):
        return
    saved, _ = PreTrainedConfig.get_config_dict(loaded.name, revision=loaded.revision or None)
    if method := (saved.get("quantization_config") or {}).get("quant_method"):
        loaded.notes.append(
            f"It is saved in {method}, but transformers unpacks that to {loaded.precision} here, so only "
            "the rounding of its weights is audited, and none of its activations."
        )


def _is_quantized_layer(module: Any) -> bool:
    # An adapter's wrapper shows the weight of the layer inside it, which is counted by itself.
    if not hasattr(module, "in_features") or hasattr(module, "base_layer"):
        return False
    # compressed-tensors may hold its rounded weights as floats.
    scheme = getattr(module, "quantization_scheme", None)
    return getattr(scheme, "weights", None) is not None or not _is_plain(getattr(module, "weight", None))


def _is_plain(weight: Any) -> bool:
    return type(weight).__name__ == "Parameter" and weight.is_floating_point() and weight.element_size() > 1
