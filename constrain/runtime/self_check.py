"""Tests the Triton kernels on the card and the model at hand, before any of their logits is used."""

import random
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from constrain.errors import ConstrainWarning, ExactnessError, NumericsError
from constrain.runtime.kernels.triton import reference
from constrain.runtime.kernels.triton.kernels import GRAPH_SIZES, TritonKernels
from constrain.runtime.kernels.triton.linear import Matrix
from constrain.runtime.kv_pool import Ids, KVPool
from constrain.runtime.model import Model
from constrain.runtime.passes import Plan
from constrain.runtime.weights import read_weight

_PROMPT = 530
"""Enough for a lane of attention to take a second block of keys."""

_SHORT_WINDOW = 70


def check_four_bit_layout(model: Any) -> None:
    """The kernels and their reference would agree on a misreading of bitsandbytes' layout for this device."""
    for layer in islice((each for each in model.modules() if type(each).__name__ == "Linear4bit"), 1):
        from bitsandbytes.functional import dequantize_4bit

        weight, theirs = read_weight(layer), dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert weight is not None
        x = _random_like(theirs.new_empty(4, layer.in_features, dtype=torch.bfloat16), 0)
        ours = reference.linear(x, replace(weight, bias=None)).to(x.dtype)
        _compare("4-bit dequantizing", ours, x.double() @ theirs.double().T)


def check_and_capture(model: Model, kernels: TritonKernels) -> None:
    """Raise unless the kernels agree with torch and are invariant. Graphs that are not are only dropped."""
    # A chunk for each size of graph, which all but the first must pad, and then one beside other rows.
    chunks = [*(size - size // 4 for size in GRAPH_SIZES), 2]
    ids = tuple(random.Random(0).choices(range(model.vocabulary_size), k=_PROMPT + sum(chunks)))
    compared: Any = _Compared(kernels)
    expected = _logits(replace(model, kernels=compared), KVPool(kernels, 0), [(ids, sum(chunks))])
    if not expected.isfinite().all():
        raise NumericsError(f"the logits are not finite in {kernels.shape.dtype}")
    _check_invariance(model, ids, chunks, expected)
    try:
        kernels.capture(model.forward)
        _check_invariance(model, ids, chunks, expected)
    except Exception as error:  # CUDA, torch and Triton each have errors of their own.
        kernels.graphs.clear()
        message = f"decoding will be slower, since CUDA graphs failed: {error!r:.500}"
        warnings.warn(message, ConstrainWarning, stacklevel=2)


def _logits(model: Model, pool: KVPool, sequences: Sequence[tuple[Ids, int]]) -> Tensor:
    """Those of the last sequence, from one pass."""
    plan = Plan(pool, 1 << 30)
    *_, numbers = [plan.add(ids, count) for ids, count in sequences]
    [batch] = plan.batches()
    logits = model.kernels.compile(model.forward, model.vocabulary_size)(batch)
    return logits[[sorted(plan.wanted).index(number) for number in numbers]]


def _check_invariance(model: Model, ids: Ids, chunks: Sequence[int], expected: Tensor) -> None:
    pool, end, found = KVPool(model.kernels, 0), _PROMPT, []
    _logits(model, pool, [(ids[:end], 1)])
    for count in chunks[:-1]:
        end += count
        found.append(_logits(model, pool, [(ids[:end], count)]))
    # Two of the mates take the page that the row was filling, so it goes on in a copy of a copy.
    mates = [((*ids[:at], (ids[at] + 1) % model.vocabulary_size), 1) for at in (0, end, end + 1)]
    found.append(_logits(model, pool, [*mates, (ids, chunks[-1])]))
    if not torch.equal(torch.cat(found), expected):
        raise ExactnessError("the logits change with the chunking or the batch mates")


class _Compared:
    """The kernels, with the first call of each shape held to torch's result for the same inputs."""

    def __init__(self, kernels: TritonKernels) -> None:
        self._kernels = kernels
        self._seen: set[object] = set()

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._kernels, name)
        if name not in ("rms_norm", "rotate", "activate"):
            return kernel

        def compared(*arguments: Any) -> Any:
            result = kernel(*arguments)
            if self._is_new(name, *arguments):
                _compare(name, result, getattr(reference, name)(*arguments))
            return result

        return compared

    def linear(self, x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
        results = self._kernels.linear(x, matrices)
        if self._is_new(*((each.format, each.values.shape, each.weight.bias is None) for each in matrices)):
            for result, matrix in zip(results, matrices, strict=True):
                _compare(f"{matrix.format.kind} linear", result, reference.linear(x, matrix.weight))
        return results

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int, *rest: float
    ) -> Tensor:
        if self._is_new("attend", query, key, value, window, *rest):
            # A trained model's scores can be so large that rounding alone would fail the comparison.
            inputs = _random_like(query, 0), _random_like(key, 1), _random_like(value, 2)
            # The model's own window may be longer than the prompt.
            for each in (_SHORT_WINDOW, window):
                expected = reference.attend(*inputs, self._kernels.shape.head_size, each, *rest)
                _compare("attention", self._kernels.attend(*inputs, layer, each, *rest), expected)
        return self._kernels.attend(query, key, value, layer, window, *rest)

    def _is_new(self, *arguments: object) -> bool:
        key = tuple((each.shape, each.stride()) if isinstance(each, Tensor) else each for each in arguments)
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _random_like(x: Tensor, seed: int) -> Tensor:
    numbers = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return x.new_empty_strided(x.shape, x.stride()).copy_(2 * numbers)


def _compare(name: str, found: Tensor, expected: Tensor) -> None:
    if not expected.to(found.dtype).isfinite().all():
        raise NumericsError(f"the model overflows {found.dtype} in {name}")
    limits = torch.finfo(found.dtype)
    error = ((found - expected).norm(dim=1) / (expected.norm(dim=1) + limits.tiny / limits.eps)).max().item()
    # NaN fails too.
    if not error <= max(2 * limits.eps, 1e-4):
        raise ExactnessError(f"the {name} kernel differs from torch by {error:.2g} of a row's length")
