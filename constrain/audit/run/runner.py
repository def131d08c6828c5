"""A whole audit: every case at every precision, one model at a time, saved as it goes, then the reports."""

import gc
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pydantic import ValidationError

from constrain._arguments import check_path, shown
from constrain.audit.cases.case import Case, first_problem
from constrain.audit.cases.files import gather_cases
from constrain.audit.compare.baseline import check_overlap, compare
from constrain.audit.records import AuditSettings, Overview
from constrain.audit.report.files import write_pages
from constrain.audit.report.jsonfile import SavedReport, json_pieces, report_path, write_whole
from constrain.audit.run.environment import environment
from constrain.audit.run.precisions import Loader, check_name, split_precisions
from constrain.audit.run.store import Plan, open_store, set_plan
from constrain.audit.run.sweep import Sweep
from constrain.audit.run.workers import Executor, in_a_child, in_this_process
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
    **settings: Any,
) -> Overview:
    """Audit `cases` (a suite's name, a file, or the cases) and write the reports into the folder `out`.

    `model` is a name, a path, or a function from a precision's name to a backend. The first precision that
    finishes is the reference. `isolate` runs each precision in a child process, and `ray` (an address, or
    "local") on that many Ray `workers`. `settings` are `exact`, `heal`, `revision`, `max_tokens`, `probes`
    and `verify`.
    """
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    names = split_precisions(precisions)
    verify = settings.pop("verify", None)
    chosen = _settings(model, names, settings | {"verify": VERIFY if verify is None else verify})
    folder, title = check_path("out", out), _title(title, cases)
    listed = gather_cases(cases)
    if baseline is not None and report_path(baseline).resolve() == (folder / "report.json").resolve():
        raise UsageError(
            f"the new report would overwrite the baseline, {baseline}; give another folder as out"
        )
    old = SavedReport(baseline) if baseline is not None else None
    if old:
        check_overlap(old, listed, names)
    loader = None if isinstance(model, str) else model
    with _executor(loader, isolate, ray, workers) as executor, open_store(folder) as database:
        plan = Plan(suite=title, settings=chosen, environment=environment(), precisions=names, cases=listed)
        # Runs on stock are compared with runs on stock, and continued on it.
        on_stock = plan.model_copy(update={"settings": chosen.model_copy(update={"verify": "all"})})
        if verify is None and (
            (old and old.overview.settings.verify == "all") or Sweep(database, on_stock).has_begun()
        ):
            plan = on_stock
        set_plan(database, plan)
        sweep = Sweep(database, plan)
        for name in names:
            sweep.cover(name, executor, loader, progress=progress)
            # A model is full of cycles, and the next one needs its memory.
            gc.collect()
        overview = sweep.overview()
        if old:
            overview.baseline = compare(old, overview, sweep.results(), printable(str(baseline)))
        # Rounded as the file is, so that `constrain report` gives the same pages.
        overview = Overview.model_validate_json(overview.model_dump_json())
        write_whole(folder / "report.json", json_pieces(overview, sweep.results()))
        write_pages(folder, overview, sweep.results())
        set_plan(database, None)
        sweep.forget_if_finished()
    return overview


def _title(title: object, cases: object) -> str:
    if not isinstance(title, str | None):
        raise UsageError(f"title must be a string, not {shown(title)}")
    # A file's name need not be UTF-8.
    return printable(title or (str(cases) if isinstance(cases, str | os.PathLike) else "cases"))


def _settings(model: str | Loader, names: list[str], given: dict[str, Any]) -> AuditSettings:
    for unknown in given.keys() - AuditSettings.model_fields.keys():
        raise UsageError(f"audit() has no argument {unknown!r}")
    try:
        settings = AuditSettings(
            model=model if isinstance(model, str) else getattr(model, "__name__", "model"), **given
        )
    except ValidationError as error:
        raise UsageError(first_problem(error)) from None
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
    loader: Loader | None, isolate: bool, ray: str | None, workers: int | None
) -> AbstractContextManager[Executor]:
    if ray is not None:
        from constrain.audit.run.cluster import ray_executor

        return ray_executor(ray, workers)
    if workers is not None:
        raise UsageError("workers applies only with ray")
    if not isolate:
        return nullcontext(in_this_process)
    try:
        pickle.dumps(loader)
    except (pickle.PicklingError, AttributeError, TypeError):
        raise UsageError("with isolate, model must be a name or a function at the top of a module") from None
    return nullcontext(in_a_child)
