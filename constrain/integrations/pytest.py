"""The audit as a check inside your own tests."""

import difflib
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from constrain._arguments import check_path
from constrain.audit.cases.case import Case
from constrain.audit.cases.values import fields_of
from constrain.audit.records import Change, Overview
from constrain.audit.report.jsonfile import make_folder, report_path
from constrain.audit.report.table import MOST_CHANGES, describe
from constrain.audit.report.verdict import decision_lines, findings, status
from constrain.audit.run.precisions import Loader
from constrain.audit.run.runner import PRECISIONS, audit
from constrain.verify.wording import printable

__all__ = ["assert_no_regression"]

_UPDATE = "CONSTRAIN_UPDATE_BASELINE"


def assert_no_regression(
    cases: str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]],
    model: str | os.PathLike[str] | Loader,
    precisions: str | Sequence[str] = PRECISIONS,
    *,
    baseline: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Overview:
    """Run `constrain.audit.audit`, and fail on a fault or on a regression from the report at `baseline`.

    With CONSTRAIN_UPDATE_BASELINE=1 in the environment, a run with no fault becomes the baseline. A missing
    baseline fails, or a test that lost its file would pass for ever. Without `out`, only a failure leaves its
    reports behind.
    """
    __tracebackhide__ = True
    path, updating = report_path(baseline), os.environ.get(_UPDATE) == "1"
    if not updating and not path.exists():
        raise AssertionError(f"there is no baseline at {path}; run once with {_UPDATE}=1 to record it")
    folder = Path(mkdtemp(prefix="constrain-audit-")) if out is None else check_path("out", out)
    overview = audit(cases, model, precisions, out=folder, baseline=None if updating else path, **options)
    if not overview.passed:
        lines = [status(overview), *decision_lines(overview)]
        for change in overview.regressions[:MOST_CHANGES]:
            lines += [describe(change), *_diff(change)]
        lines += [*findings(overview), f"See {folder / 'report.html'}"]
        if overview.baseline and (overview.regressions or overview.baseline.too_few):
            lines.append(f"If the change is wanted, record {path} again: run this test with {_UPDATE}=1.")
        raise AssertionError("\n".join(lines))
    if updating and path.resolve() != (folder / "report.json").resolve():
        make_folder(path.parent)
        shutil.copyfile(folder / "report.json", path)
    if out is None:
        shutil.rmtree(folder)
    return overview


def _diff(change: Change) -> list[str]:
    """The lines of an answer that differ. JSON has one field to a line."""

    def lines(answer: str) -> list[str]:
        return [f"{name}: {value}" for name, value in fields_of(answer).items()] or answer.split("\n")

    diff = difflib.unified_diff(lines(change.before or ""), lines(change.after or ""), n=0, lineterm="")
    return [f"    {printable(line)}" for line in list(diff)[2:] if not line.startswith("@@")]
