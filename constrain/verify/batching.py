"""Runs checks side by side. Their runs share one batch, and their scorers another with its own cache."""

import random
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, TypeVar

from constrain.backends.base import Backend
from constrain.decoding.scheduler import Job, Scheduler, Task

_Value = TypeVar("_Value")


class Work(NamedTuple):
    """A job that a check needs the model for."""

    job: Job[Any]
    for_scorer: bool


Check: TypeAlias = Generator[Work, tuple[Task[Any], float], _Value]
"""Yields work. It is sent the finished task, and its share of the seconds that the batch took."""


class Stopwatch:
    """Times one check, leaving out the time that the other checks of its batch took."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._left_out = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._left_out

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = self.elapsed
        yield
        self.seconds[name] += self.elapsed - start

    def wait_for(self, job: Job[_Value], *, for_scorer: bool = False) -> Check[_Value]:
        start = time.perf_counter()
        task, share = yield Work(job, for_scorer)
        self._left_out += time.perf_counter() - start - share
        value: _Value = task.result()
        return value


def can_batch(backend: Backend) -> bool:
    """Whether rows can come and go at no cost and with the same bits, and a scorer can have its own cache."""
    return backend.exact and hasattr(backend, "replica") and getattr(backend, "uses_runtime", True)


def with_empty_cache(backend: Backend) -> Backend:
    cold: Backend = backend.replica() if hasattr(backend, "replica") else backend
    cold.clear_cache()
    return cold


def run_checks(
    checks: Iterable[Check[_Value]], backend: Backend, replica: Backend | None = None, rows: int | None = None
) -> Iterator[_Value]:
    """The value of each check, as they finish. Up to `rows` are under way at a time; by default one."""
    schedulers = {False: Scheduler(backend, rows), True: Scheduler(replica or backend, rows)}
    checks, order = iter(checks), random.Random(0)
    waiting: dict[Check[_Value], Work] = {}

    def resume(check: Check[_Value], answer: Any) -> Iterator[_Value]:
        try:
            waiting[check] = check.send(answer)
        except StopIteration as stop:
            yield stop.value

    while True:
        admitted = list(islice(checks, (rows or 1) - len(waiting)))
        for check in admitted:
            yield from resume(check, None)
        if not waiting and not admitted:
            return
        for for_scorer, scheduler in schedulers.items():
            due = [check for check, work in waiting.items() if work.for_scorer == for_scorer]
            # With its rows in the run's order, the scorer would repeat a fault that is tied to a row.
            order.shuffle(due)
            start = time.perf_counter()
            finished = list(scheduler.run([waiting.pop(check).job for check in due]))
            share = (time.perf_counter() - start) / max(len(due), 1)
            while finished:
                index, task = finished.pop()
                yield from resume(due[index], (task, share))


def run_check(check: Check[_Value], backend: Backend) -> _Value:
    [value] = run_checks([check], backend)
    return value
