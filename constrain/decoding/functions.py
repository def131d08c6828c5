"""Plain Python functions as jobs, so that the generations of many can share their passes.

Each function runs in a greenlet: on the caller's thread, and one at a time. It is suspended only while it
waits for logits.
"""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from constrain.backends.base import Backend
from constrain.decoding.records import Step
from constrain.decoding.scheduler import Job

_Value = TypeVar("_Value")


class _Row(greenlet):
    backend: Backend


def function_job(backend: Backend, function: Callable[[], _Value]) -> Job[_Value]:
    """The job that calls `function`. If the job is dropped, `GreenletExit` unwinds the function."""
    row = _Row(function)
    row.backend, row.gr_context = backend, copy_context()
    outcome = row.switch()
    while not row.dead:
        try:
            logits = yield outcome
        except Exception as error:  # The function may catch it, as it could when run alone.
            outcome = row.throw(error)
        else:
            outcome = row.switch(logits)
    value: _Value = outcome
    return value


def in_function_job(backend: Backend) -> bool:
    """Whether the caller runs inside a `function_job` on this model."""
    row = getcurrent()
    return isinstance(row, _Row) and row.backend is backend


def run_in_function_job(job: Job[_Value]) -> _Value:
    """Run a job to its end, with its requests as those of the `function_job` that the caller is inside."""
    scheduler: Any = getcurrent().parent
    try:
        event = next(job)
        while True:
            try:
                logits = None if isinstance(event, Step) else scheduler.switch(event)
            except Exception as error:  # The job may recover, as a search does at the end of the context.
                event = job.throw(error)
            else:
                event = job.send(logits)
    except StopIteration as stop:
        value: _Value = stop.value
        return value
