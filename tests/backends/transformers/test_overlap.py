"""On a device a step goes: launch the pass, fill the masks, send them in one transfer, wait once.

A log is kept of every torch call that waits on a GPU, so the order can be checked on a CPU too.
"""

import re
from itertools import groupby

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import constrain
from constrain.backends import device
from constrain.backends.transformers import logits
from constrain.decoding.loop import decoder as loop
from tests.backends.helpers import cold
from tests.tiny_models import tiny_backend

pytestmark = pytest.mark.gpu

DIGITS = constrain.regex("[0-9]{4}")
FORM = constrain.regex("[a-z]{2} the answer is [0-9]{2}")
PROMPTS = ["The cat", "The lazy dog", "Is"]

READS = {
    "cpu",
    "item",
    "tolist",
    "nonzero",
    "equal",
    "unique",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


class Log(TorchFunctionMode):
    """P: a pass begins. M: a mask is filled. U: masks are sent. W: the host waits for the device."""

    def __init__(self):
        super().__init__()
        self.events = ""

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        index = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else (index,)
        # A copy from pageable memory waits too, and so does an index that torch has to copy or to count.
        copies = name in ("tensor", "as_tensor") and keywords.get("device") is not None
        if name in READS or copies or any(map(_is_on_host_or_a_mask, parts)):
            self.events += "W"
        return function(*arguments, **keywords)

    def noting(self, letter, function, when=lambda *_: True):
        def noted(*arguments):
            self.events += letter * when(*arguments)
            return function(*arguments)

        return noted


def _is_on_host_or_a_mask(index):
    return isinstance(index, list | np.ndarray) or (torch.is_tensor(index) and index.dtype == torch.bool)


@pytest.fixture
def logged(monkeypatch):
    """Gives the events of a call on an `lm`, from the first layer of its first pass on."""
    monkeypatch.setattr(logits, "_HOST", None)
    log = Log()
    monkeypatch.setattr(loop, "candidates", log.noting("M", loop.candidates))
    is_masks = lambda array, _: array.dtype == np.int32 and array.ndim == 2  # noqa: E731
    monkeypatch.setattr(device, "upload", log.noting("U", device.upload, is_masks))

    def run(call, family="llama", **options):
        backend = tiny_backend(family, "fp16")
        lm = constrain.models.from_backend(backend, heal=False, **options)
        backend.batch()
        model = backend.model.base_model
        # transformers may look at the positions before its first layer, while the device is still idle.
        first = model.layers[0] if hasattr(model, "layers") else model.h[0]
        first.register_forward_pre_hook(log.noting("P", lambda *_: None))
        model.register_forward_pre_hook(log.noting("(", lambda *_: None))
        log.events = ""
        with log:
            call(lm)
        return re.sub(r"\(W*", "", log.events)

    return run


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_the_mask_is_filled_before_the_one_wait(logged, family):
    events = logged(lambda lm: lm + "The cat" + DIGITS, family)
    assert re.fullmatch("(PMUW){2,4}", events), events


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_a_batch_sends_all_its_masks_at_once(logged, family):
    events = logged(lambda lm: lm.map(PROMPTS, DIGITS), family)
    assert re.fullmatch("PMMMUW(PM{1,3}UW){1,3}", events), events


def test_a_sampled_batch_is_drawn_on_the_device(logged):
    events = logged(lambda lm: lm.map(PROMPTS, DIGITS), sampling_params={"temperature": 1})
    assert re.fullmatch("PMMMUW(PM{1,3}UW){1,3}", events), events


def test_a_batch_with_a_penalty_fetches_its_logits_at_once(logged):
    events = logged(lambda lm: lm.map(PROMPTS, DIGITS), sampling_params={"presence_penalty": 1})
    assert re.fullmatch("PMMMW(PM{1,3}W){1,3}", events), events


def test_each_forced_token_costs_one_transfer_and_one_wait(logged):
    rows = []
    events = logged(lambda lm: rows.append(lm + "The cat" + FORM))
    steps = rows[0]._state.history.run.result.steps()
    assert any(step.kind == "forced" and step.ahead for step in steps)
    assert events.count("UW") == events.count("W") == events.count("U") == len(steps)
    assert all(len(list(run)) == 1 for _, run in groupby(events.replace("M", "")))


def test_a_copy_to_cuda_is_pinned_and_does_not_block(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: calls.append("pin") or tensor)
    monkeypatch.setattr(torch.Tensor, "to", lambda _, target, **options: calls.append((target.type, options)))
    device.upload(np.zeros(3, np.int32), torch.device("cuda", 0))
    assert calls == ["pin", ("cuda", {"non_blocking": True})]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_p": 0.9}, {"presence_penalty": 1}])
def test_the_device_and_the_host_pick_alike(monkeypatch, sampling):
    def outputs(host):
        monkeypatch.setattr(logits, "_HOST", host)
        lm = constrain.models.from_backend(cold(), sampling_params=sampling)
        grammar = constrain.capture(FORM + constrain.gen(max_tokens=2, temperature=0), "x")
        rows = [lm + PROMPTS[0] + grammar, *lm.map(PROMPTS, grammar)]
        return [(row.compute_token_ids(), pytest.approx(row.log_prob("x"), abs=1e-3)) for row in rows]

    on_device = outputs(None)
    assert outputs("cpu") == [(ids, near.expected) for ids, near in on_device]


def test_a_row_of_nan_fails_alone(monkeypatch):
    monkeypatch.setattr(logits, "_HOST", None)
    backend = tiny_backend()
    backend.model.get_input_embeddings().weight.data[backend.hf_tokenizer.encode("~")] = torch.nan
    with pytest.warns(constrain.ConstrainWarning, match="1 of 2 rows"):
        bad, good = constrain.models.from_backend(backend).map(["~", "The cat"], DIGITS)
    assert isinstance(bad, constrain.NumericsError)
    assert re.fullmatch("The cat[0-9]{4}", str(good))
