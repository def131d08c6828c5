"""The C++ kernels, in every instruction set that this processor has, against their definition."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.dlpack import to_dlpack

from constrain.backends.exact import cpu
from constrain.runtime.kernels._kernels import instruction_sets, total_weight

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def at_an_odd_address(weight):
    """As a checkpoint is that was mapped from a file whose header has an odd length."""
    data = bytearray(b"\0" + weight.view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(data, dtype=weight.dtype, offset=1).view(weight.shape)


LAYOUTS = {
    "unaligned": at_an_odd_address,
    "by line": lambda weight: weight,
    "transposed": lambda weight: weight.T.contiguous().T,
    "inside a wider one": lambda weight: torch.nn.functional.pad(weight, (1, 2), value=torch.nan)[:, 1:-2],
    "strided": lambda weight: weight.repeat_interleave(2, 1)[:, ::2],
}
# Rows, outputs and inputs, on both sides of every block size.
SHAPES = [(1, 1, 1), (1, 83, 96), (6, 16, 35), (5, 33, 400), (7, 65, 385), (13, 259, 17), (269, 70, 16)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bits(tensor):
    return tensor.numpy().tobytes()


@pytest.fixture
def every_way(monkeypatch, threads):
    """Checks that a function gives one result in all instruction sets and thread counts, and returns it."""

    def run(function):
        results = []
        for instructions in instruction_sets():
            monkeypatch.setattr(cpu, "_processor", cpu.processor_for(instructions))
            for count in (1, 3) if results else (1, 2, 7):
                threads(count)
                results.append(function())
                threads(1)
        assert len(set(map(bits, results))) == 1
        return results[0]

    return run


def fused_in_order(x, weight):
    """A product of two float32 is exact in float64, so only the sum rounds, as in a fused multiply-add."""
    totals = np.zeros((len(x), len(weight)), np.float32)
    for left, right in zip(x.double().numpy().T, weight.double().numpy().T, strict=True):
        totals = (np.outer(left, right) + totals).astype(np.float32)
    return torch.from_numpy(totals)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_adds_its_terms_in_order(layout, dtype, every_way):
    for rows, outputs, inputs in SHAPES:
        x, weight = normal(rows, inputs), LAYOUTS[layout](normal(outputs, inputs, seed=1).to(dtype))
        found = every_way(lambda x=x, weight=weight: cpu.linear(x, weight))
        assert bits(found) == bits(fused_in_order(x, weight)), (rows, outputs, inputs)


def test_the_oracle_tells_orders_apart():
    x, weight = normal(5, 400), normal(33, 400, seed=1)
    assert (fused_in_order(x, weight) != fused_in_order(x.flip(1), weight.flip(1))).float().mean() > 0.5


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_weight_is_read_right(dtype, every_way):
    weight = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)[:, None]
    found = every_way(lambda: cpu.linear(torch.ones(1, 1), weight).nan_to_num(7, 8, 9))
    assert torch.equal(found, weight.float().T.nan_to_num(7, 8, 9))


def test_flushing_subnormals_in_one_thread_changes_nothing(every_way):
    x, weight = normal(9, 64) * 1e-20, normal(256, 64, seed=1) * 1e-20
    expected = fused_in_order(x, weight)
    torch.set_flush_denormal(True)
    try:
        assert bits(every_way(lambda: cpu.linear(x, weight))) == bits(expected)
    finally:
        torch.set_flush_denormal(False)


def test_row_means_are_rounded_once(every_way):
    x = (normal(40, 4099) * (normal(40, 4099, seed=1) * 3).exp()).abs()
    assert torch.equal(every_way(lambda: cpu.row_mean(x)), x.double().mean(-1, keepdim=True).float())


def textbook_attention(query, key, value, mask, scale, cap):
    key, value = (each.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.double() @ key.mT * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    return ((scores + mask).softmax(-1).nan_to_num() @ value).transpose(1, 2).float()


@pytest.mark.parametrize("seed", range(12))
def test_attention_is_right_whatever_else_is_in_the_call(seed, every_way):
    rng = random.Random(seed)
    heads, group, width = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([5, 16, 80])
    queries, keys, cap = rng.choice([1, 2, 37]), rng.choice([1, 47, 400]), rng.choice([0.0, 3.0])
    query = normal(2, queries, heads * group, width).transpose(1, 2) * 4
    key, value = (normal(2, heads, keys, width, seed=each).to(DTYPES[seed % 3]) for each in (1, 2))
    biases = normal(2, rng.choice([1, heads * group]), queries, keys, seed=3)
    mask = biases.masked_fill(biases < -0.5, -torch.inf)
    found = every_way(lambda: cpu.attend(query, key, value, mask, True, 0.3, cap))
    expected = textbook_attention(query, key, value, mask, 0.3, cap)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=0)

    # The last query of the last row, alone, with hidden keys before, among and after its own.
    places = sorted(rng.sample(range(keys + 50), keys))
    wide_key, wide_value = (key.new_full((1, heads, keys + 50, width), junk) for junk in (torch.nan, -6e4))
    wide_mask = torch.full((1, mask.shape[1], 1, keys + 50), -torch.inf)
    wide_key[:, :, places], wide_value[:, :, places] = key[1:], value[1:]
    wide_mask[..., places] = mask[1:, :, -1:]
    alone = cpu.attend(query[1:, :, -1:], wide_key, wide_value, wide_mask, True, 0.3, cap)
    assert bits(alone) == bits(found[1:, -1:])


def test_causal_attention_equals_its_mask(every_way):
    query, key, value = normal(1, 4, 70, 16), normal(1, 2, 90, 16, seed=1), normal(1, 2, 90, 16, seed=2)
    mask = torch.full((1, 1, 70, 90), -torch.inf).triu(1)
    found = every_way(lambda: cpu.attend(query, key, value, None, True, 0.25, 0.0))
    assert bits(found) == bits(cpu.attend(query, key, value, mask, False, 0.25, 0.0))
    open_mask = torch.zeros(1, 1, 1, 90)
    found = cpu.attend(query, key, value, None, False, 0.25, 0.0)
    assert bits(found) == bits(cpu.attend(query, key, value, open_mask, False, 0.25, 0.0))


def test_softmax_weights_are_accurate_over_their_whole_range(every_way):
    scores = torch.linspace(-63.9, 0, 5000)
    key = torch.tensor([0.0, 1.0]).view(1, 1, 2, 1)
    found = every_way(lambda: cpu.attend(scores.view(1, 1, -1, 1), key, key, None, False, 1.0, 0.0))
    torch.testing.assert_close(found.flatten().double(), scores.double().sigmoid(), atol=0, rtol=3e-7)


@pytest.mark.parametrize("count", [1, 255, 256, 257, 5000])
def test_the_total_weight_of_logits(count):
    logits = normal(count).numpy() * 20
    logits[1::7] = -np.inf
    expected = np.exp(logits.astype(np.float64) - logits.max()).sum()
    assert total_weight(logits, float(logits.max())) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_key_shows_only_where_it_is_seen(bad):
    query, key = torch.ones(1, 1, 20, 16), normal(1, 1, 20, 16)
    key[0, 0, 9, 0] = bad
    found = cpu.attend(query, key, query, None, True, 1.0, 0.0)
    assert found[0, :, 0, 0].isnan().tolist() == [False] * 9 + [True] * 11


def test_python_threads_share_the_kernels():
    weight, inputs = normal(300, 200), [normal(20, 200, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: bits(cpu.linear(x, weight)), inputs))
    assert found == [bits(cpu.linear(x, weight)) for x in inputs]


def test_no_rows_give_no_rows():
    assert cpu.linear(torch.ones(2, 0, 3), torch.ones(5, 3)).shape == (2, 0, 5)
    assert cpu.row_mean(torch.ones(0, 3)).shape == (0, 1)


@pytest.mark.parametrize(
    ("x", "weight", "out", "message"),
    [
        (torch.ones(2, 3), torch.ones(4, 2), torch.ones(2, 4), "weight must have a shape"),
        (torch.ones(2, 3), torch.ones(3), torch.ones(2, 4), "weight must have a shape"),
        (torch.ones(2, 3), torch.ones(4, 3), torch.ones(1, 4), "out must have a row"),
        (torch.ones(2, 3), torch.ones(4, 3).char(), torch.ones(2, 4), "weight must be of float32, float16"),
        (torch.ones(2, 3).half(), torch.ones(4, 3), torch.ones(2, 4), "x must be of float32"),
        (torch.ones(3, 2).T, torch.ones(4, 3), torch.ones(2, 4), "x must be contiguous"),
        (torch.ones(2, 3), torch.ones(4, 3), torch.ones(4).expand(2, 4), "out must be contiguous"),
        (torch.ones(()), torch.ones(4, 3), torch.ones(2, 4), "x must have more dimensions"),
        (torch.ones(2, 0), torch.ones(4, 0), torch.ones(2, 4), "x must not be empty"),
    ],
)
def test_linear_checks_its_buffers(x, weight, out, message):
    with pytest.raises(ValueError, match=message):
        cpu._processor.linear(to_dlpack(x), to_dlpack(weight), to_dlpack(out), 1)


@pytest.mark.parametrize(
    ("key", "value", "mask", "message"),
    [
        ((1, 2, 5, 8), (1, 2, 4, 8), (1, 1, 3, 5), "value must have a shape"),
        ((2, 2, 5, 8), (2, 2, 5, 8), (1, 1, 3, 5), "key must have a shape"),
        ((1, 3, 5, 8), (1, 3, 5, 8), (1, 1, 3, 5), "whole number of heads"),
        ((1, 2, 5, 8), (1, 2, 5, 8), (1, 1, 3, 4), "mask must have a shape"),
        ((1, 2, 5, 8), (1, 2, 5, 8), (1, 1, 2, 5), "mask must have a shape"),
        ((1, 2, 5, 8), (1, 2, 5, 8), (3, 5), "four dimensions"),
    ],
)
def test_attention_checks_its_buffers(key, value, mask, message):
    with pytest.raises(ValueError, match=message):
        cpu.attend(torch.ones(1, 4, 3, 8), *map(torch.ones, (key, value, mask)), False, 1.0, 0.0)


def test_an_instruction_set_that_is_not_here_is_refused():
    with pytest.raises(ValueError, match="that this processor has"):
        cpu.processor_for("avx2" if "neon" in instruction_sets() else "neon")
