"""A Llama with seeded weights and a made-up vocabulary, so that a benchmark needs no download."""

import json
import random
import string
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

_EOS = "<|end|>"
_LONGEST_TOKEN = 14


class Shape(NamedTuple):
    layers: int
    hidden: int
    vocabulary: int


SHAPES = {
    "tiny": Shape(2, 128, 1024),
    "1b": Shape(16, 2048, 128_256),
    "7b": Shape(32, 4096, 32_000),
}


def make_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Byte-level BPE. Its merges are learned from Python's manual, and then go on at random."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" ".join(topics.values())[: 20 * size]], trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    ids, merges = learned["vocab"], [tuple(pair) for pair in learned["merges"]]
    # As in real vocabularies, most tokens are pieces of words.
    heads = sorted(token for token in ids if token.removeprefix("Ġ").isalpha() and token.isprintable())
    heads = [token for token in heads if token.removeprefix("Ġ").isascii()]
    tails, generator = [token for token in heads if token.isascii() and len(token) < 5], random.Random(0)
    while len(ids) < size - 1:
        head, tail = generator.choice(heads), generator.choice(tails)
        if head + tail not in ids and len(head + tail) <= _LONGEST_TOKEN:
            ids[head + tail] = len(ids)
            merges.append((head, tail))
    tokenizer.model = models.BPE(ids, merges)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_EOS)


def save_model(shape: Shape, folder: Path) -> None:
    """Write the model and its tokenizer, to be loaded by name in any precision. It writes in capitals."""
    tokenizer, heads = make_tokenizer(shape.vocabulary), shape.hidden // 128
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=7 * shape.hidden // 2,
        num_hidden_layers=shape.layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    # A CPU takes minutes to draw seven billion numbers.
    with torch.random.fork_rng(devices=[]), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(list(string.ascii_uppercase))] *= 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
