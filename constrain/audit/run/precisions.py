"""The names in `--precisions`, and the model that each one loads."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from constrain.audit.records import AuditSettings
from constrain.audit.run.remote.client import check_url, is_url
from constrain.backends.base import Backend
from constrain.backends.precisions import PRECISIONS, check_precision
from constrain.errors import ExactnessError, UsageError
from constrain.verify.batching import can_batch

MOCK = "mock"

Loader = Callable[[str], Backend]
"""Makes the model for a precision's name."""

_STOCK_CACHE_BYTES = 64 << 20
"""On a CPU. The runtime keeps its larger default, since its rows wait there between their passes."""

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

_LABELLED = re.compile(r"([\w.-]+)=(.+)")
_NAME = re.compile(
    r"(?P<base>[^:+]*)(?::threshold=(?P<threshold>\d+(?:\.\d*)?))?(?::dtype=(?P<dtype>fp32|fp16|bf16))?"
    r"(?P<exact>\+exact)?"
)


def split_precisions(precisions: str | Sequence[str]) -> list[str]:
    given = precisions.split(",") if isinstance(precisions, str) else precisions
    is_text = isinstance(given, Sequence) and all(isinstance(name, str | os.PathLike) for name in given)
    names = [str(name).strip() for name in given] if is_text else []
    if not names or not all(name and name.isprintable() for name in names):
        raise UsageError("precisions must list one or more names, such as fp16,int8,nf4")
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"the precision {name:.200} is listed twice")
    return names


def split_labels(entries: list[str]) -> tuple[list[str], dict[str, str]]:
    """The name of each entry, and the model that stands behind each one of the form `label=model`."""
    matches = [_LABELLED.fullmatch(entry) for entry in entries]
    names = split_precisions(
        [match[1] if match else entry for match, entry in zip(matches, entries, strict=True)]
    )
    return names, {match[1]: match[2] for match in matches if match}


def _checkpoint(settings: AuditSettings, name: str) -> str | None:
    """The folder, hub name or GGUF file of an entry that is not a precision of the settings' model."""
    if name in settings.candidates:
        return settings.candidates[name]
    is_folder = name not in PRECISIONS and os.path.isdir(name)
    return name if "/" in name or is_folder or is_gguf(name) else None


def runs_on_transformers(settings: AuditSettings, name: str) -> bool:
    return not (is_gguf(_checkpoint(settings, name) or "") or url_of(settings, name))


def url_of(settings: AuditSettings, name: str) -> str | None:
    """The URL of an entry that is a server."""
    source = settings.candidates.get(name, name)
    return source if is_url(source) and not settings.by_function else None


def check_name(name: str, settings: AuditSettings) -> None:
    """Raise unless `load` would understand `name`. Loads nothing."""
    if url := url_of(settings, name):
        check_url(url)
        if settings.program or settings.exact:
            raise UsageError(f"{name}: a server can neither run a program nor be asked for exact mode")
    elif (source := _checkpoint(settings, name)) is None:
        _parse(name)
    elif not is_gguf(source):
        if source.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(source)):
            raise UsageError(f"{source}: no such folder")
    elif not os.path.isfile(os.path.expanduser(source)):
        raise UsageError(f"{source}: no such file")
    elif settings.exact:
        raise UsageError(f"{name}: a GGUF file has no exact mode; ask for it by precision, as in int8+exact")


def load(settings: AuditSettings, name: str) -> Backend:
    """`load_model`, with the cache that an audit needs."""
    return load_model(settings, name, _STOCK_CACHE_BYTES if _is_stock_on_cpu(settings, name) else None)


def _is_stock_on_cpu(settings: AuditSettings, name: str) -> bool:
    is_mock = settings.model == MOCK and not _checkpoint(settings, name)
    if is_mock or asks_for_exact(settings, name) or not runs_on_transformers(settings, name):
        return False
    import torch

    return not torch.cuda.is_available()


def load_model(settings: AuditSettings, name: str, cache_bytes: int | None = None) -> Backend:
    """The model of `settings` at a precision such as `nf4`, `int8:threshold=0`, `int8+exact` or `q4.gguf`."""
    if url_of(settings, name):
        raise UsageError("a server cannot be loaded as a model; only the audit takes a URL")
    source = _checkpoint(settings, name)
    options: dict[str, Any] = {} if cache_bytes is None else {"cache_bytes": cache_bytes}
    if source and is_gguf(source):
        from constrain.backends.llamacpp import LlamaCppBackend

        return LlamaCppBackend(str(Path(source).expanduser()), **options)
    precision, threshold, dtype, exact = (None, None, None, False) if source else _parse(name)
    if precision and settings.model == MOCK:
        from constrain.backends.mock import MockBackend

        return MockBackend(precision=precision, exact=exact or settings.exact)
    import torch
    from transformers.utils import logging

    from constrain.backends.transformers import TransformersBackend

    # Its bar would garble the audit's own.
    logging.disable_progress_bar()
    if settings.revision and not source:
        options["revision"] = settings.revision
    if dtype:
        options["dtype"] = getattr(torch, _DTYPES[dtype])
    # `save_pretrained` on a model alone writes no tokenizer.
    folder = Path(os.path.expanduser(source or ""))
    borrows_tokenizer = source and folder.is_dir() and not any(folder.glob("tokenizer*"))
    return TransformersBackend(
        source or settings.model,
        settings.model if borrows_tokenizer else None,
        precision=precision,
        exact=exact or settings.exact,
        int8_threshold=threshold,
        **options,
    )


def load_runtime(settings: AuditSettings, name: str) -> Backend | None:
    """The same weights on the runtime, or None if it cannot run this model."""
    try:
        backend = load(settings.model_copy(update={"exact": True}), name)
    except ExactnessError:
        return None
    if can_batch(backend):
        return backend
    backend.close()
    return None


def load_stock(settings: AuditSettings, name: str) -> Backend:
    return load(settings.model_copy(update={"exact": False}), name.removesuffix("+exact"))


def asks_for_exact(settings: AuditSettings, name: str) -> bool:
    return settings.exact or name.endswith("+exact")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _parse(name: str) -> tuple[str, float | None, str | None, bool]:
    match = _NAME.fullmatch(name)
    if match is None:
        raise UsageError(
            f"cannot read the precision {name!r}; write nf4, nf4:dtype=bf16, int8:threshold=0, int8+exact "
            "or a path"
        )
    check_precision(match["base"])
    if match["threshold"] and match["base"] != "int8":
        raise UsageError(f"{name}: only int8 has a threshold")
    if match["dtype"] and match["base"] in _DTYPES:
        raise UsageError(f"{name}: only int8, nf4 and fp4 have a dtype for their other parts")
    threshold = float(match["threshold"]) if match["threshold"] else None
    return match["base"], threshold, match["dtype"], bool(match["exact"])
