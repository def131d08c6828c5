"""A whole audit: every case at every precision, one model at a time, saved as it goes, then the reports."""

import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pydantic import ValidationError

from constrain._arguments import check_path, shown
from constrain.audit.cases.case import Case, first_problem
from constrain.audit.cases.files import FileCases, gather_cases, gather_rows
from constrain.audit.compare.baseline import check_overlap, compare
from constrain.audit.compare.decision import decide
from constrain.audit.records import AuditSettings, Bar, Overview
from constrain.audit.report.files import write_pages
from constrain.audit.report.jsonfile import SavedReport, json_pieces, report_path, write_whole
from constrain.audit.run.environment import environment
from constrain.audit.run.precisions import Loader, check_name, split_labels, split_precisions
from constrain.audit.run.programs import Program, describe_program
from constrain.audit.run.store import Plan, open_store, set_plan
from constrain.audit.run.sweep import Sweep
from constrain.audit.run.workers import Executor, child_executor, in_this_process
from constrain.errors import UsageError
from constrain.verify.wording import printable

PRECISIONS = "fp16,int8,nf4"
VERIFY = 4


def audit(
    cases: str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]],
    model: str | os.PathLike[str] | Loader,
    precisions: str | Sequence[str] = PRECISIONS,
    *,
    out: str | os.PathLike[str],
    baseline: str | os.PathLike[str] | None = None,
    title: str | None = None,
    progress: bool = False,
    isolate: bool = False,
    ray: str | None = None,
    workers: int | None = None,
    program: Program | None = None,
    max_changed: float | None = None,
    max_drop: float | None = None,
    until_decided: bool = False,
    command: str = "",
    **settings: Any,
) -> Overview:
    """Audit `cases` (a suite's name, a file, or the cases) and write the reports into the folder `out`.

    `model` is a name, a path, or a function from a precision's name to a backend. The first precision that
    finishes is the reference. `isolate` runs the models in a child process, and `ray` (an address, or
    "local") on that many Ray `workers`. `settings` are `exact`, `heal`, `revision`, `max_tokens`, `probes`,
    `verify` and `shared_cache`.

    With a `program`, a function `f(lm, row)` that returns an `lm`, the cases are its rows. `max_changed` (a
    share) and `max_drop` (points) set the bar that each candidate must meet, and `until_decided` stops once
    that is known. The report's advice quotes `command` as the way to run this audit again.
    """
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    names, candidates = split_precisions(precisions), dict[str, str]()
    if isinstance(model, str):
        names, candidates = split_labels(names)
    verify = settings.pop("verify", None)
    derived = {"verify": VERIFY if verify is None else verify, "candidates": candidates}
    chosen = _settings(
        model, names, settings, derived | ({} if program is None else describe_program(program))
    )
    folder, title = check_path("out", out), _title(title, cases)
    listed = gather_cases(cases) if program is None else gather_rows(cases)
    if program is None and any(case.row is not None for case in listed):
        raise UsageError("a case with a row needs a program")
    if not isinstance(command, str):
        raise UsageError(f"command must be a string, not {shown(command)}")
    bar = make_bar(
        max_changed, max_drop, until_decided, names, any(case.expected is not None for case in listed)
    )
    if baseline is not None and report_path(baseline).resolve() == (folder / "report.json").resolve():
        raise UsageError(
            f"the new report would overwrite the baseline, {baseline}; give another folder as out"
        )
    old = SavedReport(baseline) if baseline is not None else None
    if old:
        check_overlap(old, listed, names)
    loader = None if isinstance(model, str) else model
    with _executor((loader, program), isolate, ray, workers) as executor, open_store(folder) as database:
        plan = Plan(
            suite=title,
            settings=chosen,
            environment=environment(),
            precisions=names,
            cases=listed,
            bar=bar,
            command=printable(command),
            available=next((each.available for each in (cases, listed) if isinstance(each, FileCases)), None),
        )
        # If the baseline or the saved progress was made with verify="all", that is the default here too.
        on_stock = plan.model_copy(update={"settings": chosen.model_copy(update={"verify": "all"})})
        if (verify is None and not chosen.shared_cache) and (
            (old and old.overview.settings.verify == "all") or Sweep(database, on_stock).has_begun()
        ):
            plan = on_stock
        set_plan(database, plan)
        sweep = Sweep(database, plan, loader, program, executor, progress)
        sweep.run()
        overview = sweep.overview()
        decide(overview, sweep.results(), folder)
        if old:
            overview.baseline = compare(old, overview, sweep.results(), printable(str(baseline)))
        # Round the figures as the file does, so that `constrain report` gives the same pages.
        overview = Overview.model_validate_json(overview.model_dump_json())
        write_whole(folder / "report.json", json_pieces(overview, sweep.results()))
        write_pages(folder, overview, sweep.results())
        set_plan(database, None)
        sweep.forget_if_finished()
    return overview


def make_bar(max_changed: Any, max_drop: Any, until_decided: Any, names: list[str], has_labels: bool) -> Bar:
    """Raises for a bar that could never fail."""
    try:
        bar = Bar(max_changed=max_changed, max_drop=max_drop, until_decided=until_decided)
    except ValidationError as error:
        raise UsageError(first_problem(error)) from None
    if (bar.given or bar.until_decided) and len(names) < 2:
        raise UsageError("a decision needs a reference and a candidate: give two precisions or more")
    if bar.max_drop is not None and not has_labels:
        raise UsageError("max_drop needs cases with an expected answer")
    return bar


def _title(title: object, cases: object) -> str:
    if not isinstance(title, str | None):
        raise UsageError(f"title must be a string, not {shown(title)}")
    # A file's name need not be UTF-8.
    return printable(title or (str(cases) if isinstance(cases, str | os.PathLike) else "cases"))


def _settings(
    model: str | Loader, names: list[str], given: dict[str, Any], derived: dict[str, Any]
) -> AuditSettings:
    for unknown in given.keys() - {"exact", "heal", "revision", "max_tokens", "probes", "shared_cache"}:
        raise UsageError(f"audit() has no argument {unknown!r}")
    name = model if isinstance(model, str) else getattr(model, "__name__", "model")
    try:
        settings = AuditSettings(model=name, by_function=not isinstance(model, str), **given, **derived)
    except ValidationError as error:
        raise UsageError(first_problem(error)) from None
    if settings.shared_cache and settings.verify == "all":
        raise UsageError('shared_cache is for the runtime, and verify="all" runs every case on stock')
    if isinstance(model, str):
        for name in names:
            check_name(name, settings)
    elif not callable(model):
        raise UsageError(
            f"model must be a name or a function that makes a backend, not {type(model).__name__}"
        )
    elif settings.exact or settings.revision:
        raise UsageError("exact and revision apply to a model given by name; a function sets its own")
    return settings


def _executor(
    functions: object, isolate: bool, ray: str | None, workers: int | None
) -> AbstractContextManager[Executor]:
    if ray is not None:
        from constrain.audit.run.cluster import ray_executor

        return ray_executor(ray, workers)
    if workers is not None:
        raise UsageError("workers applies only with ray")
    if not isolate:
        return nullcontext(in_this_process)
    try:
        pickle.dumps(functions)
    except (pickle.PicklingError, AttributeError, TypeError):
        raise UsageError(
            "with isolate, model and program must be names, or functions at the top of a module"
        ) from None
    return child_executor()
