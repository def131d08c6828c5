"""Runs the cases as an audit does, and compares each model with the reference. Runs are saved as they end."""

import gc
import math
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from constrain.audit.cases.case import Case
from constrain.audit.compare.statistics import rate
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun
from constrain.audit.run.programs import Program
from constrain.audit.run.progress import progress_bar
from constrain.audit.run.store import RunStore
from constrain.audit.run.workers import Task, Worker, in_this_process
from constrain.errors import CaseError
from constrain.repair.margin import Call
from constrain.repair.records import Validation
from constrain.repair.splitting import FEWEST_IN_A_PART
from constrain.repair.targets import Example, examples_of


class Pair(NamedTuple):
    case: Case
    reference: CaseRun
    run: CaseRun

    @property
    def call(self) -> Call:
        if self.run.error:
            return -math.inf, True
        margin, is_same = self.run.least_margin, self.case.same_answer(self.run.answer, self.reference.answer)
        return math.inf if margin is None else margin, not is_same


@dataclass
class Evaluator:
    database: sqlite3.Connection
    settings: AuditSettings
    program: Program | None
    reference: str
    progress: bool

    def run(self, name: str, cases: Sequence[Case]) -> RunStore:
        """The runs of a precision or of one of the settings' candidates."""
        store, traces = RunStore(self.database, name), RunStore(self.database, self.reference)
        done, is_reference = store.digests(), name == self.reference
        if missing := [case for case in cases if case.digest() not in done]:
            # A model is full of cycles, and this one needs the memory of the last.
            gc.collect()
            # Only answers and distributions are wanted here. The final audit looks for faults.
            settings = self.settings.model_copy(update={"shared_cache": True})
            worker = Worker(None, name, settings, is_reference, self.program)
            tasks = (Task(case, None if is_reference else traces.trace(case.digest())) for case in missing)
            bar = progress_bar(name, len(cases) - len(missing), len(cases), shown=self.progress)
            with in_this_process(worker) as run, bar as advance:
                for outcome in run(tasks):
                    store.add(outcome.digest, outcome.run, outcome.trace)
                    advance()
            store.commit()
        return store

    def answered(self, cases: Sequence[Case]) -> list[tuple[Case, CaseRun]]:
        """The cases that the reference has an answer for. It raises if those are too few."""
        store = self.run(self.reference, cases)
        runs = [(case, run) for case in cases if (run := store.run(case.digest()))]
        if len(good := [(case, run) for case, run in runs if not run.error]) < FEWEST_IN_A_PART:
            case, run = next(each for each in runs if each[1].error)
            raise CaseError(f"too few cases to repair on: the reference fails on {case.id}: {run.error}")
        return good

    def examples(self, cases: Sequence[Case]) -> list[list[Example]]:
        """Those of each case in which the reference had a choice."""
        store = RunStore(self.database, self.reference)
        traces = (store.trace(case.digest()) or "{}" for case, _ in self.answered(cases))
        found = [*filter(None, (examples_of(ReferenceTrace.model_validate_json(each)) for each in traces))]
        if not found:
            raise CaseError("the constraints leave the model no choice, so there is nothing to repair")
        return found

    def pairs(self, name: str, cases: Sequence[Case]) -> list[Pair]:
        answered = self.answered(cases)
        store = self.run(name, [case for case, _ in answered])
        return [Pair(case, base, run) for case, base in answered if (run := store.run(case.digest()))]


def validate(name: str, pairs: Iterable[Pair]) -> Validation:
    changed, divergences = [], []
    for pair in pairs:
        changed.append(pair.call[1])
        if pair.run.on_reference:
            steps = zip(pair.reference.steps, pair.run.on_reference, strict=False)
            divergences.append(sum(ours.kl_valid for theirs, ours in steps if not theirs.forced))
    kl = math.fsum(divergences) / len(divergences) if divergences else None
    return Validation(name=name, changed=rate(sum(changed), len(changed)), kl=kl)


def helps(step: Validation, before: Validation) -> bool:
    """It changes fewer answers, or as many with a lower KL."""
    if step.changed.count != before.changed.count:
        return step.changed.count < before.changed.count
    return step.kl is not None and before.kl is not None and step.kl < before.kl
