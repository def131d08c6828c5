"""The split, the rule for keeping a step, and the fitted margin."""

import math
import random
from pathlib import Path

import pytest

from constrain.audit import Case
from constrain.audit.cases.files import gather_rows
from constrain.audit.compare.statistics import rate
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings
from constrain.audit.run.examination import examination
from constrain.backends.mock import MockBackend
from constrain.errors import CaseError
from constrain.repair import RepairReport, summary
from constrain.repair.evaluation import helps
from constrain.repair.margin import check_threshold, fit_threshold
from constrain.repair.records import Validation
from constrain.repair.splitting import split_cases
from constrain.repair.targets import examples_of
from constrain.verify.batching import run_check


def cases(count):
    return [Case(id=str(index), prompt=f"{index % 60}?", select=["a", "b"]) for index in range(count)]


def test_no_question_stands_in_two_parts():
    parts = split_cases(cases(100), (3, 1, 2), 0)
    assert [*map(len, parts)] == [30, 10, 20]
    assert len({case.prompt for part in parts for case in part}) == 60
    rows = gather_rows({"id": f"row-{index}", "text": index % 40} for index in range(80))
    assert sum(map(len, split_cases(rows, (2, 1, 1), 0))) == 40


def test_the_split_depends_on_the_seed_and_not_on_the_order():
    parts = split_cases(cases(60), (2, 1, 1), 0)
    assert parts == split_cases(cases(60)[::-1], (2, 1, 1), 0) != split_cases(cases(60), (2, 1, 1), 1)


def test_too_few_cases():
    with pytest.raises(CaseError, match="30 are distinct, and this split needs 40"):
        split_cases(cases(30), (2, 1, 1), 0)


@pytest.mark.parametrize(
    ("changed", "kl", "kept"),
    [(4, 0.9, True), (6, 0.1, False), (5, 0.4, True), (5, 0.5, False), (5, None, False)],
)
def test_what_counts_as_helping(changed, kl, kept):
    before = Validation(name="nf4", changed=rate(5, 100), kl=0.5)
    assert helps(Validation(name="rounded", changed=rate(changed, 100), kl=kl), before) == kept


def test_the_margin_holds_its_rate_on_new_calls_and_defers_no_more_than_it_must():
    chance = random.Random(0)

    def calls(count):
        margins = [chance.expovariate(0.5) for _ in range(count)]
        return [(margin, chance.random() < math.exp(-2 * margin) / 2) for margin in margins]

    checked = [check_threshold(calls(200), fit_threshold(calls(99), 0.03)) for _ in range(400)]
    assert 0.025 < sum(each.changed.count for each in checked) / 80_000 < 0.033
    assert sum(each.deferred.count for each in checked) / 80_000 < 0.35


def test_the_margin_at_its_edges():
    assert fit_threshold([(1.0, False)] * 48, 0.02) is None
    assert fit_threshold([(1.0, False)] * 49, 0.02) == 0
    assert fit_threshold([(0.25, True), *[(1.0, False)] * 48], 0.02) == 0.251
    assert fit_threshold([(math.inf, True), *[(1.0, False)] * 48], 0.02) is None
    # A call that ends in an error goes to the reference whatever the threshold is.
    assert fit_threshold([(-math.inf, True), *[(1.0, False)] * 48], 0.02) == 0


def test_a_report_of_version_1_opens():
    report = RepairReport.model_validate_json((Path(__file__).parent / "repair-1.json").read_bytes())
    assert [each.name for each in report.test] == ["nf4", "rounded"]
    assert "The repaired model is out." in summary.sentences(report, Path("out"))[0]


@pytest.mark.parametrize(("count", "cause"), [(48, "takes 49 validation cases"), (49, "had none to measure")])
def test_a_missing_margin_is_put_down_to_its_cause(count, cause):
    report = RepairReport.model_validate_json((Path(__file__).parent / "repair-1.json").read_bytes())
    report.margin, report.margin_rate, report.validation[0].changed = None, 0.02, rate(1, count)
    assert cause in summary.sentences(report, Path("out"))[-1]


def test_forced_text_is_no_choice_to_learn_from():
    case = Case(id="0", prompt="Pet:", regex=" the answer is the (cat|dog)")
    backend, trace = MockBackend(), ReferenceTrace()
    run_check(examination(backend, case, AuditSettings(model="mock"), None, trace), backend)
    forced = [len(ids) - 1 for ids, step in trace.walk() if step.forced and len(step.valid.tokens) > 4]
    learnt = [target.position for example in examples_of(trace) for target in example.targets]
    assert forced
    assert learnt
    assert not {*forced} & {*learnt}
