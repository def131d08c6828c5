"""Runs sequences of token ids through a model and its KV pool."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from threading import RLock
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from constrain.runtime.kernels.cpu import CpuKernels
from constrain.runtime.kernels.interface import Kernels
from constrain.runtime.kv_pool import BlockTable, Ids, KVPool
from constrain.runtime.passes import Plan
from constrain.runtime.reading import page_shape, query_heads, read_model

_SHARE_OF_FREE_MEMORY = 0.8
_TOKENS_PER_GPU_PASS = 1024
"""Enough to keep a card busy while Python launches the next kernels."""


def runs_on_triton(model: Any) -> bool:
    return bool(model.device.type == "cuda")


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    # What torch has taken from the card and does not use is free too.
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


class Evaluation(NamedTuple):
    logits: list[list[Tensor]]
    tables: list[BlockTable]
    passes: int
    tokens: int


class Runtime:
    """A transformers model's weights, packed, and a pool. Use it inside `working`."""

    def __init__(self, model: Any, cache_bytes: int, *, consume: bool) -> None:
        self.page_shape, self._device = page_shape(model), model.device
        self._tokens_per_pass = _TOKENS_PER_GPU_PASS if runs_on_triton(model) else None
        kernels: Kernels
        if runs_on_triton(model):
            from constrain.runtime.kernels.triton.kernels import TritonKernels
            from constrain.runtime.self_check import check_and_capture, check_four_bit_layout

            kernels = TritonKernels(self.page_shape, query_heads(model), model.device)
            # These kernels read the weights where they lie.
            self.model = read_model(model, kernels, consume=False)
            check_four_bit_layout(model)
            check_and_capture(self.model, kernels)
        else:
            kernels = CpuKernels(self.page_shape)
            self.model = read_model(model, kernels, consume=consume)
        self._forward = kernels.compile(self.model.forward, self.model.vocabulary_size)
        self.pool = KVPool(kernels, cache_bytes)
        self.lock = RLock()

    def with_new_pool(self, cache_bytes: int) -> "Runtime":
        other = copy(self)
        other.pool = KVPool(self.model.kernels, cache_bytes)
        return other

    @contextmanager
    def working(self) -> Iterator[None]:
        with self.lock:
            try:
                yield
            except BaseException:
                # The pool may hold pages that were never filled.
                self.pool.clear()
                raise

    def evaluate(self, owner: object, sequences: Sequence[tuple[Ids, int]]) -> Evaluation:
        """For each sequence, the logits after so many of its last ids. `owner` then holds their pages."""
        plan = Plan(self.pool, self._tokens_per_pass)
        numbers = [plan.add(ids, count) for ids, count in sequences]
        if plan.new_pages:
            self._check_memory(plan)
        batches = list(plan.batches())
        rows = [row for batch in batches for row in torch.unbind(self._forward(batch))]
        self.pool.hold(owner, plan.tables)
        found = dict(zip(sorted(plan.wanted), rows, strict=True))
        logits = [[found[number] for number in each] for each in numbers]
        return Evaluation(logits, plan.tables, len(batches), sum(len(batch.ids) for batch in batches))

    def _check_memory(self, plan: Plan) -> None:
        """Linux grants any allocation, and kills the process that uses more than there is."""
        needed = (
            plan.new_pages * self.model.kernels.page_bytes + 4 * len(plan.wanted) * self.model.vocabulary_size
        )
        if needed <= _SHARE_OF_FREE_MEMORY * free_bytes(self._device):
            return
        self.pool.hold(plan, plan.tables)
        self.pool.trim(0)
        if needed > _SHARE_OF_FREE_MEMORY * (free := free_bytes(self._device)):
            raise MemoryError(
                f"the keys and logits need {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
            )
