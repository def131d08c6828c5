"""Candidates that other libraries have quantized and saved. Each test is skipped without its library."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from constrain.audit import Case, audit, read_report
from constrain.audit.run.replay import replay
from tests.tiny_models import DEVICE, tiny_folder, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("no_plots")

CASE = Case(id="pet", prompt="The cat and the dog are pets. Answer:", select=["a", "b", "c"])


def original(**options):
    return AutoModelForCausalLM.from_pretrained(tiny_folder(), **options)


def linear_share():
    model = tiny_model()
    linear = sum(each.numel() for name, each in model.named_parameters() if "proj.weight" in name)
    return pytest.approx(linear / model.num_parameters(), abs=1e-3)


def audited(folder):
    """The candidate, once it has given the probabilities that plain transformers does, and has replayed."""
    names = ["fp32", f"ours={folder}"]
    overview = audit([CASE], tiny_folder(), names, out=folder / "out", heal=False, verify=1)
    assert overview.passed, overview
    report, ids = read_report(folder / "out"), tiny_tokenizer()(CASE.prompt, return_tensors="pt").input_ids
    dtype = torch.float32 if DEVICE == "cpu" else "auto"
    with torch.no_grad():
        plain = AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE, dtype=dtype)
        wanted = plain(ids.to(DEVICE)).logits[0, -1].float().log_softmax(-1)
    reference, ours = (run.steps[0].free_top for run in report.results[0].runs.values())
    assert ours.log_prob == pytest.approx(float(wanted[ours.id]), abs=1e-3)
    assert ours.log_prob != reference.log_prob
    assert overview.precisions[1].figures.against.kl.max > 1e-6
    assert replay(report, "pet", "ours").reproduced
    return overview.precisions[1].model


@pytest.mark.parametrize("preset", ["W4A16", "W8A8", "FP8_DYNAMIC"])
def test_compressed_tensors(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = original(), quantization.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = 32
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
            layer.weight_scale.data = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    found = audited(tmp_path)
    assert (found.precision, found.quantized_share) == ("compressed-tensors", linear_share())


def test_torchao(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    from transformers import TorchAoConfig

    config = TorchAoConfig(quantization.Int8WeightOnlyConfig(version=2))
    original(quantization_config=config, dtype=torch.float32).save_pretrained(tmp_path)
    found = audited(tmp_path)
    assert (found.precision, found.quantized_share) == ("torchao", linear_share())


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU may run FP8 as it is")
def test_fp8_that_transformers_unpacks_is_named(tmp_path):
    """transformers writes this format only on a GPU, so the test rounds each matrix as one block."""
    original().save_pretrained(tmp_path)
    weights, config = load_file(tmp_path / "model.safetensors"), tmp_path / "config.json"
    for name in [name for name in weights if "proj.weight" in name]:
        scale = weights[name].abs().max().reshape(1, 1) / 448
        weights |= {name: (weights[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
    save_file(weights, tmp_path / "model.safetensors")
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": method}))
    assert "saved in fp8, but transformers unpacks that to fp32" in audited(tmp_path).notes[0]


def test_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(original(), config).save_pretrained(tmp_path)
    assert audited(tmp_path).quantized_share is None


def test_another_model(tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path)
    assert audited(tmp_path).precision == "fp32"


def test_a_checkpoint_whose_library_is_missing_is_not_shipped(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.quantizers.quantizer_awq.is_gptqmodel_available", lambda: False)
    model = original()
    model.config.quantization_config = {"quant_method": "awq", "bits": 4}
    model.save_pretrained(tmp_path)
    overview = audit([CASE], tiny_folder(), ["fp32", str(tmp_path)], out=tmp_path / "out", verify=0)
    assert (overview.passed, overview.precisions[1].decision.verdict) == (False, "undecided")
    assert "gptqmodel" in overview.precisions[1].error
