"""Keys and values in buffers that are written in place, so that a new token copies nothing."""

import math
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_CAPACITY_STEP = 64
"""Capacities are multiples of this. A key's alignment, which may choose the kernel, then never changes."""

Block = list[torch.Tensor]
"""A run of positions: a tensor [member, head, position, feature] for each `KVShape` of the layout."""


class KVShape(NamedTuple):
    """Keys and values of one shape share a tensor, so that moving a run of positions is one copy."""

    heads: int
    features: int
    dtype: torch.dtype
    device: torch.device


def holds_only_keys(cache: Any) -> bool:
    """Whether all that this cache knows is a key and a value for each position and layer."""
    return type(cache) is DynamicCache and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.get_seq_length()
        for layer in cache.layers
    )


class KVLayout:
    """Where a model's keys and values go, read off a cache that it has filled."""

    def __init__(self, cache: Any) -> None:
        self.windows: list[int | None] = [getattr(layer, "sliding_window", None) for layer in cache.layers]
        self.members: dict[KVShape, int] = {}
        """How many layers' keys or values have each shape."""

        self.keys = [self._place(layer.keys) for layer in cache.layers]
        self.values = [self._place(layer.values) for layer in cache.layers]

    def by_layer(self, block: Block) -> list[list[torch.Tensor]]:
        """Views of each layer's keys, and of each layer's values."""
        return [[block[kind][member] for kind, member in places] for places in (self.keys, self.values)]

    def _place(self, tensor: torch.Tensor) -> tuple[int, int]:
        kind = KVShape(tensor.shape[1], tensor.shape[3], tensor.dtype, tensor.device)
        self.members[kind] = self.members.get(kind, 0) + 1
        return list(self.members).index(kind), self.members[kind] - 1


class KVBuffer:
    """Rows of positions for every layer. `keys[layer]` is [row, head, position, feature]."""

    def __init__(self, layout: KVLayout, prefix: Block | None = None) -> None:
        self.layout = layout
        self.prefix = prefix or []
        """The positions before the first of every row, which all rows share."""

        self.offset = prefix[0].shape[2] if prefix else 0
        self.filled: dict[int, int] = {}
        """For each row, the position from which it holds only zeros, as far as `Plan` and `write` know."""

        self._tensors: list[torch.Tensor] = []
        self.keys: list[torch.Tensor] = []
        self.values: list[torch.Tensor] = []
        self.rows = self.capacity = 0

    def reserve(self, rows: int, length: int) -> None:
        if rows <= self.rows and length <= self.capacity:
            return
        rows = max(rows, self.rows)
        capacity = self.capacity or _CAPACITY_STEP
        if length > self.capacity:
            capacity = -(-(length + max(length // 4, _CAPACITY_STEP)) // _CAPACITY_STEP) * _CAPACITY_STEP
        # Zeros, because attention over several rows reads past the end of the shorter ones.
        tensors = [
            _zeros((count, rows, kind.heads, capacity, kind.features), kind)
            for kind, count in self.layout.members.items()
        ]
        for new, old in zip(tensors, self._tensors, strict=False):
            new[:, : self.rows, :, : self.capacity] = old
        self._tensors, self.rows, self.capacity = tensors, rows, capacity
        self.keys = [tensors[kind][member] for kind, member in self.layout.keys]
        self.values = [tensors[kind][member] for kind, member in self.layout.values]

    def prefix_of(self, layer: int) -> list[torch.Tensor]:
        """The prefix's keys and values, [head, position, feature], or nothing."""
        places = (self.layout.keys[layer], self.layout.values[layer]) if self.offset else ()
        return [self.prefix[kind][member] for kind, member in places]

    def view(self, start: int, end: int, row: int = 0) -> Block:
        return [tensor[:, row, :, start:end] for tensor in self._tensors]

    def read(self, start: int, end: int) -> Block:
        return [part.clone(memory_format=torch.contiguous_format) for part in self.view(start, end)]

    def clear_row(self, row: int, start: int = 0) -> None:
        """Masked attention still multiplies by these, so a NaN left by another text would spread."""
        if self.filled.get(row, 0) > start:
            for part in self.view(start, self.filled[row], row):
                part.zero_()
            self.filled[row] = start

    def note_filled(self, row: int, end: int) -> None:
        self.filled[row] = max(self.filled.get(row, 0), end)

    def write(self, block: Block, start: int, row: int = 0) -> None:
        end = start + block[0].shape[2]
        self.reserve(row + 1, end)
        self.note_filled(row, end)
        for target, part in zip(self.view(start, end, row), block, strict=True):
            target.copy_(part)


def _zeros(shape: tuple[int, ...], kind: KVShape) -> torch.Tensor:
    if kind.device.type != "cpu":
        return torch.zeros(shape, dtype=kind.dtype, device=kind.device)
    # New pages are zero already, and those that no key is written to take neither time nor memory.
    pages = mmap.mmap(-1, math.prod(shape) * kind.dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=kind.dtype).view(shape)


def block_bytes(block: Sequence[torch.Tensor]) -> int:
    return sum(part.nbytes for part in block)


class BufferCache(Cache):  # type: ignore[misc]
    """Row 0 of a KV buffer as a transformers cache. The model sees the shapes that its own would give."""

    def __init__(self, kv: KVBuffer) -> None:
        self._kv = kv
        super().__init__(layers=[_BufferLayer(kv, index) for index in range(len(kv.layout.windows))])

    def prepare(self, start: int, count: int) -> None:
        """Make the next pass write `count` positions from `start` on."""
        self._kv.reserve(1, start + count)
        for layer in self.layers:
            layer.length = start


class _BufferLayer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, kv: KVBuffer, index: int) -> None:
        super().__init__()
        self._kv, self._index = kv, index
        self.sliding_window = kv.layout.windows[index]
        self.is_sliding, self.is_initialized = self.sliding_window is not None, True
        self.length = 0

    def _first_visible(self) -> int:
        return 0 if self.sliding_window is None else max(self.length - self.sliding_window + 1, 0)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        first, start, count = self._first_visible(), self.length, keys.shape[2]
        all_keys, all_values = self._kv.keys[self._index], self._kv.values[self._index]
        all_keys.narrow(2, start, count).copy_(keys)
        all_values.narrow(2, start, count).copy_(values)
        self.length = start + count
        return all_keys.narrow(2, first, self.length - first), all_values.narrow(
            2, first, self.length - first
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_visible()
        return self.length - first + query_length, first

    def get_seq_length(self) -> int:
        return self.length
