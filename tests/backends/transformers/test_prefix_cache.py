"""Logits are a function of the feed alone, and the cache spares the work that it should."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from constrain.backends.base import Feed
from constrain.backends.exact import exact
from constrain.backends.precisions import PRECISIONS
from constrain.errors import ModelError
from tests.backends.helpers import alone, assert_close, assert_same, cold, decoded, random_ids, uncached
from tests.tiny_models import FAMILIES, tiny_backend


def related_feeds(count, seed=0):
    """Feeds that extend each other, repeat each other, and hold the same ids under other cuts."""
    generator = random.Random(seed)
    feeds = [Feed(random_ids(9, seed))]
    while len(feeds) < count:
        base = generator.choice(feeds)
        move = generator.random()
        if move < 0.15:
            feeds.append(Feed(base.ids))
        elif move < 0.3:
            feeds.append(base.truncated(generator.randint(1, len(base))))
        else:
            feeds.append(base.then(generator.choices([5, 6, 7], k=generator.choice([1, 1, 1, 2, 5]))))
    generator.shuffle(feeds)
    return feeds


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "precision"),
    [*((family, "fp32") for family in FAMILIES), *(("llama", precision) for precision in PRECISIONS[1:])],
)
def test_a_prompt_and_single_tokens_give_the_bits_of_generate(family, precision):
    backend, prompt = cold(family, precision), random_ids(61)
    output = backend.model.generate(
        torch.tensor([prompt], device=backend.model.device),
        max_new_tokens=8,
        min_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    feed = Feed(prompt)
    for logits, token in zip(output.logits, output.sequences[0, len(prompt) :].tolist(), strict=True):
        assert_same(backend.logits(feed), logits[0].float().cpu().numpy())
        feed = feed.then([token])
    assert (backend.counters.passes, backend.counters.tokens) == (8, 68)


@pytest.mark.gpu
@pytest.mark.parametrize("cache_bytes", [0, 12_000, 1 << 30])
@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "int8"), ("gemma3", "bf16"), ("hybrid", "fp32"), ("gpt2", "nf4")]
)
def test_the_bits_do_not_depend_on_what_is_cached(family, precision, cache_bytes):
    backend = tiny_backend(family, precision, cache_bytes=cache_bytes)
    for feed in related_feeds(18):
        assert_same(backend.logits(feed), alone(backend, feed))
        if family != "hybrid":
            assert backend.cached_bytes <= cache_bytes


def test_the_cuts_do_change_the_bits_of_the_int8_model():
    backend, ids = cold("llama", "int8"), random_ids(30)
    assert (
        np.abs(backend.logits(Feed(ids)).numpy() - backend.logits(Feed(ids, [20, 30])).numpy()).max() > 1e-3
    )


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_eight_threads_equal_the_serial_run(family):
    backend, feeds = cold(family, "int8"), related_feeds(16, seed=1)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(backend.logits, feeds))
    for feed, logits in zip(feeds, results, strict=True):
        assert_same(logits, alone(backend, feed))


@pytest.mark.parametrize("family", ["mistral", "gemma2", "hybrid", "mamba"])
def test_a_cache_that_cannot_be_cropped_branches_at_any_token(family):
    backend, ids = cold(family), random_ids(12)
    feed = decoded(ids[:1], ids[1:])
    for branch in (feed, feed.truncated(9).then([5]), feed.truncated(2).then([6, 7]), feed.then([8])):
        assert_close(backend.logits(branch), uncached(backend.model, branch.ids))


@pytest.mark.parametrize("family", ["llama", "mistral", "hybrid"])
def test_interleaved_conversations_cost_no_more_than_in_turn(family):
    backend = cold(family)
    feeds = [Feed(random_ids(20, seed)) for seed in range(3)]
    for token in random_ids(6):
        for feed in feeds:
            backend.logits(feed)
        feeds = [feed.then([token]) for feed in feeds]
    assert backend.counters.tokens == 3 * (20 + 5)


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_shared_pass_is_run_once_and_a_repeat_not_at_all(family):
    backend, shared = cold(family), Feed(random_ids(30))
    for seed in (1, 2, 3, 1):
        backend.logits(shared.then(random_ids(4, seed)))
    assert (backend.counters.passes, backend.counters.tokens) == (4, 30 + 3 * 4)


def test_a_recurrent_model_keeps_to_its_budget():
    backend = tiny_backend("hybrid", cache_bytes=40_000)
    for seed in range(30):
        backend.logits(Feed(random_ids(20, seed)))
    conversation_in_use = 8_000
    assert 20_000 < backend.cached_bytes <= 40_000 + conversation_in_use


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "int8", "nf4"])
def test_exact_logits_depend_on_the_ids_alone(precision):
    backend = cold("llama", precision, exact=True)
    for feed in related_feeds(15):
        assert_same(backend.logits(feed), alone(backend, Feed(feed.ids)))


def test_exact_mode_reuses_any_common_prefix_and_merges_passes():
    backend, ids = cold(exact=True), random_ids(30)
    backend.logits(Feed(ids, [3, 10, 30]))
    backend.logits(Feed([*ids[:17], 5, 6]))
    assert (backend.counters.passes, backend.counters.tokens) == (2, 30 + 2)


def test_a_stock_backend_inside_an_exact_block_mixes_no_caches():
    backend, feed = cold("llama", "int8"), Feed(random_ids(30), [20, 30])
    stock = backend.logits(feed).numpy()
    with exact(backend.model):
        assert backend.exact
        assert_same(backend.logits(feed), alone(backend, Feed(feed.ids)))
    assert not backend.exact
    assert_same(backend.logits(feed), stock)


@pytest.mark.parametrize(("family", "is_exact"), [("llama", False), ("llama", True), ("hybrid", False)])
def test_logits_at_several_positions_of_the_last_pass(family, is_exact):
    backend, ids = cold(family, exact=is_exact), random_ids(15)
    feed = Feed(ids, [10, 15])
    following = backend.logits(feed.then([9])).numpy()
    for end, logits in enumerate(backend.logits_each(feed, 4), 12):
        assert_close(logits, uncached(backend.model, ids[:end]))
    for end, logits in enumerate(backend.stream().feed_each(ids), 1):
        assert_close(logits, uncached(backend.model, ids[:end]))
    backend.clear_cache()
    backend.logits_each(feed, 4)
    assert_same(backend.logits(feed.then([9])), following)


@pytest.mark.parametrize("family", ["mistral", "hybrid"])
def test_a_forked_stream_is_independent(family):
    backend, ids = cold(family), random_ids(10)
    stream = backend.stream()
    stream.feed(ids)
    stream.fork().feed([5, 6])
    assert_same(stream.fork().feed([7]), alone(backend, decoded(ids, [7])))


@pytest.mark.parametrize("family", ["llama", "hybrid"])
@pytest.mark.parametrize(
    ("failure", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, ModelError)]
)
def test_a_pass_that_fails_half_way_spoils_nothing(family, failure, seen):
    backend, feed = cold(family), decoded(random_ids(10), [5])
    backend.logits(feed)

    def fail(*_):
        raise failure

    with backend.model.model.layers[1].register_forward_hook(fail), pytest.raises(seen):
        backend.logits(feed.then([6]))
    assert_same(backend.logits(feed.then([6])), alone(backend, feed.then([6])))
