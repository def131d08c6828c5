"""A transformers model as a `Backend`."""

import gc
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from numpy.typing import NDArray

from constrain._arguments import check_number, shown
from constrain.backends.base import Batch, Counters, Feed, Identity, Logits, Stream
from constrain.backends.common import (
    check_count,
    check_feed,
    check_length,
    check_paths,
    check_size,
    hash_tokens,
)
from constrain.backends.device import CudaCounters
from constrain.backends.precisions import check_precision
from constrain.backends.transformers import describing, loading
from constrain.backends.transformers.paged import PagedEngine
from constrain.backends.transformers.stock.engine import StockEngine
from constrain.backends.transformers.stock.plan import Path, small_trees
from constrain.backends.transformers.tokenizer import TransformersTokenizer
from constrain.errors import ConstrainError, ConstrainWarning, ModelError, UsageError
from constrain.runtime.reading import is_supported, watch
from constrain.runtime.runner import Runtime, free_bytes, runs_on_triton

_LOGITS_SHARE = 8
"""One part in this many of `cache_bytes` is for logits."""

_SHARE_OF_A_CARD = 3
"""By default a cache may keep one part in this many of a GPU's free memory. An audit has two caches."""


class _Unset(int):
    """A default that a GPU replaces."""


_CACHE_BYTES = _Unset(1 << 30)


class TransformersBackend:
    """A causal language model, given by name or folder or already loaded.

    Args:
        precision: One of `PRECISIONS`. By default fp32 on the CPU, and the checkpoint's own on a GPU.
        exact: Make the logits depend on the ids alone: on the runtime if it knows the model, else by hooks.
        int8_threshold: The size from which LLM.int8 treats a feature as an outlier. The default is 6.
        chat_template: Jinja text to use in place of the tokenizer's.
        cache_bytes: What the prefix cache may keep beside the conversation in use. By default 1 GiB, and on
            a GPU a third of the memory that the weights leave free.
        context_size: A limit below the model's own.
        options: `device`, or anything that `from_pretrained` takes, such as `revision` or `device_map`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        precision: str | None = None,
        exact: bool = False,
        int8_threshold: float | None = None,
        chat_template: str | None = None,
        cache_bytes: int = _CACHE_BYTES,
        context_size: int | None = None,
        **options: Any,
    ) -> None:
        if precision is not None:
            check_precision(precision)
        if not isinstance(exact, bool):
            raise UsageError(f"exact must be True or False, not {shown(exact)}")
        if not isinstance(chat_template, str | None):
            raise UsageError(f"chat_template must be Jinja text, not {type(chat_template).__name__}")
        if int8_threshold is not None:
            if precision != "int8":
                raise UsageError('int8_threshold needs precision="int8"')
            check_number("int8_threshold", int8_threshold, 0)
        check_size("cache_bytes", cache_bytes, 0)
        check_size("context_size", 2 if context_size is None else context_size, 2)
        load = partial(loading.load, precision=precision, int8_threshold=int8_threshold, options=options)
        loaded, self.hf_tokenizer = load(model, tokenizer, mapped=not exact)
        self.context_size = describing.context_size_of(loaded, context_size)
        self.counters = Counters()
        if cards := _cards_of(loaded):
            loading.pin_cuda_settings(loaded)
            self.counters = CudaCounters(cards[0])
            if isinstance(cache_bytes, _Unset):
                cache_bytes = min(map(free_bytes, cards)) // _SHARE_OF_A_CARD
        self._logits_budget = cache_bytes // _LOGITS_SHARE
        self._keys_budget = cache_bytes - self._logits_budget
        self._logits: OrderedDict[tuple[bool, bytes, int], list[Logits]] = OrderedDict()
        self._logits_bytes = 0
        self._model = loaded
        self._has_changed: Callable[[], bool] | None = None
        """Set while the runtime has a copy of a model that someone else may change."""

        self._load_again: Callable[[], Any] | None = None
        self._current: PagedEngine | StockEngine
        if not (exact and is_supported(loaded)):
            self._current = self._stock(loaded, exact)
        elif not isinstance(model, str | os.PathLike):
            self._current = self._paged(loaded, consume=False)
        else:
            # Nobody else has this model, so it is not watched for changes until someone asks for it. On the
            # CPU the runtime keeps its own copy of the weights, and frees the model's as it packs them.
            self._weights_identity, consume = describing.identify(loaded), not runs_on_triton(loaded)
            self._current, self._has_changed = self._paged(loaded, consume=consume), None
            if self.uses_runtime:
                reload = cache(partial(_loaded, load, model, self.hf_tokenizer))
                self._model, self._load_again = None, reload if consume else lambda: loaded
        self.vocabulary = describing.vocabulary_of(loaded, self.hf_tokenizer, self._current.width)
        self.tokenizer = TransformersTokenizer(self.hf_tokenizer, self.vocabulary, chat_template)

    def _paged(self, model: Any, *, consume: bool) -> PagedEngine | StockEngine:
        """On a GPU, kernels that do not compile or that fail their self-check give way to the hooks."""
        try:
            with loading.model_errors("pack the model's weights"):
                runtime = Runtime(model, self._keys_budget, consume=consume)
        except ConstrainError as error:
            if not runs_on_triton(model):
                raise
            cause = f"{error.__cause__ or error!r:.500}"
        else:
            self._has_changed = None if consume else watch(model)
            return PagedEngine(runtime, self.context_size, self._keys_budget, self.counters)
        message = f"the GPU kernels are not used, so exact mode runs on its much slower hooks: {cause}"
        warnings.warn(message, ConstrainWarning, stacklevel=2)
        return self._stock(model, exact=True)

    def _stock(self, model: Any, exact: bool) -> StockEngine:
        self._has_changed = None
        return StockEngine(model, exact, self.context_size, self._keys_budget, self.counters)

    @property
    def _engine(self) -> PagedEngine | StockEngine:
        if self._has_changed and self._has_changed():
            self.clear_cache()
        return self._current

    @property
    def model(self) -> Any:
        """The transformers model. If the runtime has taken its weights over, it is loaded again."""
        if self._model is None:
            if self._load_again is None:
                raise ModelError("the model has been closed")
            self._model = self._load_again()
            self._has_changed = watch(self._model)
        return self._model

    @cached_property
    def identity(self) -> Identity:
        return replace(self._weights_identity, tokenizer_hash=hash_tokens(self.vocabulary.tokens))

    @cached_property
    def _weights_identity(self) -> Identity:
        return describing.identify(self.model)

    @property
    def uses_runtime(self) -> bool:
        """Whether our own forward pass runs the model, and not that of transformers."""
        return isinstance(self._engine, PagedEngine)

    @property
    def exact(self) -> bool:
        return self._engine.exact

    @property
    def can_shift(self) -> bool:
        return self._engine.can_shift

    @property
    def cached_bytes(self) -> int:
        """What the prefix cache holds now beside the conversation in use."""
        return self._logits_bytes + self._engine.cached_bytes

    def logits(self, feed: Feed) -> Logits:
        return self.logits_each(feed, 1)[0]

    def logits_each(self, feed: Feed, count: int) -> list[Logits]:
        check_feed(feed, self.context_size)
        self._check(feed)
        check_count(feed, count)
        engine = self._engine
        with engine.lock:
            key = engine.exact, feed.key, count
            if key not in self._logits:
                self._logits[key] = engine.logits(feed, count)
                self._logits_bytes += 4 * count * self.vocabulary.size
            self._logits.move_to_end(key)
            found = self._logits[key]
            while self._logits_bytes > self._logits_budget:
                self._logits_bytes -= 4 * len(self._logits.popitem(last=False)[1]) * self.vocabulary.size
            return list(found)

    def _check(self, feed: Feed) -> None:
        check_length(len(feed), self.context_size)
        if feed.is_shifted and not self.can_shift:
            raise UsageError('this model\'s cache cannot be shifted; use on_overflow="recompute"')

    def branches(self, feed: Feed, paths: Sequence[Path]) -> Iterator[Logits]:
        self._check(feed)
        check_paths(feed, paths, self.context_size)
        if not self._engine.can_pack:
            return (self.logits(feed.then_each(path)) for path in paths)
        return (logits for tree in small_trees(paths) for logits in self._tree(feed, tree))

    def _tree(self, feed: Feed, paths: Sequence[Path]) -> list[Logits]:
        root = [] if all(map(len, paths)) else self.logits_each(feed, 1)
        branches = [path for path in paths if len(path)]
        found = iter(self._engine.tree(feed, branches) if branches else ())
        return [next(found) if len(path) else root[0] for path in paths]

    def batch(self) -> Batch:
        return self._engine.batch(self)

    def stream(self) -> Stream:
        return self._engine.stream()

    def replica(self) -> "TransformersBackend":
        """A backend on the same weights and counters, with a cache of its own."""
        other = copy(self)
        other._current, other._has_changed = self._engine.replica(), None
        other._logits, other._logits_bytes = OrderedDict(), 0
        return other

    def on_stock(self) -> "TransformersBackend":
        """A backend that runs the same weights through transformers' own pass, with no hooks."""
        other = self.replica()
        other._current = other._stock(self.model, exact=False)
        return other

    def export_cache(self, feed: Feed) -> dict[str, NDArray[Any]]:
        self._check(feed)
        return self._engine.export_cache(feed) if len(feed) else {}

    def import_cache(self, feed: Feed, arrays: Mapping[str, NDArray[Any]]) -> None:
        if arrays:
            self._check(feed)
            self._engine.import_cache(feed, arrays)

    def clear_cache(self) -> None:
        self.tokenizer.forget()
        with self._current.lock:
            self._current.clear_cache()
            self._logits, self._logits_bytes = OrderedDict(), 0
            if self._has_changed and is_supported(self._model):
                self._current = self._paged(self._model, consume=False)
            elif self._has_changed:
                self._current = self._stock(self._model, exact=True)

    def close(self) -> None:
        _ = self.identity  # Reports still ask for it.
        with self._current.lock:
            self._model = self._load_again = self._has_changed = None
            self.clear_cache()
            self._engine.close()
        gc.collect()
        torch.cuda.empty_cache()


def _cards_of(model: Any) -> list[torch.device]:
    return [*dict.fromkeys(each.device for each in model.parameters() if each.is_cuda)]


def _loaded(load: Callable[..., tuple[Any, Any]], name: Any, tokenizer: Any) -> Any:
    return load(name, tokenizer)[0]
