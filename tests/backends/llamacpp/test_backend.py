"""The llama.cpp backend on real GGUF files, against transformers on the same weights."""

import io
import json as standard_json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import torch

import constrain
from constrain import assistant, gen, json, models, select, user
from constrain.audit import audit, suite
from constrain.backends.base import Feed
from constrain.backends.llamacpp import LlamaCppBackend
from constrain.cli import main
from tests.tiny_models import VOCABULARY_SIZE, tiny_backend, tiny_folder, tiny_model, tiny_tokenizer

pytest.importorskip("llama_cpp")
pytest.importorskip("gguf")

from tests.backends.llamacpp.gguf_files import quantize, write_gguf

KINDS = ["F16", "Q8_0", "Q4_0"]
IDS = list(range(10, 80))


def in_each_kind(path):
    return {"F16": path} | {kind: quantize(path, kind) for kind in KINDS[1:]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return in_each_kind(
        write_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf", tiny_model(), tiny_tokenizer())
    )


def load(path, **options):
    return LlamaCppBackend(path, n_threads=1, n_threads_batch=1, **options)


def cold(backend, feed):
    backend.clear_cache()
    return backend.logits(feed).numpy()


def test_it_is_the_model_that_transformers_runs(files):
    ours, theirs = load(files["F16"], n_batch=32), tiny_backend()
    feed = Feed(IDS, [5, 70])
    for found, expected in zip(ours.logits_each(feed, 40), theirs.logits_each(feed, 40), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=0.05)
    paths = [[], [7], [7, 8], [9]]
    for found, expected in zip(ours.branches(feed, paths), theirs.branches(feed, paths), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=0.05)
    count = len(tiny_tokenizer())
    assert ours.vocabulary.tokens[:count] == theirs.vocabulary.tokens
    assert set(ours.vocabulary.eos_ids) == set(theirs.vocabulary.eos_ids)
    assert ours.vocabulary.special_ids == {0, 1, 2, *range(count, VOCABULARY_SIZE)}
    assert ours.context_size == 512


@pytest.mark.parametrize("special", [False, True])
def test_text_is_split_as_transformers_splits_it(files, special):
    ours, theirs = load(files["F16"]).tokenizer, tiny_backend().tokenizer
    for text in ["", "The cat", " dog\n\n  é🦉", "a<|im_start|>b", "nul\0nul"]:
        for at_start in (False, True):
            expected = theirs.encode(text, special=special, at_start=at_start)
            assert ours.encode(text, special=special, at_start=at_start) == expected
    messages = [{"role": "user", "content": "Hi"}]
    assert ours.render_chat(messages, generation_prompt=True) == theirs.render_chat(
        messages, generation_prompt=True
    )


def test_sentencepiece_adds_a_space_only_at_the_start(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(np.polyfit.__doc__.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        byte_fallback=True,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    backend = load(write_gguf(tmp_path / "pieces.gguf", tiny_model(), pieces))
    assert backend.tokenizer.start_ids == (pieces.bos_id(),)
    assert backend.tokenizer.encode("the fit", special=False, at_start=True) == pieces.encode("the fit")
    for text in ["the fit", " the", "\n", "🦉</s>", "a▁b"]:
        ids = backend.tokenizer.encode(text, special=False, at_start=False)
        assert b"".join(backend.vocabulary.tokens[id_] for id_ in ids) == text.encode()
        assert backend.vocabulary.special_ids.isdisjoint(ids)
    with pytest.raises(constrain.ChatTemplateError):
        backend.tokenizer.render_chat([], generation_prompt=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache_bytes", [0, 100_000, 1 << 30])
def test_logits_are_a_function_of_the_feed(files, kind, cache_bytes):
    backend, fresh = load(files[kind], cache_bytes=cache_bytes), load(files[kind])
    assert backend.identity.precision == kind
    check_random_feeds(backend, fresh)


def test_they_are_so_past_a_sliding_window(tmp_path):
    path = write_gguf(tmp_path / "gemma.gguf", tiny_model("gemma2", sliding_window=50), tiny_tokenizer())
    backend, fresh = load(path), load(path)
    check_random_feeds(backend, fresh)
    stream, feed = backend.stream(), Feed()
    for ids in [IDS[:9]] * 30:
        stream, feed = stream.fork(), feed.then(ids)
        assert np.array_equal(stream.feed(ids).numpy(), cold(fresh, feed))


def check_random_feeds(backend, fresh):
    rng, feeds = random.Random(0), [Feed()]
    for _ in range(40):
        parent = rng.choice([feed for feed in feeds if len(feed) < 400])
        feeds.append(parent.then(rng.choices(IDS, k=rng.choice([1, 1, 3, 40, 100]))))
    expected = {feed: cold(fresh, feed) for feed in feeds[1:]}
    order = rng.choices(feeds[1:], k=80)
    with ThreadPoolExecutor(4) as pool:
        for feed, logits in zip(order, pool.map(backend.logits, order), strict=True):
            assert np.array_equal(logits.numpy(), expected[feed])


def test_two_conversations_do_not_evict_each_other(files):
    backend, feeds = load(files["Q8_0"]), [Feed(IDS[:30]), Feed(IDS[30:])]
    for token in IDS[:5]:
        feeds = [feed.then([token]) for feed in feeds]
        backend.batch().logits(feeds)
    assert backend.counters.tokens == sum(map(len, feeds))


def test_a_stream_keeps_out_of_the_cache(files):
    backend, prompt = load(files["Q8_0"]), Feed(IDS)
    expected = [cold(backend, prompt.then([id_])) for id_ in (7, 8)]
    before, stream = backend.counters.tokens, backend.stream()
    assert len(stream.feed_each(IDS)) == len(IDS)
    twin = stream.fork()
    backend.logits(prompt.then([9]))
    assert np.array_equal(stream.feed([7]).numpy(), expected[0])
    assert np.array_equal(twin.feed([8]).numpy(), expected[1])
    assert backend.counters.tokens - before == len(IDS) + 3


def test_a_program_runs_and_continues_after_a_save(files, tmp_path):
    def model():
        return models.LlamaCpp(
            files["Q4_0"], echo=False, n_threads=1, n_threads_batch=1
        ).with_sampling_params({"seed": 3})

    lm = model()
    with user():
        lm += "cat or dog?"
    with assistant():
        lm += select(["cat", "dog"], name="pet")
    assert lm["pet"] in ("cat", "dog")
    lm.save(tmp_path / "state")
    more = gen("more", regex="[a-z ]{12}", temperature=0.6)
    restored, uninterrupted = model().load(tmp_path / "state") + more, lm + more
    assert (restored["more"], restored.log_prob("more")) == (
        uninterrupted["more"],
        uninterrupted.log_prob("more"),
    )


def test_the_audit_takes_files_as_precisions(files, tmp_path):
    cases = tmp_path / "cases.jsonl"
    cases.write_text('{"prompt": "The pet is a", "select": [" cat", " dog"]}\n')
    names = ",".join(str(files[kind]) for kind in ("F16", "Q4_0"))
    assert main(["audit", str(cases), "--model", "tiny", "--precisions", names, "--out", str(tmp_path)]) == 0
    assert "Q4_0" in (tmp_path / "report.json").read_text()


def test_bad_input_gets_a_typed_error(files, tmp_path):
    whole = files["F16"].read_bytes()
    (tmp_path / "short.gguf").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs")
    for name, message in [
        ("short.gguf", "cannot load"),
        ("pointer.gguf", "not a GGUF"),
        ("none", "cannot read"),
    ]:
        with pytest.raises(constrain.ModelError, match=message):
            load(tmp_path / name)
    for options in ({"n_ctx": -1}, {"n_thread": 2}, {"seed": 1}):
        with pytest.raises(constrain.UsageError, match=next(iter(options))):
            load(files["F16"], **options)
    backend = load(files["F16"], n_ctx=40)
    with pytest.raises(constrain.ContextOverflowError):
        backend.logits(Feed(IDS))
    with pytest.raises(constrain.UsageError, match="token ids"):
        backend.logits(Feed([VOCABULARY_SIZE]))
    assert backend.counters.passes == 0
    backend.close()
    with pytest.raises(constrain.ModelError, match="closed"):
        backend.logits(Feed([5]))
    with pytest.raises(constrain.ModelError, match="closed"):
        backend.tokenizer.encode("a", special=False, at_start=True)


@pytest.fixture(scope="module")
def smollm_files(smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm") / "smollm.gguf"
    with torch.no_grad():
        files = in_each_kind(write_gguf(path, smollm.model, smollm.hf_tokenizer, "smollm"))
    yield files
    for file in files.values():
        file.unlink()


@pytest.mark.model
@pytest.mark.parametrize(("kind", "tolerance"), [("F16", 0.05), ("Q8_0", 0.3), ("Q4_0", 1.5)])
def test_smollm(smollm, smollm_files, kind, tolerance):
    backend, prompt = load(smollm_files[kind], n_ctx=256), "The capital of France is"
    ids = backend.tokenizer.encode(prompt, special=False, at_start=True)
    assert ids == smollm.hf_tokenizer.encode(prompt)
    top, log_prob = smollm.logits(Feed(ids)).best()
    assert backend.logits(Feed(ids)).log_probs([top])[0] == pytest.approx(log_prob, abs=tolerance)

    schema = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 1}
    program = prompt + select([" Rome", " Paris"], name="city") + json("data", schema=schema)
    lm = models.from_backend(backend, echo=False)
    warm = lm + program
    assert warm["city"] == " Paris"
    jsonschema.validate(standard_json.loads(warm["data"]), schema)
    backend.clear_cache()
    assert (lm + program).log_prob("data") == warm.log_prob("data")


def test_a_gguf_file_is_scored_on_the_ids_of_a_transformers_reference(tmp_path):
    half = write_gguf(tmp_path / "tiny.gguf", tiny_model(), tiny_tokenizer())
    names = ["fp32", str(half), str(quantize(half, "Q4_0"))]
    overview = audit(suite("recall", 2, entries=3), tiny_folder(), names, out=tmp_path)
    assert overview.passed, overview
    _, close, coarse = (each.figures for each in overview.precisions)
    assert close.against.kl.mean < 1e-3 < coarse.against.kl.mean
