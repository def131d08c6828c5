"""Seeded ids, and what plain transformers makes of them."""

import random
from functools import cache

import numpy as np
import torch

from constrain.backends.base import Feed
from tests.tiny_models import tiny_backend


def random_ids(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, 300) for _ in range(count)]


def decoded(prompt, tokens):
    """The feed of a prompt in one pass, then a token at a time."""
    return Feed.from_steps([prompt, *([token] for token in tokens)])


@cache
def _backend(family, precision, exact):
    return tiny_backend(family, precision, exact=exact)


def cold(family="llama", precision="fp32", exact=False):
    """A shared backend with an empty cache and its counters at zero."""
    backend = _backend(family, precision, exact)
    backend.clear_cache()
    backend.counters.passes = backend.counters.tokens = 0
    return backend


@torch.no_grad()
def uncached(model, ids):
    """The logits after the last id, from one pass of plain transformers with no cache."""
    output = model(input_ids=torch.tensor([list(ids)], device=model.device), use_cache=False)
    return output.logits[0, -1].float().cpu().numpy()


def alone(backend, feed):
    """The logits of a feed from a run that shares nothing."""
    stream = backend.stream()
    return [stream.feed(ids) for ids in feed.steps][-1].numpy()


def assert_same(logits, expected):
    np.testing.assert_array_equal(logits.numpy(), expected)


def assert_close(logits, expected, tolerance=2e-4):
    np.testing.assert_allclose(logits.numpy(), expected, atol=tolerance, rtol=0)
