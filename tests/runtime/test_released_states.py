"""A state that release 0.1.0 saved from an exact model, whose keys its hooks computed."""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from constrain import gen, models

FIXTURE = Path(__file__).with_name("state-0.1.0-llama.safetensors")


def exact_lm():
    """Its weights and tokens do not depend on a library's version, so the fixture always fits."""
    tokens = ["<e>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokens), bos_token_id=None, eos_token_id=0, **shape))
    for seed, (_, weight) in enumerate(sorted(model.named_parameters())):
        weight.data = torch.tensor(np.random.RandomState(seed).randint(-32, 33, weight.shape) / 64).float()
    return models.Transformers(
        model, PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<e>"), exact=True
    )


def begin(lm):
    return lm + "Once upon a time, " + gen("first", regex="[a-z]{6}") + " and then "


def test_it_opens_on_the_runtime_and_goes_on_with_the_bits_of_a_fresh_run():
    lm, more = exact_lm(), gen("second", regex="[a-z]{6}")
    assert lm.engine.uses_runtime
    restored, fresh = lm.load(FIXTURE) + more, begin(exact_lm()) + more
    assert (str(restored), restored.log_prob("second")) == (str(fresh), fresh.log_prob("second"))
    assert str(restored) == "Once upon a time, zlxlxl and then zlfhaq"  # What 0.1.0 went on to write.
