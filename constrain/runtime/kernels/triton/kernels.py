"""The runtime's interface on a GPU. A pass of few tokens replays a CUDA graph. None waits for the card.

What has no sum in it, and so cannot depend on the other rows, is left to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from constrain.runtime.kernels.interface import PAGE_SIZE, Batch, PageShape, Weight
from constrain.runtime.kernels.triton import attention, linear, rowwise
from constrain.runtime.kernels.triton.cuda import Card
from constrain.runtime.kernels.triton.inputs import Inputs, Layout, find_runs
from constrain.runtime.kernels.triton.linear import Linear, Matrix

GRAPH_SIZES = (1, 4, 16, 64)
_PAGES_IN_A_GRAPH = 1 << 18
"""The room for block tables: 64 rows of 65,536 tokens. A batch with more runs without a graph."""


class Page:
    """It takes its memory at its first use, so that a plan can be weighed before it is run."""

    def __init__(self, allocate: Callable[[], Tensor]) -> None:
        self._allocate = allocate

    @cached_property
    def data(self) -> Tensor:
        return self._allocate()

    @cached_property
    def address(self) -> int:
        return self.data.data_ptr()


class Graph(NamedTuple):
    layout: Layout
    array: Tensor
    replay: Callable[[], None]
    logits: Tensor


class TritonKernels:
    """For one model, and one thread at a time."""

    rms_norm = staticmethod(rowwise.rms_norm)
    rotate = staticmethod(rowwise.rotate)
    activate = staticmethod(rowwise.activate)
    inputs: Inputs
    """Those of the pass that is running."""

    def __init__(self, shape: PageShape, query_heads: int, device: torch.device) -> None:
        self.shape, self._card = shape, Card(device)
        self._longest_run = attention.QUERIES * shape.heads // query_heads
        if not self._longest_run:
            raise ValueError(f"more than {attention.QUERIES} query heads share a head of keys")
        sizes = 2, shape.layers, shape.heads, PAGE_SIZE, shape.head_size
        self._allocate_page = partial(torch.zeros, sizes, dtype=shape.dtype, device=device)
        self.page_bytes = math.prod(sizes) * shape.dtype.itemsize
        self.graphs: list[Graph] = []
        # The first pass fills these, since a graph cannot copy from the host.
        self._vectors: dict[Tensor, Tensor] = {}
        self._linears: dict[tuple[Matrix, ...], Linear] = {}

    def pack(self, weight: Weight, *, consume: bool = False) -> Matrix:
        return linear.pack(weight, self.shape.dtype, self._card.device)

    def pack_vector(self, vector: Tensor) -> Tensor:
        if vector not in self._vectors:
            self._vectors[vector] = vector.to(self._card.device, torch.float32)
        return self._vectors[vector]

    def compile(self, forward: Callable[[], Tensor], width: int) -> Callable[[Batch], Tensor]:
        return partial(self._run, forward)

    def capture(self, forward: Callable[[], Tensor]) -> None:
        """Record the graphs. A pass must have run before, so that every kernel is compiled."""
        with self._card.working():
            for size in GRAPH_SIZES:
                layout = Layout(size, size, size, size)
                array = self._new_array(layout.length_without_pages + _PAGES_IN_A_GRAPH)
                self.inputs = layout.read(array)
                self.graphs.append(Graph(layout, array, *self._card.capture(forward)))

    def _new_array(self, length: int) -> Tensor:
        return torch.zeros(length, dtype=torch.int64, device=self._card.device)

    def _run(self, forward: Callable[[], Tensor], batch: Batch) -> Tensor:
        count = len(batch.ids)
        graph = next((each for each in self.graphs if count <= each.layout.tokens), None)
        with self._card.working():
            if graph and len(batch.pages) <= _PAGES_IN_A_GRAPH:
                tables = [*batch.tables, *[batch.tables[-1]] * (graph.layout.tokens - count)]
                self._card.send(graph.layout.write(batch, find_runs(tables, self._longest_run)), graph.array)
                graph.replay()
                logits = graph.logits
            else:
                runs = find_runs(batch.tables, self._longest_run)
                layout = Layout(count, max(len(batch.wanted), 1), len(runs) - 1, len(batch.copies))
                numbers = layout.write(batch, runs)
                self._card.send(numbers, array := self._new_array(len(numbers)))
                self.inputs = layout.read(array)
                logits = forward()
            # The next replay writes over a graph's logits.
            return logits[: len(batch.wanted)].to(torch.float32, copy=True)

    def new_page(self) -> Page:
        return Page(self._allocate_page)

    def read_page(self, page: Page) -> Tensor:
        with self._card.working():
            return page.data

    def write_page(self, page: Page, block: Tensor) -> None:
        with self._card.working():
            page.data[:, :, :, : block.shape[3]].copy_(block)

    def embed(self, table: Matrix, scale: float) -> Tensor:
        return table.values.index_select(0, self.inputs.ids) * scale

    def linear(self, x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
        results = []
        for _, alike in groupby(matrices, attrgetter("format")):
            if (key := tuple(alike)) not in self._linears:
                self._linears[key] = Linear(key)
            results += self._linears[key](x)
        return results

    def angles(self, frequencies: Tensor, scale: float) -> Tensor:
        angles = self.inputs.positions[:, None].float() * frequencies
        return (torch.cat([angles.cos(), angles.sin()], 1) * scale).to(self.shape.dtype)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: int, scale: float, cap: float
    ) -> Tensor:
        attention.store(key, value, layer, self.inputs, self.shape)
        return attention.attend(query, layer, window, scale, cap, self.inputs, self.shape)

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (torch.tanh(x.float() / cap) * cap).to(x.dtype)

    def take_wanted(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.inputs.wanted)
