"""Batches and token trees give each row the logits that it has alone."""

import random
import threading

import numpy as np
import pytest
import torch

from constrain.backends.base import Feed
from constrain.backends.transformers.stock import batch as stock_batch
from constrain.backends.transformers.stock import plan
from constrain.backends.transformers.stock.kv_buffer import KVShape
from constrain.errors import ContextOverflowError, NumericsError
from tests.backends.helpers import alone, assert_close, assert_same, cold, random_ids, uncached
from tests.tiny_models import FAMILIES, tiny_backend

PATHS = [[], [5], [5, 6], [5, 6, 7, 8, 9, 10], [5, 7], [8, 6], [8], [5, 6]]


def busy_calls(seed, steps=8, head=()):
    """Rows that share a prefix, grow unevenly, take tokens back, split, finish and are replaced."""
    generator = random.Random(seed)
    shared = random_ids(11, seed)

    def newcomer():
        return Feed(
            [
                *head,
                *shared[: generator.choice([0, 6, 11, 11])],
                *random_ids(generator.randint(1, 12), generator.random()),
            ]
        )

    feeds = [newcomer() for _ in range(4)]
    for _ in range(steps):
        yield feeds
        moves = [
            lambda feed: [feed.then([generator.randrange(3, 300)])],
            lambda feed: [feed.then(random_ids(generator.randint(1, 10), generator.random()))],
            lambda feed: [feed.truncated(max(len(feed) - 2, 1)).then([5])],
            lambda feed: [feed.then([5]), feed.then([5]).then([6]), feed],
            lambda feed: [newcomer()],
            lambda feed: [],
        ]
        feeds = [new for feed in feeds for new in generator.choice(moves)(feed)][:6] or [newcomer()]
        generator.shuffle(feeds)


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_match_plain_transformers(family):
    backend = cold(family)
    batch = backend.batch()
    for feeds in busy_calls(seed=len(family)):
        counts = [min(len(feed.last), 1 + len(feed) % 3) for feed in feeds]
        for feed, count, each in zip(feeds, counts, batch.logits_each(feeds, counts), strict=True):
            for end, logits in zip(range(len(feed) - count + 1, len(feed) + 1), each, strict=True):
                assert_close(logits, uncached(backend.model, feed.ids[:end]))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_rows_on_a_shared_prefix_match_plain_transformers(family):
    backend, head = cold(family), random_ids(40, 9)
    batch, calls = backend.batch(), list(busy_calls(seed=len(family), steps=5, head=head))
    # Newcomers share less and less of the prefix.
    for shared in (39, 33, 5, 0):
        grown = [feed.then([7]) for feed in calls[-1]]
        calls.append([Feed([*head[: shared + 3], 4]), *grown[:4], Feed([*head[:shared], 4, 5])])
    for number, feeds in enumerate(calls):
        for feed, tree in zip(feeds, batch.branches(feeds, [PATHS[:3]] * len(feeds)), strict=True):
            for path, logits in zip(PATHS, tree, strict=False):
                assert_close(logits, uncached(backend.model, [*feed.ids, *path]))
        assert number or batch._kv.offset >= len(head)
    assert batch._kv.offset == 0
    assert backend.counters.passes == 1 + len(calls)


@pytest.mark.gpu
def test_on_a_gpu_16_bit_rows_share_a_prefix_too(monkeypatch):
    assert stock_batch._gains_by_a_prefix(KVShape(1, 1, torch.float16, torch.device("cuda")))
    monkeypatch.setattr(stock_batch, "_gains_by_a_prefix", lambda _: True)
    backend, shared = cold("llama", "fp16"), random_ids(200)
    batch, feeds = backend.batch(), [Feed([*shared, token, 5]) for token in (10, 11, 12)]
    for feed, logits in zip(feeds, batch.logits(feeds), strict=True):
        assert_close(logits, uncached(backend.model, feed.ids), tolerance=0.03)
    assert batch._kv.capacity < len(shared)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "fp16"), ("llama", "int8"), ("gemma3", "nf4"), ("gpt2", "bf16")]
)
def test_exact_rows_and_trees_have_the_bits_of_one_by_one(family, precision):
    backend = cold(family, precision, exact=True)
    batch = backend.batch()
    for feeds in busy_calls(seed=2, steps=4):
        for feed, logits in zip(feeds, batch.logits(feeds), strict=True):
            assert_same(logits, alone(backend, Feed(feed.ids)))
    for tree in (backend.branches(feeds[0], PATHS), batch.branches(feeds, [PATHS] * len(feeds))[0]):
        for path, logits in zip(PATHS, tree, strict=True):
            assert_same(logits, alone(backend, Feed([*feeds[0].ids, *path])))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tree_matches_plain_transformers(family):
    backend, feed = cold(family), Feed(random_ids(9))
    for path, logits in zip(PATHS, backend.branches(feed, PATHS), strict=True):
        assert_close(logits, uncached(backend.model, [*feed.ids, *path]))
    if family not in ("bloom", "mamba", "hybrid"):
        assert (backend.counters.passes, backend.counters.tokens) == (2, 9 + 9)
    assert_same(backend.logits(feed.then([5])), alone(backend, feed.then([5])))


@pytest.mark.parametrize("family", ["mistral", "bloom"])
def test_long_work_is_cut_into_passes(family, monkeypatch):
    monkeypatch.setattr(plan, "_TOKENS_PER_PASS", 7)
    monkeypatch.setattr(plan, "_NODES_PER_TREE", 3)
    backend = cold(family)
    feeds = [Feed(random_ids(10) + random_ids(seed, seed)) for seed in (1, 9, 4)]
    trees, batch = [PATHS, PATHS[3:5], []], backend.batch()
    for feed, paths, tree in zip(feeds, trees, batch.branches(feeds, trees), strict=True):
        for path, logits, single in zip(paths, tree, backend.branches(feed, paths), strict=True):
            assert_close(logits, uncached(backend.model, [*feed.ids, *path]))
            assert_close(single, logits.numpy())
    assert_close(batch.logits([feeds[0].then([9])])[0], uncached(backend.model, [*feeds[0].ids, 9]))


def test_a_call_is_one_pass_and_a_shared_prefix_is_run_once():
    backend, shared = cold(), random_ids(30)
    batch, feeds = backend.batch(), [Feed([*shared, token, 5]) for token in (10, 11, 12)]
    batch.logits(feeds)
    assert (backend.counters.passes, backend.counters.tokens) == (1, 30 + 3 * 2)
    batch.branches([feeds[0].then([6]), feeds[1], Feed([*shared, 13])], [[[7]], [[], [7], [7, 8]], [[]]])
    assert (backend.counters.passes, backend.counters.tokens) == (2, 36 + 2 + 2 + 1)


@pytest.mark.gpu
def test_a_batch_and_the_cache_leave_no_trace_in_each_other():
    backend, calls = cold("llama", "int8"), list(busy_calls(seed=3, steps=4))
    batch = backend.batch()
    first = [batch.logits(feeds) for feeds in calls]
    batch = backend.batch()
    for feeds, expected in zip(calls, first, strict=True):
        assert_same(backend.logits(feeds[0]), alone(backend, feeds[0]))
        for logits, earlier in zip(batch.logits(feeds), expected, strict=True):
            assert_same(logits, earlier.numpy())


def test_a_row_of_nan_spoils_neither_its_mates_nor_its_successor():
    backend = tiny_backend()
    backend.model.get_input_embeddings().weight.data[301] = torch.nan
    batch, good = backend.batch(), Feed(random_ids(20))
    bad, mate = batch.logits([Feed([301, *random_ids(15)]), good])
    with pytest.raises(NumericsError):
        bad.best()
    assert_close(mate, uncached(backend.model, good.ids))
    assert_close(batch.logits([Feed([4, 5]), good.then([6])])[0], uncached(backend.model, [4, 5]))


def test_overflow_is_refused_before_the_model_runs():
    backend, feed = tiny_backend(context_size=16), Feed(random_ids(16))
    attempts = [
        lambda: backend.logits(feed.then([5])),
        lambda: backend.branches(feed, [[5]]),
        lambda: backend.batch().logits([feed, feed.then([5])]),
        lambda: backend.stream().feed([*feed.ids, 5]),
    ]
    for attempt in attempts:
        with pytest.raises(ContextOverflowError, match="17 tokens long and the model's context holds 16"):
            attempt()
    assert backend.counters.passes == 0


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_another_thread_can_use_the_model_during_a_packed_pass(attention):
    backend, ids = tiny_backend("mistral", attn_implementation=attention), random_ids(12)
    expected, meanwhile, batch = uncached(backend.model, ids), [], backend.batch()

    def interrupt(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: meanwhile.append(uncached(backend.model, ids)))
        thread.start()
        thread.join()

    hook = backend.model.model.layers[0].register_forward_hook(interrupt)
    assert_close(batch.logits([Feed(ids), Feed([4])])[0], expected)
    np.testing.assert_array_equal(meanwhile[0], expected)
    assert backend.model.config._attn_implementation == attention
