"""Loads a model and its tokenizer by name, in a precision."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import get_max_memory
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from constrain._arguments import check_path, shown
from constrain.backends.transformers.describing import DTYPES, precision_of
from constrain.errors import ConstrainError, ConstrainWarning, ModelError, UsageError
from constrain.runtime.kernels._kernels import release_free_memory

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "gguf_file",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_SHARE_FOR_WEIGHTS = 0.9
"""Of a GPU's free memory. The rest is for keys and activations."""


# The kernel that bitsandbytes misses there is for the repacked weights, which models loaded here never have.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "kernels-community" not in str(record.msg)
)


@contextmanager
def model_errors(action: str) -> Iterator[None]:
    """Turn whatever the libraries raise into one short line."""
    try:
        yield
    except ConstrainError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise ModelError(f"cannot {action}: {reason}") from error


def load(
    model: Any,
    tokenizer: Any,
    precision: str | None,
    int8_threshold: float | None,
    options: dict[str, Any],
    *,
    mapped: bool = True,
) -> tuple[Any, Any]:
    """The model and the tokenizer, each from a name, a folder or an object. The weights are fetched last.

    Unless `mapped`, they are read one by one, so that a file is never in memory beside what is made of it.
    """
    if isinstance(model, str | os.PathLike):
        check_path("model", model)
        name, adapter = _base_and_adapter(os.path.expanduser(model))
        config = _read_config(name, options)
        if tokenizer is None and adapter and any(Path(adapter).glob("tokenizer*")):
            tokenizer = adapter
        tokenizer = _load_tokenizer(name if tokenizer is None else tokenizer, options)
        with nullcontext() if mapped else _one_weight_at_a_time():
            loaded = _load_model(name, config, precision, int8_threshold, options)
        if adapter:
            with model_errors(f"load the adapter {adapter!r}"):
                loaded.load_adapter(adapter)
        return loaded.eval(), tokenizer
    if not all(hasattr(model, name) for name in ("generate", "modules", "config")):
        raise UsageError(
            f"model must be a name, a folder or a causal language model, not {type(model).__name__}"
        )
    _check_decoder(model.config, type(model).__name__)
    options = dict(options)
    device = options.pop("device", None)
    if unusable := [*options, *["int8_threshold"] * (int8_threshold is not None)]:
        raise UsageError(f"{unusable[0]} applies only when a model is loaded by name")
    if precision not in (None, precision_of(model)):
        raise UsageError(f"the loaded model is {precision_of(model)}; for {precision}, pass the model's name")
    if tokenizer is None and not model.config.name_or_path:
        raise UsageError("this model has no name to find its tokenizer by: pass the tokenizer too")
    if device is not None:
        with model_errors(f"move the model to {shown(device)}"):
            model.to(torch.device(device))
    # Dropout would make every pass differ.
    return model.eval(), _load_tokenizer(model.config.name_or_path if tokenizer is None else tokenizer, {})


def _base_and_adapter(name: str) -> tuple[str, str | None]:
    """For the folder of a PEFT adapter, the model that it goes on."""
    folder = Path(name).resolve()
    if not (folder / "adapter_config.json").is_file() or (folder / "config.json").is_file():
        return name, None
    # The path that such an adapter names would break when the checkpoint is moved.
    if folder.name == "adapter" and (folder.parent / "config.json").is_file():
        return str(folder.parent), name
    with model_errors(f"read the adapter {name!r} (it needs peft)"):
        from peft import PeftConfig

        return str(PeftConfig.from_pretrained(name).base_model_name_or_path), name


@contextmanager
def _one_weight_at_a_time() -> Iterator[None]:
    def open_unmapped(*arguments: Any, **options: Any) -> Any:
        return safe_open(*arguments, **options | {"backend": "pread"})

    with (
        # transformers opens files like this on Windows, but has no option for it.
        patch("transformers.modeling_utils.safe_open", open_unmapped),
        # Quantizing frees the floats of each weight, and glibc would keep nearly all of that memory.
        register_module_parameter_registration_hook(lambda *_: release_free_memory()),
    ):
        yield


def _load_tokenizer(source: Any, options: dict[str, Any]) -> Any:
    if isinstance(source, str | os.PathLike):
        check_path("tokenizer", source)
        with model_errors(f"load the tokenizer of {str(source)!r}"):
            return AutoTokenizer.from_pretrained(os.path.expanduser(source), **_hub_options(options))
    if not hasattr(source, "all_special_ids"):
        raise UsageError(f"tokenizer must be a name or a transformers tokenizer, not {type(source).__name__}")
    return source


def _read_config(name: str, options: dict[str, Any]) -> Any:
    """Raise, before any weights are fetched, unless `name` is a causal language model."""
    if Path(name).is_file():
        raise ModelError(f"{name!r} is a file: give a model's folder, or use models.LlamaCpp for GGUF")
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise ModelError(f"cannot load the model {name!r}: there is no such folder")
    with model_errors(f"load the model {name!r} (check its name or folder)"):
        config = AutoConfig.from_pretrained(name, **_hub_options(options))
    _check_decoder(config, name)
    return config


def _check_decoder(config: Any, name: str) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ModelError(f"{name!r} is an encoder-decoder model; only causal language models are supported")
    if getattr(config, "is_decoder", True) is False and hasattr(config, "type_vocab_size"):
        raise ModelError(f"{name!r} is an encoder; only causal language models are supported")


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


def _load_model(
    name: str, config: Any, precision: str | None, int8_threshold: float | None, options: dict[str, Any]
) -> Any:
    """`options` are those of `from_pretrained`, and `device`."""
    options = dict(options)
    if "torch_dtype" in options:
        options["dtype"] = options.pop("torch_dtype")
    if "device" in options and "device_map" in options:
        raise UsageError("pass device or device_map, not both")
    if (device := options.pop("device", None)) is not None:
        options["device_map"] = {"": device}
    elif "device_map" not in options:
        options = _default_placement() | options
    placement = options["device_map"]
    on_cpu = str(placement.get("") if isinstance(placement, dict) else placement) == "cpu"
    on_cpu = on_cpu or not torch.accelerator.is_available()
    _set_precision(options, precision, int8_threshold, config, on_cpu)
    with model_errors(f"load the model {name!r}" + (f" in {precision}" if precision else "")):
        model, report = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name!r} lacks {len(missing)} of a language model's weights, such as {missing[0]}")
    if precision not in (None, found := precision_of(model)):
        raise UsageError(f"{name!r} is saved in {found}, so it cannot be loaded in {precision}")
    for module in model.modules():
        # With AVX-512 BF16, bitsandbytes would repack 4-bit weights and always compute in bf16.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    model.config._commit_hash = _commit_of(name, options)
    return model


def _commit_of(name: str, options: dict[str, Any]) -> str | None:
    """The hub's commit that was just loaded. Newer releases of transformers no longer record it."""
    if Path(name).is_dir():
        return None
    file = str(Path(options.get("subfolder", ""), options.get("gguf_file", "config.json")))
    found = try_to_load_from_cache(name, file, options.get("cache_dir"), options.get("revision"))
    return Path(found).parents[len(Path(file).parts) - 1].name if isinstance(found, str) else None


def _default_placement() -> dict[str, Any]:
    """On CUDA, the first card. accelerate puts what does not fit on the next ones, and then on the CPU."""
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        room = {device: int(free * _SHARE_FOR_WEIGHTS) for device, free in get_max_memory().items()}
        return {"device_map": "sequential", "max_memory": room}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return {"device_map": {"": "cpu" if accelerator is None else f"{accelerator.type}:0"}}


def pin_cuda_settings(model: Any) -> None:
    """For the whole process, so that `generate` keeps the bits of our passes."""
    # cuDNN plans its attention anew for each length of keys, which changes with every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if model.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        warnings.warn("TF32 was on, and is turned off for this fp32 model", ConstrainWarning, stacklevel=2)
        torch.set_float32_matmul_precision("highest")


def _half_type(config: Any) -> torch.dtype:
    """A model that was trained in bf16 may overflow fp16, as Gemma 3 does."""
    has_bf16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if config.dtype == torch.bfloat16 and has_bf16 else torch.float16


def _set_precision(
    options: dict[str, Any], precision: str | None, threshold: float | None, config: Any, on_cpu: bool
) -> None:
    if precision is None:
        options.setdefault("dtype", torch.float32 if on_cpu else "auto")
        return
    clash = "dtype" if precision in DTYPES and "dtype" in options else "quantization_config"
    if clash in options:
        raise UsageError(f"pass precision or {clash}, not both")
    if precision in DTYPES:
        options["dtype"] = DTYPES[precision]
        return
    # Most CPUs have no 16-bit arithmetic, so there the unquantized parts run several times faster in fp32.
    dtype = options.setdefault("dtype", torch.float32 if on_cpu else _half_type(config))
    settings: dict[str, Any]
    if precision == "int8":
        settings = {"load_in_8bit": True, "llm_int8_threshold": float(6 if threshold is None else threshold)}
    else:
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": precision, "bnb_4bit_compute_dtype": dtype}
    with model_errors(f"quantize to {precision}"):
        options["quantization_config"] = BitsAndBytesConfig(**settings)
