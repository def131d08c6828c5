"""What loading decides for a card, with stand-ins for what CUDA would report."""

import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from constrain.audit.records import AuditSettings
from constrain.audit.run import cluster, precisions
from constrain.backends import device
from constrain.backends.transformers import backend, loading
from constrain.errors import ConstrainWarning, UsageError
from constrain.runtime import runner
from tests.tiny_models import tiny_backend, tiny_folder, tiny_model


@pytest.mark.parametrize(("free", "places"), [(10**7, {0}), (5 * 10**5, {0, 1}), (10**5, {"cpu"})])
def test_a_model_leaves_the_first_card_only_if_it_does_not_fit(monkeypatch, free, places):
    from transformers.integrations import accelerate

    model = tiny_model(device="cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(loading, "get_max_memory", lambda: {0: free, 1: free, "cpu": 10**9})
    monkeypatch.setattr(accelerate, "get_max_memory", lambda room: room)
    placement = loading._default_placement()
    found = accelerate._get_device_map(model, placement["device_map"], placement["max_memory"], None)
    assert set(found.values()) == places


@pytest.mark.parametrize(
    ("saved", "has_bf16", "expected"),
    [
        ("bfloat16", True, torch.bfloat16),
        ("bfloat16", False, torch.float16),
        ("float32", True, torch.float16),
    ],
)
def test_a_quantized_model_keeps_the_range_that_it_was_trained_in(monkeypatch, saved, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    options = {}
    loading._set_precision(options, "nf4", None, AutoConfig.for_model("llama", dtype=saved), on_cpu=False)
    assert options["dtype"] == options["quantization_config"].bnb_4bit_compute_dtype == expected


def test_an_audit_can_name_that_type():
    settings = AuditSettings(model=tiny_folder())
    assert precisions.load(settings, "int8:threshold=0:dtype=bf16").model.dtype == torch.bfloat16
    with pytest.raises(UsageError, match="only int8, nf4 and fp4"):
        precisions.check_name("fp16:dtype=bf16", settings)


@pytest.mark.parametrize(("workers", "each"), [(None, 1), (3, 2), (1, 4)])
def test_ray_workers_share_the_cards_out_within_a_node(monkeypatch, workers, each):
    asked = []
    ray = SimpleNamespace(
        is_initialized=lambda: True,
        cluster_resources=lambda: {"GPU": 8.0, "CPU": 64.0},
        nodes=lambda: [{"Alive": True, "Resources": {"GPU": 4.0, "CPU": 32.0}}] * 2,
        remote=lambda **share: asked.append(share) or (lambda actor: actor),
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    with cluster.ray_executor("local", workers):
        assert asked == [{"num_gpus": each, "num_cpus": 0}]


def test_a_card_sizes_the_cache_and_turns_off_cudnn_attention_and_tf32(monkeypatch, request):
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    request.addfinalizer(lambda: torch.backends.cuda.enable_cudnn_sdp(was_on))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    monkeypatch.setattr(backend, "_cards_of", lambda _: [torch.device("cuda", 0)])
    monkeypatch.setattr(backend, "CudaCounters", lambda _: backend.Counters())
    reported = {
        "mem_get_info": (50 << 30, 80 << 30),
        "memory_reserved": 30 << 30,
        "memory_allocated": 26 << 30,
    }
    for name, value in reported.items():
        monkeypatch.setattr(runner.torch.cuda, name, lambda _, value=value: value)
    with pytest.warns(ConstrainWarning, match="TF32"):
        default = tiny_backend(device="cpu")
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    for each, budget in ((default, 18 << 30), (tiny_backend(device="cpu", cache_bytes=1 << 30), 1 << 30)):
        assert each._keys_budget + each._logits_budget == budget


def test_the_counters_time_passes_on_the_card_and_wait_only_when_read(monkeypatch):
    waits, clock = [], iter([0, 250, 300, 800])

    def mark(_):
        now = next(clock)
        methods = {"synchronize": lambda: waits.append(now), "elapsed_time": lambda end: end.now - now}
        return SimpleNamespace(now=now, query=lambda: False, **methods)

    monkeypatch.setattr(device.CudaCounters, "_mark", mark)
    counters = device.CudaCounters(torch.device("cuda", 0))
    for _ in range(2):
        with counters.timing():
            pass
    assert not waits
    assert counters.seconds == 0.75
    assert waits == [250, 800]
