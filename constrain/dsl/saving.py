"""`lm.save` and `lm.load`.

A state is one safetensors file. Its array `state` is UTF-8 JSON, those under `cache.` are the backend's,
and its metadata holds the format's name, its version and a checksum of all the arrays. Nothing is pickled.
"""

import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from constrain.backends.base import Backend
from constrain.decoding import Context, Sampling, Settings
from constrain.dsl.blocks import Block, OpenBlock
from constrain.dsl.captures import Captured, Stored, Stretch
from constrain.dsl.running import State
from constrain.dsl.values import Grammar, Text
from constrain.errors import ContextOverflowError, StateError, UsageError

_FORMAT = "constrain-state"
_VERSION = "1"
_CACHE = "cache."

Arrays = dict[str, NDArray[Any]]


def save_state(state: State, path: str | os.PathLike[str], cache: bool) -> None:
    target = _as_path(path)
    context = state.context
    document = {
        "model": _describe(context.backend),
        "context": context.to_json(),
        "settings": asdict(state.settings),
        "blocks": [_block_to_json(*each) for each in state.blocks],
        "captures": {name: _entry_to_json(name, entry) for name, entry in state.captures.items()},
    }
    arrays: Arrays = {"state": np.frombuffer(json.dumps(document).encode(), np.uint8)}
    if cache and len(feed := context.reusable):
        exported = context.backend.export_cache(feed)
        arrays |= {_CACHE + name: np.asarray(array, order="C") for name, array in exported.items()}
    _write(target, arrays)


def load_state(backend: Backend, path: str | os.PathLike[str]) -> State:
    source = _as_path(path)
    arrays = _read(source)
    try:
        document = json.loads(arrays.pop("state").tobytes())
        _check_model(document["model"], _describe(backend), source)
        context = Context.from_json(backend, document["context"])
        settings = document["settings"]
        state = State(
            context,
            Settings(**settings | {"sampling": Sampling().updated(settings["sampling"])}),
            {name: _entry_from_json(entry) for name, entry in document["captures"].items()},
            tuple(_block_from_json(each, context) for each in document["blocks"]),
        )
    except StateError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StateError(f"{source} is damaged: {error!r:.100}") from error
    if arrays:
        backend.import_cache(context.reusable, {name.removeprefix(_CACHE): arrays[name] for name in arrays})
    return state


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"a state is saved to and loaded from a path, not {type(path).__name__}")
    return Path(path).expanduser()


def _write(target: Path, arrays: Arrays) -> None:
    """The old file stays whole until the new one is on the disk."""
    real = target.resolve()
    temporary = real.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        try:
            save_file(
                arrays, temporary, {"format": _FORMAT, "version": _VERSION, "sha256": _checksum(arrays)}
            )
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(real)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error if real.parent.is_dir() else "no such folder"
        raise StateError(f"cannot write {target}: {reason}") from error


def _read(source: Path) -> Arrays:
    if not source.is_file():
        raise StateError(f"cannot read {source}: {'it is a folder' if source.is_dir() else 'no such file'}")
    try:
        with safe_open(source, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise StateError(f"{source} is not a saved state")
            if (version := metadata.get("version")) != _VERSION:
                raise StateError(
                    f"{source} has format version {version!s:.20}; this release reads {_VERSION}"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise StateError(f"cannot read {source}: {error}") from error
    except (SafetensorError, TypeError) as error:
        raise StateError(f"{source} is damaged, or is not a saved state: {error!s:.100}") from error
    if metadata.get("sha256") != _checksum(arrays):
        raise StateError(f"{source} is damaged: its checksum does not match")
    return arrays


def _checksum(arrays: Arrays) -> str:
    digest = sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _describe(backend: Backend) -> dict[str, Any]:
    identity = backend.identity
    return {
        "name": identity.name,
        "tokenizer": identity.tokenizer_hash,
        "precision": identity.precision,
        "weights": identity.weights_hash,
        "exact": backend.exact,
    }


def _check_model(saved: Mapping[str, Any], ours: Mapping[str, Any], source: Path) -> None:
    """The name is left out: the same weights may be loaded from a hub or from a folder."""
    differences = {
        "tokenizer": f"with another tokenizer, that of {saved['name']}",
        "precision": f"in {saved['precision']}, but this model is in {ours['precision']}",
        "weights": f"by another model: {saved['name']} had other weights than {ours['name']} has",
        "exact": f"with exact={saved['exact']}, but this model has exact={ours['exact']}",
    }
    for key, difference in differences.items():
        if saved[key] != ours[key]:
            raise StateError(f"{source} was saved {difference}")


def _block_to_json(block: Block, start: Context) -> dict[str, Any]:
    closer, rest = block.closer.split()
    if rest is not None:
        raise StateError(
            "a block whose closer is a grammar is open, and cannot be saved; add text after it first"
        )
    return {"name": block.name, "role": block.role, "closer": closer, "left": block.left, "start": len(start)}


def _block_from_json(data: Mapping[str, Any], context: Context) -> OpenBlock:
    closer = Grammar(*(Text(*each) for each in data["closer"]))
    block = Block(data["name"], data["role"], closer=closer, left=data["left"], loose=True)
    return OpenBlock(block, context.truncated(data["start"]))


def _entry_to_json(name: str, entry: Captured | tuple[Captured, ...]) -> Any:
    if isinstance(entry, tuple):
        return [_entry_to_json(name, each) for each in entry]
    if not _is_json(entry.text):
        raise StateError(
            f"cannot save {name!r}: a {type(entry.text).__name__} here is not plain JSON; remove it"
        )
    data = {"text": entry.text, "log_prob": _log_prob(entry), "cut_short": entry.cut_short}
    try:
        value = entry.value
    except Exception:  # A type's own validator may fail in any way, and the text is still worth saving.
        return data | {"parsed": []}
    return data if value is entry.text else data | {"parsed": [value] if _is_json(value) else []}


def _log_prob(captured: Captured) -> float | None:
    try:
        return captured.log_prob
    except ContextOverflowError:
        # A block may be longer than the model's context. That must not keep the session from being saved.
        if isinstance(captured, Stretch):
            return None
        raise


def _entry_from_json(data: Any) -> Stored | tuple[Stored, ...]:
    return tuple(map(_stored, data)) if isinstance(data, list) else _stored(data)


def _stored(data: Mapping[str, Any]) -> Stored:
    parsed = tuple(data["parsed"]) if "parsed" in data else None
    return Stored(data["text"], data["log_prob"], data["cut_short"], parsed)


def _is_json(value: object) -> bool:
    """Whether JSON gives back the very same types."""
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return value is None or type(value) in (str, int, float, bool)
