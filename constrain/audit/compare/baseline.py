"""What changed since an earlier report, and whether the noise floor can account for it.

Runs are paired by precision and by their case's prompt and constraint, so ids may be renumbered. A case whose
prompt has changed is paired by its id, if it still expects the same.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from constrain._sequences import common_length
from constrain.audit.cases.case import Case
from constrain.audit.compare.statistics import SIGNIFICANT, difference
from constrain.audit.records import Baseline, CaseResult, CaseRun, Change, Overview
from constrain.audit.report.jsonfile import SavedReport
from constrain.errors import ConstrainWarning, ReportError
from constrain.verify.records import ScoredStep
from constrain.verify.wording import counted, nats, quoted

_ORDER = ("regression", "changed", "improvement", "noise")


def check_overlap(old: SavedReport, cases: Iterable[Case], precisions: Sequence[str]) -> None:
    """Raise if nothing could be compared, since such a check could never fail."""
    names = [precision.name for precision in old.overview.precisions if precision.figures]
    if not set(names) & set(precisions):
        raise ReportError(f"the baseline has none of these precisions, only {', '.join(names)}")
    if {key for result in old for key in _keys(result.case)}.isdisjoint(
        chain.from_iterable(map(_keys, cases))
    ):
        raise ReportError(
            "the baseline has none of these cases: their prompts or constraints differ, and so do their ids"
        )


def compare(old: SavedReport, new: Overview, results: Iterable[CaseResult], path: str) -> Baseline:
    pairing = _Pairing(old)
    for result in results:
        pairing.add(result)
    changes = [*_unfinished(old.overview, new), *pairing.one_sided_noise(), *pairing.changes]
    changes.sort(key=lambda change: _ORDER.index(change.kind))
    notes = list(_differences(_facts(old.overview), _facts(new)))
    if pairing.by_id:
        notes.append(
            f"paired by id, since the prompt or the constraint differs: {counted(pairing.by_id, 'case')}"
        )
    if unpaired := pairing.runs - pairing.compared:
        notes.append(f"with no answer in the baseline to compare: {counted(unpaired, 'run')}")
    if dropped := pairing.unpaired.total():
        notes.append(f"only in the baseline, and so not checked: {counted(dropped, 'run')}")
        warnings.warn(notes[-1], ConstrainWarning, stacklevel=2)
    return Baseline(
        path=path,
        created=old.overview.created,
        compared=pairing.compared,
        # One report may hold a part of the other, as under --limit.
        too_few=2 * pairing.compared <= min(pairing.runs, pairing.old_runs),
        changes=changes,
        notes=notes,
    )


class _Pairing:
    """Pairs each new run with the baseline's, and collects the changes."""

    def __init__(self, old: SavedReport) -> None:
        self._old = old
        self._places: dict[object, int] = {}
        self.by_id = 0
        self._noise: Counter[tuple[str, bool | None, bool | None]] = Counter()
        self.unpaired: Counter[tuple[int, str]] = Counter()
        for index, result in enumerate(old):
            question, identity = _keys(result.case)
            place = self._places.setdefault(question, index)
            self._places[identity] = place
            self.unpaired.update((place, name) for name in result.runs)
        self.old_runs, self.runs, self.compared = self.unpaired.total(), 0, 0
        self.changes: list[Change] = []

    def add(self, result: CaseResult) -> None:
        case, (question, identity) = result.case, _keys(result.case)
        self.runs += len(result.runs)
        if (place := self._places.get(question, self._places.get(identity))) is None:
            return
        is_same = question in self._places
        self.by_id += not is_same
        for name, before in self._old[place].runs.items():
            if (after := result.runs.get(name)) is None:
                continue
            del self.unpaired[place, name]
            self.compared += before.error is None
            floor = _noise_floor(self._old.overview, name) if is_same else None
            for change in _changes(case, name, before, after, floor):
                self.changes.append(change)
                if change.kind == "noise":
                    self._noise[name, case.is_right(before.answer), case.is_right(after.answer)] += 1

    def one_sided_noise(self) -> Iterator[Change]:
        """Noise has no direction, so many close calls that all go wrong are a regression together."""
        for name in dict.fromkeys(name for name, _, _ in self._noise):
            gained, lost = self._noise[name, False, True], self._noise[name, True, False]
            if lost > gained and difference(gained, lost, gained + lost).p_value < SIGNIFICANT:
                detail = f"{lost:,} close calls went wrong and {gained:,} right, too one-sided for noise"
                yield Change(kind="regression", precision=name, case=None, detail=detail)


def _keys(case: Case) -> tuple[str, tuple[str, str, str]]:
    """What a case is paired by: its question, or else its id."""
    return case.digest(question_only=True), (case.id, case.kind, (case.expected or "").strip())


def _unfinished(old: Overview, new: Overview) -> Iterator[Change]:
    finished = {precision.name for precision in old.precisions if not precision.error}
    for each in new.precisions:
        if each.error and each.name in finished:
            detail = f"it no longer finishes: {each.error}"
            yield Change(kind="regression", precision=each.name, case=None, detail=detail)


def _noise_floor(old: Overview, name: str) -> float:
    """How far noise may move a log-probability in the baseline. A noisy upgrade must not excuse itself."""
    each = next(each for each in old.precisions if each.name == name)
    # The runtime's answers have no noise. Such a report's figure is stock's, on the verified cases.
    if (each.model and each.model.batched) or not (each.figures and each.figures.noise):
        return 0.0
    return each.figures.noise.shift.p99


def _changes(
    case: Case, precision: str, before: CaseRun, after: CaseRun, floor: float | None
) -> Iterator[Change]:
    place = {"precision": precision, "case": case.id}
    if before.error or after.error:
        if not before.error:
            yield Change(kind="regression", detail=f"it now ends in an error: {after.error}", **place)
        elif not after.error:
            yield Change(kind="improvement", detail="it no longer ends in an error", **place)
        return
    for cause in sorted(after.faults - before.faults):
        yield Change(kind="regression", detail=f"a new {cause} fault", **place)
    for cause in sorted(before.faults - after.faults):
        yield Change(kind="improvement", detail=f"the {cause} fault is gone", **place)
    if case.same_answer(before.answer, after.answer):
        return
    place |= {"before": before.answer, "after": after.answer}
    swing, allowed = None if floor is None else _swing(before, after), 2 * (floor or 0)
    # Long answers are quoted from just before the place where they part.
    shared = common_length(before.answer, after.answer)
    start = shared - 20 if shared > 40 else 0
    was, now = ("..." * bool(start) + quoted(run.answer[start:]) for run in (before, after))
    field = case.first_difference(before.answer, after.answer) if case.is_structured else None
    detail = f"{was} became {now}" + (f", first in {field}" if field else "")
    if swing is not None:
        detail += f" (a swing of {nats(swing)} nats; noise allows {nats(allowed)})"
    was_right = case.is_right(before.answer)
    if swing is not None and swing <= allowed:
        yield Change(kind="noise", detail=detail, **place)
    elif case.is_right(after.answer):
        yield Change(kind="changed" if was_right else "improvement", detail=detail, **place)
    else:
        yield Change(kind="changed" if was_right is False else "regression", detail=detail, **place)


def _swing(before: CaseRun, after: CaseRun) -> float | None:
    """At the first pick that differs, how far the gap between the two picks moved.

    None unless they are the top two valid tokens in both runs.
    """
    for old, new in zip(before.steps, after.steps, strict=False):
        if old.pick.choice != new.pick.choice:
            rivals = {old.pick.choice, new.pick.choice}
            # A margin is over the runner-up, and says nothing of a third token.
            if old.margin is None or new.margin is None or not _top_two(old) == _top_two(new) == rivals:
                return None
            # If the scorer ranks them alike both times, one run's own logits crossed a single margin.
            top_moved = old.top_valid.choice != new.top_valid.choice
            return old.margin + new.margin if top_moved else max(old.margin, new.margin)
    return None


def _top_two(step: ScoredStep) -> set[int | None]:
    return {token.choice for token in (step.top_valid, step.runner_up) if token}


def _facts(report: Overview) -> dict[str, object]:
    weights = {
        f"{each.name} {field}": getattr(each.model, field)
        for each in report.precisions
        if each.model
        for field in ("revision", "weights_hash", "device")
    }
    elsewhere = {
        f"{each.name} {name}": value
        for each in report.precisions
        if each.model and each.model.environment
        for name, value in (each.model.environment.libraries | each.model.environment.hardware).items()
    }
    return {
        **report.settings.model_dump(exclude={"by_function"}),
        **report.environment.libraries,
        **report.environment.hardware,
        **weights,
        **elsewhere,
    }


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    for name, value in new.items():
        if old.get(name, value) != value:
            yield f"{name} was {old[name]} and is {value}"
