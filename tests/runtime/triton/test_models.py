"""Whole models on the Triton kernels: near stock transformers, invariant, and checked before use."""

import re
from functools import partial

import pytest
import torch
from bitsandbytes import functional as bnb
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

import constrain
from constrain.backends import device
from constrain.backends.base import Feed
from constrain.backends.transformers import TransformersBackend
from constrain.decoding.loop import decoder
from constrain.runtime import self_check
from constrain.runtime.kernels.triton import attention, kernels, rowwise
from constrain.runtime.kernels.triton.cuda import Card
from constrain.runtime.kernels.triton.kernels import TritonKernels
from tests.backends.helpers import assert_close, assert_same, random_ids, uncached
from tests.backends.transformers.test_overlap import Log
from tests.runtime.test_models import mean_kl, on_runtime, varied
from tests.tiny_models import DEVICE, tiny_backend, tiny_model, tiny_tokenizer

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::constrain.ConstrainWarning")]
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def less_work_for_the_interpreter(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(attention, "_LANES", 2)
        monkeypatch.setattr(self_check, "_PROMPT", 18)
        for module in (kernels, self_check):
            monkeypatch.setattr(module, "GRAPH_SIZES", (1, 16))


@pytest.fixture
def unchecked(monkeypatch):
    """The self-check takes the interpreter longer than a test does. A first pass and the graphs remain."""

    def capture(model, triton_kernels):
        self_check._logits(model, self_check.KVPool(triton_kernels, 0), [((5,), 1)])
        triton_kernels.capture(model.forward)

    monkeypatch.setattr(self_check, "check_and_capture", capture)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("family", "precision", "rounding"),
    [
        ("yarn", "fp32", 1e-9),
        ("gemma2", "fp16", 2e-5),
        ("gemma3", "bf16", 1e-3),
        ("qwen2", "int8", 1e-3),
        ("qwen3", "nf4", 2e-5),
        ("mistral", "fp4", 2e-5),
    ],
)
def test_logits_are_the_stock_models_up_to_rounding(family, precision, rounding):
    model = varied(family, precision, device=DEVICE)
    assert mean_kl(on_runtime(model), model, random_ids(20)) < rounding


def test_a_checked_model_is_invariant_keeps_one_copy_and_can_shift_and_save():
    backend, ids = tiny_backend("llama", "int8", exact=True, dtype=torch.float16), random_ids(37)
    assert backend.uses_runtime
    runtime = backend._current._runtime
    assert len(runtime.model.kernels.graphs) == len(kernels.GRAPH_SIZES)
    ours, theirs = runtime.model.layers[0].down, backend.model.model.layers[0].mlp.down_proj
    assert ours.values.data_ptr() == theirs.weight.data_ptr()

    whole = backend.stream().feed_each(ids)
    feeds = [Feed([*ids[:20], 7]), Feed(ids[:22]), Feed(ids[::-1]), Feed(ids)]
    for feed, logits in list(zip(feeds, backend.batch().logits(feeds), strict=True))[1::2]:
        assert_same(logits, whole[len(feed) - 1].numpy())
    shifted, other = Feed(ids).shifted(1, 9).then([5]), backend.replica()
    other.import_cache(shifted, backend.export_cache(shifted))
    before = backend.counters.tokens
    assert_same(other.logits(shifted.then([6])), backend.logits(shifted.then([6])).numpy())
    assert backend.counters.tokens == before + 2


def test_a_lora_adapter_passes_the_self_check():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=3, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(**ONE_LAYER), settings)
    assert_close(on_runtime(model).logits(Feed([5, 6, 7])), uncached(model, [5, 6, 7]))


def slightly_wrong_norm(x, weight, epsilon):
    return rowwise.rms_norm(x, weight, epsilon) * 1.01


def norm_that_depends_on_the_rows(x, weight, epsilon):
    return rowwise.rms_norm(x, weight, epsilon) * (1 + 1e-6 * (len(x) == 1))


def fail(*_arguments, **_constants):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause"),
    [
        (TritonKernels, "rms_norm", staticmethod(slightly_wrong_norm), "rms_norm kernel differs from torch"),
        (TritonKernels, "rms_norm", staticmethod(norm_that_depends_on_the_rows), "change with the chunking"),
        (attention, "launch_by_rows", fail, "no kernel image"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_hooks(monkeypatch, owner, name, fault, cause):
    monkeypatch.setattr(owner, name, fault)
    with pytest.warns(constrain.ConstrainWarning, match=f"GPU kernels are not used.*{cause}"):
        backend = tiny_backend(exact=True, **ONE_LAYER)
    assert backend.exact
    assert not backend.uses_runtime
    assert_close(backend.logits(Feed([5, 6, 7])), uncached(backend.model, [5, 6, 7]))


def test_another_layout_of_4_bit_weights_is_noticed(monkeypatch):
    dequantize = bnb.dequantize_4bit
    monkeypatch.setattr(bnb, "dequantize_4bit", lambda values, state: dequantize(values ^ 1, state))
    with pytest.warns(constrain.ConstrainWarning, match="4-bit dequantizing"):
        assert not tiny_backend("llama", "nf4", exact=True, **ONE_LAYER).uses_runtime


def test_a_model_that_overflows_is_told_so():
    model = tiny_model("llama", "fp16", **ONE_LAYER)
    model.model.layers[0].input_layernorm.weight.data[:] = 6e4
    with pytest.warns(constrain.ConstrainWarning, match="overflows torch.float16"):
        assert not TransformersBackend(model, tiny_tokenizer(), exact=True).uses_runtime


def test_graphs_that_give_other_logits_are_dropped(monkeypatch):
    monkeypatch.setattr(Card, "capture", lambda *_: (lambda: None, torch.zeros(64, 384, device=DEVICE)))
    with pytest.warns(constrain.ConstrainWarning, match="CUDA graphs failed"):
        backend = tiny_backend(exact=True, **ONE_LAYER)
    assert backend.uses_runtime
    assert_close(backend.logits(Feed([5, 6, 7])), uncached(backend.model, [5, 6, 7]))


class Launches(TorchDispatchMode):
    """Counts torch's operations, but for views, which launch nothing."""

    count = 0

    def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
        self.count += not function.is_view
        return function(*arguments, **keywords or {})


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("sampling", "most"), [({}, 25), ({"temperature": 1, "top_p": 0.9}, 60)])
def test_a_step_is_one_graph_two_small_uploads_and_one_wait(monkeypatch, sampling, most):
    """I: the ids are sent. G: a graph is replayed. K: a kernel is launched from Python. See `Log` too."""
    backend, log, downloaded = tiny_backend("llama", "fp16", exact=True, **ONE_LAYER), Log(), []
    lm = constrain.models.from_backend(backend, heal=False, sampling_params=sampling)
    graphs, download = backend._current._runtime.model.kernels.graphs, device.download
    graphs[:] = [graph._replace(replay=log.noting("G", graph.replay)) for graph in graphs]
    is_masks = lambda array, _: array.ndim == 2  # noqa: E731
    monkeypatch.setattr(Card, "send", log.noting("I", Card.send))
    monkeypatch.setattr(KernelInterface, "__getitem__", log.noting("K", KernelInterface.__getitem__))
    monkeypatch.setattr(decoder, "candidates", log.noting("M", decoder.candidates))
    monkeypatch.setattr(device, "upload", log.noting("U", device.upload, is_masks))
    monkeypatch.setattr(device, "download", lambda tensor: downloaded.append(len(tensor)) or download(tensor))
    for rows in (1, 8):
        prompts, log.events, launches = [f"The {row}" for row in range(rows)], "", Launches()
        with log, launches:
            lm.map(prompts, constrain.regex("[#$%&]{3}"))
        assert re.fullmatch(f"(IGM{{{rows}}}UW){{3}}", log.events), log.events
        # A row's first step also clears its new page. On a card, each transfer pins and copies.
        assert launches.count <= 3 * (most + 8 * torch.cuda.is_available()) + rows
        assert max(downloaded) == 6 * rows


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("precision", "in_a_layer"), [("fp16", 13), ("int8", 17), ("nf4", 13)])
def test_the_launches_of_a_pass(monkeypatch, precision, in_a_layer):
    backend, launched = tiny_backend("llama", precision, exact=True), []
    backend._current._runtime.model.kernels.graphs.clear()
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, _: partial(note, launched, kernel))
    backend.logits(Feed([5]))
    assert len(launched) == 2 * in_a_layer + 2


def note(launched, kernel, *_arguments, **_constants):
    launched.append(kernel)
