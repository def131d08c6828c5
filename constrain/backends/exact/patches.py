"""Puts exact mode's hooks on a model's modules, and takes them off when the last user leaves.

The hooks do nothing for a thread that has not asked for them. Weights and configuration are never written.
"""

import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import Module
from torch.overrides import handle_torch_function, has_torch_function
from transformers import AttentionInterface, PreTrainedModel

from constrain.backends.exact.attention import attend
from constrain.backends.exact.layers import Forward, exact_forward
from constrain.backends.exact.operations import ExactOperations
from constrain.errors import ExactnessError

REPLACED_ATTENTION = ("sdpa", "eager")
PACKED = "constrain_packed_"
"""While any thread runs a packed pass, the name of the model's attention has this prefix."""

_ATTENTION_NAME = "constrain_exact"
AttentionInterface.register(_ATTENTION_NAME, attend)

_ABSENT = object()
_ANY_TENSOR = (torch.empty(0),)


class _ThreadState(threading.local):
    in_exact_pass = False


_thread = _ThreadState()
_lock = threading.Lock()
_installed: dict[int, "_Installation"] = {}


class Patches:
    """Where a model needs hooks. Finding them walks the model, so it is done once."""

    def __init__(self, model: Module) -> None:
        self.model = model
        modules = list(model.modules())
        bodies = [module for module in modules if isinstance(module, PreTrainedModel)]
        heads = [head for body in bodies if (head := body.get_output_embeddings()) is not None]
        self.entry_points = {
            module: tuple(inspect.signature(module.forward).parameters) for module in (model, *bodies, *heads)
        }
        self.layers = [(module, forward) for module in modules if (forward := exact_forward(module))]
        self.attentions = [
            module for module in modules if "config" in vars(module) and "Attention" in type(module).__name__
        ]
        self._tree = [(module._modules, dict(module._modules)) for module in modules if module._modules]
        self.supervised = True
        """Whether the code between layers runs under `ExactOperations`. It slows a small model by 15%."""

    def is_stale(self) -> bool:
        """Whether a layer has been added or replaced since, as an adapter does."""
        return any(children != known for children, known in self._tree)

    def acquire(self, thread: int | None) -> None:
        """Make the passes of this thread exact, or those of all threads."""
        with _lock:
            if id(self.model) not in _installed:
                _installed[id(self.model)] = _Installation(self)
            _installed[id(self.model)].requests[thread] += 1

    def release(self, thread: int | None) -> None:
        with _lock:
            installation = _installed[id(self.model)]
            installation.requests -= Counter([thread])
            if not installation.requests:
                _installed.pop(id(self.model)).restore()

    @contextmanager
    def exact_pass(self, *, supervised: bool) -> Iterator[ExactOperations]:
        # The pass is a user of its own, since another thread may leave the context meanwhile.
        self.acquire(threading.get_ident())
        _thread.in_exact_pass = True
        operations = ExactOperations()
        try:
            with torch.no_grad(), operations if supervised else nullcontext():
                yield operations
        finally:
            _thread.in_exact_pass = False
            self.release(threading.get_ident())


def find_patches(model: Module) -> Patches:
    with _lock:
        # A model that has hooks on no longer shows its own layers.
        return _installed[id(model)].patches if id(model) in _installed else Patches(model)


def in_exact_pass() -> bool:
    return _thread.in_exact_pass


def is_requested(model: Module) -> bool:
    with _lock:
        installation = _installed.get(id(model))
        return installation is not None and not installation.requests.keys().isdisjoint(
            (None, threading.get_ident())
        )


class _Installation:
    """The hooks that are on one model now, and the threads that want them (None for all)."""

    def __init__(self, patches: Patches) -> None:
        self.patches = patches
        self.requests: Counter[int | None] = Counter()
        self._saved: list[tuple[dict[str, Any], str, object]] = []
        for module, forward in patches.layers:
            # Beneath accelerate's wrapper, which brings inputs and weights to the device.
            name = "_old_forward" if "_old_forward" in vars(module) else "forward"
            self._set(module, name, functools.partial(_layer, forward, getattr(module, name)))
        for module in patches.attentions:
            self._set(module, "config", _AttentionConfig(module.config))
        for module, parameters in patches.entry_points.items():
            self._set(module, "forward", _entry_point(patches, module.forward, parameters))

    def _set(self, module: Module, name: str, value: object) -> None:
        attributes = vars(module)
        self._saved.append((attributes, name, attributes.get(name, _ABSENT)))
        attributes[name] = value

    def restore(self) -> None:
        for attributes, name, value in reversed(self._saved):
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value


class _AttentionConfig:
    """An attention layer's view of the shared configuration, which names our attention in an exact pass."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)

    @property
    def _attn_implementation(self) -> str:
        name: str = self._config._attn_implementation
        return _ATTENTION_NAME if _thread.in_exact_pass and name in REPLACED_ATTENTION else name


def _layer(forward: Forward, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if not _thread.in_exact_pass:
        return stock(*args, **kwargs)
    if has_torch_function(_ANY_TENSOR):
        # Dispatching through the pass's mode suspends it, so that it does not see our own operations.
        return handle_torch_function(forward, _ANY_TENSOR, *args, **kwargs)
    return forward(*args, **kwargs)


def _entry_point(
    patches: Patches, stock: Callable[..., Any], parameters: tuple[str, ...]
) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if _thread.in_exact_pass or not is_requested(patches.model):
            return stock(*args, **kwargs)
        if any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
            raise ExactnessError("autocast is on; load the model in the precision that it should run in")
        if "position_ids" in parameters[len(args) :]:
            kwargs |= _positions(dict(zip(parameters, args, strict=False)) | kwargs)
        with patches.exact_pass(supervised=patches.supervised):
            return stock(*args, **kwargs)

    return forward


def _positions(arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Positions that skip padding, as `generate` counts them. A bare forward pass would count the padding."""
    mask, tokens = arguments.get("attention_mask"), arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if arguments.get("position_ids") is not None or tokens is None or getattr(mask, "ndim", 0) != 2:
        return {}
    counts = torch.as_tensor(mask).long().cumsum(-1)
    return {"position_ids": (counts - 1).clamp_(min=0)[:, -tokens.shape[1] :]}
