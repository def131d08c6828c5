"""Loading in each precision, what the backend says of itself, and the errors for bad input."""

import gc
import weakref

import pytest
import torch
from transformers import AutoConfig

from constrain import models
from constrain.backends.base import Feed
from constrain.backends.precisions import PRECISIONS
from constrain.backends.transformers import TransformersBackend, int8
from constrain.errors import ModelError, UsageError
from tests.backends.helpers import alone, assert_close, assert_same, cold, decoded, random_ids
from tests.tiny_models import DEVICE, VOCABULARY_SIZE, tiny_backend, tiny_folder, tiny_model, tiny_tokenizer


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_is_real_and_lies_on_the_device(precision):
    backend = cold("llama", precision)
    stored = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8}
    assert backend.model.model.layers[0].mlp.up_proj.weight.dtype == stored.get(precision, torch.uint8)
    assert backend.identity.precision == precision
    assert backend.identity.device.startswith(DEVICE)
    assert precision == "fp32" or backend.identity.memory_bytes < cold().identity.memory_bytes


def test_the_int8_threshold_reaches_the_layers_and_the_identity():
    backend = tiny_backend("llama", "int8", int8_threshold=0)
    assert backend.model.model.layers[0].mlp.up_proj.state.threshold == 0
    assert backend.identity.weights_hash != cold("llama", "int8").identity.weights_hash


def test_the_int8_product_is_exact_at_the_extremes():
    rows = torch.randint(
        -128, 128, (2, 3, 2500), dtype=torch.int8, generator=torch.Generator().manual_seed(0)
    )
    weight = torch.cat([rows[0], torch.full((1, 2500), 127, dtype=torch.int8)])
    rows[1, 0] = -127
    assert torch.equal(int8.multiply(rows, weight).long(), rows.long() @ weight.long().T)


def test_int8_passes_log_nothing(caplog):
    cold("llama", "int8").logits(Feed([5, 6]))
    assert not caplog.records


def test_the_identity_tells_models_apart_and_survives_use():
    used = tiny_backend("llama", "nf4")
    used.logits(Feed([5, 6]))
    assert used.identity == tiny_backend("llama", "nf4").identity
    assert cold("llama").identity.weights_hash != cold("qwen3").identity.weights_hash


def test_every_eos_is_known_and_the_vocabulary_is_as_wide_as_the_logits():
    vocabulary = cold().vocabulary
    assert set(vocabulary.eos_ids) == {0, 2}
    assert len(vocabulary.tokens) < vocabulary.size == VOCABULARY_SIZE


def test_a_loaded_model_finds_its_tokenizer_and_drops_nothing_out():
    backend = TransformersBackend(tiny_model("gpt2").train())
    assert backend.tokenizer.encode("cat", special=False, at_start=True) == tiny_tokenizer().encode("cat")
    assert_same(backend.logits(Feed([5, 6])), alone(backend, Feed([5, 6])))


def test_a_model_that_accelerate_spreads_out(tmp_path):
    places = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.embed_tokens": "disk", "model.layers.1": "disk", "lm_head": "cpu"}
    backend = tiny_backend(device_map=places, offload_folder=tmp_path)
    feed, whole = decoded(random_ids(9), [5]), tiny_backend(device="cpu")
    # Weights that come from the disk lie at other addresses, which some matrix libraries round by.
    assert_close(backend.logits(feed), whole.logits(feed).numpy(), tolerance=1e-5)
    assert_close(backend.batch().logits([feed])[0], whole.batch().logits([feed])[0].numpy(), tolerance=1e-5)


@pytest.mark.parametrize("exact", [False, True])
def test_closing_frees_the_model(exact):
    backend = tiny_backend(exact=exact)
    batch, model = backend.batch(), weakref.ref(backend.model)
    backend.logits(Feed([5]))
    backend.close()
    gc.collect()
    assert model() is None
    assert backend.identity.precision == "fp32"
    for attempt in (lambda: backend.logits(Feed([5])), lambda: batch.logits([Feed([5])])):
        with pytest.raises(ModelError, match="closed"):
            attempt()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "unknown precision 'int3': use one of fp32, fp16"),
        ({"precision": "fp16", "int8_threshold": 3}, "needs precision"),
        ({"precision": "int8", "int8_threshold": -1}, "at least 0"),
        ({"precision": "fp16", "dtype": torch.float32}, "precision or dtype"),
        ({"device": "cpu", "device_map": "auto"}, "device or device_map"),
        ({"cache_bytes": "1GB"}, "cache_bytes must be a whole number"),
        ({"context_size": 513}, "the model holds 512"),
        ({"tokenizer": 3}, "tokenizer must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        TransformersBackend(tiny_folder(), **options)


def test_arguments_that_a_loaded_model_cannot_honour():
    model = cold().model
    with pytest.raises(UsageError, match="the loaded model is fp32"):
        TransformersBackend(model, precision="int8")
    with pytest.raises(UsageError, match="revision applies only"):
        TransformersBackend(model, revision="main")
    with pytest.raises(UsageError, match="not NoneType"):
        TransformersBackend(None)


def test_what_is_no_causal_model_gets_one_short_line(tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "t5")
    AutoConfig.for_model("bert").save_pretrained(tmp_path / "bert")
    cold().model.config.save_pretrained(tmp_path / "bare")
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.gguf").touch()
    reasons = {
        "t5": "encoder-decoder",
        "bert": "is an encoder",
        "bare": "cannot load the model",
        "empty": "cannot load the model",
        "model.gguf": "LlamaCpp",
        "absent": "no such folder",
    }
    for name, reason in reasons.items():
        with pytest.raises(ModelError, match=reason) as caught:
            TransformersBackend(tmp_path / name, tiny_tokenizer())
        assert name in str(caught.value)
        assert "\n" not in str(caught.value)


def test_an_unknown_keyword_or_missing_weights_are_refused():
    with pytest.raises(ModelError, match="presicion"):
        tiny_backend(presicion="int8")
    with pytest.raises(ModelError, match="lacks 9 of"):
        tiny_backend(num_hidden_layers=3)


@pytest.mark.parametrize("ids", [[], [VOCABULARY_SIZE], [-1]])
def test_ids_that_the_model_lacks(ids):
    with pytest.raises(UsageError):
        cold().logits(Feed(ids))


@pytest.mark.model
def test_a_real_model_gives_the_bits_of_generate(smollm):
    prompt = smollm.tokenizer.encode("The capital of France is", special=False, at_start=True)
    output = smollm.model.generate(
        torch.tensor([prompt], device=DEVICE),
        max_new_tokens=3,
        output_logits=True,
        return_dict_in_generate=True,
    )
    feed = Feed(prompt)
    for expected in output.logits:
        assert_same(logits := smollm.logits(feed), expected[0].cpu().numpy())
        feed = feed.then([logits.best()[0]])
    assert smollm.vocabulary.tokens[feed.ids[len(prompt)]] == b" Paris"
    assert len(smollm.identity.revision) == 40


def test_models_that_differ_only_in_4_bit_weights_have_different_identities():
    model = tiny_model(precision="nf4")
    before = TransformersBackend(model, tiny_tokenizer()).identity
    model.model.layers[0].mlp.up_proj.weight.quant_state.absmax *= 2
    assert TransformersBackend(model, tiny_tokenizer()).identity != before


def test_4_bit_layers_compute_as_asked_on_a_processor_with_bf16(monkeypatch):
    expected = tiny_backend(precision="nf4", device="cpu").logits(Feed([5, 6])).numpy()
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    assert_same(tiny_backend(precision="nf4", device="cpu").logits(Feed([5, 6])), expected)


def test_a_device_or_flag_is_honoured_or_refused():
    with pytest.raises(UsageError, match="device or device_map"):
        models.Transformers(tiny_folder(), tiny_tokenizer(), device="cpu", device_map="cpu")
    with pytest.raises(ModelError, match="cannot move the model to 'banana'"):
        models.Transformers(tiny_model(), tiny_tokenizer(), device="banana")
    with pytest.raises(UsageError, match="exact must be True or False"):
        tiny_backend(exact="no")
    with pytest.raises(UsageError, match="chat_template must be"):
        tiny_backend(chat_template=3)
