"""Runs one case of a report again, with the report's own settings."""

from tempfile import TemporaryDirectory
from typing import NamedTuple

from constrain.audit.records import CaseResult, CaseRun, Report
from constrain.audit.report.jsonfile import read_report
from constrain.audit.run.precisions import Loader
from constrain.audit.run.runner import audit
from constrain.errors import ModelError, ReportError
from constrain.verify.records import Cause


class Replay(NamedTuple):
    case: str
    precision: str
    recorded: CaseRun
    run: CaseRun

    @property
    def reproduced(self) -> bool:
        """Whether the answer, the picks and the flags are those of the report."""
        recorded, now = (
            (
                run.error,
                run.answer,
                [step.pick.id for step in run.steps],
                [(flag.step, flag.cause) for flag in run.flags],
            )
            for run in (self.recorded, self.run)
        )
        return recorded == now


def replay(
    report: Report, case: str | None = None, precision: str | None = None, model: str | Loader | None = None
) -> Replay:
    """`case` and `precision` default to the gravest flag's. `model` stands in for the report's."""
    result, name = _chosen(report, case, precision)
    recorded = result.runs[name]
    made = report.settings
    if made.by_function and model is None:
        raise ReportError(f"the function {made.model} made this report's models; give one with --model")
    if made.program and ":" not in made.program:
        raise ReportError(f"the report ran the function {made.program}; only FILE.py:NAME can be found again")
    settings = made.model_dump(include={"exact", "heal", "revision", "max_tokens", "probes", "program"})
    if made.verify != "all":
        settings["verify"] = int(recorded.stock is not None)
    if model is None:
        model = made.model
        loaded = next((each.model for each in report.precisions if each.name == name), None)
        is_own = name not in made.candidates and "/" not in name
        settings["revision"] = (is_own and loaded and loaded.revision) or made.revision
    elif not isinstance(model, str):
        settings |= {"exact": False, "revision": None}
    # The reference is loaded only if a flag depends on it.
    names = [report.reference, name] if Cause.PRECISION in recorded.causes else [name]
    if isinstance(model, str):
        names = [f"{each}={made.candidates[each]}" if each in made.candidates else each for each in names]
    with TemporaryDirectory() as folder:
        for each in audit([result.case], model, names, out=folder, **settings).precisions:
            if each.error:
                raise ModelError(f"{each.name}: {each.error}")
        return Replay(result.case.id, name, recorded, read_report(folder).results[0].runs[name])


def _chosen(report: Report, case: str | None, precision: str | None) -> tuple[CaseResult, str]:
    names = [each.name for each in report.precisions]
    if precision not in (None, *names):
        raise ReportError(f"the report has no precision {precision!r}, only {', '.join(names)}")
    results = [result for result in report.results if case in (None, result.case.id)]
    if not results:
        raise ReportError(f"the report has no case {case!r}")
    runs = [(result, name) for result in results for name in result.runs if precision in (None, name)]
    if case is None:
        runs = [(result, name) for result, name in runs if result.runs[name].flags or result.runs[name].error]
    if not runs:
        raise ReportError(
            f"{case} was not run at {precision}" if case else "no case is flagged; name one to replay"
        )
    return max(runs, key=lambda pair: _severity(pair[0].runs[pair[1]]))


def _severity(run: CaseRun) -> tuple[bool, ...]:
    kinds = {flag.kind for flag in run.flags}
    return (
        "fault" in kinds,
        run.error is not None,
        "warning" in kinds,
        Cause.PRECISION in run.causes,
        bool(kinds),
    )
