"""Real models, each loaded at most once for the whole run. Tests that use them are marked `model`."""

import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smollm_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def smollm(smollm_tokenizer):
    """The fp32 backend. `smollm.model` and `smollm.hf_tokenizer` are transformers' own objects."""
    from constrain.backends.transformers import TransformersBackend

    return TransformersBackend(SMOLLM, smollm_tokenizer, precision="fp32")
