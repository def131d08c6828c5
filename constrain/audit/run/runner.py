"""A whole audit: every case at every precision, one model at a time, saved as it goes, then the reports."""

import gc
import hashlib
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import ValidationError

from constrain._arguments import check_path, shown
from constrain.audit.cases.case import Case, first_problem
from constrain.audit.cases.files import gather_cases
from constrain.audit.compare.baseline import check_overlap, compare
from constrain.audit.compare.figures import add_up
from constrain.audit.records import AuditSettings, CaseResult, Loaded, Overview, Precision
from constrain.audit.report.files import write_pages
from constrain.audit.report.jsonfile import SavedReport, json_pieces, report_path, write_whole
from constrain.audit.run.environment import environment
from constrain.audit.run.precisions import Loader, check_name, load, split_precisions
from constrain.audit.run.progress import progress_bar
from constrain.audit.run.store import RunStore, open_store
from constrain.audit.run.workers import Executor, Task, Worker, in_a_child, in_this_process
from constrain.errors import ModelError, UsageError
from constrain.verify.wording import printable

PRECISIONS = "fp16,int8,nf4"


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
    "local") on that many Ray `workers`. `settings` are `exact`, `heal`, `revision`, `max_tokens` and
    `probes`.
    """
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    names = split_precisions(precisions)
    chosen = _settings(model, names, settings)
    folder, title = check_path("out", out), _title(title, cases)
    listed = gather_cases(cases)
    if baseline is not None and report_path(baseline).resolve() == (folder / "report.json").resolve():
        raise UsageError(
            f"the new report would overwrite the baseline, {baseline}; give another folder as out"
        )
    old = SavedReport(baseline) if baseline is not None else None
    if old:
        check_overlap(old, listed, names)
    loader = partial(load, chosen) if isinstance(model, str) else model
    with _executor(loader, isolate, ray, workers) as executor, open_store(folder) as database:
        sweep = _Sweep(database, listed, chosen)
        for name in names:
            is_reference = sweep.reference is None and len(names) > 1
            sweep.cover(executor, Worker(loader, name, chosen, is_reference), progress=progress)
            # A model is full of cycles, and the next one needs its memory.
            gc.collect()
        overview = sweep.overview(title)
        if old:
            overview.baseline = compare(old, overview, sweep.results(), printable(str(baseline)))
        # Rounded as the file is, so that `constrain report` gives the same pages.
        overview = Overview.model_validate_json(overview.model_dump_json())
        write_whole(folder / "report.json", json_pieces(overview, sweep.results()))
        write_pages(folder, overview, sweep.results())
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
    loader: Loader, isolate: bool, ray: str | None, workers: int | None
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


class _Sweep:
    """The precisions covered so far, and their shelves."""

    def __init__(self, database: sqlite3.Connection, cases: list[Case], settings: AuditSettings) -> None:
        self._database, self._settings, self._environment = database, settings, environment()
        self._cases = {case.digest(): case for case in cases}
        self._stores: dict[str, RunStore] = {}
        self._errors: dict[str, str] = {}
        self.reference: str | None = None

    def cover(self, executor: Executor, worker: Worker, *, progress: bool) -> None:
        """Run the cases that this precision still lacks."""
        name = worker.precision
        key = repr((self._settings, self._environment.libraries, name, worker.is_reference, self.reference))
        key = key.replace("AuditSettings", "Settings", 1)
        store = self._stores[name] = RunStore(self._database, hashlib.sha256(key.encode()).hexdigest())
        missing = self._cases.keys() - store.digests()
        done = len(self._cases) - len(missing)
        # Even a finished precision runs one case, which shows whether its weights are still the same.
        missing = missing or {next(iter(self._cases))}
        traces = self._stores[self.reference] if self.reference else None
        tasks = (
            Task(case, traces.trace(digest) if traces else None)
            for digest, case in self._cases.items()
            if digest in missing
        )
        with progress_bar(name, done, len(self._cases), shown=progress) as advance:
            try:
                with closing(executor(worker, tasks)) as outcomes:
                    for outcome in outcomes:
                        store.set_model(outcome.model)
                        store.add(outcome.digest, outcome.run, outcome.trace)
                        advance()
            except ModelError as error:
                self._errors[name] = str(error)
            else:
                self.reference = self.reference or name

    def results(self) -> Iterator[CaseResult]:
        for digest, case in self._cases.items():
            runs = {name: run for name, store in self._stores.items() if (run := store.run(digest))}
            yield CaseResult(case=case, runs=runs)

    def overview(self, suite: str) -> Overview:
        first = next(iter(self._stores))
        reference = self.reference or first
        figures = add_up(self.results(), reference)
        if not figures:
            raise ModelError(self._errors[first])
        return Overview(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            suite=suite,
            cases=len(self._cases),
            settings=self._settings,
            environment=self._environment,
            reference=reference,
            precisions=[
                Precision(
                    name=name,
                    model=self._model(store),
                    error=self._errors.get(name),
                    figures=figures.get(name),
                )
                for name, store in self._stores.items()
            ],
        )

    def _model(self, store: RunStore) -> Loaded | None:
        model = store.model()
        if model and model.environment == self._environment:
            model.environment = None
        return model

    def forget_if_finished(self) -> None:
        """Once nothing is left to retry, the same command should measure again, not repeat itself."""
        if not self._errors:
            for store in self._stores.values():
                store.forget(self._cases)
