"""Spreads a precision's cases over Ray workers that each hold the model. A worker that dies is replaced."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from constrain.audit.workers import Crew, Outcome, Task, Worker
from constrain.errors import MissingDependencyError, ModelError, UsageError

LOCAL = "local"

_RETRIES = 3
"""How many workers one case may see die before its precision is given up."""

_CORES_A_WORKER = 4
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""No usage statistics, and (whatever the variable's name says) loopback only."""


@contextmanager
def ray_crew(address: str, workers: int | None) -> Iterator[Crew]:
    """Use the Ray that this process is attached to, or the one at `address`. `LOCAL` starts a private one."""
    if workers is not None and workers < 1:
        raise UsageError(f"workers must be 1 or more, not {workers}")
    try:
        import ray
    except ImportError:
        raise MissingDependencyError("--ray needs Ray: install constrain-lm[ray]") from None
    with _attached(ray, address):
        resources = ray.cluster_resources()
        gpus, cores = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
        count = workers or gpus or max(1, cores // _CORES_A_WORKER)
        share = {"num_gpus": 1, "num_cpus": 0} if gpus else {"num_cpus": min(cores // count, _CORES_A_WORKER)}
        if gpus and count > gpus:
            raise UsageError(f"there are {gpus} GPUs for {count} workers, and each needs its own")
        actor = ray.remote(max_restarts=-1, max_task_retries=_RETRIES, **share)(_Actor)
        yield partial(_spread, ray, actor, count)


@contextmanager
def _attached(ray: Any, address: str) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    try:
        if address == LOCAL:
            _start_private(ray)
        else:
            ray.init(address=address, logging_level="warning")
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"cannot reach Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _start_private(ray: Any) -> None:
    # Even with statistics and the dashboard off, Ray's API server asks the cloud metadata addresses where
    # it runs. Actors do not need it, and Ray has no switch for it.
    with (
        patch.dict(os.environ, _PRIVATE),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(address=LOCAL, include_dashboard=False, logging_level="warning")


class _Actor:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def work(self, task: Task) -> Outcome | ModelError:
        return self._worker.attempt(task)


def _spread(
    ray: Any, actor: Any, count: int, worker: Worker, tasks: Iterator[Task]
) -> Generator[Outcome, None, None]:
    crew = [actor.remote(worker) for _ in range(count)]
    try:
        busy = {member.work.remote(task): member for member, task in zip(crew, tasks, strict=False)}
        while busy:
            [ready], _ = ray.wait(list(busy))
            member, answer = busy.pop(ready), ray.get(ready)
            if isinstance(answer, ModelError):
                raise answer
            if (task := next(tasks, None)) is not None:
                busy[member.work.remote(task)] = member
            yield answer
    except ray.exceptions.RayError as error:
        raise ModelError(f"its Ray workers failed: {str(error).strip().splitlines()[0]}") from None
    finally:
        for member in crew:
            ray.kill(member)
