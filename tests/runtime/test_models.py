"""Whole models on the runtime: near transformers and bitsandbytes, and a function of the ids alone."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from constrain.backends.base import Feed
from constrain.backends.precisions import PRECISIONS
from constrain.backends.transformers import TransformersBackend, loading
from constrain.errors import ExactnessError, ModelError, NumericsError, UsageError
from constrain.runtime import passes
from tests.backends.helpers import assert_close, assert_same, random_ids, uncached
from tests.conftest import SMOLLM
from tests.tiny_models import FAMILIES, tiny_backend, tiny_folder, tiny_model, tiny_tokenizer

KNOWN = ["llama", "yarn", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"]
# The mean KL from the stock model that rounding explains. A wrong norm, window or scale gives far more.
ROUNDING = {"fp32": 1e-9, "fp16": 2e-5, "bf16": 1e-3, "int8": 1e-3, "nf4": 1e-9, "fp4": 1e-8}
_LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def on_runtime(model, **options):
    backend = TransformersBackend(model, tiny_tokenizer(), exact=True, **options)
    assert backend.uses_runtime
    return backend


def varied(family, precision="fp32", **options):
    """A model whose norms and biases are not the ones and zeros that they start as."""
    # Only eager attention applies Gemma 2's soft cap, and only a low one shows.
    options |= {"attn_implementation": "eager", "attn_logit_softcapping": 1.0} if family == "gemma2" else {}
    model = tiny_model(family, precision, **{"device": "cpu"} | options)
    for seed, vector in enumerate(each.data for each in model.parameters() if each.ndim == 1):
        vector += 0.2 * torch.randn(len(vector), generator=torch.Generator().manual_seed(seed)).to(
            vector.device
        )
    return model


@torch.no_grad()
def token_by_token(model, ids):
    """With one row to a pass, LLM.int8 takes each row's own outliers, as the runtime does."""
    rows, cache = [], {}
    for id_ in ids:
        output = model(input_ids=torch.tensor([[id_]], device=model.device), use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if name in ("cache", "past_key_values")}
        rows.append(output.logits[0, 0])
    return torch.stack(rows).cpu()


def mean_kl(backend, model, ids):
    ours = (
        torch.tensor(np.array([each.numpy() for each in backend.stream().feed_each(ids)]))
        .double()
        .log_softmax(1)
    )
    theirs = token_by_token(model, ids).double().log_softmax(1)
    return float((theirs.exp() * (theirs - ours)).sum(1).mean())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", KNOWN)
def test_logits_are_the_stock_models_up_to_rounding(family, precision):
    model = varied(family, precision)
    assert mean_kl(on_runtime(model), model, random_ids(20)) < ROUNDING[precision]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("llama", {"rope_parameters": _LLAMA_3}),
        ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 56, "head_dim": 8}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1}),
        *(("qwen3", {"head_dim": size}) for size in (10, 80, 256)),
        ("gemma3", {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}),
    ],
)
def test_the_settings_of_published_models(family, changes):
    kind, shape = FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=389, initializer_range=0.1, **shape | changes)
    model, feed = AutoModelForCausalLM.from_config(config), Feed(random_ids(40))
    for vector in (each.data for each in model.parameters() if each.ndim == 1):
        vector += 0.2 * torch.randn(len(vector))
    assert_close(on_runtime(model).logits(feed), uncached(model, feed.ids))


def test_gemma_3_with_a_vision_tower():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = FAMILIES["gemma3"][1] | {"vocab_size": 384, "initializer_range": 0.1}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    )
    assert mean_kl(on_runtime(model), model, random_ids(9)) < ROUNDING["fp32"]


def test_a_quantized_head():
    settings = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["k_proj"])
    model = tiny_model("llama", None, device="cpu", quantization_config=settings)
    assert type(model.lm_head).__name__ == "Linear4bit"
    assert mean_kl(on_runtime(model), model, random_ids(9)) < ROUNDING["fp4"]


def test_double_quantization_with_some_layers_left_in_floats():
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=["k_proj", "lm_head"]
    )
    model = tiny_model("llama", None, device="cpu", quantization_config=settings)
    assert mean_kl(on_runtime(model), model, random_ids(9)) < ROUNDING["fp4"]


@pytest.mark.model
def test_a_real_model(smollm):
    backend = TransformersBackend(smollm.model, smollm.hf_tokenizer, exact=True)
    ids = backend.tokenizer.encode(
        "The ferry left at dawn with ten crates of lemons. " * 4, special=False, at_start=True
    )
    assert_close(backend.logits(Feed(ids)), uncached(smollm.model, ids), tolerance=1e-3)
    assert backend.identity.name == SMOLLM


@pytest.mark.parametrize(
    ("family", "precision", "cache_bytes"),
    [*zip(KNOWN[1:], PRECISIONS, [0, 1 << 30, 40_000] * 2, strict=True), ("llama", "int8", 100_000)],
)
def test_no_chunking_batch_prefix_eviction_or_thread_count_changes_a_bit(
    family, precision, cache_bytes, monkeypatch
):
    backend = tiny_backend(family, precision, exact=True, cache_bytes=cache_bytes, device="cpu")
    batch, chance, texts, found = backend.batch(), random.Random(cache_bytes), [random_ids(50)], []
    for _ in range(25):
        monkeypatch.setattr(passes, "TOKENS_PER_PASS", chance.choice([1, 5, 16, 256]))
        monkeypatch.setattr(torch, "get_num_threads", lambda: chance.choice([1, 2, 5]))
        for _ in range(rows := chance.randint(1, 6)):
            head = chance.choice(texts)[: chance.choice([0, 15, 16, 17, 32, chance.randrange(90), 90])]
            texts.append(head + chance.choices([5, 6, 7], k=chance.choice([1, 1, 2, 20])))
        feeds = [Feed(ids) for ids in texts[-rows:]]
        counts = [chance.randint(1, min(len(feed), 18)) for feed in feeds]
        for feed, each in zip(feeds, batch.logits_each(feeds, counts), strict=True):
            found += [(feed.ids, -back, logits) for back, logits in enumerate(reversed(each), 1)]
        paths = [chance.choices([5, 6], k=chance.randrange(4)) for _ in range(5)]
        tree = zip(paths, backend.branches(feeds[0], paths), strict=True)
        found += [((*feeds[0].ids, *path), -1, logits) for path, logits in tree]
        assert backend.cached_bytes <= cache_bytes
    monkeypatch.undo()
    alone = {ids: backend.stream().feed_each(ids) for ids in {ids for ids, _, _ in found}}
    for ids, place, logits in found:
        assert_same(logits, alone[ids][place].numpy())


def test_a_shared_prefix_is_run_once_in_a_pass_across_batches_and_not_for_a_replica():
    backend, shared = tiny_backend(exact=True, device="cpu"), random_ids(41)
    backend.batch().logits([Feed([*shared, token, 5]) for token in (10, 11, 12)])
    assert (backend.counters.passes, backend.counters.tokens) == (1, 41 + 3 * 2)
    backend.batch().logits([Feed([*shared[:35], 9])])
    backend.logits(Feed([*shared, 11, 6]))
    assert backend.counters.tokens == 47 + 2
    backend.replica().logits(Feed(shared))
    assert backend.counters.tokens == 49 + 41


def test_a_token_of_nan_spoils_no_earlier_token_and_no_other_row():
    for precision in ("fp32", "int8"):
        model, ids = tiny_model("llama", precision, device="cpu"), random_ids(20)
        model.get_input_embeddings().weight.data[301] = torch.nan
        backend = on_runtime(model)
        bad, mate = backend.batch().logits([Feed([*ids, 301]), Feed([*ids, 5])])
        with pytest.raises(NumericsError):
            bad.best()
        assert_same(mate, backend.stream().feed([*ids, 5]).numpy())
        assert mate.best()


def test_an_interrupted_pass_leaves_no_unfilled_page_behind(monkeypatch):
    backend, feed = tiny_backend(exact=True, device="cpu"), Feed(random_ids(40))

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(passes.Plan, "batches", interrupt)
        with pytest.raises(KeyboardInterrupt):
            backend.logits(feed)
    assert_same(backend.logits(feed), backend.stream().feed(feed.ids).numpy())


@pytest.mark.parametrize("precision", ["fp32", "int8", "nf4"])
def test_a_callers_model_is_not_changed(precision):
    model = tiny_model("llama", precision, device="cpu")
    before = {name: value.clone() for name, value in model.state_dict().items()}
    backend = on_runtime(model)
    backend.logits(Feed([5, 6]))
    assert backend.model is model
    backend.close()
    after = model.state_dict()
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], value) for name, value in before.items())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_loaded_by_name_is_the_same_model(precision):
    stock, feed = tiny_backend("gemma3", precision, device="cpu"), Feed(random_ids(9))
    named = tiny_backend("gemma3", precision, exact=True, device="cpu")
    assert named.identity == stock.identity
    assert_same(named.logits(feed), on_runtime(stock.model).logits(feed).numpy())
    np.testing.assert_array_equal(uncached(named.model, feed.ids), uncached(stock.model, feed.ids))
    named.close()
    for attempt in (lambda: named.model, lambda: named.logits(feed), named.stream):
        with pytest.raises(ModelError, match="closed"):
            attempt()


def test_weights_are_read_from_their_file_and_not_mapped(monkeypatch):
    ways, safe_open = [], loading.safe_open
    monkeypatch.setattr(
        loading, "safe_open", lambda *file, **how: ways.append(how) or safe_open(*file, **how)
    )
    tiny_backend(exact=True)
    assert [how["backend"] for how in ways] == ["pread"]


def test_changed_weights_count_once_the_cache_is_cleared_and_hooks_at_once():
    model, feed = tiny_model(device="cpu"), Feed(random_ids(9))
    backend = on_runtime(model)
    model.model.norm.weight.data[3] = 5
    backend.clear_cache()
    assert backend.uses_runtime
    assert_close(backend.logits(feed), uncached(model, feed.ids))
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: output * 0.5)
    assert backend.exact
    assert not backend.uses_runtime
    assert_close(backend.logits(feed), uncached(model, feed.ids))


def test_a_step_of_training_counts_at_once_and_recorded_outputs_keep_the_runtime():
    model, feed = tiny_model(device="cpu"), Feed(random_ids(9))
    backend, ids = on_runtime(model), torch.tensor([feed.ids])
    backend.logits(feed)
    loss = model(ids, labels=ids, output_hidden_states=True).loss
    assert backend.uses_runtime
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_close(backend.logits(feed), uncached(model, feed.ids))


@pytest.mark.parametrize(
    "edit",
    [
        lambda body: setattr(body.layers[0].mlp, "act_fn", nn.ReLU()),
        lambda body: setattr(body, "norm", nn.LayerNorm(64)),
        lambda body: setattr(body.layers[0], "mlp", nn.Identity()),
        lambda body: setattr(body.layers[0].mlp, "up_proj", nn.Sequential(body.layers[0].mlp.up_proj)),
        lambda body: setattr(body.config, "num_hidden_layers", 1),
    ],
)
def test_a_model_with_other_layers_than_its_familys_is_not_misread(edit):
    model, feed = tiny_model(device="cpu"), Feed(random_ids(9))
    edit(model.model)
    backend = TransformersBackend(model, tiny_tokenizer(), exact=True)
    assert_close(backend.logits(feed), uncached(model, feed.ids))


@pytest.mark.parametrize("setting", [{"is_causal": False}, {"_attn_implementation": "own"}])
def test_another_attention_is_refused(setting, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "own", AttentionInterface()["sdpa"])
    model = tiny_model(device="cpu")
    model.config.update(setting)
    with pytest.raises(ExactnessError):
        TransformersBackend(model, tiny_tokenizer(), exact=True)


def test_a_checkpoint_whose_head_shares_the_memory_of_its_embeddings(tmp_path):
    model, feed = tiny_model(device="cpu"), Feed(random_ids(9))
    model.lm_head.weight.data = model.model.embed_tokens.weight.data
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_close(on_runtime(tmp_path, device="cpu").logits(feed), uncached(model, feed.ids))


def test_other_families_and_patched_classes_keep_the_hooks(monkeypatch):
    assert not tiny_backend("cohere", exact=True).uses_runtime
    model = tiny_model(device="cpu")
    monkeypatch.setattr(type(model.model.norm), "forward", lambda _, x: x * 0.5)
    backend = TransformersBackend(model, tiny_tokenizer(), exact=True)
    assert_close(backend.logits(Feed([5, 6])), uncached(model, [5, 6]))


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp4"])
def test_a_checkpoint_saved_in_another_precision_is_refused(tmp_path, precision):
    tiny_model("llama", "nf4").save_pretrained(tmp_path)
    with pytest.raises((UsageError, ModelError), match=precision):
        TransformersBackend(tmp_path, tiny_folder(), precision=precision)
    assert TransformersBackend(tmp_path, tiny_folder(), precision="nf4").identity.precision == "nf4"
