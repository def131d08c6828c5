"""Each exact operation against torch's own in float64, and against itself under other shapes."""

import pytest
import torch
from torch.nn import functional

from constrain.backends.exact import quantized, rowwise, tiles, unrounded
from constrain.backends.exact.attention import attend
from constrain.backends.exact.linear import linear
from tests.tiny_models import DEVICE, tiny_model

pytestmark = pytest.mark.gpu

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


ROW_FUNCTIONS = {
    "silu": (rowwise.silu, functional.silu),
    "sigmoid": (rowwise.sigmoid, torch.sigmoid),
    "tanh": (rowwise.tanh, torch.tanh),
    "gelu": (rowwise.gelu, functional.gelu),
    "gelu_tanh": (lambda x: rowwise.gelu(x, "tanh"), lambda x: functional.gelu(x, approximate="tanh")),
    "cube": (lambda x: rowwise.power(x, 3), lambda x: x**3),
    "mean": (lambda x: rowwise.mean(x, -1), lambda x: x.mean(-1)),
    "gpu_mean": (lambda x: rowwise.unrounded_mean(x.float())[:, 0].to(x.dtype), lambda x: x.mean(-1)),
    "layer_norm": (lambda x: rowwise.layer_norm(x, [37]), lambda x: functional.layer_norm(x, [37])),
    "rms_norm": (
        lambda x: rowwise.rms_norm(x, [37], eps=0.1),
        lambda x: functional.rms_norm(x, [37], eps=0.1),
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_row_function_is_right_and_ignores_its_place(name, dtype):
    ours, theirs = ROW_FUNCTIONS[name]
    x = (normal(200, 37) * 3).to(dtype)
    torch.testing.assert_close(ours(x), theirs(x.double()).to(dtype))
    assert torch.equal(ours(x), torch.cat([ours(row) for row in x.split(1)]))


def test_the_gpu_mean_ignores_the_order_of_its_terms():
    x = normal(50, 4099) * (normal(50, 4099, seed=1) * 4).exp()
    assert torch.equal(rowwise.unrounded_mean(x), rowwise.unrounded_mean(x.flip(1)))
    assert not torch.equal(x.mean(1), x.flip(1).mean(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.usefixtures("either_path")
def test_linear_gives_a_row_the_same_bits_in_any_call(dtype, transposed):
    weight = (normal(530, 300).T if transposed else normal(300, 530)).to(dtype)
    x, bias = normal(131, 530, seed=1).to(dtype), normal(300, seed=2).to(dtype)
    expected = linear(x, weight, bias)
    truth = functional.linear(x.double(), weight.double(), bias.double())
    assert (expected - truth).abs().max() <= max(2 * torch.finfo(dtype).eps, 5e-6) * truth.abs().max()
    for start, stop in [(0, 1), (130, 131), (1, 3), (5, 8), (7, 24), (3, 70)]:
        assert torch.equal(linear(x[start:stop], weight, bias), expected[start:stop])
    assert torch.equal(linear(x[9], weight, bias), expected[9])


@pytest.mark.usefixtures("plain_torch")
def test_the_matrix_library_sees_one_shape_and_layout(monkeypatch):
    calls, library = set(), functional.linear

    def watched(x, weight):
        calls.add((x.shape, x.stride(), x.data_ptr() % 64))
        return library(x, weight)

    weight, x = normal(5, 33), normal(2, 33, 131, seed=1).mT
    linear(x, weight)
    monkeypatch.setattr(functional, "linear", watched)
    for rows in (x, x[1, 1], x[:, 3:67], x.contiguous()[0, 1:65], x[:, :0]):
        torch.testing.assert_close(linear(rows, weight), rows @ weight.T, atol=1e-4, rtol=0)
    assert len(calls) == 1


@pytest.mark.usefixtures("plain_torch")
def test_a_library_with_another_order_at_a_tiles_edge_gets_shorter_tiles(monkeypatch):
    def library(x, weight):
        products = x.float()[:, None] * weight.float()
        sums = sum(products.unbind(-1))
        if len(x) > 8:
            sums[-1] = sum(products[-1].flip(-1).unbind(-1))
        return sums.to(x.dtype)

    monkeypatch.setattr(functional, "linear", library)
    monkeypatch.setattr(tiles, "_height", tiles._height.__wrapped__)
    terms = normal(64, 20) * (normal(64, 20, seed=1) * 2).exp()
    x, weight = torch.cat([terms, -terms], 1).bfloat16(), normal(8, 20, seed=2).repeat(1, 2).bfloat16()
    assert not torch.equal(library(x, weight)[-1:], library(x[-1:], weight))
    assert torch.equal(linear(x, weight)[-1:], linear(x[-1:], weight))


@pytest.mark.usefixtures("plain_torch")
def test_a_huge_weight_goes_in_panels(monkeypatch):
    monkeypatch.setattr(tiles, "_LARGEST_PANEL", 1 << 13)
    x, weight = normal(2, 5, 32), normal(700, 32, seed=1)
    torch.testing.assert_close(linear(x, weight), x @ weight.T, atol=1e-4, rtol=0)
    assert torch.equal(linear(x[:1, :1], weight), linear(x, weight)[:1, :1])


def test_the_int8_product_is_exact_past_float32():
    rows = torch.full((8, 3000), 127, dtype=torch.int8, device=DEVICE)
    rows[0, 0] = 126
    assert quantized._int8_product(rows, rows)[0, :2].tolist() == [
        127 * 127 * 2999 + 126 * k for k in (126, 127)
    ]


def test_a_fused_four_bit_kernel_sees_one_shape(monkeypatch):
    layer = tiny_model("llama", "nf4", device_map="cpu").model.layers[0].mlp.up_proj
    shapes = set()
    monkeypatch.setattr(type(layer), "forward", lambda self, x: shapes.add(x.shape) or x[:, :5] * 2)
    layer.support_avx512bf16_for_cpu = True
    x = normal(3, 7, 64).cpu()
    assert torch.equal(quantized.four_bit_forward(layer, x), x[..., :5] * 2)
    assert len(shapes) == 1


@pytest.mark.usefixtures("plain_torch")
@pytest.mark.parametrize("keys", [40, 2500])
def test_unrounded_attention_ignores_key_order_and_masked_keys(keys, monkeypatch):
    monkeypatch.setattr(unrounded, "_BLOCK", 2)
    query, key = normal(1, 4, 3, 32), normal(1, 2, keys, 32, seed=1)
    value = normal(1, 2, keys, 32, seed=2) * normal(1, 2, keys, 1, seed=3).exp()
    mask = normal(1, 1, 3, keys, seed=4) > -0.5
    result = attend(None, query, key, value, mask, is_causal=True)[0]
    truth = functional.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), mask, enable_gqa=True
    )
    torch.testing.assert_close(result, truth.transpose(1, 2).float(), atol=5e-5, rtol=0)

    junk = normal(1, 2, 1100, 32, seed=5) * 1e4
    order = torch.randperm(keys + 1100, generator=torch.Generator().manual_seed(0))
    key, value = (torch.cat([tensor, junk], 2)[:, :, order] for tensor in (key, value))
    mask = functional.pad(mask, (0, 1100))[..., order]
    assert torch.equal(attend(None, query, key, value, mask, is_causal=True)[0], result)
    assert torch.equal(
        attend(None, query[:, :, 1:2], key, value, mask[:, :, 1:2], is_causal=True)[0], result[:, 1:2]
    )
