"""Opens a GGUF file with llama-cpp-python, and says which model it is."""

import inspect
import os
from hashlib import blake2b
from pathlib import Path
from typing import Any

from constrain._arguments import check_path
from constrain.backends.base import Identity
from constrain.errors import MissingDependencyError, ModelError, UsageError

DEFAULT_CONTEXT = 4096
"""llama.cpp reserves its whole context at once, which at a model's trained length can take many gigabytes."""

_UNUSABLE = frozenset(
    {"chat_format", "chat_handler", "draft_model", "embedding", "last_n_tokens_size", "logits_all", "seed"}
    | {"kwargs", "model_path", "self", "tokenizer", "vocab_only"}
)
"""Keywords of `Llama` for its own sampling and chat, which constrain does not go through."""

_SAMPLES, _SAMPLE_BYTES = 256, 1024


def library() -> Any:
    try:
        import llama_cpp
    except (ImportError, OSError, RuntimeError) as error:
        raise MissingDependencyError(
            f"GGUF files need the llamacpp extra: pip install llama-cpp-python ({error})"
        ) from error
    return llama_cpp


def checked_path(model: object) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"model must be the path of a GGUF file, not {type(model).__name__}")
    path = Path(os.path.expanduser(check_path("model", model)))
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if magic != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file")
    return path


def load(path: Path, options: dict[str, Any]) -> Any:
    llama_cpp = library()
    # `Llama` would take any keyword, and ignore those that it does not know.
    known = inspect.signature(llama_cpp.Llama.__init__).parameters.keys() - _UNUSABLE
    if unknown := sorted(options.keys() - known):
        raise UsageError(f"LlamaCpp has no option {unknown[0]!r}")
    if options["n_gpu_layers"] and not llama_cpp.llama_supports_gpu_offload():
        raise UsageError("n_gpu_layers needs a llama-cpp-python that was built for a GPU")
    try:
        return llama_cpp.Llama(str(path), **{"verbose": False} | options)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ModelError(f"cannot load {path}: {error}; verbose=True shows llama.cpp's reason") from error


def identify(path: Path, llama: Any, tokenizer_hash: str) -> Identity:
    llama_cpp = library()
    file_type = int(llama.metadata.get("general.file_type", -1))
    names = [
        name
        for name, value in vars(llama_cpp).items()
        if name.startswith("LLAMA_FTYPE_") and value == file_type
    ]
    digest = blake2b(digest_size=8)
    for weights in (path, *([Path(llama.lora_path)] if llama.lora_path else [])):
        digest.update(_sample(weights))
    return Identity(
        name=path.name,
        revision="",
        precision=names[0].split("_", 3)[-1] if names else "unknown",
        tokenizer_hash=tokenizer_hash,
        weights_hash=digest.hexdigest(),
        device="gpu" if llama.model_params.n_gpu_layers else "cpu",
        memory_bytes=llama_cpp.llama_model_size(llama.model),
    )


def _sample(path: Path) -> bytes:
    size, pieces = path.stat().st_size, []
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            pieces.append(file.read(_SAMPLE_BYTES))
    return b"".join(pieces)
