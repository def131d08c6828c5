"""What changed, by label and by field, and how well a classifier's confidence is calibrated."""

from collections import Counter, defaultdict

from constrain.audit.cases.case import Case
from constrain.audit.compare.statistics import rate
from constrain.audit.records import CaseRun, FieldFigures, Labels

_MOST_FIELDS = 50
_FEW_CASES = 4
_MOST_LABELS = 200
"""With more distinct options than this, they are taken for data, and get no confusion table."""

_BINS = 10


class Breakdown:
    def __init__(self) -> None:
        self._confusion: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._moves: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._options: set[str] = set()
        self._overconfidence = [0.0] * _BINS
        self._rated = 0
        self._right: defaultdict[str, Counter[bool]] = defaultdict(Counter)
        self._changed: defaultdict[str, Counter[bool]] = defaultdict(Counter)

    def add(self, case: Case, run: CaseRun, base: CaseRun | None) -> None:
        if case.select is not None:
            self._add_label(case, run, base)
        elif case.is_structured:
            found = case.answer_fields(run.answer)
            wanted = {} if case.expected is None else case.answer_fields(case.expected)
            for name, value in wanted.items():
                self._right[name][found.get(name) == value] += 1
            before = case.answer_fields(base.answer) if base else {}
            for name in before | found if base else ():
                self._changed[name][found.get(name) != before.get(name)] += 1

    def _add_label(self, case: Case, run: CaseRun, base: CaseRun | None) -> None:
        if run.right is not None and run.confidence is not None:
            self._overconfidence[min(int(_BINS * run.confidence), _BINS - 1)] += run.confidence - run.right
            self._rated += 1
        if len(self._options) > _MOST_LABELS:
            return
        self._options.update(case.select or ())
        if case.expected is not None:
            self._confusion[case.expected.strip()][run.answer.strip()] += 1
        if base:
            self._moves[base.answer.strip()][run.answer.strip()] += 1

    def labels(self) -> Labels | None:
        if not self._options:
            return None
        confusion, moves = (
            {label: dict(sorted(row.items())) for label, row in sorted(table.items())}
            if len(self._options) <= _MOST_LABELS
            else {}
            for table in (self._confusion, self._moves)
        )
        error = sum(map(abs, self._overconfidence)) / self._rated if self._rated else None
        return Labels(confusion=confusion, moves=moves, calibration_error=error)

    def fields(self) -> dict[str, FieldFigures]:
        """The commonest fields. Where there are too many, one that only a few cases have tells nothing."""
        right, changed = self._right, self._changed
        cases = {name: max(right[name].total(), changed[name].total()) for name in right | changed}
        least = _FEW_CASES if len(cases) > _MOST_FIELDS else 0
        names = sorted((name for name in cases if cases[name] > least), key=lambda name: -cases[name])
        return {
            name: FieldFigures(
                right=rate(right[name][True], right[name].total()),
                changed=rate(changed[name][True], changed[name].total()),
            )
            for name in sorted(names[:_MOST_FIELDS])
        }
