"""Linear layers that sum every row in one fixed order.

A matrix library picks its order of summation by the shapes of a call, never by the numbers in it. So the
arithmetic is defined by one shape: a tile of a fixed number of rows. A call of another height is made only
once a probe has found the same order in each of its rows. That is a test on samples, and no proof.
"""

import math
import platform
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_TILE_HEIGHTS = (64, 48, 32, 16, 8, 4, 2, 1)
_TALLEST_CALL = 1024
_LARGEST_PANEL = 1 << 26
"""Weights per call, which bounds the memory of a probe."""
_ALIGNMENT = 64
_STREAMED_ROWS = 8
_CACHED_WEIGHTS = 1 << 17
"""Half a megabyte of float32, which stays in a core's own cache."""
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise") and platform.machine() in ("x86_64", "AMD64")
_MKL_STREAMS = (
    torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
)


class Layout(NamedTuple):
    """Everything but the row count by which a library may choose its kernel."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int
    dtype: torch.dtype
    device: torch.device
    threads: int
    settings: object


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with each row's result independent of the other rows."""
    if weight.numel() <= _LARGEST_PANEL:
        result = _multiply_rows(x, weight)
    else:
        panels = torch.split(weight, _LARGEST_PANEL // weight.shape[1] // 256 * 256)
        result = torch.cat([_multiply_rows(x, panel) for panel in panels], dim=-1)
    return result if bias is None else result.add_(bias)


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, heights: tuple[int, ...]) -> Tensor:
    """`function` of the rows of `x`, called on tiles of these heights. The last tile is padded."""
    rows = x.reshape(-1, x.shape[-1])
    results, start = [], 0
    for height in heights:
        tile = rows[start : start + height]
        if len(tile) < height or not _is_dense(tile):
            tile = torch.cat((tile, tile.new_zeros(height - len(tile), tile.shape[1])))
        results.append(function(tile.contiguous()))
        start += height
    result = results[0] if len(results) == 1 else torch.cat(results)
    return result[: len(rows)].view(*x.shape[:-1], result.shape[1])


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and not x.data_ptr() % _ALIGNMENT


def _multiply_rows(x: Tensor, weight: Tensor) -> Tensor:
    shape = weight.shape
    count = x.numel() // shape[1]
    settings = torch.backends.mkldnn.enabled if weight.is_cpu else _gpu_settings()
    place = weight.stride(), weight.data_ptr() % _ALIGNMENT
    layout = Layout(shape, *place, weight.dtype, weight.device, torch.get_num_threads(), settings)
    heights = _heights(layout, count)
    # Decoding a token takes one of these two, which spare it several small operations per layer.
    if heights == (1,) and x.ndim > 1 and _is_dense(x):
        return _multiply(x, weight)
    if heights == (2,) and count == 1 and x.ndim > 1:
        return _multiply(torch.cat((x, x)), weight)[:1]
    return in_tiles(lambda tile: _multiply(tile, weight), x, heights)


def _gpu_settings() -> object:
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )


def _multiply(tile: Tensor, weight: Tensor) -> Tensor:
    """Any kernel would be exact, thanks to the probes. These keep their order over the most heights."""
    if weight.dtype == torch.float32 and weight.is_cpu and weight.is_contiguous():
        if _MKL_STREAMS:
            return functional.linear(tile, weight) if len(tile) <= _STREAMED_ROWS else _streamed(tile, weight)
        if _HAS_ONEDNN:
            product: Tensor = torch.ops.mkldnn._linear_pointwise(tile, weight, None, "none", [], "")
            return product
    return functional.linear(tile, weight)


def _streamed(tile: Tensor, weight: Tensor) -> Tensor:
    """A tall tile, a few rows at a time, against panels of the weight that stay in the cache.

    MKL streams a weight past a few rows. For more it repacks the weight and sums in another order, and
    holding decoding to that order would double its cost.
    """
    stack = tile.view(-1, _STREAMED_ROWS, tile.shape[1])
    width = max(_CACHED_WEIGHTS // tile.shape[1] // 32, 1) * 32
    # The last panel takes the remainder too: a very narrow one would get another kernel.
    edges = list(range(width, len(weight) - 31, width))
    panels = torch.tensor_split(weight.T.expand(len(stack), -1, -1), edges, 2)
    return torch.cat([torch.bmm(stack, panel) for panel in panels], 2).flatten(0, 1)


def _is_uniform(sums: Tensor) -> bool:
    return bool((sums == sums[0]).all())


@lru_cache(maxsize=1 << 14)
def _heights(layout: Layout, count: int) -> tuple[int, ...]:
    """The heights of the calls that cover `count` rows."""
    tile = _tile(layout)[0]
    if count <= tile:
        small = (height for height in (*range(1, 8), *range(8, tile + 1, 8)) if height >= count)
        return (next(height for height in small if _sums_like_tile(layout, height)),)
    # Few distinct heights mean few probes.
    whole = -(-count // 8) * 8
    if whole <= _TALLEST_CALL and _sums_like_tile(layout, whole):
        return (whole,)
    tall = (tile << shift for shift in range(10, -1, -1))
    height = next(h for h in tall if h <= min(count, _TALLEST_CALL) and _sums_like_tile(layout, h))
    calls, rest = divmod(count, height)
    return (height,) * calls + (_heights(layout, rest) if rest else ())


@lru_cache(maxsize=256)
def _tile(layout: Layout) -> tuple[int, list[Tensor]]:
    """The tallest tile that sums all its rows alike, and what its row gives in each round of the probe."""
    for height in _TILE_HEIGHTS[:-1]:
        rows = [sums[0].clone() for sums in takewhile(_is_uniform, _probe(layout, height))]
        if len(rows) == _rounds(layout):
            return height, rows
    return 1, [sums[0] for sums in _probe(layout, 1)]


@lru_cache(maxsize=1 << 14)
def _sums_like_tile(layout: Layout, height: int) -> bool:
    tile, expected = _tile(layout)
    rounds = zip(_probe(layout, height), expected, strict=True)
    return height == tile or all(bool((sums == row).all()) for sums, row in rounds)


def _rounds(layout: Layout) -> int:
    """Two orders can agree on a sum by chance, short sums most often, and a kernel's corner holds few."""
    return 48 if layout.shape[1] < 512 else 16 if math.prod(layout.shape) <= 1 << 22 else 8


def _probe(layout: Layout, height: int) -> Iterator[Tensor]:
    """Rounds of products of equal rows whose terms cancel in pairs, leaving only the sums' rounding error.

    That error is a fingerprint of the order. With ordinary numbers, rounding the result to 16 bits hides it.
    """
    (outputs, inputs), patterns = layout.shape, 61
    count, half = patterns + _rounds(layout), inputs // 2
    random = torch.Generator().manual_seed(0)
    normal = partial(torch.randn, generator=random, dtype=torch.float32, device="cpu")
    terms = normal(count, half) * normal(count, half).mul(2.0).exp().clamp(max=32)
    shuffled = terms[:, torch.randperm(half, generator=random, device="cpu")]
    shuffled[:patterns] *= -1
    # An odd term out is about as small as the error, so that it shows when it is added and hides nothing.
    terms = torch.cat([terms, shuffled, normal(count, inputs % 2) / 256], 1).to(layout.device, layout.dtype)

    offset = layout.misalignment // layout.dtype.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    weight = terms.new_empty(offset + span).as_strided(layout.shape, layout.strides, offset)
    for start in range(0, outputs, patterns):
        weight[start : start + patterns] = terms[: min(patterns, outputs - start)]
    for row in terms[patterns:]:
        yield _multiply(row.repeat(height, 1), weight).nan_to_num_()
