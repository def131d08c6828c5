"""The lean pass gives the bits of transformers' own, and gives way to anything that changes the model."""

import pytest
import torch

from constrain.backends.base import Feed
from constrain.backends.precisions import PRECISIONS
from constrain.backends.transformers import TransformersBackend
from tests.backends.helpers import alone, assert_close, assert_same, random_ids, uncached
from tests.tiny_models import tiny_backend, tiny_model, tiny_tokenizer

FEED = Feed(random_ids(150), [70, 71, 73, 80, 81, 149, 150])


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *(("llama", each) for each in PRECISIONS),
        ("yarn", "fp32"),
        ("qwen2", "bf16"),
        ("qwen3", "fp16"),
        ("mistral", "fp32"),
    ],
)
def test_passes_of_any_length_have_the_stock_bits(family, precision, monkeypatch):
    backend = tiny_backend(
        family, precision, device="cpu", **{"sliding_window": None} if family == "mistral" else {}
    )
    stream = backend.stream()
    expected = [stream.feed(ids).numpy() for ids in FEED.steps]
    monkeypatch.delattr(type(backend.model), "forward")
    for end, logits in zip(FEED.cuts, expected, strict=True):
        assert_same(backend.logits(FEED.truncated(end)), logits)


@pytest.mark.parametrize("name", ["model.layers.1", "model.layers.0.mlp.up_proj", "model.norm"])
def test_a_hook_added_later_is_run(name):
    backend = tiny_backend()
    before = alone(backend, FEED)
    backend.model.get_submodule(name).register_forward_hook(
        lambda _module, _inputs, output: output * 0.5 + 0.1
    )
    assert abs(alone(backend, FEED) - before).max() > 0.01
    assert_same(backend.logits(FEED), alone(backend, FEED))
    assert_close(backend.batch().logits([FEED])[0], uncached(backend.model, FEED.ids))


def test_a_patched_class_is_noticed(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(type(model.model.norm), "forward", lambda _, x: torch.tanh(x))
    backend = TransformersBackend(model, tiny_tokenizer())
    assert_same(backend.logits(FEED), alone(backend, FEED))
