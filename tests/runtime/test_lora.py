"""LoRA adapters on the runtime, against peft's own forward pass."""

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model

from constrain.backends.base import Feed
from constrain.runtime.reading import is_supported
from tests.backends.helpers import assert_same, random_ids
from tests.runtime.test_models import ROUNDING, mean_kl, on_runtime
from tests.tiny_models import tiny_model


def lora(**options):
    return LoraConfig(
        **{"r": 3, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    )


def adapted(config, family="llama", precision="fp32"):
    model = tiny_model(family, precision, device="cpu")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    ("family", "precision", "options"),
    [
        ("llama", "nf4", {}),
        ("llama", "int8", {}),
        ("gemma3", "fp16", {"use_rslora": True}),
        ("qwen2", "fp32", {"r": 20, "lora_bias": True, "target_modules": ["k_proj"]}),
        ("llama", "fp32", {"target_modules": ["lm_head"]}),
    ],
)
def test_logits_are_pefts_up_to_rounding_and_depend_on_the_ids_alone(family, precision, options):
    model, ids = adapted(lora(**options), family, precision), random_ids(20)
    backend = on_runtime(model)
    assert mean_kl(backend, model, ids) < ROUNDING[precision]
    stream = backend.stream()
    stream.feed(ids[:7])
    assert_same(stream.feed(ids[7:]), backend.logits(Feed(ids)).numpy())


def test_switching_adapters_is_noticed():
    model, ids = adapted(lora()), random_ids(8)
    model.add_adapter("second", lora(target_modules=["v_proj"]))
    backend = on_runtime(model.eval())
    with model.disable_adapter():
        assert mean_kl(backend, model, ids) < ROUNDING["fp32"]
    for switch in (
        lambda: model.base_model.set_adapter(["default", "second"]),
        model.merge_adapter,
    ):
        switch()
        assert mean_kl(backend, model, ids) < ROUNDING["fp32"]
        assert backend.uses_runtime


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        lora(target_modules=["embed_tokens"]),
        lora(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        IA3Config(),
        PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    ],
)
def test_other_adapters_are_left_to_the_stock_model(config):
    assert not is_supported(adapted(config))
