"""The audit on transformers models, and the regression suite for int8's near-ties."""

import pytest

from constrain import models, select
from constrain.audit import audit, read_report, suite
from constrain.backends.transformers import TransformersBackend
from constrain.errors import UsageError
from constrain.integrations.pytest import assert_no_regression
from constrain.runtime.runner import Runtime
from tests.audit.helpers import found, run
from tests.conftest import SMOLLM
from tests.tiny_models import tiny_backend, tiny_folder


@pytest.mark.gpu
def test_every_kind_of_precision_is_audited_with_no_fault(tmp_path):
    names = "fp32,fp16,int8,int8:threshold=0,nf4,fp4,int8+exact"
    cases = [*suite("recall", 1, entries=3), *suite("extraction", 1)]
    overview = audit(cases, tiny_folder(), names, out=tmp_path, max_tokens=40, verify="all")
    assert overview.passed, overview
    figures = {each.name: each.figures for each in overview.precisions}
    assert [each.model.precision for each in overview.precisions] == [
        "fp32",
        "fp16",
        "int8",
        "int8",
        "nf4",
        "fp4",
        "int8",
    ]
    assert (
        0 < figures["fp16"].against.kl.mean < figures["int8"].against.kl.mean < figures["nf4"].against.kl.mean
    )
    assert figures["int8:threshold=0"].against.kl.mean != figures["int8"].against.kl.mean
    assert figures["int8+exact"].noise.shift.max == 0 < figures["int8"].noise.shift.max


@pytest.mark.gpu
def test_stale_keys_in_a_real_cache_are_caught():
    backend = tiny_backend(exact=True)
    first, second = suite("recall", 2, entries=3)
    assert ("numerics", "fault") not in found(run(backend, first))
    # The cache now takes the second prompt for the first, and goes on from that one's keys.
    earlier, logits = backend.tokenizer.encode(first.prompt, special=False, at_start=True), backend.logits
    backend.logits = lambda feed: logits(type(feed)([*earlier[:20], *feed.ids[20:]]))
    assert ("numerics", "fault") in found(run(backend, second))


def test_a_shared_cache_reads_each_prompt_once_and_changes_no_figure(tmp_path, monkeypatch):
    cases, evaluate, tokens = suite("extraction", 3), Runtime.evaluate, []

    def counted(*arguments):
        evaluation = evaluate(*arguments)
        tokens.append(evaluation.tokens)
        return evaluation

    def audited(shared):
        tokens.clear()
        audit(cases, tiny_folder(), "fp32,nf4", out=tmp_path, max_tokens=40, verify=0, shared_cache=shared)
        runs = [run for each in read_report(tmp_path).results for run in each.runs.values()]
        return sum(tokens), runs

    monkeypatch.setattr(Runtime, "evaluate", counted)
    (twice, own), (once, shared) = audited(False), audited(True)
    assert twice - once > own[0].prompt_tokens
    compared = {"answer", "free_text", "steps", "on_reference", "flags"}
    assert [run.model_dump(include=compared) for run in shared] == [
        run.model_dump(include=compared) for run in own
    ]
    with pytest.raises(UsageError, match="shared_cache is for the runtime"):
        audit(cases, "mock", out=tmp_path, verify="all", shared_cache=True)


def generated_and_selected(backend, case):
    """The line that plain `generate` writes, which shares no cache with ours, and the option chosen."""
    inputs = backend.hf_tokenizer(case.prompt, return_tensors="pt").to(backend.model.device)
    ids = backend.model.generate(**inputs, do_sample=False, max_new_tokens=4)[0, inputs.input_ids.shape[1] :]
    lm = models.from_backend(backend, heal=False, passes="whole")
    chosen = (lm + case.prompt + select(case.select, name="code"))["code"]
    return "".join(backend.hf_tokenizer.decode(ids).partition("\n")[:2]), chosen


@pytest.mark.model
@pytest.mark.parametrize("precision", ["fp16", "nf4"])
def test_select_equals_plain_generate(precision):
    backend = TransformersBackend(SMOLLM, precision=precision)
    results = [(case, *generated_and_selected(backend, case)) for case in suite("recall", 2, entries=3)]
    same = [free == chosen for case, free, chosen in results if free in case.select]
    assert same
    assert all(same)


NEAR_TIES = ["recall-018", "recall-025"]
"""Recall cases that flipped on one processor. On another the search goes on through the suite."""


@pytest.mark.model
def test_where_int8_flips_with_the_chunking_select_is_faithful_and_exact_mode_does_not_flip(
    tmp_path, monkeypatch
):
    stock = TransformersBackend(SMOLLM, precision="int8")
    cases = sorted(suite("recall", 100, entries=3), key=lambda case: case.id not in NEAR_TIES)

    def is_near_tie(case):
        result = run(stock, case)
        return result.free_answer is not None and any(
            step.noise and step.noise.flipped for step in result.steps
        )

    case = next(filter(is_near_tie, cases), None)
    assert case, "stock int8 no longer depends on the chunking here"
    stock.clear_cache()
    free, chosen = generated_and_selected(stock, case)
    assert free == chosen

    exact = TransformersBackend(stock.model, stock.hf_tokenizer, exact=True)
    monkeypatch.setenv("CONSTRAIN_UPDATE_BASELINE", "1")
    overview = assert_no_regression(
        [case], lambda name: exact, "int8", baseline=tmp_path / "exact.json", verify="all"
    )
    noise = overview.precisions[0].figures.noise
    assert (noise.flips.count, noise.shift.max) == (0, 0)
    # With no noise to excuse it, any change of the answer would fail.
    monkeypatch.delenv("CONSTRAIN_UPDATE_BASELINE")
    overview = assert_no_regression(
        [case], lambda name: exact, "int8", baseline=tmp_path / "exact.json", probes=0
    )
    assert (overview.baseline.compared, overview.baseline.changes) == (1, [])
