"""Paged attention. A page is a tensor [keys or values, layer, head, token, feature], found by its address.

Keys are taken in blocks of a fixed size, counted from position 0, and the blocks are dealt in turn to a fixed
number of lanes, which run side by side and are then merged in order. So a key's position alone decides where
in a sum it stands, and a key that a query cannot see adds an exact zero.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from constrain.runtime.kernels.interface import PAGE_SIZE, PageShape
from constrain.runtime.kernels.triton.inputs import Inputs
from constrain.runtime.kernels.triton.launching import launch, launch_by_rows

QUERIES = 64
"""What one program takes: for each token of a run, the query heads that share a head of keys."""

_LANES = 8
_BYTES_IN_A_BLOCK = 1 << 14
_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def _page_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["layer", "count"])
def _store(
    key: tl.tensor, value: tl.tensor, positions: tl.tensor, tables: tl.tensor, pages: tl.tensor,
    layer: tl.tensor, count: tl.tensor, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    token, head, feature = row // HEADS, row % HEADS, tl.arange(0, WIDTH)[None, :]
    inside = (row[:, None] < count) & (feature < SIZE)
    keys = tl.load(key + (token * KEY_STRIDE + head * SIZE)[:, None] + feature, inside, 0.0)
    values = tl.load(value + (token * VALUE_STRIDE + head * SIZE)[:, None] + feature, inside, 0.0)
    # An earlier token multiplies this value by zero, which would pass a NaN on. A NaN in the key reaches
    # only the tokens that see it.
    is_finite = tl.min((tl.abs(values.to(tl.float32)) < float("inf")).to(tl.int32), 1)[:, None] == 1
    position, table = tl.load(positions + token, row < count, 0), tl.load(tables + token, row < count, 0)
    page = _page_at(tl.load(pages + table + position // _PAGE), key)
    target = (page + ((layer * HEADS + head) * _PAGE + position % _PAGE) * SIZE)[:, None] + feature
    tl.store(target, tl.where(is_finite, keys.to(tl.float32), float("nan")), inside)
    tl.store(target + LAYERS * HEADS * _PAGE * SIZE, tl.where(is_finite, values.to(tl.float32), 0.0), inside)


@triton.jit(do_not_specialize=["layer"])
def _copy(
    like: tl.tensor, copies: tl.tensor, layer: tl.tensor,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    start = ((tl.program_id(1) * LAYERS + layer) * HEADS + tl.program_id(0)) * _PAGE * SIZE
    number = tl.arange(0, _PAGE * WIDTH)
    for index in range(tl.load(copies).to(tl.int32)):
        entry = copies + 1 + 3 * index
        inside = number < tl.load(entry + 2) * SIZE
        copied = tl.load(_page_at(tl.load(entry), like) + start + number, inside)
        tl.store(_page_at(tl.load(entry + 1), like) + start + number, copied, inside)
        # The next copy may read what this one wrote.
        tl.debug_barrier()


@triton.jit(do_not_specialize=["layer", "window"])
def _attend(
    query: tl.tensor, positions: tl.tensor, tables: tl.tensor, runs: tl.tensor, pages: tl.tensor,
    tops: tl.tensor, totals: tl.tensor, sums: tl.tensor, layer: tl.tensor, window: tl.tensor,
    scale: tl.tensor, CAP: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    LANES: tl.constexpr, LAYERS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """For one run, head of keys and lane: the top score, the total weight, and the weighted sum."""
    first, end = tl.load(runs + tl.program_id(0)), tl.load(runs + tl.program_id(0) + 1)
    if first == end:
        return
    head, lane, feature = tl.program_id(1), tl.program_id(2), tl.arange(0, WIDTH)[None, :]
    token = first.to(tl.int32) + tl.arange(0, QUERIES) // GROUP
    row, is_real = (token * HEADS + head) * GROUP + tl.arange(0, QUERIES) % GROUP, token < end
    queries = tl.load(query + row[:, None] * SIZE + feature, is_real[:, None] & (feature < SIZE), 0.0)
    position = tl.load(positions + token, is_real, -1).to(tl.int32)[:, None]
    table, last = pages + tl.load(tables + first), tl.load(positions + end - 1).to(tl.int32)
    block = tl.maximum(tl.load(positions + first).to(tl.int32) - window + 1, 0) // KEYS
    block += (lane + LANES - block % LANES) % LANES

    top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.full((QUERIES,), 0, tl.float32)
    mixed = tl.full((QUERIES, WIDTH), 0, tl.float32)
    for start in range(block * KEYS, last + 1, KEYS * LANES):
        at = start + tl.arange(0, KEYS)
        page = _page_at(tl.load(table + at // _PAGE, at <= last, 0), query)
        source = (page + ((layer * HEADS + head) * _PAGE + at % _PAGE) * SIZE)[:, None] + feature
        inside = (at[:, None] <= last) & (feature < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(source, inside, 0.0)), input_precision="ieee") * scale
        if CAP > 0:
            scores = (1.0 - 2.0 / (tl.exp(scores * (2.0 / CAP)) + 1.0)) * CAP
        is_seen = (at[None, :] <= position) & (at[None, :] > position - window)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = tl.load(source + LAYERS * HEADS * _PAGE * SIZE, inside, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)
    tl.store(tops + row * LANES + lane, top, is_real)
    tl.store(totals + row * LANES + lane, total, is_real)
    has_sum = (is_real & (total != 0))[:, None] & (feature < SIZE)
    tl.store(sums + (row * LANES + lane)[:, None] * SIZE + feature, mixed, has_sum)


@triton.jit(do_not_specialize=["count"])
def _merge(
    tops: tl.tensor, totals: tl.tensor, sums: tl.tensor, out: tl.tensor, count: tl.tensor,
    LANES: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, feature = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    top = tl.max(tl.load(tops + row * LANES + tl.arange(0, LANES)[None, :], row < count, 0.0), 1)[:, None]
    total, mixed = tl.full((HEIGHT, 1), 0, tl.float32), tl.full((HEIGHT, WIDTH), 0, tl.float32)
    for lane in tl.static_range(LANES):
        part = row * LANES + lane
        share, own = (
            tl.exp(tl.load(tops + part, row < count, 0.0) - top),
            tl.load(totals + part, row < count, 0.0),
        )
        mixed += tl.load(sums + part * SIZE + feature, (own != 0) & (feature < SIZE), 0.0) * share
        total += own * share
    tl.store(out + row * SIZE + feature, mixed / total, (row < count) & (feature < SIZE))


def store(key: Tensor, value: Tensor, layer: int, inputs: Inputs, shape: PageShape) -> None:
    """Put the pass's keys and values into their pages, and then make the copies between pages."""
    layers, heads, size, _ = shape
    places = inputs.positions, inputs.tables, inputs.pages
    layout = {"KEY_STRIDE": key.stride(0), "VALUE_STRIDE": value.stride(0), "LAYERS": layers, "HEADS": heads}
    launch_by_rows(_store, len(key) * heads, size, key, value, *places, layer, **layout)
    launch(_copy, (heads, 2), key, inputs.copies, layer, layers, heads, size, triton.next_power_of_2(size))


def attend(
    query: Tensor, layer: int, window: int, scale: float, cap: float, inputs: Inputs, shape: PageShape
) -> Tensor:
    layers, heads, size, dtype = shape
    rows, width = query.numel() // size, max(triton.next_power_of_2(size), 16)
    parts = [query.new_empty(rows, _LANES, each, dtype=torch.float32) for each in (1, 1, size)]
    launch(
        _attend,
        (len(inputs.runs) - 1, heads, _LANES),
        *(query.contiguous(), inputs.positions, inputs.tables, inputs.runs, inputs.pages, *parts),
        *(layer, min(window, 1 << 30), scale),
        CAP=cap,
        GROUP=query.shape[1] // (heads * size),
        QUERIES=QUERIES,
        KEYS=min(max(_BYTES_IN_A_BLOCK // (width * dtype.itemsize), 16), 64),
        LANES=_LANES,
        LAYERS=layers,
        HEADS=heads,
        SIZE=size,
        WIDTH=width,
        num_stages=2,
    )
    out = query.new_empty(query.shape)
    launch_by_rows(_merge, rows, size, *parts, out, LANES=_LANES)
    return out
