"""Tokens' bytes against each library's own decoder, and text to ids and back."""

import base64
import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoTokenizer,
    LlamaTokenizer,
    MistralConfig,
    MistralForCausalLM,
    PreTrainedTokenizerFast,
)

import constrain
from constrain.backends.chat import render_template
from constrain.backends.transformers.tokenizer import TransformersTokenizer
from constrain.errors import ChatTemplateError, UsageError, VocabularyError
from constrain.matching import Vocabulary
from constrain.matching.tokenizers import read_tokenizer
from tests.tiny_models import tiny_folder

TEXTS = [
    "flower",
    " two  spaces",
    "\n\ttabs\r\n",
    "naïve 🦉 日本語",
    "e\u0301 ﬁ",
    "a</s><s><|endoftext|><|im_start|>b",
]


def packaged_file(package, path):
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"{package} is not installed")
    return Path(spec.submodule_search_locations[0], path)


def spelled(tokens, ids):
    return b"".join(tokens[id_] for id_ in ids)


def wrapped(tokenizer):
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    return TransformersTokenizer(tokenizer, vocabulary), vocabulary


def assert_text_stays_text(tokenizer):
    ours, vocabulary = wrapped(tokenizer)
    for text in TEXTS:
        ids = ours.encode(text, special=False, at_start=False)
        assert spelled(vocabulary.tokens, ids) == text.encode()
        assert vocabulary.special_ids.isdisjoint(ids + ours.encode(text, special=False, at_start=True))
        assert [*ours.start_ids, *ours.encode(text, special=True, at_start=True)] == tokenizer.encode(text)


def toy_sentencepiece(style):
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "▁fox",
        "▁sun",
        "flower",
    ]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    if style == "Prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        first = decoders.Replace("▁", " ")
    else:
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        first = decoders.Metaspace()
    tokenizer.decoder = decoders.Sequence([first, decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


@pytest.mark.parametrize("style", ["Prepend", "Metaspace"])
def test_sentencepiece_bytes_and_fragments(style):
    tokenizer = toy_sentencepiece(style)
    ours, vocabulary = wrapped(tokenizer)
    assert (vocabulary.tokens[260], vocabulary.tokens[3 + 0x20]) == (b" fox", b" ")
    assert (ours.start_ids, vocabulary.eos_ids, vocabulary.special_ids) == ((1,), (2,), {0, 1, 2})
    assert ours.encode("sun", special=False, at_start=True) == [261]
    assert ours.encode("flower", special=False, at_start=False) == [262]
    assert_text_stays_text(tokenizer)


def test_ordinary_added_tokens_are_text():
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder())
    tokenizer.add_tokens([AddedToken(text, special=False) for text in ("\n\n", "<note>", "café")])
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    table = read_tokenizer(tokenizer)
    assert table.tokens[-4:] == [b"\n\n", b"<note>", "café".encode(), b"<tool>"]
    assert table.special_ids == [0, 1, 2, len(table.tokens) - 1]
    assert read_tokenizer(tokenizer.backend_tokenizer) == table._replace(eos_ids=[0, 2])
    assert_text_stays_text(tokenizer)


def test_the_users_truncation_and_prefix_space_do_not_reach_a_fragment():
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder())
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.backend_tokenizer.enable_truncation(2)
    ours, vocabulary = wrapped(tokenizer)
    assert spelled(vocabulary.tokens, ours.encode("a b c d", special=False, at_start=True)) == b" a b c d"
    assert spelled(vocabulary.tokens, ours.encode("a b c d", special=False, at_start=False)) == b"a b c d"
    with pytest.raises(UsageError, match="surrogate at character 1"):
        ours.encode("a\ud800", special=False, at_start=True)


@pytest.mark.model
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_byte_level_tokenizers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = read_tokenizer(tokenizer).tokens
    texts = tokenizer.backend_tokenizer.decode_batch([[id_] for id_ in range(len(tokens))], False)
    assert [token.decode(errors="replace") for token in tokens] == texts
    assert_text_stays_text(tokenizer)


def test_real_sentencepiece_raw_and_through_transformers(tmp_path):
    file = packaged_file("mistral_common", "data/tokenizer.model.v1")
    model = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_file=str(file))
    table = read_tokenizer(model)
    assert (table.eos_ids, table.special_ids) == ([2], [0, 1, 2])
    for text in TEXTS:
        assert spelled(table.tokens, model.encode(text)) == b" " + text.encode()

    from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

    shutil.copy(file, tmp_path / "tokenizer.model")
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    for tokenizer in (
        LlamaTokenizer.from_pretrained(tmp_path),
        SentencePieceBackend(vocab_file=str(file), **names),
    ):
        assert read_tokenizer(tokenizer) == table
        assert_text_stays_text(tokenizer)


def test_real_tiktoken_with_a_gap_in_its_ids():
    lines = packaged_file("llama_models", "llama3/tokenizer.model").read_bytes().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    special = {"<|begin_of_text|>": 128_000, "<|eot_id|>": 128_009}
    encoding = pytest.importorskip("tiktoken").Encoding(
        "llama3", pat_str=r"\s*\S+|\s+", mergeable_ranks=ranks, special_tokens=special
    )
    table = read_tokenizer(encoding)
    assert table.tokens == [*ranks, b"<|begin_of_text|>", *[b""] * 8, b"<|eot_id|>"]
    assert (table.eos_ids, table.special_ids) == ([128_009], [128_000, 128_009])


def test_tokenizers_without_fixed_bytes_are_refused():
    wordpiece = Tokenizer(models.WordPiece({"a": 0, "##b": 1}))
    wordpiece.decoder = decoders.WordPiece()
    for tokenizer, reason in ((wordpiece, "WordPiece"), ("gpt2", "cannot read a str")):
        with pytest.raises(VocabularyError, match=reason):
            read_tokenizer(tokenizer)


def test_chat_goes_through_the_tokenizers_own_template():
    tokenizer, turn = toy_sentencepiece("Prepend"), [{"role": "user", "content": "<é>"}]
    with pytest.raises(ChatTemplateError, match="no chat template"):
        wrapped(tokenizer)[0].render_chat(turn, generation_prompt=True)
    tokenizer.chat_template = (
        "{{ bos_token }}\n  {% for m in messages %}\n{{ m | tojson }}{% break %}{% endfor %}"
    )
    rendered = wrapped(tokenizer)[0].render_chat(turn, generation_prompt=True)
    assert rendered == '<s>\n{"role": "user", "content": "<é>"}'
    assert render_template(tokenizer.chat_template, turn, True, bos_token="<s>") == rendered
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ChatTemplateError, match="roles must alternate"):
        wrapped(tokenizer)[0].render_chat(turn, generation_prompt=True)


def test_a_mistral_folder_with_tekken_loads_beside_mistral_common(tmp_path):
    source = json.loads(packaged_file("mistral_common", "data/tekken_240718.json").read_bytes())
    source["vocab"], source["config"]["default_vocab_size"] = source["vocab"][:2000], 3000
    (tmp_path / "tekken.json").write_text(json.dumps(source))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    MistralForCausalLM(MistralConfig(vocab_size=3000, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    theirs, lm = AutoTokenizer.from_pretrained(tmp_path), constrain.models.Transformers(tmp_path)
    text, messages = "naïve 🦉 [INST] the end", [{"role": "user", "content": "Hi [INST] there"}]
    assert list((lm + constrain.text(text)).compute_token_ids()) == theirs.encode(text)
    assert list(lm.chat(messages).compute_token_ids()) == theirs.apply_chat_template(messages)["input_ids"]
    assert (lm.chat(messages) + constrain.select(["a", "b"], name="x"))["x"] in ("a", "b")
    assert lm.reply_format().calls_opener.startswith("[TOOL_CALLS]")
    assert read_tokenizer(theirs.tokenizer).tokens == list(lm.engine.vocabulary.tokens)
