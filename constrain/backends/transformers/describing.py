"""Says what a loaded model is: its precision, identity, vocabulary and context size."""

from hashlib import blake2b
from typing import Any

import torch

from constrain._arguments import shown
from constrain.backends.base import Identity
from constrain.errors import ModelError, UsageError
from constrain.matching import Vocabulary
from constrain.matching.tokenizers import read_tokenizer
from constrain.runtime.weights import block_scales

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SAMPLED_WEIGHTS = 256


def precision_of(model: Any) -> str:
    for module in model.modules():
        if type(module).__name__ == "Linear8bitLt":
            return "int8"
        if type(module).__name__ == "Linear4bit":
            return str(module.weight.quant_type)
    if quantizer := getattr(model, "hf_quantizer", None):
        method = quantizer.quantization_config.quant_method
        return str(getattr(method, "value", method))
    names = {dtype: name for name, dtype in DTYPES.items()}
    return names.get(model.dtype, str(model.dtype).removeprefix("torch."))


def identify(model: Any) -> Identity:
    """All but the hash of the tokenizer."""
    devices = dict.fromkeys(parameter.device for parameter in model.parameters())
    return Identity(
        name=model.config.name_or_path or type(model).__name__,
        revision=getattr(model.config, "_commit_hash", None) or "",
        precision=precision_of(model),
        tokenizer_hash="",
        weights_hash=_hash_weights(model),
        device=", ".join(map(_describe, devices)),
        memory_bytes=int(model.get_memory_footprint()),
    )


def _describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def _hash_weights(model: Any) -> str:
    settings = getattr(model.config, "quantization_config", None)
    digest = blake2b(f"{model.dtype} {getattr(settings, 'llm_int8_threshold', '')}".encode(), digest_size=8)
    for name, parameter in model.named_parameters():
        digest.update(name.encode())
        if parameter.is_meta:
            continue
        if (state := getattr(parameter, "quant_state", None)) is not None:
            digest.update(_summed_scales(state).hex().encode())
        else:
            # A subclass, such as torchao's, keeps its numbers in plain tensors inside.
            while hasattr(parameter, "__tensor_flatten__"):
                parameter = getattr(parameter, parameter.__tensor_flatten__()[0][0])
            values = parameter.data.reshape(-1)
            sample = values[:: len(values) // _SAMPLED_WEIGHTS + 1]
            digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _summed_scales(state: Any) -> float:
    """What survives of a 4-bit weight when bitsandbytes repacks it for the CPU, at its first use."""
    # In float64 the sum of such short numbers is exact, so their order does not matter.
    return float(block_scales(state).to(torch.bfloat16).cpu().double().sum())


def vocabulary_of(model: Any, tokenizer: Any, width: int) -> Vocabulary:
    """The tokenizer's vocabulary, cut to the `width` of the logits, with every EOS that the model names."""
    table = read_tokenizer(tokenizer)
    if any(token and id_ not in table.special_ids for id_, token in enumerate(table.tokens[width:], width)):
        raise ModelError(
            f"the tokenizer has {len(table.tokens):,} tokens, but the model has {width:,} logits"
        )
    tokens, ids = table.tokens[:width], list(table.eos_ids)
    for config in (getattr(model, "generation_config", None), model.config.get_text_config(decoder=True)):
        found = getattr(config, "eos_token_id", None)
        ids += [found] if isinstance(found, int) else found or []
    ends = [id_ for id_ in dict.fromkeys(ids) if 0 <= id_ < len(tokens)]
    return Vocabulary(tokens, ends, [id_ for id_ in table.special_ids if id_ < width], size=width)


def context_size_of(model: Any, wanted: int | None) -> int | None:
    """The size that the user wants, if the model allows it, or else the model's own."""
    config = model.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_seq_len", "seq_length")
    longest: int | None = next((size for name in names if (size := getattr(config, name, None))), None)
    rope = getattr(config, "rope_parameters", None) or {}
    original: int | None = rope.get("original_max_position_embeddings")
    if longest and original and rope.get("rope_type") == "yarn":
        longest = max(longest, int(original * (rope.get("factor") or 1)))
    if original and rope.get("rope_type") == "longrope":
        # Past this length the frequencies change, and every cached key with them.
        longest = original
    if wanted and longest and wanted > longest:
        raise UsageError(f"context_size is {shown(wanted)}, but the model holds {longest:,} tokens")
    return wanted or longest
