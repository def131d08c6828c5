"""Whole audits: figures, the stored format, resuming, failing precisions, baselines and the pytest helper."""

import json
import multiprocessing
import os
import shutil
import signal
import tracemalloc
from pathlib import Path

import pytest

from constrain.audit import Case, audit, read_report, suite
from constrain.audit.records import Environment
from constrain.audit.report.verdict import findings, headline
from constrain.audit.run import store
from constrain.audit.run.replay import replay
from constrain.backends.mock import MockBackend
from constrain.cli import main
from constrain.errors import ConstrainWarning, ModelError, ReportError, UsageError
from constrain.integrations.pytest import assert_no_regression
from tests.audit.helpers import PET, PETS, findings_of, rounded, scripted
from tests.verify.test_causes import plant_mask

CASES = suite("classification", 12)


pytestmark = pytest.mark.usefixtures("no_plots")


def leaning(cat, dog, **options):
    return lambda precision: scripted({"Pet:": {" cat": cat, " dog": dog}}, PETS, **options)


def test_figures_add_up_the_cases(tmp_path):
    overview = audit(suite("classification", 40), rounded, "a,a2,d", out=tmp_path)
    report = read_report(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "report.json", "summary.md"]
    assert overview.passed
    assert {"python", "numpy"} <= report.environment.libraries.keys()
    reference, same, coarse = (each.figures for each in report.precisions)
    pairs = [(result.runs["a"], result.runs["d"]) for result in report.results]
    assert reference.accuracy.count == sum(
        a.answer == r.case.expected for (a, _), r in zip(pairs, report.results, strict=True)
    )
    assert coarse.against.changed.count == sum(a.answer != d.answer for a, d in pairs) > 0
    assert coarse.against.accuracy.lost == sum(a.right and not d.right for a, d in pairs)
    assert coarse.against.accuracy.gained == sum(d.right and not a.right for a, d in pairs)
    assert coarse.causes["precision"] >= coarse.against.changed.count - coarse.causes["numerics"]
    assert (same.against.changed.count, same.against.kl.max, same.noise.shift.max) == (0, 0, 0)
    assert 0 < coarse.noise.kl.mean < coarse.against.kl.mean
    assert "too few cases to tell" in findings(overview)[2]


def test_the_verdict_tells_worse_from_the_same(tmp_path):
    cases = [Case(prompt=f"{n} Pet:", select=list(PETS), expected="cat") for n in range(80)]
    models = {"a": leaning(0.6, 0.3), "b": leaning(0.5, 0.4), "c": leaning(0.3, 0.6)}
    _, same, worse = findings(audit(cases, lambda name: models[name](name), "a,b,c", out=tmp_path, probes=0))
    assert "accuracy is the same" in same
    assert "80 to wrong, 0 to right. It is less accurate" in worse


def test_a_version_1_report_stays_readable(tmp_path):
    path = Path(__file__).parent / "report-1.json"
    report = read_report(path)
    assert [each.name for each in report.precisions] == ["a", "d", "broken"]
    assert report.results[0].runs["d"].on_reference[0].kl > 0
    assert main(["report", str(path), "--out", str(tmp_path)]) == 1
    assert "broken did not finish" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade constrain"),
        ({"format": "x"}, "not a report"),
        ({"results": [{}]}, "damaged"),
        ({"results": []}, "but it holds 0 runs"),
    ],
)
def test_other_reports_are_refused(tmp_path, change, message):
    data = json.loads((Path(__file__).parent / "report-1.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(data | change))
    with pytest.raises(ReportError, match=message):
        read_report(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"answer":" dog"', b'"answer":"\\ud800"', r"result \d+: damaged: runs.a.answer"),
        (b'"answer":" dog"', b'"answer":"\x81"', "not JSON"),
        (b'"answer":" dog"', b'"answer" " dog"', r"column \d+: not JSON"),
        (b'"log_prob":-', b'"log_prob":800', "damaged: .*log_prob"),
        (b'"runs":{"a"', b'"runs":{"z"', "unlisted precision"),
        (b'"total": ', b'"total": ' + b"9" * 400, "damaged: precisions.0.figures"),
    ],
)
def test_damage_to_a_report_is_named_with_its_place(tmp_path, old, new, message):
    data = (Path(__file__).parent / "report-1.json").read_bytes()
    (tmp_path / "report.json").write_bytes(data.replace(old, new, 1))
    with pytest.raises(ReportError, match=message):
        read_report(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_another_tool_saved_again_reads_the_same(tmp_path, encoding):
    path = Path(__file__).parent / "report-1.json"
    text = json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=True)
    (tmp_path / "report.json").write_text(text, encoding, newline="\r\n")
    assert read_report(tmp_path) == read_report(path)


def _dying(precision):
    """Kills its own process part of the way through precision `d`, while the variable is set."""
    backend, streams = rounded(precision), []
    stream = backend.stream

    def counted():
        streams.append(None)
        if precision == "d" and len(streams) > 12 and os.environ.get("AUDIT_TEST_DIES"):
            os.kill(os.getpid(), signal.SIGKILL)
        return stream()

    backend.stream = counted
    return backend


def _audit_until_killed(folder):
    store._COMMIT_SECONDS = 0
    audit(CASES, _dying, "a,d", out=folder)


def test_a_killed_audit_resumes_and_finds_the_same(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AUDIT_TEST_DIES", "1")
    child = multiprocessing.get_context("spawn").Process(
        target=_audit_until_killed, args=[tmp_path / "killed"]
    )
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    monkeypatch.delenv("AUDIT_TEST_DIES")
    # Another command in the same folder neither uses nor harms what was saved.
    audit(CASES[:2], _dying, "a,d", out=tmp_path / "killed", probes=0)
    audit(CASES, _dying, "a,d", out=tmp_path / "killed", progress=True)
    log = capsys.readouterr().err
    assert "a: resuming after 12 of 12" in log
    assert "d: resuming after 6 of 12" in log
    audit(CASES, _dying, "a,d", out=tmp_path / "whole")
    assert findings_of(tmp_path / "killed") == findings_of(tmp_path / "whole")
    assert not (tmp_path / "killed" / "progress.sqlite").exists()


def test_a_precision_whose_process_is_killed_is_reported_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIT_TEST_DIES", "1")
    overview = audit(CASES, _dying, "d,a", out=tmp_path, isolate=True)
    assert "lack of memory" in overview.precisions[0].error
    assert [each.figures.cases for each in overview.precisions] == [6, 12]
    assert (overview.reference, overview.passed) == ("a", False)


@pytest.mark.parametrize(
    "error", [ModelError("no kernels"), MemoryError(), RuntimeError("CUDA out of memory.\nTried")]
)
def test_a_precision_that_fails_to_load_is_reported_and_retried(tmp_path, error):
    loads, broken = [], {"b"}

    def model(precision):
        loads.append(precision)
        if precision in broken:
            raise error
        return rounded(precision)

    overview = audit(CASES[:3], model, "a,b,c", out=tmp_path)
    assert [each.error is None for each in overview.precisions] == [True, False, True]
    assert headline(overview).startswith("Incomplete")
    with pytest.raises(ModelError):
        audit(CASES[:3], model, "b", out=tmp_path / "none")
    broken.clear()
    assert audit(CASES[:3], model, "a,b,c", out=tmp_path).passed
    assert loads == ["a", "b", "c", "b", "a", "b", "c"]


def test_a_case_that_fails_is_named_and_the_others_go_on(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Pet?"}], "select": ["a", "b"]}
    overview = audit([chat, PET], leaning(0.6, 0.3, chat_template=None), "p", out=tmp_path)
    assert (overview.passed, overview.precisions[0].figures.accuracy.count) == (False, 1)
    assert "1 case at p ended in an error" in findings(overview)[0]
    assert "template" in findings(overview)[0]


def test_memory_holds_no_distribution_of_an_earlier_case(tmp_path):
    wide, held = MockBackend(tokens=[f"w{n}" for n in range(20_000)]), []
    stream = wide.stream
    wide.stream = lambda: held.append(tracemalloc.get_traced_memory()[0]) or stream()
    cases = [Case(prompt=f"{n}:", select=["a", "b"]) for n in range(12)]

    def model(precision):
        if precision != "a":
            raise KeyboardInterrupt
        return wide

    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            audit(cases, model, "a,b", out=tmp_path, probes=0)
    finally:
        tracemalloc.stop()
    assert len(held) == 12
    assert held[-1] - held[4] < 3 * 20_000 * 4


@pytest.mark.parametrize(
    ("before", "after", "expected", "kind"),
    [
        (leaning(0.6, 0.3), leaning(0.5, 0.4), " cat", None),
        (leaning(0.6, 0.3), leaning(0.3, 0.6), " cat", "regression"),
        (leaning(0.6, 0.3), leaning(0.3, 0.6), None, "regression"),
        (leaning(0.6, 0.3), leaning(0.3, 0.6), " dog", "improvement"),
        (leaning(0.6, 0.3), leaning(0.3, 0.6), " emu", "changed"),
        (leaning(0.451, 0.449), leaning(0.449, 0.451), " cat", "regression"),
        (leaning(0.6, 0.3, cut_noise=0.02), leaning(0.3, 0.6, cut_noise=0.02), " cat", "regression"),
    ],
)
def test_changes_from_a_baseline(tmp_path, before, after, expected, kind):
    case = PET.model_copy(update={"expected": expected})
    audit([case], before, "p", out=tmp_path)
    overview = audit(
        [case.model_copy(update={"id": "renamed"})], after, "p", out=tmp_path / "new", baseline=tmp_path
    )
    assert [change.kind for change in overview.baseline.changes] == [kind] * bool(kind)
    assert overview.passed == (kind != "regression")


def _noisy(lead):
    def script(context):
        is_whole = len(context.feed.cuts) == 1
        return {" cat": 0.45 + lead, " dog": 0.45} if is_whole else {" cat": 0.5, " dog": 0.4}

    return lambda precision: MockBackend(tokens=list(PETS), script=script)


def test_a_flip_within_the_noise_floor_is_no_regression(tmp_path):
    audit([PET], _noisy(0.01), "p", out=tmp_path)
    overview = audit([PET], _noisy(-0.01), "p", out=tmp_path / "new", baseline=tmp_path)
    assert [change.kind for change in overview.baseline.changes] == ["noise"]
    assert overview.passed


def test_a_baseline_that_shares_nothing_is_refused_before_any_model_loads(tmp_path):
    audit([PET], leaning(0.6, 0.3), "p", out=tmp_path)
    with pytest.raises(ReportError, match="none of these cases"):
        audit(CASES, pytest.fail, "p", out=tmp_path / "new", baseline=tmp_path)
    with pytest.raises(ReportError, match="none of these precisions"):
        audit([PET], pytest.fail, "q", out=tmp_path / "new", baseline=tmp_path)


def test_the_pytest_helper(tmp_path, monkeypatch):
    def check(model):
        return assert_no_regression(
            [PET], model, "p", baseline=tmp_path / "kept" / "pets.json", out=tmp_path / "out"
        )

    with pytest.raises(AssertionError, match="no baseline"):
        check(leaning(0.6, 0.3))
    monkeypatch.setenv("CONSTRAIN_UPDATE_BASELINE", "1")
    check(leaning(0.6, 0.3))
    monkeypatch.delenv("CONSTRAIN_UPDATE_BASELINE")
    assert check(leaning(0.5, 0.4)).baseline.compared == 1
    with pytest.raises(
        AssertionError, match=r'(?s)pet at p: " cat" became " dog"[^\n]*\n +- cat\n +[+] dog.*BASELINE=1'
    ):
        check(leaning(0.3, 0.6))
    plant_mask(monkeypatch, 2)
    with pytest.raises(AssertionError, match="a new mask fault"):
        check(leaning(0.6, 0.3))


def test_replay_takes_the_gravest_flag_and_says_whether_it_came_back(tmp_path, monkeypatch):
    audit(CASES, rounded, "a,f", out=tmp_path, probes=0)
    again = replay(read_report(tmp_path), model=rounded)
    assert (again.precision, again.reproduced) == ("f", True)
    assert "precision" in again.run.causes
    assert not replay(read_report(tmp_path), model=lambda name: rounded("a")).reproduced
    with pytest.raises(ReportError, match="no case 'x'"):
        replay(read_report(tmp_path), "x")
    with pytest.raises(ReportError, match="the function rounded made"):
        replay(read_report(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": -1}, "probes"),
        ({"probe": 1}, "no argument 'probe'"),
        ({"workers": 2}, "only with ray"),
        ({"exact": True}, "by name"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        audit(CASES, rounded, "a", out=tmp_path, **options)


def test_a_third_token_does_not_pass_a_regression_off_as_noise(tmp_path):
    def model(top, last):
        row = {top: 0.51, " emu": 0.48, last: 1e-6}
        return lambda precision: scripted({"Pet:": row}, PETS, cut_noise=0.02)

    audit([PET], model(" cat", " dog"), "p", out=tmp_path, probes=4)
    assert not audit([PET], model(" dog", " cat"), "p", out=tmp_path / "new", baseline=tmp_path).passed


def test_a_baseline_is_never_overwritten_and_unchecked_runs_are_named(tmp_path):
    audit(CASES[:2], rounded, "a", out=tmp_path)
    with pytest.raises(UsageError, match="overwrite the baseline"):
        audit(CASES[:2], rounded, "a", out=tmp_path, baseline=tmp_path / "report.json")
    with pytest.warns(ConstrainWarning, match="not checked: 1 run"):
        audit(CASES[:1], rounded, "a", out=tmp_path / "new", baseline=tmp_path)


@pytest.mark.filterwarnings("ignore:only in the baseline")
@pytest.mark.parametrize(
    ("cases", "precisions", "passed"),
    [
        (CASES[3:7], "a,b", False),
        (CASES[:4], "a,c", False),
        (CASES[1:5], "a,b", True),
        (CASES[:1], "a", True),
        (CASES, "a,b,c", True),
    ],
)
def test_a_baseline_that_mostly_does_not_fit_does_not_pass(tmp_path, cases, precisions, passed):
    audit(CASES[:4], rounded, "a,b", out=tmp_path, probes=0)
    overview = audit(cases, rounded, precisions, out=tmp_path / "new", baseline=tmp_path, probes=0)
    assert (overview.passed, "too few runs" in headline(overview)) == (passed, not passed)
    assert main(["report", str(tmp_path / "new"), "--baseline", str(tmp_path)]) == (not passed)


def test_a_baseline_of_errors_vouches_for_nothing(tmp_path):
    audit([PET], leaning(0.6, 0.3, context_size=2), "p", out=tmp_path)
    assert not audit([PET], leaning(0.6, 0.3), "p", out=tmp_path / "new", baseline=tmp_path).passed


def test_close_calls_that_all_go_wrong_are_a_regression(tmp_path):
    cases = [Case(prompt=f"{n} Pet:", select=list(PETS), expected="cat") for n in range(6)]
    audit(cases, _noisy(0.01), "p", out=tmp_path)
    overview = audit(cases, _noisy(-0.01), "p", out=tmp_path / "new", baseline=tmp_path)
    assert [change.kind for change in overview.baseline.changes] == ["regression"] + ["noise"] * 6


def test_with_no_labels_the_verdict_still_says_when_cases_are_too_few(tmp_path):
    overview = audit([{"prompt": "Pet:", "select": list(PETS)}], leaning(0.6, 0.3), "a,b", out=tmp_path)
    assert "too few cases" in findings(overview)[1]


def test_the_verdict_explains_observed_outputs(tmp_path):
    cases = [{"prompt": "Pet:", "select": list(PETS), "observed": seen} for seen in ("cat", "dog", "fox")]
    [finding] = findings(audit(cases, leaning(0.6, 0.3), "p", out=tmp_path))
    assert "differs in 2 of 3 cases (1 mask, 1 unexplained). case-002: At step 0" in finding


def test_an_audit_that_the_first_release_began_is_resumed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "constrain.audit.run.runner.environment", lambda: Environment(libraries={}, hardware={})
    )
    shutil.copyfile(Path(__file__).parent / "progress-1.sqlite", tmp_path / "progress.sqlite")
    overview = audit(CASES[:3], rounded, "a,d", out=tmp_path, progress=True)
    assert "a: resuming after 3 of 3" in capsys.readouterr().err
    # Its runs were saved with one time for the constrained and the free run.
    assert [bool(each.figures.constrained_seconds) for each in overview.precisions] == [False, True]
    whole = audit(CASES[:3], rounded, "a,d", out=tmp_path / "whole")
    assert overview.precisions[1].figures.against == whole.precisions[1].figures.against


def test_the_model_may_be_a_path(tmp_path):
    assert audit([PET], Path("mock"), "fp16", out=tmp_path).settings.model == "mock"


def test_resuming_does_not_mix_two_models(tmp_path):
    weights = ["old"]

    def model(precision):
        if precision == "b" and weights == ["old"]:
            raise ModelError("out of memory")
        return MockBackend(weights)

    audit([PET], model, "a,b", out=tmp_path)
    weights[0] = "new"
    with pytest.raises(ReportError, match="weights changed"):
        audit([PET], model, "a,b", out=tmp_path)
