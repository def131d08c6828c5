"""The one place where the model is called: under its lock, in exact mode if asked, and counted."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch

from constrain.backends.base import Counters
from constrain.backends.common import check_ids
from constrain.backends.device import upload_indices
from constrain.backends.exact import exact, is_exact
from constrain.backends.exact.feeding import input_device
from constrain.backends.transformers.describing import precision_of
from constrain.backends.transformers.int8 import prepare_int8
from constrain.backends.transformers.loading import model_errors
from constrain.backends.transformers.stock.kv_buffer import BufferCache
from constrain.errors import ModelError

# Backends that share a model share its lock: bitsandbytes' layers keep state between the steps of a pass.
_LOCKS: "WeakKeyDictionary[Any, threading.RLock]" = WeakKeyDictionary()


class Runner:
    def __init__(self, model: Any, always_exact: bool, counters: Counters) -> None:
        self._model, self._always_exact = model, always_exact
        if precision_of(model) == "int8":
            prepare_int8()
        self.lock = _LOCKS.setdefault(model, threading.RLock())
        self._mode: AbstractContextManager[Any] = nullcontext()
        if always_exact:
            self._mode = exact(model, all_threads=False)
        self.counters = counters
        self.one_at_a_time = False
        """Whether every pass but the first must be cut into single tokens."""

        # Wrappers such as PEFT's pass their keywords on to the model inside.
        inner = next(module for module in model.modules() if hasattr(type(module), "get_input_embeddings"))
        keywords = inspect.signature(inner.forward).parameters
        names = ("cache", "past_key_values", "cache_params")
        self._cache_keyword = next((name for name in names if name in keywords), "")
        if not self._cache_keyword:
            raise ModelError(f"{type(model).__name__} keeps no cache between passes, which decoding needs")
        self._picks_rows = "logits_to_keep" in keywords
        self._is_spread = len({parameter.device for parameter in model.parameters()}) > 1
        self._id_count = len(model.get_input_embeddings().weight)
        # The first and last ids tend to be padding, whose embedding may be zero.
        self.probe_token = self._id_count // 3

    @property
    def model(self) -> Any:
        if self._model is None:
            raise ModelError("the model has been closed")
        return self._model

    @property
    def device(self) -> torch.device:
        return input_device(self.model)

    @property
    def exact(self) -> bool:
        return self._always_exact or (self._model is not None and is_exact(self._model))

    @property
    def has_plain_attention(self) -> bool:
        return (
            not self.exact and self.model.config.get_text_config(decoder=True)._attn_implementation == "sdpa"
        )

    @contextmanager
    def working(self) -> Iterator[None]:
        """Every use of the model and of its caches happens inside this."""
        with self.lock, torch.inference_mode(), model_errors("run the model"), self._mode:
            yield

    def forward(
        self, ids: Sequence[int], cache: Any, rows: Sequence[int], **arguments: Any
    ) -> tuple[torch.Tensor, Any]:
        """One pass. Returns the logits at `rows`, ascending offsets into `ids`, and the model's cache."""
        model = self.model
        arguments = {"use_cache": True, "return_dict": True, self._cache_keyword: cache, **arguments}
        at_end = bool(rows) and rows[0] == len(ids) - len(rows)
        if self._picks_rows:
            arguments["logits_to_keep"] = len(rows) if at_end else self._row_index(rows)
        with self.counting(ids):
            output = model(input_ids=upload_indices([ids], self.device), **arguments)
        logits = output.logits[0]
        if not self._picks_rows:
            logits = logits[upload_indices(rows, logits.device)]
        return logits, getattr(output, self._cache_keyword, None)

    def _row_index(self, rows: Sequence[int]) -> torch.Tensor | list[int]:
        """A tensor, since a list makes the host wait for the pass.

        A model on several devices needs the list: accelerate would move a tensor to the first layer's device,
        where it cannot index the last layer's result.
        """
        return list(rows) if self._is_spread else upload_indices(rows, self.device)

    def forward_in_buffer(
        self, ids: Sequence[int], cache: BufferCache, start: int, count: int
    ) -> torch.Tensor:
        """One pass that writes its keys from `start` on. Returns the logits after the last `count` ids."""
        rows = range(len(ids) - count, len(ids))
        cache.prepare(start, len(ids))
        return self.forward(ids, cache, rows)[0]

    @contextmanager
    def counting(self, ids: Sequence[int]) -> Iterator[None]:
        check_ids(ids, self._id_count)
        with self.counters.timing():
            yield
        self.counters.passes += 1
        self.counters.tokens += len(ids)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Passes that find out how the model works are no work of the user's, so they are not counted."""
        counters, self.counters = self.counters, Counters()
        try:
            yield
        finally:
            self.counters = counters

    def close(self) -> None:
        with self.lock:
            self._model, self._mode = None, nullcontext()
