"""Where a precision's cases are run: in this process, or in a child that can die without ending the audit."""

import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from constrain.audit.cases.case import Case
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun, Loaded
from constrain.audit.run.environment import environment
from constrain.audit.run.examination import examine
from constrain.audit.run.precisions import Loader
from constrain.backends.base import Backend
from constrain.errors import ConstrainError, ModelError


class Task(NamedTuple):
    case: Case
    trace: str | None
    """The reference's trail for this case, as JSON."""


class Outcome(NamedTuple):
    digest: str
    model: Loaded
    run: CaseRun
    trace: str | None


@dataclass
class Worker:
    """One precision. It is small and can be pickled until its first task loads the model."""

    loader: Loader
    precision: str
    settings: AuditSettings
    is_reference: bool

    @cached_property
    def _backend(self) -> Backend:
        backend = self.loader(self.precision)
        if not hasattr(backend, "vocabulary"):
            raise ModelError(f"model must return a backend, such as lm.engine, not {type(backend).__name__}")
        return backend

    @cached_property
    def _loaded(self) -> Loaded:
        return Loaded(**asdict(self._backend.identity), exact=self._backend.exact, environment=environment())

    def work(self, task: Task) -> Outcome:
        """Any failure that is not the case's own, such as running out of memory, becomes a `ModelError`."""
        try:
            backend = self._backend
            reference = ReferenceTrace.model_validate_json(task.trace) if task.trace else None
            trace = ReferenceTrace() if self.is_reference else None
            run, model = examine(backend, task.case, self.settings, reference, trace), self._loaded
        except ConstrainError as error:
            raise ModelError(str(error)) from error
        except Exception as error:
            raise ModelError(
                f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
            ) from error
        return Outcome(task.case.digest(), model, run, trace.model_dump_json() if trace else None)

    def attempt(self, task: Task) -> Outcome | ModelError:
        """`work`, for a caller in another process."""
        try:
            return self.work(task)
        except ModelError as error:
            return error


Executor = Callable[[Worker, Iterator[Task]], Generator[Outcome, None, None]]
"""Runs the tasks, in any order. It raises `ModelError` if the precision cannot go on."""


def in_this_process(worker: Worker, tasks: Iterator[Task]) -> Generator[Outcome, None, None]:
    yield from map(worker.work, tasks)


def in_a_child(worker: Worker, tasks: Iterator[Task]) -> Generator[Outcome, None, None]:
    """When memory runs out, Linux kills the process and raises nothing, so only a parent can report it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(worker, theirs), daemon=True)
    child.start()
    theirs.close()
    try:
        for task in tasks:
            ours.send(task)
            answer = ours.recv()
            if isinstance(answer, ModelError):
                raise answer
            yield answer
    except (EOFError, ConnectionError):
        child.join()
        hint = ", most likely for lack of memory" if child.exitcode == -9 else ""
        raise ModelError(f"its process died with status {child.exitcode}{hint}") from None
    finally:
        child.kill()
        child.join()
        ours.close()


def _serve(worker: Worker, parent: "Connection[Any, Any]") -> None:
    # Ctrl-C reaches the whole process group, and the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        while True:
            parent.send(worker.attempt(parent.recv()))
    except (EOFError, ConnectionError):
        return
