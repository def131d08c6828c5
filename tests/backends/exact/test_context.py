"""Entering and leaving exact mode: refusal, restoration, nesting and threads."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from constrain.backends.base import Feed
from constrain.backends.exact import exact, is_exact
from constrain.backends.exact.feeding import feed_chunks
from constrain.errors import ExactnessError, UsageError
from tests.tiny_models import tiny_backend, tiny_model

IDS = list(range(20, 45))


def logits(model):
    return feed_chunks(model, IDS, [len(IDS)])


def attributes(model):
    return [(name, id(value)) for module in model.modules() for name, value in vars(module).items()]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "int8", "nf4"])
def test_leaving_restores_the_model(precision):
    model = tiny_model("llama", precision)
    stock, before = logits(model), attributes(model)
    with exact(model) as entered:
        assert entered is model
        assert not torch.equal(logits(model), stock)
    with pytest.raises(ValueError, match="exactly one of input_ids"), exact(model):
        model()
    assert attributes(model) == before
    assert torch.equal(logits(model), stock)


@pytest.mark.parametrize("precision", ["int8", "nf4"])
def test_an_earlier_stock_pass_changes_nothing(precision):
    model = tiny_model("llama", precision)
    with exact(model):
        fresh = logits(model)
    logits(model)
    with exact(model):
        assert torch.equal(logits(model), fresh)


def test_contexts_nest_and_other_models_stay_stock():
    model, other = tiny_model(), tiny_model()
    stock, mode = logits(other), exact(model)
    with mode:
        expected = logits(model)
        with mode, exact(model):
            assert torch.equal(logits(other), stock)
        assert is_exact(model)
        assert not is_exact(other)
        assert torch.equal(logits(model), expected)
        inner = exact(model)
    assert not is_exact(model)
    with inner:
        assert torch.equal(logits(model), expected)


def test_threads_started_inside_are_exact():
    model = tiny_model("llama", "int8")
    with exact(model), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(logits, model).result(), logits(model))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_exact_and_stock_threads_share_a_model(family):
    model = tiny_model(family, "int8")
    mode = exact(model, all_threads=False)

    def run(exactly):
        if not exactly:
            return logits(model)
        with mode:
            return logits(model)

    expected = [run(False), run(True)]
    assert not torch.equal(*expected)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, [False, True] * 16))
    assert all(torch.equal(result, expected[index % 2]) for index, result in enumerate(results))


def test_another_threads_batch_leaves_exact_passes_exact():
    backend, found = tiny_backend("qwen3"), []
    model, main = backend.model, threading.current_thread()

    def exactly():
        with exact(model, all_threads=False):
            return logits(model)

    def meanwhile(*_):
        if threading.current_thread() is main and model.config._attn_implementation != "sdpa" and not found:
            with ThreadPoolExecutor(1) as pool:
                found.append(pool.submit(exactly).result())

    model.model.layers[0].register_forward_hook(meanwhile)
    backend.batch().logits([Feed(IDS), Feed(IDS[3:])])
    assert torch.equal(found[0], exactly())


def test_a_kept_context_sees_a_new_layer():
    model = tiny_model()
    mode, mlp = exact(model), model.model.layers[0].mlp
    with mode:
        pass
    mlp.down_proj = torch.nn.Sequential(mlp.down_proj, torch.nn.Linear(64, 64, device=model.device))
    with mode:
        assert torch.equal(feed_chunks(model, IDS, [1, 3, len(IDS)]), logits(model))


def test_weights_on_the_disk(tmp_path):
    model = tiny_model(device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path)
    with exact(model):
        assert torch.equal(feed_chunks(model, IDS, [1, 3, len(IDS)]), logits(model))


def refused(model, reason):
    before = attributes(model)
    with pytest.raises(ExactnessError, match=reason), exact(model):
        pass
    assert attributes(model) == before
    assert not is_exact(model)


@pytest.mark.parametrize(
    ("family", "reason"), [("bloom", "calls (baddbmm|pow)|a power"), ("hybrid", "calls conv1d")]
)
def test_an_operation_with_no_exact_form_is_refused_by_name(family, reason):
    refused(tiny_model(family), reason)


@torch.library.custom_op("tests::own_kernel", mutates_args=())
def own_kernel(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("name", "function"),
    [("own_kernel", own_kernel), ("expm1", torch.expm1), ("softmax", lambda x: x.softmax(-1))],
)
def test_an_unknown_operation_is_refused_even_if_the_logits_keep_their_bits(name, function):
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: [function(x), x][1])
    refused(model, f"calls {name}")


@pytest.mark.parametrize("dtype", [torch.int32, torch.float8_e4m3fn])
def test_a_layer_with_packed_weights_of_its_own_is_refused(dtype):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.register_buffer("qweight", torch.zeros(8, 8).to(dtype))
    refused(model, "layers.1.mlp.up_proj .* packed weights")


@pytest.mark.usefixtures("plain_torch")
def test_off_the_cpu_a_change_that_needs_many_rows_is_caught_on_entry():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + 1e-4 * (x[..., 0].numel() > 1000))
    refused(model, "batch mates")


def test_rotary_scaling_by_call_length_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    refused(tiny_model(rope_parameters=rope), "rotary")


def test_dropout_is_refused():
    refused(tiny_model("gpt2").train(), r"model\.eval\(\)")


@pytest.mark.parametrize(("dimension", "reason"), [(1, "chunking"), (0, "batch mates")])
def test_a_leak_between_tokens_is_caught_on_entry(dimension, reason):
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, x: x + 1e-4 * x.amax(dimension, keepdim=True)
    )
    refused(model, reason)


def test_autocast_is_refused():
    model = tiny_model()
    with exact(model), torch.autocast("cpu"), pytest.raises(ExactnessError, match="autocast"):
        logits(model)


def test_a_name_is_not_a_model():
    with pytest.raises(UsageError, match="loaded transformers model, not str"):
        exact("gpt2")


def test_importing_needs_no_torch_and_entering_needs_no_backend():
    code = """
import sys, constrain.backends.exact
assert "torch" not in sys.modules
import constrain.backends.exact.context
assert "constrain.backends.transformers" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
