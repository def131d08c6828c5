"""The precisions of an audit that are covered so far, and their saved runs."""

import hashlib
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import UTC, datetime

from constrain.audit.compare import stock
from constrain.audit.compare.figures import add_up
from constrain.audit.records import CaseResult, Loaded, Overview, Precision
from constrain.audit.run.precisions import Loader
from constrain.audit.run.progress import progress_bar
from constrain.audit.run.store import Plan, RunStore
from constrain.audit.run.workers import Executor, RunTasks, Task, Worker
from constrain.errors import ModelError, ReportError


class Sweep:
    def __init__(self, database: sqlite3.Connection, plan: Plan) -> None:
        self._database, self._plan = database, plan
        self._cases = {case.digest(): case for case in plan.cases}
        self._stores: dict[str, RunStore] = {}
        self._stock_stores: dict[str, RunStore] = {}
        self._verified: dict[str, Collection[str]] = {}
        self._errors: dict[str, str] = {}
        self._reference: str | None = None

    @property
    def _next_is_reference(self) -> bool:
        return self._reference is None and len(self._plan.precisions) > 1

    def _open(self, name: str) -> RunStore:
        """Runs are filed under all that they depend on. For runs on stock alone, that is the key of 0.1.0."""
        settings = self._plan.settings
        fields = ", ".join(f"{key}={value!r}" for key, value in settings if key != "verify")
        rest = repr((self._plan.environment.libraries, name, self._next_is_reference, self._reference))
        key = hashlib.sha256(f"(Settings({fields}), {rest[1:]}".encode()).hexdigest()
        self._stores[name] = RunStore(self._database, key if settings.verify == "all" else f"{key} batched")
        self._stock_stores[name] = RunStore(self._database, f"{key} verified")
        return self._stores[name]

    def has_begun(self) -> bool:
        return not self._open(self._plan.precisions[0]).digests().isdisjoint(self._cases)

    def cover(self, name: str, executor: Executor, loader: Loader | None, *, progress: bool) -> None:
        """Run the cases that this precision still lacks, and then those that are to be verified."""
        store = self._open(name)
        try:
            with executor(Worker(loader, name, self._plan.settings, self._next_is_reference)) as run:
                self._fill(run, name, store, self._cases, verifies=False, progress=progress)
                self._verified[name] = chosen = self._to_verify(store)
                if not self._stock_stores[name].digests().issuperset(chosen):
                    label = f"{name} on stock"
                    self._fill(run, label, self._stock_stores[name], chosen, verifies=True, progress=progress)
        except ModelError as error:
            self._errors[name] = str(error)
        self._settle(name)

    def _settle(self, name: str) -> None:
        if self._reference is None and self._stores[name].digests().issuperset(self._cases):
            self._reference = name

    def _fill(
        self,
        run: RunTasks,
        label: str,
        store: RunStore,
        digests: Collection[str],
        *,
        verifies: bool,
        progress: bool,
    ) -> None:
        saved = store.digests()
        missing = [digest for digest in digests if digest not in saved]
        traces = self._stores[self._reference] if self._reference and not verifies else None
        # Even a finished precision runs one case, which shows whether its weights are still the same.
        tasks = (
            Task(self._cases[digest], traces.trace(digest) if traces else None, verifies)
            for digest in missing or [next(iter(digests))]
        )
        bar = progress_bar(label, len(digests) - len(missing), len(digests), shown=progress)
        with bar as advance, closing(run(tasks)) as outcomes:
            for outcome in outcomes:
                store.set_model(outcome.model)
                store.add(outcome.digest, outcome.run, outcome.trace)
                advance()
        store.commit()

    def _to_verify(self, store: RunStore) -> list[str]:
        model, count = store.model(), self._plan.settings.verify
        if count == "all" or not (model and model.batched):
            return []
        runs = ((digest, store.run(digest)) for digest in self._cases)
        margins = {digest: run.least_margin for digest, run in runs if run and not run.error}
        observed = [digest for digest in margins if self._cases[digest].observed is not None]
        return list(dict.fromkeys(stock.choose(margins, count) + observed))

    def read_progress(self) -> None:
        """Find what an unfinished audit has saved, and run nothing."""
        for name in self._plan.precisions:
            store = self._open(name)
            done = len(store.digests() & self._cases.keys())
            self._verified[name] = self._to_verify(store)
            if done < len(self._cases):
                self._errors[name] = f"{done:,} of {len(self._cases):,} cases have run so far."
            elif not self._stock_stores[name].digests().issuperset(self._verified[name]):
                self._errors[name] = "its cases have yet to be verified on stock transformers."
            self._settle(name)
        if not any(store.digests() & self._cases.keys() for store in self._stores.values()):
            raise ReportError("the audit in this folder has not finished a case yet")

    def results(self) -> Iterator[CaseResult]:
        for digest, case in self._cases.items():
            runs = {name: run for name, store in self._stores.items() if (run := store.run(digest))}
            for name, chosen in self._verified.items():
                again = self._stock_stores[name].run(digest) if digest in chosen else None
                if again and (model := self._stores[name].model()):
                    runs[name] = stock.merge(runs[name], again, model)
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
            cases=len(self._cases),
            settings=self._plan.settings,
            environment=self._plan.environment,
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
        if model and model.environment == self._plan.environment:
            model.environment = None
        return model

    def forget_if_finished(self) -> None:
        """Once nothing is left to retry, the same command should measure again, not repeat itself."""
        if not self._errors:
            for store in [*self._stores.values(), *self._stock_stores.values()]:
                store.forget(self._cases)
