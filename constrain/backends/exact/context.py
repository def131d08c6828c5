"""The context manager of exact mode, and the test that it runs on a model before trusting it."""

import threading
from typing import Any, Generic, TypeVar

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from constrain.backends.exact import cpu
from constrain.backends.exact.feeding import feed_batch, feed_chunks, input_device, same_bits
from constrain.backends.exact.patches import PACKED, REPLACED_ATTENTION, find_patches, is_requested
from constrain.backends.exact.tiles import TILE_HEIGHTS
from constrain.errors import ExactnessError, UsageError
from constrain.runtime.reading import LENGTH_DEPENDENT_ROPE

Model = TypeVar("Model", bound=Module)

_PACKED_TYPES = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)
_LONGER_OFF_THE_CPU = 8 * TILE_HEIGHTS[0]
"""There a library may choose another kernel for a thousand rows than for a few."""


class ExactContext(Generic[Model]):
    """See `constrain.exact`."""

    def __init__(self, model: Model, all_threads: bool) -> None:
        if not isinstance(model, Module) or not any(isinstance(m, PreTrainedModel) for m in model.modules()):
            raise UsageError(f"exact() takes a loaded transformers model, not {type(model).__name__}")
        self._model = model
        self._all_threads = all_threads
        self._patches = find_patches(model)
        self._checked = False
        self._checking = threading.Lock()

    def __enter__(self) -> Model:
        with self._checking:
            if self._patches.is_stale():
                self._patches, self._checked = find_patches(self._model), False
            if not self._checked and not is_requested(self._model):
                self._check()
                self._checked = True
        self._patches.acquire(self._thread())
        return self._model

    def __exit__(self, *exception: object) -> None:
        self._patches.release(self._thread())

    def _thread(self) -> int | None:
        return None if self._all_threads else threading.get_ident()

    def _check(self) -> None:
        try:
            _check_structure(self._model)
            _check_functions(input_device(self._model))
            with self._patches.exact_pass(supervised=True) as operations:
                _check_logits(self._model)
        # A weight that is a subclass of Tensor, as torchao's is, has only some of the operations.
        except (ExactnessError, TypeError, AttributeError, NotImplementedError) as error:
            raise ExactnessError(f"{type(self._model).__name__} cannot be made exact: {error}") from error
        self._patches.supervised = operations.needed


def _check_structure(model: Any) -> None:
    """Refuse what a test on a few tokens would not notice."""
    if model.config.is_encoder_decoder:
        raise ExactnessError("it is an encoder-decoder model")
    if (attention := model.config._attn_implementation.removeprefix(PACKED)) not in REPLACED_ATTENTION:
        raise ExactnessError(f"it uses {attention}; load it with attn_implementation='sdpa' or 'eager'")
    for name, module in model.named_modules():
        kinds = getattr(module, "rope_type", ())
        if any(kind in str(kinds) for kind in LENGTH_DEPENDENT_ROPE):
            raise ExactnessError(f"{name} scales its rotary embedding by the length of the call ({kinds})")
        # Such a layer, as of FP8, AWQ or GPTQ, may call a kernel of its own, which no mode can see.
        own = *module.parameters(recurse=False), *module.buffers(recurse=False)
        is_packed = any(each.dtype in _PACKED_TYPES and each.ndim in (2, 3) for each in own)
        if is_packed and not type(module).__module__.startswith("bitsandbytes"):
            raise ExactnessError(
                f"{name} is a {type(module).__name__}, whose packed weights have no exact form"
            )


def _check_functions(device: torch.device) -> None:
    """The functions that exact mode leaves to torch must not depend on an element's place in a tensor."""
    if device.type == "mps":
        raise ExactnessError("its device, mps, has no float64")
    x = torch.linspace(0.01, 15.0, 7 * 64, dtype=torch.float32, device=device)
    for function in (torch.exp, torch.log, torch.erf, torch.cos, torch.sin, torch.rsqrt):
        if not same_bits(function(x), torch.cat([function(piece) for piece in torch.split(x, 7)])):
            raise ExactnessError(f"torch.{function.__name__} rounds by position in a tensor on {device}")


def _check_logits(model: Any) -> None:
    random = torch.Generator().manual_seed(0)
    config, length = model.config.get_text_config(), TILE_HEIGHTS[0] // 2 + 1
    if not cpu.reads(torch.empty(0, device=input_device(model))):
        length = min(length + _LONGER_OFF_THE_CPU, getattr(config, "max_position_embeddings", length))
    ids = torch.randint(config.vocab_size, (5 + length,), generator=random, device="cpu").tolist()
    ids, mate = ids[:5], ids[5:]
    whole = feed_chunks(model, ids, [5])
    if not same_bits(whole, feed_chunks(model, ids, [2, 3, 5])):
        raise ExactnessError("its logits still change with the chunking")
    # With this mate the five tokens lie at the end of one tile and the start of the next.
    if not same_bits(whole, feed_batch(model, [mate, ids], pad_left=True)[1]):
        raise ExactnessError("its logits still change with padding and batch mates")
