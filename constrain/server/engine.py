"""The one thread that runs the scheduler. Other threads reach it only through its inbox."""

from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from constrain.backends.base import Backend
from constrain.decoding.scheduler import Job, Scheduler, Task

Report = Callable[[Task[Any]], None]


class Engine:
    def __init__(self, backend: Backend, batch_size: int) -> None:
        self._backend, self._batch_size = backend, batch_size
        self._scheduler = Scheduler(backend, batch_size)
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._tasks: dict[Job[Any], tuple[Task[Any], Report]] = {}
        self._thread = Thread(target=self._run, name="constrain engine", daemon=True)
        self._thread.start()
        self.cancelled = 0
        """How many jobs were dropped before their end."""

    @property
    def running(self) -> int:
        return min(len(self._tasks), self._scheduler.max_rows)

    @property
    def waiting(self) -> int:
        return max(len(self._tasks) - self._scheduler.max_rows, 0)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job[Any], report: Report) -> None:
        """`report` is called on the engine's thread, once the job has returned or failed."""
        self._inbox.put(partial(self._admit, job, report))

    def cancel(self, job: Job[Any]) -> None:
        """Free the job's row, unless it has ended."""
        self._inbox.put(partial(self._drop, job))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _admit(self, job: Job[Any], report: Report) -> None:
        self._tasks[job] = self._scheduler.submit(job), report

    def _drop(self, job: Job[Any]) -> None:
        if job in self._tasks:
            self._scheduler.cancel(self._tasks.pop(job)[0])
            self.cancelled += 1

    def _run(self) -> None:
        while (order := self._inbox.get()) is not None:
            order()
            while self._tasks and self._inbox.empty():
                for task in self._scheduler.step():
                    if task.done:
                        self._tasks.pop(task.job)[1](task)
            if not self._tasks:
                # This lets go of the last rows' memory, and restores a batch size that a shortage lowered.
                self._scheduler = Scheduler(self._backend, self._batch_size)
