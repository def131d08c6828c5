"""Audits whose cases run in batches, with a few verified on the stock model."""

import json
import sqlite3

import pytest

from constrain.audit import Case, audit, read_report, suite
from constrain.audit.report.verdict import findings
from constrain.audit.run import precisions, workers
from constrain.audit.run.replay import replay
from constrain.backends.mock import MockBackend
from constrain.cli import main
from constrain.errors import ExactnessError
from tests.audit.helpers import PETS, found, rounded

pytestmark = pytest.mark.usefixtures("no_plots")

LEADS = [0.3, 0.001, 0.2, 0.25, 0.002, 0.35, 0.15, 0.1]
CASES = [Case(prompt=f"{index} Pet:", select=list(PETS)) for index in range(len(LEADS))]


def engines(monkeypatch, stock=lambda cat, dog: (cat, dog), has_runtime=True):
    """The model by name has `LEADS` on the runtime, and what `stock` makes of them otherwise."""

    def load(settings, name):
        if settings.exact and not has_runtime:
            raise ExactnessError("no kernels for this family")

        def script(context):
            if not context.text.endswith(":"):
                return {"<s>": 0.99}
            pair = 0.3 + LEADS[int(context.text[3])], 0.3
            return dict(zip(PETS, pair if settings.exact else stock(*pair), strict=False))

        return MockBackend(tokens=list(PETS), script=script, exact=settings.exact)

    for module in (precisions, workers):
        monkeypatch.setattr(module, "load", load)


def test_batches_find_what_single_runs_find(tmp_path):
    cases = [each for name in ("intents", "extraction", "recall") for each in suite(name, 4)]
    for verify in (0, "all"):
        audit(cases, "mock", "fp32,nf4", out=tmp_path / str(verify), verify=verify, exact=True, max_tokens=30)
    batched, alone = (read_report(tmp_path / name) for name in ("0", "all"))
    assert (batched.precisions[0].model.batched, alone.precisions[0].model.batched) == (True, False)
    for ours, theirs in zip(batched.results, alone.results, strict=True):
        for name, run in theirs.runs.items():
            for step in run.steps:
                step.noise = None
            for field in ("answer", "free_text", "steps", "on_reference", "flags"):
                assert getattr(ours.runs[name], field) == getattr(run, field)


def test_the_closest_calls_are_verified_and_show_stocks_noise(tmp_path, monkeypatch):
    engines(monkeypatch, lambda cat, dog: (cat - 0.0015, dog))
    overview = audit(CASES, "any", "int8", out=tmp_path, verify=3)
    runs = [result.runs["int8"] for result in read_report(tmp_path).results]
    assert (sum(run.stock is not None for run in runs), runs[4].stock.answer) == (3, " cat")
    assert (runs[1].answer, runs[1].stock.answer, found(runs[1])) == (
        " cat",
        " dog",
        [("numerics", "warning")],
    )
    verified = overview.precisions[0].figures.verified
    assert (overview.passed, verified.changed.count, verified.within_noise.count) == (True, 1, 2)
    assert "another in 1 of 3 verified cases, and 2 of all 8" in findings(overview)[0]
    assert replay(read_report(tmp_path)).reproduced


def test_kernels_that_are_always_wrong_are_a_fault(tmp_path, monkeypatch):
    engines(monkeypatch, lambda cat, dog: (cat / 100, dog))
    assert audit(CASES, "any", "nf4", out=tmp_path, verify=0).passed
    overview = audit(CASES, "any", "nf4", out=tmp_path)
    assert (overview.passed, "Fault: numerics in 4 cases" in findings(overview)[0]) == (False, True)


def test_a_model_that_the_runtime_lacks_is_audited_on_stock(tmp_path, monkeypatch):
    engines(monkeypatch, has_runtime=False)
    overview = audit(CASES, "any", "nf4", out=tmp_path)
    assert (overview.passed, overview.precisions[0].figures.noise.shift.count) == (True, len(CASES))
    assert "The runtime cannot run this model" in findings(overview)[-1]


def test_a_baseline_of_the_first_release_implies_stock(tmp_path, monkeypatch):
    engines(monkeypatch)
    audit(CASES, "any", "nf4", out=tmp_path, verify="all")
    data = json.loads((tmp_path / "report.json").read_text())
    del data["settings"]["verify"]
    (tmp_path / "report.json").write_text(json.dumps(data))
    overview = audit(CASES, "any", "nf4", out=tmp_path / "new", baseline=tmp_path)
    assert (overview.settings.verify, overview.precisions[0].model.batched) == ("all", False)


def test_an_observed_output_is_explained_on_stock(tmp_path, monkeypatch):
    engines(monkeypatch)
    overview = audit([CASES[0].model_copy(update={"observed": "dog"})], "any", "nf4", out=tmp_path, verify=0)
    assert overview.precisions[0].figures.observed.differing == 1


def test_an_unfinished_audit_is_rendered_and_then_resumed(tmp_path, capsys):
    cases, stops = suite("classification", 6), [True]

    def model(precision):
        if precision == "d" and stops:
            stops.pop()
            raise KeyboardInterrupt
        return rounded(precision)

    with pytest.raises(KeyboardInterrupt):
        audit(cases, model, "a,b,d", out=tmp_path)
    with sqlite3.connect(tmp_path / "progress.sqlite") as running:
        running.execute("insert into models values ('a write that is under way', '')")
        assert main(["report", str(tmp_path)]) == 1
        running.rollback()
    running.close()
    shown = capsys.readouterr().out
    assert "b changes" in shown
    assert "d did not finish: 0 of 6 cases have run so far" in shown
    assert (tmp_path / "report.html").exists()
    assert audit(cases, model, "a,b,d", out=tmp_path).passed
    assert main(["report", str(tmp_path)]) == 0


def test_a_log_shows_the_time_that_is_left(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("constrain.audit.run.progress._LOG_SECONDS", -1)
    audit(CASES, "mock", "fp32", out=tmp_path, progress=True)
    assert "fp32: 1/8, about 0:" in capsys.readouterr().err
