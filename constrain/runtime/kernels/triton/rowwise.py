"""Norms, rotary embeddings and activations. Each computes in float32 and rounds once.

An input may be some columns of a wider tensor, so its rows lie `STRIDE` apart. Results are dense.
"""

import triton
import triton.language as tl
from torch import Tensor

from constrain.runtime.kernels.interface import Activation
from constrain.runtime.kernels.triton.launching import launch, launch_by_rows

_BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, epsilon: tl.tensor, count: tl.tensor,
    STRIDE: tl.constexpr, PARTS: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    part = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    feature = tl.arange(0, WIDTH)[None, :]
    inside = (part < count) & (feature < SIZE)
    values = tl.load(x + part // PARTS * STRIDE + part % PARTS * SIZE + feature, inside, 0.0).to(tl.float32)
    factor = 1.0 / tl.sqrt_rn(tl.sum(values * values, 1) / SIZE + epsilon)
    scaled = values * factor[:, None] * tl.load(weight + feature, feature < SIZE, 0.0)
    tl.store(out + part * SIZE + feature, scaled, inside)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out, parts = x.new_empty(x.shape), x.shape[1] // len(weight)
    launch_by_rows(
        _rms_norm, len(x) * parts, len(weight), x, weight, out, epsilon, STRIDE=x.stride(0), PARTS=parts
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    x: tl.tensor, angles: tl.tensor, out: tl.tensor, rows: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, feature = pair // (WIDTH // 2), pair % HALF
    column, inside = pair % (WIDTH // 2) // HALF * (2 * HALF) + feature, row < rows
    first = tl.load(x + row * STRIDE + column, inside).to(tl.float32)
    second = tl.load(x + row * STRIDE + column + HALF, inside).to(tl.float32)
    cos = tl.load(angles + row * (2 * HALF) + feature, inside).to(tl.float32)
    sin = tl.load(angles + row * (2 * HALF) + feature + HALF, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, first * cos - second * sin, inside)
    tl.store(out + row * WIDTH + column + HALF, second * cos + first * sin, inside)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    shape = {"STRIDE": x.stride(0), "WIDTH": x.shape[1], "HALF": angles.shape[1] // 2, "BLOCK": _BLOCK}
    launch(_rotate, (triton.cdiv(x.numel() // 2, _BLOCK),), x, angles, out, len(x), **shape)
    return out


@triton.jit(do_not_specialize=["rows"])
def _activate(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, rows: tl.tensor, GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column = index // WIDTH, index % WIDTH
    x = tl.load(gate + row * GATE_STRIDE + column, row < rows).to(tl.float32)
    # Both activations are x times the sigmoid of something.
    exponent = x * (x * x * -0.0713548163 - 1.5957691216) if GELU else -x
    factor = tl.load(up + row * UP_STRIDE + column, row < rows).to(tl.float32)
    tl.store(out + index, x / (1.0 + tl.exp(exponent)) * factor, row < rows)


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    out, grid = gate.new_empty(gate.shape), (triton.cdiv(gate.numel(), _BLOCK),)
    shape = {"GATE_STRIDE": gate.stride(0), "UP_STRIDE": up.stride(0), "WIDTH": gate.shape[1]}
    launch(_activate, grid, gate, up, out, len(gate), GELU=activation == "gelu_tanh", BLOCK=_BLOCK, **shape)
    return out
