"""The packed kernels against torch and bitsandbytes, in every instruction set and on several threads."""

import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_quant, quantize_4bit

from constrain.runtime.kernels import cpu
from constrain.runtime.kernels._kernels import Matrix, instruction_sets
from constrain.runtime.kernels.interface import Batch, FloatWeight, FourBitWeight, Int8Weight, PageShape

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Rows, outputs and inputs, on both sides of every tile and block.
SHAPES = [(1, 5, 8), (1, 150, 192), (2, 83, 96), (3, 64, 24), (5, 33, 320), (7, 130, 520), (197, 20, 264)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same(left, right):
    return left.numpy().tobytes() == right.numpy().tobytes()


@pytest.fixture
def every_way(monkeypatch):
    """Runs `build(kernels, x)` on the rows `x` in all ways, checks that the bits agree, and returns them."""

    def run(build, x, width, shape=None, cuts=()):
        shape, results = shape or PageShape(1, 1, 16, torch.float32), []
        for instructions in instruction_sets():
            monkeypatch.setattr(cpu, "instruction_sets", lambda instructions=instructions: [instructions])
            kernels = cpu.CpuKernels(shape)
            rows = kernels.embed(kernels.pack(FloatWeight(x)), 1.0)
            forward = kernels.compile(lambda: build(kernels, rows), width)  # noqa: B023
            for threads, ends in [(1, [len(x)]), (3, [*cuts, len(x)])][: 1 if instructions == "plain" else 2]:
                monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
                pages, parts = [kernels.new_page() for _ in range(0, len(x), 16)], []
                for ids in map(range, [0, *ends], ends):
                    parts.append(forward(Batch(ids, ids, [0] * len(ids), pages, [], range(len(ids)))))
                results.append(torch.cat(parts))
        assert all(same(each, results[0]) for each in results)
        return results[0]

    return run


def linear(every_way, x, weight, dtype=torch.float32):
    def build(kernels, rows):
        return kernels.linear(rows, [kernels.pack(weight)])

    cuts = sorted({1, 3, 9} & set(range(len(x))))
    return every_way(build, x, len(weight.values), PageShape(1, 1, 16, dtype), cuts)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_float_layers(every_way, dtype, rows, outputs, inputs):
    x, weight, bias = (
        normal(*shape, seed=i).to(dtype)
        for i, shape in enumerate([(rows, inputs), (outputs, inputs), (outputs,)])
    )
    found = linear(every_way, x, FloatWeight(weight, bias), dtype)
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(found.double(), expected, atol=2e-4, rtol=torch.finfo(dtype).eps)
    assert same(found, found.to(dtype).float())


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_activations_round_and_overflow_as_torch_does(every_way, dtype):
    edges = [
        65504,
        65519.9,
        65520,
        -1e9,
        3.4e38,
        2**-24,
        2**-25,
        1.5 * 2**-24,
        1 + 2**-11,
        1 + 3 * 2**-8,
        -0.0,
    ]
    x = torch.cat([torch.tensor(edges), (normal(501) * 8).exp()]).view(1, -1)
    found = every_way(lambda kernels, rows: rows, x, 512, PageShape(1, 1, 16, dtype))
    assert same(found, x.to(dtype).float())


@pytest.mark.parametrize(("kind", "block"), [("nf4", 64), ("fp4", 64), ("nf4", 256)])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_four_bit_layers(every_way, kind, block, rows, outputs, inputs):
    x = normal(rows, inputs)
    values, state = quantize_4bit(normal(outputs, inputs, seed=1), blocksize=block, quant_type=kind)
    found = linear(every_way, x, FourBitWeight(values.view(outputs, -1), state.absmax, block, state.code))
    codes = torch.stack([values >> 4, values & 15], -1).flatten().long()
    weight = state.code[codes] * state.absmax.repeat_interleave(block)[: len(codes)]
    torch.testing.assert_close(
        found.double(), x.double() @ weight.view(outputs, -1).double().T, atol=1e-4, rtol=0
    )
    if inputs % block == 0:
        torch.testing.assert_close(
            weight.view(outputs, -1), dequantize_4bit(values, state), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("threshold", [0.0, 2.5])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_int8_layers_take_each_rows_own_outliers(every_way, threshold, rows, outputs, inputs):
    x, bias = normal(rows, inputs), normal(outputs, seed=2)
    values, absmax, _ = int8_vectorwise_quant(normal(outputs, inputs, seed=1).half())
    values[0, :4] = torch.tensor([-128, -128, 127, 127])
    found = linear(every_way, x, Int8Weight(values, absmax, threshold, bias))
    outliers = x * (x.abs() >= (threshold or np.inf))
    steps = (x - outliers).abs().amax(1, keepdim=True) / 127
    rounded = ((x - outliers) / steps).round() * steps + outliers
    expected = rounded.double() @ (values * absmax[:, None].double() / 127).T + bias
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "heads", "group", "size", "window", "cap"),
    [(37, 2, 3, 16, 1000, 0.0), (90, 1, 1, 80, 21, 2.0), (20, 2, 7, 8, 1, 0.0), (70, 1, 2, 24, 16, 0.0)],
)
def test_attention(every_way, dtype, tokens, heads, group, size, window, cap):
    widths = [heads * group * size, heads * size, heads * size]
    x = normal(tokens, sum(widths)).to(dtype)

    def build(kernels, rows):
        pickers = [kernels.pack(FloatWeight(part)) for part in torch.eye(sum(widths)).split(widths)]
        return kernels.attend(*kernels.linear(rows, pickers), 1, window, 0.3, cap)

    found = every_way(build, x, widths[0], PageShape(2, heads, size, dtype), cuts=[1, 2, 17, 19])
    query, key, value = (part.view(tokens, -1, size).transpose(0, 1) for part in x.double().split(widths, 1))
    scores = query @ key.repeat_interleave(group, 0).mT * 0.3
    scores = (scores / cap).tanh() * cap if cap else scores
    seen = torch.ones(tokens, tokens).tril().triu(1 - window).bool()
    expected = scores.masked_fill(~seen, -np.inf).softmax(2) @ value.repeat_interleave(group, 0)
    torch.testing.assert_close(
        found.double(), expected.transpose(0, 1).flatten(1), atol=1e-5, rtol=torch.finfo(dtype).eps
    )


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", torch.nn.functional.silu),
        ("gelu_tanh", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
    ],
)
def test_activations(every_way, name, function):
    x = torch.cat([normal(3, 40) * 4, torch.linspace(-200, 200, 40)[None]])
    found = every_way(lambda kernels, rows: kernels.activate(rows, rows, name), x, 40)
    torch.testing.assert_close(found.double(), function(x.double()) * x, atol=1e-6, rtol=1e-6)


def test_what_does_not_fit_is_refused_before_any_memory_is_touched():
    kernels = cpu.CpuKernels(PageShape(1, 1, 16, torch.float32))
    table, page = kernels.pack(FloatWeight(normal(4, 16))), kernels.new_page()
    forward = kernels.compile(lambda: kernels.take_wanted(kernels.embed(table, 1.0)), 16)
    good = Batch([3], [15], [0], [page], [], [0])
    assert same(forward(good), normal(4, 16)[3:])
    for change, cause in [
        ({"ids": [4]}, "an id"),
        ({"positions": [16]}, "a page"),
        ({"tables": [-1]}, "a page"),
        ({"pages": [cpu.CpuPage(64)]}, "size"),
        ({"copies": [(page, page, 17)]}, "a copy"),
        ({"wanted": [1]}, "wanted"),
    ]:
        with pytest.raises(ValueError, match=cause):
            forward(good._replace(**change))
    with pytest.raises(ValueError, match="whole panels"):
        Matrix("float16", 17, 8, np.zeros(16 * 8 * 2, np.uint8))
