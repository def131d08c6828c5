"""Ship, do not ship, or run more cases; and what must never pass for an all-clear."""

import errno
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest

from constrain.audit import Case, audit, read_report
from constrain.audit.compare.decision import judge
from constrain.audit.compare.statistics import difference, rate
from constrain.audit.records import Against, Bar
from constrain.audit.report.verdict import findings, headline, tone
from constrain.backends.mock import MockBackend
from constrain.cli import main
from constrain.errors import ReportError, UsageError
from tests.audit.helpers import PETS

pytestmark = pytest.mark.usefixtures("no_plots")


def pets(count):
    return [Case(id=f"n{n}", prompt=f"{n} Pet:", select=list(PETS), expected="cat") for n in range(count)]


def flipping(name):
    """Precision `pN` answers dog in N of each 100 cases."""

    def script(context):
        if not context.text.endswith(":"):
            return {"<s>": 0.99}
        flips = int(context.text[3:].split()[0]) % 100 < int(name[1:])
        return {" dog" if flips else " cat": 0.8, " emu": 0.1}

    return MockBackend(tokens=list(PETS), script=script, exact=True)


def test_each_candidate_gets_a_decision_and_only_a_given_bar_fails_the_audit(tmp_path, capsys):
    overview = audit(
        pets(200), flipping, "p0,p00,p1,p100", out=tmp_path, verify=0, command="constrain audit x --limit 200"
    )
    _, same, close, broken = (each.decision for each in overview.precisions)
    assert headline(overview) == f"p00: ship. p1: run about {close.more_cases} more cases. p100: do not ship."
    assert (overview.passed, tone(overview)) == (True, "red")
    assert f"--baseline {tmp_path}" in same.next
    assert close.next == f"constrain audit x --limit {200 + close.more_cases}"
    assert broken.next == f"constrain replay {tmp_path} n0 --precision p100"
    assert (tmp_path / "summary.md").read_text().startswith("### p00: ship.")
    assert main(["report", str(tmp_path), "--max-changed", "5%"]) == 1
    assert capsys.readouterr().out.startswith("p00: ship. p1: ship. p100: do not ship.")
    assert not audit(pets(100), flipping, "p0,p1", out=tmp_path, verify=0, max_drop=2).passed
    assert audit(pets(100), flipping, "p0,p1", out=tmp_path, verify=0, max_drop=10).passed


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (
            "constrain audit a.csv --precisions=fp32,nf4 --model mock --prompt '{text} -' --answer pet "
            "--out old --until-decided --verify all --max-drop 1 --ray",
            "constrain repair a.csv --model mock --prompt '{text} -' --answer pet --max-drop 1 "
            "--reference fp32 --precision nf4 --out audit-repaired-nf4 --limit 800",
        ),
        ("constrain audit it's", "constrain replay audit n0 --precision nf4"),
        ("", "constrain.repair.repair(cases, 'mock', 'nf4', out='audit-repaired-nf4', reference='fp32')"),
    ],
)
def test_a_precision_that_must_not_ship_is_sent_to_repair(tmp_path, monkeypatch, command, advice):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "constrain.audit.run.workers.load_runtime",
        lambda _, name: flipping("p0" if name == "fp32" else "p100"),
    )
    overview = audit(pets(10), "mock", "fp32,nf4", out="audit", verify=0, command=command)
    assert overview.precisions[1].decision.next == advice


@pytest.mark.parametrize(
    ("flags", "available"),
    [
        ([], 30),
        (["--prompt", "{prompt}", "--answer", "expected", "--shots", "2"], 28),
        (["--program", "task.py:f"], 30),
    ],
)
def test_a_decision_says_when_the_file_has_too_few_cases(
    tmp_path, monkeypatch, no_child, capsys, flags, available
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    last = "" if "--program" in flags else ",expected"
    rows = "".join(f"{n}:,a|b{last and ',a'}\n" for n in range(30))
    Path("rows.csv").write_text(f"prompt,select{last}\n{rows}")
    Path("task.py").write_text(
        "from constrain import select\nf = lambda lm, row: lm + select(['a', 'b'], name='x')"
    )
    main(["audit", "rows.csv", "--model", "mock", "--precisions", "fp16,nf4", "--limit", "10", *flags])
    decision = read_report("audit").precisions[1].decision
    needed = 10 + decision.more_cases
    assert f"The file has only {available} cases, and deciding takes about {needed}." in decision.reason
    assert decision.next.startswith(
        f"add {needed - available} cases to the file, then constrain audit rows.csv"
    )

    capsys.readouterr()
    main(["report", "audit", "--max-changed", "20%"])
    advice = capsys.readouterr().out.splitlines()[1]
    assert "The file has only" not in advice
    assert advice.endswith("--max-changed 0.2 --limit 20")


def test_until_decided_stops_each_candidate_when_it_can(tmp_path):
    options = {"max_changed": 0.1, "until_decided": True, "verify": 1}
    overview = audit(pets(900), flipping, "p0,p60,p3", out=tmp_path, **options)
    reference, bad, good = (each.figures for each in overview.precisions)
    assert headline(overview) == "p60: do not ship. p3: ship."
    assert bad.cases == 100 <= good.cases == reference.cases == len(read_report(tmp_path).results) < 900
    assert [each.verified.changed.total for each in (reference, bad, good)] == [1, 1, 1]
    assert not (tmp_path / "progress.sqlite").exists()


def _against(gained, lost, total):
    nothing = rate(0, 0)
    return Against(
        changed=rate(gained + lost, total),
        accuracy=difference(gained, lost, total),
        top_agreement=nothing,
        valid_agreement=nothing,
        kl=None,
        kl_valid=None,
        flips_by_margin=[],
    )


@pytest.mark.parametrize("limit", [{"max_changed": 0.08}, {"max_drop": 2.0}])
@pytest.mark.parametrize(("looks", "most"), [([400], 0.045), ([50, 100, 200, 400, 800, 1600, 3200], 0.025)])
def test_a_candidate_that_lies_on_the_bar_is_seldom_decided(limit, looks, most):
    """It gains 3% and loses 5%, so either verdict is an error. Each is allowed 2.5%, give or take chance."""
    bar, chance, verdicts = Bar(**limit, until_decided=len(looks) > 1), np.random.default_rng(0), []
    for _ in range(300 if bar.until_decided else 1500):
        counts = chance.multinomial(np.diff([0, *looks]), [0.03, 0.05, 0.92]).cumsum(0).tolist()
        seen = (judge(_against(gained, lost, gained + lost + same), bar) for gained, lost, same in counts)
        verdicts.append(next((each for each in seen if each != "undecided"), None))
    assert max(verdicts.count("ship"), verdicts.count("do not ship")) <= most * len(verdicts)
    assert judge(_against(30, 30, 3200), bar) == "ship"
    assert judge(_against(30, 400, 3200), bar) == "do not ship"


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [("p0", {"max_changed": 0.1}, "two precisions"), ("p0,p1", {"max_drop": 1}, "expected answer")],
)
def test_a_bar_that_could_not_fail_is_refused(tmp_path, names, options, message):
    with pytest.raises(UsageError, match=message):
        audit([{"prompt": "x", "select": ["a"]}], pytest.fail, names, out=tmp_path, **options)


def test_a_model_of_nans_is_no_reference(tmp_path):
    def model(name):
        size = MockBackend().vocabulary.size
        return MockBackend(script=lambda context: np.full(size, np.nan)) if name == "nan" else flipping(name)

    overview = audit(pets(3), model, "nan,p0,p100", out=tmp_path)
    assert (overview.reference, overview.passed) == ("p0", False)
    assert overview.precisions[2].figures.against.top_agreement.total == 3
    assert overview.precisions[0].decision.verdict == "do not ship"


def test_another_vocabulary_is_named(tmp_path):
    overview = audit(pets(2), lambda name: MockBackend(tokens=[*name, *PETS]), ["a", "b c"], out=tmp_path)
    assert "vocabulary is not a's, so in 2 cases only answers" in findings(overview)[1]


def test_labels_get_flips_a_confusion_table_and_calibration(tmp_path):
    labels = audit(pets(10), flipping, "p0,p3", out=tmp_path, verify=0).precisions[1].figures.labels
    assert labels.confusion == labels.moves == {"cat": {"cat": 7, "dog": 3}}
    assert labels.calibration_error == pytest.approx(0.8 / 0.9 - 0.7, abs=0.005)


def test_json_is_compared_by_value_and_by_field(tmp_path):
    answers = {"a": '{"n": 20, "s": "x"}', "b": '{"n": 20.0, "s": "x"}', "c": '{"n": 21, "s": "x"}'}
    case = Case(prompt="Go:", schema={"type": "object"}, expected='{"n": 20, "s": "y"}')
    overview = audit([case], lambda name: MockBackend(f"<s>Go:{answers[name]}"), "a,b,c", out=tmp_path)
    _, same, other = (each.figures for each in overview.precisions)
    assert (same.against.changed.count, other.against.changed.count) == (0, 1)
    assert [(each.right.count, each.changed.count) for each in same.fields.values()] == [(1, 0), (0, 0)]
    assert [(each.right.count, each.changed.count) for each in other.fields.values()] == [(0, 1), (0, 0)]


def test_a_new_prompt_is_paired_with_the_baseline_by_id(tmp_path):
    audit(pets(2), flipping, "p1", out=tmp_path)
    reworded = [case.model_copy(update={"prompt": f"{1 - n} Animal:"}) for n, case in enumerate(pets(2))]
    baseline = audit(reworded, flipping, "p1", out=tmp_path / "new", baseline=tmp_path).baseline
    assert [(change.kind, change.case) for change in baseline.changes] == [
        ("regression", "n1"),
        ("improvement", "n0"),
    ]
    assert "paired by id" in baseline.notes[-1]


def test_a_second_audit_in_one_folder_is_refused(tmp_path):
    def model(name):
        with pytest.raises(ReportError, match="another audit is running"):
            audit(pets(1), pytest.fail, "q", out=tmp_path)
        return flipping(name)

    assert audit(pets(2), model, "p0", out=tmp_path).passed


def test_a_full_disk_is_named_and_the_audit_resumes(tmp_path, monkeypatch, capsys):
    connect = sqlite3.connect

    def small(path):
        database = connect(path)
        database.execute("pragma max_page_count = 30")
        return database

    def full(self, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("constrain.audit.run.store._COMMIT_SECONDS", -1)
    for target, replacement in (("sqlite3.connect", small), ("pathlib.Path.replace", full)):
        with monkeypatch.context() as patched:
            patched.setattr(target, replacement)
            with pytest.raises(ReportError, match=r"(disk is full|No space left).*the same command"):
                audit(pets(40), flipping, "p0,p1", out=tmp_path, verify=0)
    assert audit(pets(40), flipping, "p0,p1", out=tmp_path, verify=0, progress=True).passed
    assert "p1: resuming after 40 of 40" in capsys.readouterr().err
    assert not list(Path(tmp_path).glob("*.partial"))
