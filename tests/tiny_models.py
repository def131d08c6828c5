"""Small seeded models and a tokenizer for them, built with no download, on the GPU when there is one."""

import tempfile
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from constrain.backends.chat import CHATML
from constrain.backends.transformers import TransformersBackend
from constrain.backends.transformers.loading import load

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY_SIZE = 384
OUTLIER_FEATURES = [3, 17, 42]

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 19, "num_experts_per_tok": 4, "moe_intermediate_size": 24, "norm_topk_prob": True}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}

FAMILIES = {
    "llama": ("llama", _SHAPE),
    "yarn": ("llama", _SHAPE | {"rope_parameters": _YARN}),
    "mistral": ("mistral", _SHAPE | {"sliding_window": 4}),
    "qwen2": ("qwen2", _SHAPE),
    "qwen3": ("qwen3", _SHAPE),
    "gemma2": ("gemma2", _SHAPE | _MIXED | {"query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", _SHAPE | _MIXED | {"query_pre_attn_scalar": 16}),
    "mixtral": ("mixtral", _SHAPE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "qwen3_moe": ("qwen3_moe", _SHAPE | _EXPERTS),
    "cohere": ("cohere", _SHAPE),  # Its rotary pairs are interleaved.
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "bloom": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4}),  # It has an attention of its own.
    "mamba": ("mamba", {"hidden_size": 64, "num_hidden_layers": 2}),
    "hybrid": ("lfm2", _SHAPE | {"layer_types": ["conv", "full_attention"]}),
}

_CORPUS = """The quick brown fox jumps over the lazy dog. Is the answer yes or no?
The cat and the dog are pets. Question: what is entry 021? Answer: 10, 20, 100.
{"name": "Ada", "age": 36, "tags": ["one", "two"], "ok": true}"""


@cache
def tiny_tokenizer():
    """Byte-level BPE with ChatML, and fewer tokens than the models have logits."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 24,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=CHATML
    )


@cache
def _folder(family):
    model_type, shape = FAMILIES[family]
    ids = {"bos_token_id": None, "eos_token_id": [0, 2], "pad_token_id": 0}
    config = AutoConfig.for_model(
        model_type, vocab_size=VOCABULARY_SIZE, initializer_range=0.1, **ids, **shape
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        # As in trained models, a few features are large enough for LLM.int8 to treat some rows' as outliers.
        for name, weight in model.named_parameters():
            if name.endswith(("input_layernorm.weight", "ln_1.weight")):
                weight[OUTLIER_FEATURES] = 4.0
    folder = tempfile.TemporaryDirectory(prefix=f"tiny-{family}-")
    model.save_pretrained(folder.name)
    tiny_tokenizer().save_pretrained(folder.name)
    return folder


def tiny_folder(family="llama"):
    """A folder with the model and its tokenizer, to give wherever a model's name goes."""
    return _folder(family).name


def tiny_model(family="llama", precision="fp32", **options):
    """A new copy, loaded as any model is loaded by name. `options` go to `from_pretrained`."""
    return load(tiny_folder(family), tiny_tokenizer(), precision, None, options)[0]


def tiny_backend(family="llama", precision="fp32", **options):
    return TransformersBackend(tiny_folder(family), tiny_tokenizer(), precision=precision, **options)
