"""What changed since an earlier report, and whether the noise floor can account for it.

Runs are paired by precision and by their case's prompt and constraint, so ids may be renumbered.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from constrain.audit.cases import Case
from constrain.audit.records import Baseline, Change, Overview, Report, Result, Run, Step
from constrain.audit.wording import counted, nats, quoted
from constrain.errors import ConstrainWarning, ReportError


def check_overlap(old: Report, cases: Sequence[Case], precisions: Sequence[str]) -> None:
    """Raise if nothing could be compared, since such a check could never fail."""
    names = [precision.name for precision in old.precisions if precision.figures]
    if not set(names) & set(precisions):
        raise ReportError(f"the baseline has none of these precisions, only {', '.join(names)}")
    if _by_question(old).keys().isdisjoint(case.digest(question_only=True) for case in cases):
        raise ReportError("the baseline has none of these cases: their prompts or constraints differ")


def compare(old: Report, new: Overview, results: Iterable[Result], path: str) -> Baseline:
    earlier = _by_question(old)
    finished = {precision.name for precision in old.precisions if not precision.error}
    changes = [
        Change(
            kind="regression", precision=each.name, case=None, detail=f"it no longer finishes: {each.error}"
        )
        for each in new.precisions
        if each.error and each.name in finished
    ]
    floors = {each.name: _floor(old, each.name) for each in new.precisions}
    compared = unpaired = 0
    for result in results:
        before = earlier.get(result.case.digest(question_only=True), {})
        for name, run in result.runs.items():
            if name in before:
                compared += 1
                changes += _changes(result.case, name, before[name], run, floors[name])
            else:
                unpaired += 1
    order = ["regression", "changed", "improvement", "noise"]
    changes.sort(key=lambda change: order.index(change.kind))
    notes = list(_differences(_facts(old), _facts(new)))
    if unpaired:
        notes.append(f"not in the baseline: {counted(unpaired, 'run')}")
    if (dropped := sum(len(result.runs) for result in old.results) - compared) > 0:
        notes.append(f"only in the baseline, and so not checked: {counted(dropped, 'run')}")
        warnings.warn(notes[-1], ConstrainWarning, stacklevel=2)
    return Baseline(path=path, created=old.created, compared=compared, changes=changes, notes=notes)


def _by_question(report: Report) -> dict[str, dict[str, Run]]:
    return {result.case.digest(question_only=True): result.runs for result in report.results}


def _floor(old: Report, name: str) -> float:
    """How far noise may move one log-probability: by the baseline, or a noisy upgrade would excuse itself."""
    figures = next((each.figures for each in old.precisions if each.name == name), None)
    return figures.noise.shift.p99 if figures and figures.noise else 0.0


def _changes(case: Case, precision: str, before: Run, after: Run, floor: float) -> Iterator[Change]:
    place = {"precision": precision, "case": case.id}
    if before.error or after.error:
        if not before.error:
            yield Change(kind="regression", detail=f"it now ends in an error: {after.error}", **place)
        elif not after.error:
            yield Change(kind="improvement", detail="it no longer ends in an error", **place)
        return
    old_faults, new_faults = (
        {flag.cause for flag in run.flags if flag.kind == "fault"} for run in (before, after)
    )
    for cause in sorted(new_faults - old_faults):
        yield Change(kind="regression", detail=f"a new {cause} fault", **place)
    for cause in sorted(old_faults - new_faults):
        yield Change(kind="improvement", detail=f"the {cause} fault is gone", **place)
    if before.answer == after.answer:
        return
    swing = _swing(before, after)
    detail = f"{quoted(before.answer)} became {quoted(after.answer)}"
    if swing is not None:
        detail += f" (a swing of {nats(swing)} nats; noise allows {nats(2 * floor)})"
    if swing is not None and swing <= 2 * floor:
        yield Change(kind="noise", detail=detail, **place)
    elif case.is_right(after.answer):
        yield Change(
            kind="changed" if case.is_right(before.answer) else "improvement", detail=detail, **place
        )
    else:
        yield Change(
            kind="changed" if case.is_right(before.answer) is False else "regression", detail=detail, **place
        )


def _swing(before: Run, after: Run) -> float | None:
    """How far two tokens moved against each other where the runs part. None if no close call parted them."""
    for old, new in zip(before.steps, after.steps, strict=False):
        if old.pick.choice != new.pick.choice:
            rivals = {old.pick.choice, new.pick.choice}
            # A margin is over the runner-up, and says nothing of a third token.
            if old.margin is None or new.margin is None or not _top_two(old) == _top_two(new) == rivals:
                return None
            # If the scorer's top stayed, a run left it, which takes one margin's worth of noise and not two.
            top_moved = old.top_valid.choice != new.top_valid.choice
            return old.margin + new.margin if top_moved else max(old.margin, new.margin)
    return None


def _top_two(step: Step) -> set[int | None]:
    return {token.choice for token in (step.top_valid, step.runner_up) if token}


def _facts(report: Overview) -> dict[str, object]:
    weights = {
        f"{each.name} {field}": getattr(each.model, field)
        for each in report.precisions
        if each.model
        for field in ("revision", "weights_hash", "device")
    }
    return {
        **report.settings.model_dump(),
        **report.environment.libraries,
        **report.environment.hardware,
        **weights,
    }


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    for name, value in new.items():
        if old.get(name, value) != value:
            yield f"{name} was {old[name]} and is {value}"
