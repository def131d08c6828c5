"""A repair in the terminal."""

import math
from pathlib import Path

from rich.table import Table

from constrain._tables import new_table
from constrain.audit.compare.statistics import SIGNIFICANT, interval
from constrain.audit.records import Rate
from constrain.repair.records import ADAPTED, RepairReport
from constrain.verify.wording import counted, nats, percent


def share(rate: Rate) -> str:
    return f"{rate.count:,} of {rate.total:,} ({interval(rate)})" if rate.total else ""


def tables(report: RepairReport) -> list[Table]:
    validation = [
        [each.name, share(each.changed), "" if each.kl is None else nats(each.kl), kept if index else ""]
        for index, each in enumerate(report.validation)
        for kept in ["kept" if each.kept else "did not help"]
    ]
    test = [
        [each.name, share(each.changed), share(each.accuracy), nats(each.unrelated_kl), each.verdict]
        for each in report.test
    ]
    return [
        new_table(["Validation", "Answers changed", "KL over valid tokens", ""], validation),
        new_table(["Test", "Answers changed", "Right", "KL on unrelated text", "Audit"], test),
    ]


def sentences(report: RepairReport, out: Path) -> list[str]:
    lines = [*_outcome(report, out), _margin(report)]
    if report.split.repeated:
        lines.append(f"Left out: {counted(report.split.repeated, 'case')} that repeated another.")
    return lines


def _outcome(report: RepairReport, out: Path) -> list[str]:
    plain, best = report.test[0], report.test[-1]
    if not report.helped:
        return [
            f"Nothing helped on the validation cases, so {out} was not written. The figures here are those "
            f"of plain {plain.name}; `constrain audit` gives its report."
        ]
    path, change = out / "adapter" if best.name == ADAPTED else out, best.against_plain
    lines = [
        f"The repaired model is {path}. On {counted(best.changed.total, 'unseen case')} it changes "
        f"{best.changed.count:,} of {report.reference}'s answers, and plain {plain.name} changes "
        f"{plain.changed.count:,}."
    ]
    if change.p_value >= SIGNIFICANT:
        lines.append(f"These are too few cases to show that the two differ (p = {change.p_value:.2g}).")
    elif change.lost > change.gained:
        lines.append("The test contradicts the validation: the repaired model is worse.")
    found = (
        "The audit is" if report.passed else "It missed the bar, or the audit found a fault or an error: see"
    )
    return [*lines, f"{found} {out / 'audit' / 'report.html'}"]


def _margin(report: RepairReport) -> str:
    wanted, margin = f"at most {100 * report.margin_rate:g}% of answers changed", report.margin
    if margin is None:
        needed = math.ceil(1 / report.margin_rate) - 1
        if report.validation[0].changed.total >= needed:
            return f"No margin can be given for {wanted}, since changed answers had none to measure."
        return f"No margin can be given for {wanted}, which takes {needed:,} validation cases or more."
    left = f"{share(margin.changed)} of the test's answers"
    if not margin.threshold:
        return f"For {wanted}, no call need go to {report.reference}. That leaves {left} changed."
    cost = percent(margin.deferred.count / margin.deferred.total)
    return (
        f"For {wanted}, send a call to {report.reference} when lm.margin() is below {margin.threshold:g}. "
        f"That costs {cost} of calls ({interval(margin.deferred)}), and leaves {left} changed."
    )
