"""Where a precision's cases are run: in this process, or in a child that can die without ending the audit."""

import gc
import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from constrain._sequences import common_length
from constrain.audit.cases.case import Case
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun, Loaded
from constrain.audit.run.environment import environment
from constrain.audit.run.examination import examination
from constrain.audit.run.precisions import (
    Loader,
    asks_for_exact,
    load,
    load_runtime,
    load_stock,
    runs_on_transformers,
    url_of,
)
from constrain.audit.run.prepared import note_fallback
from constrain.audit.run.programs import Program, examine_program
from constrain.audit.run.remote.client import CONNECTIONS
from constrain.audit.run.remote.examination import RemoteModel
from constrain.audit.run.weights import describe_weights, note_unpacked
from constrain.backends.base import Backend
from constrain.errors import ConstrainError, ModelError
from constrain.verify.batching import Check, can_batch, run_checks

_CASES_A_CALL = 512
_MOST_ROWS = 48
_CHARACTERS_IN_A_BATCH = 8000
"""How much text, besides a shared prefix, the rows of a batch may hold, so that their keys stay cached."""


class Task(NamedTuple):
    case: Case
    trace: str | None = None
    """The reference's trace for this case, as JSON."""

    verifies: bool = False
    """Whether this is the second run of the case, on stock transformers."""


class Outcome(NamedTuple):
    digest: str
    model: Loaded
    run: CaseRun
    trace: str | None


@dataclass
class Worker:
    """One precision. It is small and can be pickled until its first task loads the model."""

    loader: Loader | None
    """None for the model that the settings name."""

    precision: str
    settings: AuditSettings
    is_reference: bool
    program: Program | None = None
    _held: "_Held | None" = None

    @property
    def tries_runtime(self) -> bool:
        return (
            self.loader is None
            and self.settings.verify != "all"
            and runs_on_transformers(self.settings, self.precision)
        )

    def _hold(self, *, verifies: bool) -> "_Held":
        """The model for this kind of task. Only one is in memory at a time."""
        if self._held and self._held.verifies == verifies:
            return self._held
        name, settings = self.precision, self.settings
        if self.loader:
            backend = self._held.backend if self._held else self.loader(name)
            if not hasattr(backend, "vocabulary"):
                raise ModelError(
                    f"model must return a backend, such as lm.engine, not {type(backend).__name__}"
                )
            if verifies and hasattr(backend, "on_stock"):
                backend = backend.on_stock()
        else:
            if self._held:
                self._held.backend.close()
                self._held = None
                gc.collect()
            runtime = load_runtime(settings, name) if self.tries_runtime and not verifies else None
            backend = runtime or (load_stock if verifies else load)(settings, name)
        batched = not verifies and settings.verify != "all" and can_batch(backend)
        exact = backend.exact if self.loader else asks_for_exact(settings, name)
        model = Loaded(**asdict(backend.identity), exact=exact, batched=batched, environment=environment())
        # The runtime has taken its model apart, and would load it again.
        if not getattr(backend, "uses_runtime", True) and hasattr(backend, "model"):
            describe_weights(backend.model, model)
        if not self.loader and hasattr(backend, "hf_tokenizer"):
            note_unpacked(model)
        if self.tries_runtime and not (batched or verifies):
            model.notes.append("The runtime cannot run this model here, so every case ran alone.")
        replica = backend if batched else None
        if batched and not settings.shared_cache and hasattr(backend, "replica"):
            replica = backend.replica()
        self._held = _Held(verifies, backend, replica, model)
        return self._held

    def work(self, tasks: list[Task]) -> Iterator[Outcome]:
        """Any failure that is not a case's own, such as running out of memory, becomes a `ModelError`."""
        try:
            if url := url_of(self.settings, self.precision):
                yield from _ask_server(RemoteModel(url, self.settings), tasks)
                return
            held = self._hold(verifies=tasks[0].verifies)
            checks = (self._check(held, task) for task in tasks)
            yield from run_checks(checks, held.backend, held.replica, _rows(tasks) if held.replica else None)
        except ConstrainError as error:
            raise ModelError(str(error)) from error
        except Exception as error:
            raise ModelError(
                f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
            ) from error

    def _check(self, held: "_Held", task: Task) -> Check[Outcome]:
        reference = ReferenceTrace.model_validate_json(task.trace) if task.trace else None
        trace = ReferenceTrace() if self.is_reference and not task.verifies else None
        backend, batched = held.backend, held.model.batched
        if task.case.tools and not task.case.reply_format:
            note_fallback(backend, task.case, held.model)
        if self.program:
            run = yield from examine_program(
                backend, self.program, task.case, self.settings, trace, batched=batched
            )
        else:
            run = yield from examination(backend, task.case, self.settings, reference, trace, batched=batched)
        return Outcome(task.case.digest(), held.model, run, trace.model_dump_json() if trace else None)


class _Held(NamedTuple):
    verifies: bool
    backend: Backend
    replica: Backend | None
    model: Loaded


def _ask_server(server: RemoteModel, tasks: list[Task]) -> Iterator[Outcome]:
    def examine(task: Task) -> Outcome:
        reference = ReferenceTrace.model_validate_json(task.trace or "{}")
        return Outcome(task.case.digest(), server.loaded, server.examine(task.case, reference), None)

    with closing(server.client), ThreadPoolExecutor(CONNECTIONS) as pool:
        yield from pool.map(examine, tasks)


def _rows(tasks: list[Task]) -> int:
    # A program's prompts are not known, so it gets the batch of `lm.map`.
    if tasks[0].case.row is not None:
        return 16
    texts = [task.case.prompt or f"{task.case.tools}{task.case.messages}" for task in tasks]
    own = sum(map(len, texts)) // len(texts) - common_length(min(texts), max(texts))
    # A template explains the tools in words of its own, and a call is longer than most answers.
    own += 400 if tasks[0].case.tools else 100
    return max(4, min(_MOST_ROWS, _CHARACTERS_IN_A_BATCH // own))


def in_lists(tasks: Iterator[Task], size: int) -> Iterator[list[Task]]:
    return iter(lambda: list(islice(tasks, size)), [])


RunTasks = Callable[[Iterator[Task]], Generator[Outcome, None, None]]
"""Runs the tasks, in any order. It raises `ModelError` if the precision cannot go on."""

Executor = Callable[[Worker], AbstractContextManager[RunTasks]]


def in_this_process(worker: Worker) -> AbstractContextManager[RunTasks]:
    return nullcontext(
        lambda tasks: (each for some in in_lists(tasks, _CASES_A_CALL) for each in worker.work(some))
    )


@contextmanager
def child_executor() -> Iterator[Executor]:
    """When memory runs out, Linux kills the process and raises nothing, so only a parent can report it.

    Importing torch and transformers takes longer than loading a small model, so a child that has finished one
    precision gets the next. It is spawned and never forked, since CUDA does not survive a fork.
    """
    idle: list[_Child] = []

    @contextmanager
    def execute(worker: Worker) -> Iterator[RunTasks]:
        # A user's code may keep a model in a global, and llama.cpp needs the GPU memory that torch caches.
        shares = not (worker.loader or worker.program) and runs_on_transformers(
            worker.settings, worker.precision
        )
        if idle and not (shares and idle[0].process.is_alive()):
            idle.pop().close()
        child = idle.pop() if idle else _Child()
        try:
            yield partial(child.run, worker)
            if shares:
                idle.append(child)
        finally:
            if not idle:
                child.close()

    try:
        yield execute
    finally:
        for child in idle:
            child.close()


class _Child:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self._worker: Worker | None = None

    def run(self, worker: Worker, tasks: Iterator[Task]) -> Generator[Outcome, None, None]:
        try:
            if worker is not self._worker:
                self._worker = worker
                self._pipe.send(worker)
            for some in in_lists(tasks, _CASES_A_CALL):
                self._pipe.send(some)
                for _ in some:
                    if isinstance(answer := self._pipe.recv(), ModelError):
                        raise answer
                    yield answer
        except (EOFError, ConnectionError):
            self.process.join()
            hint = ", most likely for lack of memory" if self.process.exitcode == -9 else ""
            raise ModelError(f"its process died with status {self.process.exitcode}{hint}") from None

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()


def _serve(parent: "Connection[Any, Any]") -> None:
    """The parent sends a worker, then lists of its tasks, and perhaps another worker."""
    # Ctrl-C reaches the whole process group, and the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            if isinstance(message := parent.recv(), Worker):
                worker = message
                # The last worker's model holds reference cycles, and this one needs its memory.
                gc.collect()
                continue
            try:
                for outcome in worker.work(message):
                    parent.send(outcome)
            except ModelError as error:
                parent.send(error)
