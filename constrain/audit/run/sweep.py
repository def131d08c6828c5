"""The precisions of an audit that are covered so far, and their saved runs."""

import gc
import hashlib
import sqlite3
from collections.abc import Collection, Iterator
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
from constrain.audit.run.workers import Executor, RunTasks, Task, Worker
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
    ) -> None:
        self._database, self._plan, self._loader, self._program = database, plan, loader, program
        self._cases = {case.digest(): case for case in plan.cases}
        self._stores: dict[str, RunStore] = {}
        self._stock_stores: dict[str, RunStore] = {}
        self._traced: set[str] = set()
        self._wanted: dict[str, Collection[str]] = {}
        self._verified: dict[str, Collection[str]] = {}
        self._errors: dict[str, str] = {}
        self._reference: str | None = None

    def _open(self, name: str) -> RunStore:
        """Runs are filed under all that they depend on. For runs on stock alone, that is the key of 0.1.0."""
        if name in self._stores:
            return self._stores[name]
        if self._reference is None and len(self._plan.precisions) > 1:
            self._traced.add(name)
        settings = self._plan.settings
        fields = ", ".join(f"{key}={getattr(settings, key)!r}" for key in _SETTINGS_OF_RELEASE_1)
        rest = repr((self._plan.environment.libraries, name, name in self._traced, self._reference))
        newer = (
            settings.program_hash,
            *(settings.candidates.get(each) for each in (name, self._reference or "")),
        )
        described = f"(Settings({fields}), {rest[1:]}{newer if any(newer) else ''}"
        key = hashlib.sha256(described.encode()).hexdigest()
        self._stores[name] = RunStore(self._database, key if settings.verify == "all" else f"{key} batched")
        self._stock_stores[name] = RunStore(self._database, f"{key} verified")
        return self._stores[name]

    def has_begun(self) -> bool:
        return not self._open(self._plan.precisions[0]).digests().isdisjoint(self._cases)

    def run(self, executor: Executor, *, progress: bool) -> None:
        if self._plan.bar.until_decided:
            self._run_in_rounds(executor, progress=progress)
        for name in self._plan.precisions:
            if name not in self._errors:
                self._cover(name, self._wanted.get(name), executor, verifies=True, progress=progress)

    def _run_in_rounds(self, executor: Executor, *, progress: bool) -> None:
        """Each round takes twice the cases, on the reference and on the candidates that are undecided."""
        # Digests sort at random, as the test needs, whatever order the cases were given in.
        order, names, size = sorted(self._cases), self._plan.precisions, _FIRST_ROUND
        while True:
            for name in names:
                self._cover(name, set(order[:size]), executor, verifies=False, progress=progress)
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

    def _cover(
        self, name: str, wanted: Collection[str] | None, executor: Executor, *, verifies: bool, progress: bool
    ) -> None:
        """Run the `wanted` cases that this precision lacks, by default all, and then those to verify."""
        # A model is full of cycles, and this one needs the memory of the last.
        gc.collect()
        store, again = self._open(name), name in self._wanted and wanted is self._wanted[name]
        self._wanted[name] = wanted = self._cases.keys() if wanted is None else wanted
        if again and not self._to_verify(name):
            return
        worker = Worker(self._loader, name, self._plan.settings, name in self._traced, self._program)
        try:
            with executor(worker) as run:
                if not again:
                    self._fill(run, name, store, wanted, verifies=False, progress=progress)
                self._verified[name] = chosen = self._to_verify(name) if verifies else []
                if not self._stock_stores[name].digests().issuperset(chosen):
                    label = f"{name} on stock"
                    self._fill(run, label, self._stock_stores[name], chosen, verifies=True, progress=progress)
        except ModelError as error:
            self._errors[name] = str(error)
        self._settle(name)

    def _settle(self, name: str) -> None:
        """The reference is the first precision that has run its cases, unless each ended in an error."""
        store, wanted = self._stores[name], self._wanted[name]
        if self._reference is None and store.digests().issuperset(wanted):
            runs = map(store.run, wanted)
            self._reference = name if any(run and not run.error for run in runs) else None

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
        missing = [digest for digest in self._cases if digest in digests and digest not in saved]
        traces = self._stores[self._reference] if self._reference and not verifies else None
        traces = None if traces is store else traces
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
            self._settle(name)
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
