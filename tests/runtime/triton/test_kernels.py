"""Each kernel against torch, at shapes that fill no tile, and a row's bits against its own alone."""

from types import SimpleNamespace

import pytest
import torch
from bitsandbytes import functional as bnb

from constrain.runtime.kernels.interface import Batch, FloatWeight, FourBitWeight, Int8Weight, PageShape
from constrain.runtime.kernels.triton import reference, rowwise
from constrain.runtime.kernels.triton.kernels import TritonKernels
from tests.tiny_models import DEVICE

pytestmark = pytest.mark.triton
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def assert_near(found, expected):
    tolerance = max(torch.finfo(found.dtype).eps, 1e-5)
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=2 * tolerance * expected.std())


def kernels_for(dtype, heads=1, size=16, group=1):
    return TritonKernels(PageShape(2, heads, size, dtype), heads * group, torch.device(DEVICE))


@each_dtype
@pytest.mark.parametrize("size", [24, 120])
def test_row_wise_kernels(dtype, size):
    x, other = normal(70, 256, dtype=dtype)[:, :120], normal(70, 120, dtype=dtype)
    angles, weight = normal(70, size, dtype=dtype), normal(size)
    calls = [
        ("rms_norm", lambda rows: (x[rows], weight, 0.5)),
        ("rotate", lambda rows: (x[rows], angles[rows])),
        ("activate", lambda rows: (40 * x[rows], other[rows], "silu" if size == 24 else "gelu_tanh")),
    ]
    for name, arguments in calls:
        found = getattr(rowwise, name)(*arguments(slice(None)))
        assert_near(found, getattr(reference, name)(*arguments(slice(None))))
        assert torch.equal(getattr(rowwise, name)(*arguments(slice(67, 68))), found[67:68])


def quantized(kind, floats, bias):
    """The weight, and the floats that bitsandbytes says it stands for."""
    if kind == "float":
        return FloatWeight(floats, bias), floats
    if kind.startswith("int8"):
        values, absmax, _ = bnb.int8_vectorwise_quant(floats.half())
        return Int8Weight(values, absmax, 2.5 * (kind == "int8"), bias), bnb.int8_vectorwise_dequant(
            values, absmax
        )
    values, state = bnb.quantize_4bit(floats, quant_type=kind, blocksize=64 if kind == "nf4" else 128)
    weight = FourBitWeight(values.view(len(floats), -1), state.absmax, state.blocksize, state.code, bias)
    return weight, bnb.dequantize_4bit(values, state)


@each_dtype
@pytest.mark.parametrize(
    ("kind", "inputs"), [("float", 200), ("int8", 200), ("int8, no outliers", 8), ("nf4", 192), ("fp4", 200)]
)
def test_linear(dtype, kind, inputs):
    kernels, x = kernels_for(dtype), normal(70, inputs, dtype=dtype)
    pairs = [
        quantized(kind, normal(80, inputs, dtype=dtype), normal(80, dtype=dtype)),
        quantized(kind, normal(16, inputs, dtype=dtype), None),
        quantized("float", normal(3, inputs, dtype=dtype), None),
    ]
    matrices = [kernels.pack(weight) for weight, _ in pairs]
    results = kernels.linear(x, matrices)
    for found, (weight, floats) in zip(results, pairs, strict=True):
        assert_near(found, reference.linear(x, weight))
        plain = torch.nn.functional.linear(x.float(), floats.float()) + (
            0 if weight.bias is None else weight.bias
        )
        assert (found - plain).norm() < 0.01 * plain.norm()
    x[:67] = torch.nan
    for alone, beside_nan, found in zip(
        *(kernels.linear(each, matrices) for each in (x[67:68], x)), results, strict=True
    ):
        assert torch.equal(alone, found[67:68])
        assert torch.equal(beside_nan[67:], found[67:])
        assert beside_nan[:67].isnan().all()


def attend(kernels, sequence, pages, span, *options):
    tensors = [each[span.start : span.stop].contiguous() for each in sequence]
    batch = Batch([0] * len(span), span, [0] * len(span), pages, [], range(len(span)))
    return kernels.compile(lambda: kernels.attend(*tensors, 1, *options), 0)(batch).to(kernels.shape.dtype)


@pytest.mark.parametrize(
    "case",
    [
        SimpleNamespace(dtype=torch.float32, heads=1, group=1, size=16, length=600, window=1 << 40, cap=0.0),
        SimpleNamespace(dtype=torch.float16, heads=2, group=3, size=24, length=90, window=19, cap=0.0),
        SimpleNamespace(dtype=torch.bfloat16, heads=1, group=2, size=256, length=110, window=70, cap=1.5),
    ],
    ids=lambda case: str(case.dtype),
)
def test_attention(case):
    kernels, options = (
        kernels_for(case.dtype, case.heads, case.size, case.group),
        (case.window, 0.3, case.cap),
    )
    widths = [case.heads * case.size * each for each in (case.group, 1, 1)]
    sequence = [normal(case.length, width, dtype=case.dtype, seed=seed) for seed, width in enumerate(widths)]
    pages = [kernels.new_page() for _ in range(0, case.length, 16)]
    whole = attend(kernels, sequence, pages, range(case.length), *options)
    assert_near(whole, reference.attend(*sequence, case.size, *options))
    for span in (range(1), range(63, 66), range(case.length - 1, case.length)):
        assert torch.equal(attend(kernels, sequence, pages, span, *options), whole[span.start : span.stop])
    sequence[2][50] = torch.inf
    spoiled = attend(kernels, sequence, pages, range(45, 75), *options)
    assert torch.equal(spoiled[:5], whole[45:50])
    assert spoiled[5 : 5 + 19].isnan().all()
    assert torch.equal(spoiled[5 + case.window :], whole[50 + case.window : 75])
