"""Shifting the context, and carrying the cache over to another backend."""

import numpy as np
import pytest
import safetensors.numpy

from constrain.backends.base import Feed
from constrain.backends.transformers import TransformersBackend
from constrain.errors import StateError, UsageError
from tests.backends.helpers import assert_close, assert_same, cold, decoded, random_ids, uncached
from tests.tiny_models import tiny_backend, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("family", ["llama", "yarn", "qwen3", "cohere", "mistral"])
def test_with_one_layer_a_shift_equals_a_fresh_evaluation(family):
    # The first layer's keys depend on token and position alone, so there the approximation is the truth.
    options = {"layer_types": ["full_attention"]} if family == "qwen3" else {}
    backend = TransformersBackend(tiny_model(family, num_hidden_layers=1, **options), tiny_tokenizer())
    feed = Feed(random_ids(40)).shifted(4, 13).then([5, 6, 7]).shifted(2, 9).then([8])
    assert len(feed.ids) == 22
    assert_close(backend.logits(feed), uncached(backend.model, feed.ids))
    assert_close(next(backend.branches(feed, [[9, 10]])), uncached(backend.model, [*feed.ids, 9, 10]))
    assert_same(backend.batch().logits([feed])[0], backend.logits(feed).numpy())
    assert backend.counters.tokens == 40 + 3 + 1 + 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_many_small_shifts_give_the_bits_of_one_large(family):
    backend = cold(family, "bf16")
    stepwise = whole = Feed(random_ids(300))
    for _ in range(250):
        stepwise = stepwise.shifted(4, 1)
    assert_same(backend.logits(stepwise.then([5])), backend.logits(whole.shifted(4, 250).then([5])).numpy())


@pytest.mark.parametrize("exact", [False, True])
def test_a_text_far_longer_than_the_context_is_repeatable(exact):
    warm = tiny_backend(context_size=16, exact=exact)
    forgetful = tiny_backend(context_size=16, exact=exact, cache_bytes=0)
    feed = Feed(random_ids(10))
    for token in random_ids(30):
        feed = (feed.shifted(2, 5) if len(feed) == 16 else feed).then([token])
        last = warm.logits(feed).numpy()
        warm.logits(Feed([5, 6]).then([token]))
    assert_same(forgetful.logits(feed), last)
    assert forgetful.counters.tokens == 40


@pytest.mark.parametrize("family", ["gpt2", "bloom", "hybrid"])
def test_other_models_refuse_a_shift(family):
    assert not cold(family).can_shift
    with pytest.raises(UsageError, match="recompute"):
        cold(family).logits(Feed(random_ids(9)).shifted(1, 2).then([5]))


@pytest.mark.gpu
@pytest.mark.parametrize("shift", [0, 7])
@pytest.mark.parametrize(("precision", "exact"), [("bf16", False), ("int8", False), ("fp16", True)])
def test_a_restored_cache_goes_on_with_the_same_bits(precision, exact, shift):
    backend = cold("llama", precision, exact)
    feed = Feed(random_ids(20)).shifted(2, shift).then([5]).then([6, 7])
    onward = [feed.then([8]), feed.parent.then([9]), feed.shifted(1, 3).then([8])]
    expected = [backend.logits(later).numpy() for later in onward]
    saved = safetensors.numpy.save(backend.export_cache(feed))

    backend = cold("llama", precision, exact)
    backend.import_cache(feed, safetensors.numpy.load(saved))
    for later, logits in zip(onward, expected, strict=True):
        assert_same(backend.logits(later), logits)
    assert backend.counters.tokens == 3


def test_a_feed_that_ends_in_a_shift_can_be_saved():
    backend, feed = cold(), Feed(random_ids(20)).shifted(2, 5)
    arrays, expected = backend.export_cache(feed), backend.logits(feed.then([5])).numpy()
    cold().import_cache(feed, arrays)
    assert_same(backend.logits(feed.then([5])), expected)
    assert backend.counters.tokens == 1


def test_arrays_that_do_not_fit_are_refused():
    backend, feed = cold(), decoded(random_ids(9), [5])
    arrays = backend.export_cache(feed)
    with pytest.raises(StateError, match="other tokens"):
        backend.import_cache(Feed(feed.ids), arrays)
    with pytest.raises(StateError, match="does not fit"):
        cold("llama", "bf16").import_cache(feed, arrays)
    for damaged in ({"keys.1": np.zeros(3)}, {"moved": np.zeros(10, np.float32)}):
        with pytest.raises(StateError, match=next(iter(damaged))):
            backend.import_cache(feed, arrays | damaged)


def test_a_recurrent_model_exports_nothing():
    assert cold("hybrid").export_cache(Feed([5, 6])) == {}
