"""Choosing under a mask, on the host and on the device, against a plain loop."""

import math

import numpy as np
import pytest
import torch

from constrain.backends.base import Draw, PickRequest
from constrain.backends.common import ArrayLogits
from constrain.backends.transformers.logits import DeviceLogits
from constrain.decoding.loop import sampling
from constrain.errors import NumericsError
from tests.tiny_models import DEVICE

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["host", "device"])
def make(request):
    if request.param == "host":
        return lambda values: ArrayLogits(np.array(values, np.float32))
    return lambda values: DeviceLogits(torch.tensor(values, dtype=torch.float32, device=DEVICE))


def mask_of(allowed, size):
    bits = sum(1 << token for token in allowed)
    return np.frombuffer(bits.to_bytes(4 * math.ceil(size / 32), "little"), np.int32)


@pytest.mark.parametrize("size", [1, 31, 32, 33, 70, 5000])
def test_best_is_the_lowest_of_the_top_allowed_ids(make, size):
    random = np.random.default_rng(size)
    for share in (0.02, 0.5, 1.0) * 5:
        values = random.integers(-4, 4, size).astype(float).tolist()
        allowed = [token for token in range(size) if random.random() < share]
        found = make(values).best(mask_of(allowed, size))
        if not allowed:
            assert found is None
            continue
        token = min(allowed, key=lambda token: (-values[token], token))
        assert found == (token, pytest.approx(values[token] - math.log(sum(map(math.exp, values))), abs=1e-5))


@pytest.mark.parametrize("size", [1, 15, 255, 256, 257, 50_257])
def test_log_probabilities_are_those_of_float64(make, size):
    values = np.random.default_rng(size).normal(0, 30 if size % 2 else 3, size).astype(np.float32)
    values[1::7] = -math.inf
    expected = values.astype(np.float64) - np.logaddexp.reduce(values.astype(np.float64))
    np.testing.assert_allclose(make(values).log_probs(range(size)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [1, 33, 70, 5000])
def test_the_device_draws_what_the_host_draws_alone_or_in_a_batch(size):
    random, requests, expected = np.random.default_rng(size), [], []
    for number in (0.0, 1 - 2**-53, *random.random(60)):
        # Many of these are tied.
        values = (random.integers(-30, 30, size) / 8).astype(np.float32)
        allowed = np.union1d(random.choice(size, 1), np.flatnonzero(random.random(size) < 0.6))
        temperature = random.choice([1e-300, 0.7, 1.0, 1e300])
        top_k = (0, 0, 1, 7, 10**400)[random.integers(5)]
        draw = Draw(
            number, temperature, top_k, random.choice([0, 0.537, 0.913, 1]), random.choice([0, 0.1, 1])
        )
        scaled = (values[allowed].astype(np.float64) - values[allowed].max()) / temperature
        kept = sampling._truncated(scaled, *draw[2:])
        expected.append(allowed[kept[sampling.draw(sampling._softmax(scaled[kept]), number)]])
        logits = DeviceLogits(torch.tensor(values, device=DEVICE))
        requests.append(PickRequest(logits, mask_of(allowed.tolist(), size), draw=draw))
    together = DeviceLogits.bring_to_host(requests)
    assert [each.drawn for each in together] == expected
    for request, found in zip(requests, together, strict=True):
        assert found.log_probs([found.drawn]) == request.logits.log_probs([found.drawn])


def test_a_very_unlikely_valid_token_beats_a_likely_invalid_one(make):
    logits = make([50.0, -2000.0, -math.inf])
    assert logits.best(mask_of([1, 2], 3)) == (1, -2050.0)
    assert logits.best(mask_of([2], 3)) is None
    assert logits.best() == (0, 0.0)
    assert logits.log_probs([1, 0]).tolist() == [-2050.0, 0.0]
    assert not logits.numpy().flags.writeable


@pytest.mark.parametrize("values", [[1.0, math.nan], [1.0, math.inf], [-math.inf, -math.inf]])
def test_broken_logits_raise_even_when_masked(make, values):
    with pytest.raises(NumericsError):
        make(values).best(mask_of([0], 2))
    with pytest.raises(NumericsError):
        make(values).log_probs([0])
