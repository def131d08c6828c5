"""Exact mode on small seeded models, on the GPU where there is one."""

import random

import pytest
import torch

from constrain.backends.exact import exact, unrounded
from constrain.backends.exact.feeding import feed_batch, feed_chunks
from tests.tiny_models import DEVICE, VOCABULARY_SIZE, tiny_model

pytestmark = pytest.mark.gpu

PRECISIONS = ["fp32", "fp16", "bf16", "int8", "nf4"]
CASES = [(family, precision) for family in ("llama", "gpt2") for precision in PRECISIONS] + [
    ("mistral", "fp32"),
    ("mistral", "int8"),
    ("qwen2", "fp16"),
    ("qwen2", "fp4"),
    ("qwen3", "fp32"),
    ("qwen3", "int8"),
    ("gemma2", "fp32"),
    ("gemma2", "nf4"),
    ("gemma3", "fp32"),
    ("gemma3", "bf16"),
    ("yarn", "fp32"),
    ("cohere", "fp32"),
    ("mixtral", "fp32"),
    ("mixtral", "int8"),
    ("qwen3_moe", "bf16"),
]


def random_ids(rng, count):
    return [rng.randrange(VOCABULARY_SIZE) for _ in range(count)]


def whole(model, ids):
    return feed_chunks(model, ids, [len(ids)])


@pytest.mark.parametrize(("family", "precision"), CASES)
def test_logits_depend_on_the_ids_alone(family, precision):
    check_every_way_of_feeding(family, precision)


@pytest.mark.usefixtures("plain_torch")
@pytest.mark.parametrize(
    ("family", "precision"), [*CASES[:5], ("gpt2", "fp32"), ("gemma2", "fp32"), ("qwen3_moe", "fp32")]
)
def test_so_they_do_with_the_code_for_other_devices(family, precision, monkeypatch):
    monkeypatch.setattr(unrounded, "_BLOCK", 32)
    check_every_way_of_feeding(family, precision)


def check_every_way_of_feeding(family, precision):
    model, rng = tiny_model(family, precision), random.Random(0)
    ids = random_ids(rng, 75)
    with exact(model):
        expected = whole(model, ids)
        assert expected.isfinite().all()
        assert torch.equal(feed_chunks(model, ids[:9], range(1, 10)), expected[:9])
        for pad_left in (True, False):
            cuts = [*sorted(rng.sample(range(1, 75), 3)), 75]
            assert torch.equal(feed_chunks(model, ids, cuts), expected)
            rows = [random_ids(rng, rng.randint(1, 100)), ids[:70], random_ids(rng, 90), ids[:3]]
            logits = feed_batch(model, rows, pad_left=pad_left)
            assert torch.equal(logits[1], expected[:70])
            assert torch.equal(logits[3], expected[:3])


@pytest.mark.parametrize(("family", "precision"), [*CASES[:6], ("gemma2", "fp32")])
def test_the_thread_count_changes_no_bit(family, precision, threads):
    # Long enough for torch to share its own operations among the threads.
    model, ids = tiny_model(family, precision), random_ids(random.Random(0), 401)
    with exact(model):
        threads(1)
        expected = whole(model, ids)
        threads(3)
        assert torch.equal(whole(model, ids), expected)


def test_a_router_whose_scores_are_all_tied_takes_the_first_experts():
    model = tiny_model("qwen3_moe")
    router = model.model.layers[0].mlp.gate
    router.weight.data.zero_()
    chosen = []
    router.register_forward_hook(lambda _module, _inputs, output: chosen.extend(output[-1].tolist()))
    with exact(model):
        whole(model, [5, 6, 7])
    assert set(map(tuple, chosen)) == {(0, 1, 2, 3)}


def test_a_float64_model_stays_in_float64():
    model, ids = tiny_model().double(), random_ids(random.Random(0), 30)
    with exact(model):
        assert torch.equal(feed_chunks(model, ids, [1, 9, 30]), whole(model, ids))
        assert whole(model, ids).dtype == torch.float64


def test_the_stock_model_does_depend_on_the_chunking():
    model, ids = tiny_model("llama", "int8"), random_ids(random.Random(0), 30)
    assert not torch.equal(feed_chunks(model, ids, [7, 8, 30]), whole(model, ids))


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gpt2", "cohere", "mixtral", "qwen3_moe"],
)
@pytest.mark.usefixtures("either_path")
def test_it_is_the_same_model(family):
    model, ids = tiny_model(family), random_ids(random.Random(1), 70)
    # In transformers 5.17, the default attention leaves out Gemma 2's soft cap.
    stock = whole(tiny_model(family, attn_implementation="eager"), ids)
    with exact(model):
        torch.testing.assert_close(whole(model, ids), stock, atol=5e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "nf4"])
def test_it_is_as_close_to_fp32_as_stock(precision):
    rng = random.Random(2)
    prompts = [random_ids(rng, 48) for _ in range(8)]

    def log_probs(model):
        return torch.cat([whole(model, ids) for ids in prompts]).double().log_softmax(-1)

    reference, model = log_probs(tiny_model()), tiny_model("llama", precision)

    def divergence():
        return (reference.exp() * (reference - log_probs(model))).sum(-1).mean()

    stock = divergence()
    with exact(model):
        assert 0 < divergence() <= 1.1 * stock


def test_left_padding_needs_no_position_ids():
    model = tiny_model("gpt2")
    tokens = torch.tensor([[0, 0, 5, 6, 7]], device=DEVICE)
    with exact(model):
        padded = model(tokens, attention_mask=tokens != 0).logits
        assert torch.equal(padded[:, 2:], model(tokens[:, 2:]).logits)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_batched_generate_gives_the_logits_of_one_pass(attention, cache):
    model = tiny_model("llama", "int8", attn_implementation=attention)
    tokens = torch.tensor([[0, 0, 0, 5, 6], [9, 8, 7, 6, 5]], device=DEVICE)
    with exact(model):
        output = model.generate(
            tokens,
            attention_mask=(tokens != 0).long(),
            max_new_tokens=4,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        expected = whole(model, output.sequences[0, 3:-1].tolist())[1:]
    assert torch.equal(torch.stack(output.logits)[:, 0], expected.float())


def test_the_body_and_the_head_can_be_called_apart():
    model, tokens = tiny_model(), torch.tensor([[5, 6, 7]], device=DEVICE)
    with exact(model):
        hidden = model.model(tokens).last_hidden_state
        assert torch.equal(model.lm_head(hidden[:, -1]), model(tokens).logits[:, -1])
        assert torch.equal(model(tokens, logits_to_keep=1).logits, model(tokens).logits[:, -1:])
