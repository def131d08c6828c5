"""Runs each precision of an audit on the cases that it lacks, and reads the saved runs back as results."""

import gc
import hashlib
import sqlite3
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from datetime import UTC, datetime

from constrain.audit.cases.case import Case
from constrain.audit.compare import stock
from constrain.audit.compare.decision import judge
from constrain.audit.compare.figures import add_up
from constrain.audit.records import CaseResult, CaseRun, Loaded, Overview, Precision
from constrain.audit.run.precisions import Loader
from constrain.audit.run.programs import Program
from constrain.audit.run.progress import progress_bar
from constrain.audit.run.store import Plan, RunStore
from constrain.audit.run.workers import Executor, RunTasks, Task, Worker, in_this_process
from constrain.errors import ModelError, ReportError
from constrain.verify.records import Cause, Flag
from constrain.verify.wording import quoted

_FIRST_ROUND = 100
_SETTINGS_OF_RELEASE_1 = ("model", "revision", "exact", "heal", "max_tokens", "probes")


class Sweep:
    def __init__(
        self,
        database: sqlite3.Connection,
        plan: Plan,
        loader: Loader | None = None,
        program: Program | None = None,
        executor: Executor = in_this_process,
        progress: bool = False,
    ) -> None:
        self._database, self._plan, self._loader, self._program = database, plan, loader, program
        self._executor, self._progress = executor, progress
        self._cases = {case.digest(): case for case in plan.cases}
        self._stores: dict[str, RunStore] = {}
        self._stock_stores: dict[str, RunStore] = {}
        self._traced: set[str] = set()
        """The precisions that ran while there was no reference, and so recorded their traces."""

        self._wanted: dict[str, Collection[str]] = {}
        self._verified: dict[str, Collection[str]] = {}
        self._errors: dict[str, str] = {}
        self._reference: str | None = None

    def _open(self, name: str) -> RunStore:
        if name not in self._stores:
            if self._reference is None and len(self._plan.precisions) > 1:
                self._traced.add(name)
            key, settings = self._key(name), self._plan.settings
            way = "" if settings.verify == "all" else " shared" if settings.shared_cache else " batched"
            self._stores[name] = RunStore(self._database, key + way)
            self._stock_stores[name] = RunStore(self._database, f"{key} verified")
        return self._stores[name]

    def _key(self, name: str) -> str:
        """A hash of all that a precision's runs depend on. The text is spelled as in release 0.1.0."""
        settings, libraries = self._plan.settings, self._plan.environment.libraries
        fields = ", ".join(f"{key}={getattr(settings, key)!r}" for key in _SETTINGS_OF_RELEASE_1)
        text = f"(Settings({fields}), {libraries!r}, {name!r}, {name in self._traced}, {self._reference!r})"
        newer = settings.program_hash, *map(settings.candidates.get, (name, self._reference or ""))
        return hashlib.sha256(f"{text}{newer if any(newer) else ''}".encode()).hexdigest()

    def has_begun(self) -> bool:
        return not self._open(self._plan.precisions[0]).digests().isdisjoint(self._cases)

    def run(self) -> None:
        if not self._plan.bar.until_decided:
            for name in self._plan.precisions:
                self._wanted[name] = self._cases.keys()
                self._with_model(name, self._run_cases, self._verify)
            return
        self._run_in_rounds()
        for name in self._plan.precisions:
            if name not in self._errors and self._to_verify(name):
                self._with_model(name, self._verify)

    def _run_in_rounds(self) -> None:
        """Each round takes twice the cases, on the reference and on the candidates that are undecided."""
        # Digests sort at random, as the test needs, whatever order the cases were given in.
        order, names, size = sorted(self._cases), self._plan.precisions, _FIRST_ROUND
        while True:
            for name in names:
                self._wanted[name] = set(order[:size])
                self._with_model(name, self._run_cases)
            if size >= len(order) or self._reference is None or self._reference in self._errors:
                return
            undecided = [
                name
                for name, figures in add_up(self.results(), self._reference).items()
                if name in names and name not in self._errors and figures.against
                if not (figures.faults or figures.errors)
                and judge(figures.against, self._plan.bar) == "undecided"
            ]
            if not undecided:
                return
            names, size = [self._reference, *undecided], 2 * size

    def _with_model(self, name: str, *steps: Callable[[RunTasks, str], None]) -> None:
        """Give a precision a worker for these steps. If it fails, its error is kept for the report."""
        # The last model holds reference cycles, and this one needs its memory.
        gc.collect()
        self._open(name)
        worker = Worker(self._loader, name, self._plan.settings, name in self._traced, self._program)
        try:
            with self._executor(worker) as run:
                for step in steps:
                    step(run, name)
        except ModelError as error:
            self._errors[name] = str(error)
        self._choose_reference(name)

    def _choose_reference(self, name: str) -> None:
        """The reference is the first precision that has run its cases, unless each ended in an error."""
        store, wanted = self._stores[name], self._wanted[name]
        if self._reference is None and store.digests().issuperset(wanted):
            runs = map(store.run, wanted)
            self._reference = name if any(run and not run.error for run in runs) else None

    def _run_cases(self, run: RunTasks, name: str) -> None:
        traces = self._stores[self._reference] if self._reference and self._reference != name else None

        def task(digest: str) -> Task:
            return Task(self._cases[digest], traces.trace(digest) if traces else None)

        self._run_missing(run, task, name, self._stores[name], self._wanted[name])

    def _verify(self, run: RunTasks, name: str) -> None:
        def task(digest: str) -> Task:
            return Task(self._cases[digest], verifies=True)

        self._verified[name] = chosen = self._to_verify(name)
        if not self._stock_stores[name].digests().issuperset(chosen):
            self._run_missing(run, task, f"{name} on stock", self._stock_stores[name], chosen)

    def _run_missing(
        self, run: RunTasks, task: Callable[[str], Task], label: str, store: RunStore, wanted: Collection[str]
    ) -> None:
        saved = store.digests()
        missing = [digest for digest in self._cases if digest in wanted and digest not in saved]
        # Even a finished precision runs one case, which shows whether its weights are still the same.
        tasks = map(task, missing or [next(iter(wanted))])
        bar = progress_bar(label, len(wanted) - len(missing), len(wanted), shown=self._progress)
        with bar as advance, closing(run(tasks)) as outcomes:
            for outcome in outcomes:
                store.set_model(outcome.model)
                store.add(outcome.digest, outcome.run, outcome.trace)
                advance()
        store.commit()

    def _to_verify(self, name: str) -> list[str]:
        store = self._stores[name]
        model, count = store.model(), self._plan.settings.verify
        if count == "all" or not (model and model.batched):
            return []
        runs = ((digest, store.run(digest)) for digest in self._wanted[name])
        margins = {digest: run.least_margin for digest, run in runs if run and not run.error}
        observed = [digest for digest in margins if self._cases[digest].observed is not None]
        return list(dict.fromkeys(stock.choose(margins, count) + observed))

    def read_progress(self) -> None:
        """Find what an unfinished audit has saved, and run nothing."""
        for name in self._plan.precisions:
            store = self._open(name)
            done = len(store.digests() & self._cases.keys())
            self._wanted[name] = self._cases.keys()
            self._verified[name] = self._to_verify(name)
            if done < len(self._cases):
                self._errors[name] = f"{done:,} of {len(self._cases):,} cases have run so far."
            elif not self._stock_stores[name].digests().issuperset(self._verified[name]):
                self._errors[name] = "its cases have yet to be verified on stock transformers."
            self._choose_reference(name)
        if not any(store.digests() & self._cases.keys() for store in self._stores.values()):
            raise ReportError("the audit in this folder has not finished a case yet")

    def results(self) -> Iterator[CaseResult]:
        for digest, case in self._cases.items():
            names = [name for name, wanted in self._wanted.items() if digest in wanted]
            if not names:
                continue
            runs = {name: run for name in names if (run := self._stores[name].run(digest))}
            for name, chosen in self._verified.items():
                again = self._stock_stores[name].run(digest) if digest in chosen else None
                if again and (model := self._stores[name].model()):
                    runs[name] = stock.merge(runs[name], again, model)
            if base := runs.get(self._reference or ""):
                for run in runs.values():
                    run.flags += _divergence(case, run, base)
            yield CaseResult(case=case, runs=runs)

    def overview(self) -> Overview:
        first = self._plan.precisions[0]
        reference = self._reference or first
        figures = add_up(self.results(), reference)
        if not figures:
            raise ModelError(self._errors[first])
        return Overview(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            suite=self._plan.suite,
            cases=max(map(len, self._wanted.values())),
            bar=self._plan.bar,
            command=self._plan.command,
            available=self._plan.available,
            settings=self._plan.settings,
            environment=self._plan.environment,
            reference=reference,
            precisions=[
                Precision(
                    name=name,
                    model=self._model(name),
                    error=self._errors.get(name),
                    figures=figures.get(name),
                )
                for name in self._stores
            ],
        )

    def _model(self, name: str) -> Loaded | None:
        model, on_stock = self._stores[name].model(), self._stock_stores[name].model()
        if model and on_stock:
            model.quantized_share = on_stock.quantized_share
        if model and model.environment == self._plan.environment:
            model.environment = None
        return model

    def forget_if_finished(self) -> None:
        """Once nothing is left to retry, the same command should measure again, not repeat itself."""
        if not self._errors:
            for store in [*self._stores.values(), *self._stock_stores.values()]:
                store.forget(self._cases)


def _divergence(case: Case, run: CaseRun, base: CaseRun) -> list[Flag]:
    """The `precision` flag of a program, a server or a select by likelihood, which teacher forcing misses."""
    if run.error or base.error or case.same_answer(run.answer, base.answer):
        return []
    if case.row is not None:
        capture = case.first_difference(run.answer, base.answer)
        detail = f"The first capture that is not the reference's is {capture}."
    elif case.method == "likelihood":
        detail = (
            f"The likeliest option is {quoted(run.answer)}, and the reference's is {quoted(base.answer)}."
        )
    elif run.served or base.served:
        detail = f"The answer is {quoted(run.answer)}, and the reference's is {quoted(base.answer)}."
    else:
        return []
    pairs = enumerate(zip(run.steps, base.steps, strict=False))
    step = next((index for index, (ours, theirs) in pairs if ours.pick.text != theirs.pick.text), 0)
    return [Flag(cause=Cause.PRECISION, kind="note", step=step, detail=detail)]
