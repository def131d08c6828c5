"""The scheduler: it runs jobs side by side, with one forward pass a step for all of them.

A job is a generator. It yields a `Request` and is sent the logits, so it never calls the model itself. Single
runs, streams, `lm.map`, option trees and the audit are all jobs.
"""

import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeAlias, TypeVar

from constrain._arguments import check_count
from constrain.backends.base import Backend, Batch, Logits, PickRequest
from constrain.backends.common import check_paths, is_out_of_memory
from constrain.decoding.records import Question, Request, Step
from constrain.errors import ConstrainError, ConstrainWarning

_Value = TypeVar("_Value")
Job: TypeAlias = Generator[Question | Step, Iterable[Logits] | None, _Value]
"""It runs no model and waits for no device: it yields a `Question` and is sent logits, or yields a `Step`."""

_Answer: TypeAlias = Iterable[Logits] | Exception | None
"""An error is raised inside the job, where it waits."""

_LARGEST_SHARED_TREE = 64
"""A batch returns all its logits at once, so a row with more paths than this is evaluated alone."""


@dataclass(eq=False, slots=True)
class Task(Generic[_Value]):
    """A job that has been submitted."""

    job: Job[_Value]
    pending: Question | Step | None = None
    """What the job yielded last."""

    done: bool = False
    value: Any = None
    error: Exception | None = None

    def result(self) -> _Value:
        """What the job returned. If it failed, its error is raised."""
        if self.error is not None:
            raise self.error
        value: _Value = self.value
        return value


class Scheduler:
    """A queue of jobs on one model, for one thread. Up to `max_rows` run at a time, in one batch.

    With no `max_rows`, each job runs alone on the backend's own cache, where a stock model keeps the bits of
    `generate`. On an exact model the two give the same bits.
    """

    def __init__(self, backend: Backend, max_rows: int | None = None) -> None:
        self._backend = backend
        self._batch: Batch | None = None if max_rows is None else backend.batch()
        self.max_rows = 1 if max_rows is None else check_count("batch_size", max_rows, 1)
        self._waiting: deque[Task[Any]] = deque()
        self._running: list[Task[Any]] = []
        self._warned: set[str] = set()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def submit(self, job: Job[_Value]) -> Task[_Value]:
        self._waiting.append(task := Task(job))
        return task

    def cancel(self, task: Task[Any]) -> None:
        """Drop a task. Its row is freed at the next step."""
        if not task.done:
            (self._running if task in self._running else self._waiting).remove(task)
            task.job.close()
            task.done, task.error = True, ConstrainError("the job was cancelled")

    def step(self) -> list[Task[Any]]:
        """Make at most one pass. Returns the tasks that have finished, or that have yielded a `Step`."""
        while self._waiting and len(self._running) < self.max_rows:
            self._running.append(self._waiting.popleft())
        for task in self._running:
            if not isinstance(task.pending, Request):
                self._send(task, None)
        self._pick()
        if self._running and all(isinstance(task.pending, Request) for task in self._running):
            self._forward()
            self._pick()
        updated = [task for task in self._running if not isinstance(task.pending, Request)]
        self._running = [task for task in self._running if not task.done]
        return updated

    def run(self, jobs: Iterable[Job[_Value]]) -> Iterator[tuple[int, Task[_Value]]]:
        """Each job's index and task, in the order that they finish. Jobs are taken as rows come free."""
        numbered, indexes = enumerate(jobs), dict[Task[_Value], int]()
        while True:
            for index, job in islice(numbered, min(max(self.max_rows - len(self), 0), 1 << 30)):
                indexes[self.submit(job)] = index
            if not indexes:
                return
            yield from ((indexes.pop(task), task) for task in self.step() if task.done)

    def _send(self, task: Task[Any], answer: _Answer) -> None:
        """Let a job go on to the next thing that the batch has to do for it."""
        try:
            while True:
                task.pending = (
                    task.job.throw(answer) if isinstance(answer, Exception) else task.job.send(answer)
                )
                if (answer := self._answer_outside_batch(task.pending)) is None:
                    return
        except StopIteration as stop:
            task.pending, task.done, task.value = None, True, stop.value
        except Exception as error:  # A job can fail in any way, and must not take the others with it.
            task.pending, task.done, task.error = None, True, error

    def _answer_outside_batch(self, asked: Question | Step) -> _Answer:
        """The answer to a request that cannot join the batch, or else None."""
        if not self._batch or not isinstance(asked, Request):
            return None
        if len(asked.paths) > _LARGEST_SHARED_TREE:
            return self._answer_alone(asked)
        try:
            # A text that is too long must not cost the other rows their pass.
            check_paths(asked.feed, asked.paths, self._backend.context_size)
        except ConstrainError as error:
            return error
        return None

    def _answer_alone(self, request: Request) -> _Answer:
        try:
            return request.ask(self._backend)
        except Exception as error:
            return error

    def _forward(self) -> None:
        tasks = list(self._running)
        requests = [task.pending for task in tasks if isinstance(task.pending, Request)]
        try:
            answers = self._evaluate(requests)
        except Exception as error:
            self._recover(tasks, requests, error)
        else:
            for task, logits in zip(tasks, answers, strict=True):
                self._send(task, logits)

    def _evaluate(self, requests: Sequence[Request]) -> Sequence[Iterable[Logits]]:
        if self._batch is None:
            return [each.ask(self._backend) for each in requests]
        if any(each.paths for each in requests):
            trees = [each.as_tree() for each in requests]
            return self._batch.branches([each.feed for each in trees], [each.paths for each in trees])
        return self._batch.logits_each(
            [each.feed for each in requests], [each.positions for each in requests]
        )

    def _recover(self, tasks: Sequence[Task[Any]], requests: Sequence[Request], error: Exception) -> None:
        """After a failed pass, run fewer rows if memory was short, and otherwise find the rows at fault."""
        if self._batch is not None:
            self._batch = self._backend.batch()
        if len(tasks) == 1:
            self._send(tasks[0], error)
        elif is_out_of_memory(error):
            self.max_rows = len(tasks) // 2
            self._waiting.extendleft(reversed(tasks[self.max_rows :]))
            del self._running[self.max_rows :]
            self._warn_once("memory", f"memory is short for {len(tasks)} rows at a time, so fewer are run")
        else:
            self._warn_once(
                "failure", f"a pass over {len(tasks)} rows failed, so each was tried alone: {error}"
            )
            for task, request in zip(tasks, requests, strict=True):
                self._send(task, self._answer_alone(request))

    def _pick(self) -> None:
        """The rows filled their masks while the device ran the pass. One transfer serves all their picks."""
        while asked := {
            task: task.pending for task in self._running if isinstance(task.pending, PickRequest)
        }:
            picks = list(asked.values())
            try:
                answers = picks[0].logits.bring_to_host(picks)
            except Exception as error:
                for task in asked:
                    self._send(task, error)
            else:
                for task, logits in zip(asked, answers, strict=True):
                    self._send(task, [logits])

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, ConstrainWarning, stacklevel=2)


def steps_alone(backend: Backend, job: Job[_Value]) -> Generator[Step, None, _Value]:
    """Run one job, no further than its reader has asked for."""
    scheduler = Scheduler(backend)
    task = scheduler.submit(job)
    while not task.done:
        if scheduler.step() and isinstance(task.pending, Step):
            yield task.pending
    return task.result()


def run_alone(backend: Backend, job: Job[_Value]) -> _Value:
    [(_, task)] = Scheduler(backend).run([job])
    return task.result()
