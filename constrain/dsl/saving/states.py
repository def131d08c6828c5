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
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from constrain.backends.base import Backend, Feed
from constrain.decoding import Context
from constrain.decoding.prompt.overflow import Window
from constrain.decoding.prompt.saving import Count, Flag, Saved, reporting_damage
from constrain.decoding.prompt.saving import Text as SavedText
from constrain.dsl.lm.blocks import Block, OpenBlock
from constrain.dsl.lm.running import State
from constrain.dsl.saving.captures import (
    SavedCaptures,
    captures_from_json,
    captures_to_json,
    settings_from_json,
)
from constrain.dsl.values.grammars import Grammar, Text
from constrain.errors import StateError

_FORMAT = "constrain-state"
_VERSION = "3"
_READABLE = ("1", "2", _VERSION)
"""Version 1 has no `choices`, `arithmetic` or `window`. Before version 3, `context` has its own version 1."""
_CACHE = "cache."
_SAMPLE_TOKENS = 8

Arrays = dict[str, NDArray[Any]]


class _Block(Saved):
    name: SavedText | None
    role: SavedText | None
    closer: list[tuple[SavedText, Literal["data", "bare", "markup"]]]
    left: Flag
    start: Count


class _Document(SavedCaptures):
    model: dict[str, Any]
    context: dict[str, Any]
    settings: dict[str, Any]
    blocks: list[_Block]
    arithmetic: SavedText | None = None
    window: SavedText | None = None


def save_state(state: State, path: Path, cache: bool) -> None:
    target = path.expanduser()
    context = state.context
    document = {
        "model": _describe(context.backend),
        "context": context.to_json(),
        "settings": asdict(state.settings),
        "blocks": [_block_to_json(*each) for each in state.blocks],
        **captures_to_json(state.captures, context),
    }
    arrays: Arrays = {}
    if cache and len(context.reusable):
        feed = _cached_feed(state)
        exported = context.backend.export_cache(feed)
        arrays |= {_CACHE + name: np.asarray(array, order="C") for name, array in exported.items()}
        document |= {"arithmetic": _arithmetic(context), "window": feed.key.hex()}
    _write(target, arrays | {"state": np.frombuffer(json.dumps(document).encode(), np.uint8)})


def load_state(backend: Backend, path: Path) -> State:
    source = path.expanduser()
    arrays = _read(source)
    with reporting_damage(str(source)):
        document = _Document.model_validate(json.loads(arrays.pop("state").tobytes()))
        _check_model(document.model, _describe(backend), source)
        try:
            context = Context.from_json(backend, document.context)
            captures = captures_from_json(backend, document)
        except StateError as error:
            raise StateError(f"{source}: {error}") from None
        blocks = tuple(_block_from_json(block, context) for block in document.blocks)
        state = State(context, settings_from_json(document.settings), captures, blocks)
    if arrays:
        _import_cache(state, document, arrays, source)
    return state


def _cached_feed(state: State) -> Feed:
    """What the model sees of the text, which may have outgrown its context."""
    return Window(state.context.backend, state.settings).fit(state.context.reusable)


def _import_cache(state: State, document: _Document, arrays: Arrays, source: Path) -> None:
    """A cache only saves work, so one that this model would not have computed is left out."""
    context = state.context
    named = {name.removeprefix(_CACHE): array for name, array in arrays.items()}
    try:
        feed, window = _cached_feed(state), document.window or context.reusable.key.hex()
        if window == feed.key.hex() and document.arithmetic == _arithmetic(context):
            context.backend.import_cache(feed, named)
    except (StateError, TypeError, ValueError) as error:
        raise StateError(f"{source} holds a cache that cannot be used: {error!s:.120}") from error


def _arithmetic(context: Context) -> str | None:
    """A sample of an exact model's bits. Keys that another release or device computed would get into the
    prefix cache and make the logits depend on more than the ids, so they are computed again instead."""
    backend = context.backend
    if not backend.exact:
        return None
    ids = context.ids[: min(_SAMPLE_TOKENS, backend.context_size or _SAMPLE_TOKENS)]
    return sha256(backend.stream().feed(ids).numpy().tobytes()).hexdigest() if ids else ""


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
            if (version := metadata.get("version")) not in _READABLE:
                raise StateError(
                    f"{source} has format version {version!s:.20}; this release reads up to {_VERSION}"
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
        "tokenizer": f"with another tokenizer, that of {saved['name']!s:.80}",
        "precision": f"in {saved['precision']!s:.20}, but this model is in {ours['precision']}",
        "weights": f"by another model: {saved['name']!s:.80} had other weights than {ours['name']} has",
        "exact": f"with exact={saved['exact']!s:.20}, but this model has exact={ours['exact']}",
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


def _block_from_json(saved: _Block, context: Context) -> OpenBlock:
    closer = Grammar(*(Text(*text) for text in saved.closer))
    block = Block(saved.name, saved.role, closer=closer, left=saved.left, detached=True)
    # A chat template that rewrites earlier turns can leave a block's start past the end of the text.
    return OpenBlock(block, context.truncated(saved.start))
