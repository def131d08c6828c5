"""Spreads a precision's cases over Ray workers that each hold the model. A worker that dies is replaced."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any
from unittest.mock import patch

from constrain._arguments import check_count, shown
from constrain.audit.run.workers import Executor, Outcome, Task, Worker, in_lists
from constrain.errors import MissingDependencyError, ModelError, UsageError

LOCAL = "local"

_RETRIES = 3
"""How many workers one case may see die before its precision is given up."""

_CORES_A_WORKER = 4
_CASES_A_BATCH = 64
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""No usage statistics, and (whatever the variable's name says) loopback only."""


@contextmanager
def ray_executor(address: str, workers: int | None) -> Iterator[Executor]:
    """Use the Ray that this process is attached to, or the one at `address`. `LOCAL` starts a private one."""
    if workers is not None:
        check_count("workers", workers, 1)
    if not isinstance(address, str):
        raise UsageError(f"ray must be an address or {LOCAL!r}, not {shown(address)}")
    try:
        import ray
    except ImportError:
        raise MissingDependencyError("--ray needs Ray: pip install ray") from None
    with _attached(ray, address):
        resources = ray.cluster_resources()
        gpus, cores = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
        count = workers or gpus or max(1, cores // _CORES_A_WORKER)
        # A worker that asks for more than any one node has would wait for ever.
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        widest = max((int(node.get("GPU" if gpus else "CPU", 0)) for node in nodes), default=0)
        # With fewer workers than GPUs each gets several, for a model that is too large for one.
        each = min((gpus or cores) // count, widest)
        share = {"num_gpus": each, "num_cpus": 0} if gpus else {"num_cpus": min(each, _CORES_A_WORKER)}
        if gpus and count > gpus:
            raise UsageError(f"there are {gpus} GPUs for {count} workers, and each needs its own")
        actor = ray.remote(**share)(_Actor)
        yield lambda worker: nullcontext(partial(_spread, ray, actor, count, worker))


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
    except Exception as error:  # Ray has no one kind of error for a cluster that does not come up.
        action = "start a local Ray" if address == LOCAL else f"reach Ray at {address}"
        raise UsageError(f"cannot {action}: {_gist(error)}") from None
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

    def ready(self) -> None:
        """Answers once Ray has found this worker a place."""

    def work(self, tasks: list[Task]) -> list[Outcome] | ModelError:
        try:
            return list(self._worker.work(tasks))
        except ModelError as error:
            return error


def _spread(
    ray: Any, actor: Any, count: int, worker: Worker, tasks: Iterator[Task]
) -> Generator[Outcome, None, None]:
    """Only a worker that runs is given a case, so one that Ray has no room for holds nothing up."""
    # Each call has its worker, its task (None while the worker starts) and the deaths that it has seen.
    calls: dict[Any, tuple[Any, list[Task] | None, int]] = {}
    idle: list[Any] = []
    first = list(islice(tasks, 1))
    size = _CASES_A_BATCH if worker.tries_runtime and first and not first[0].verifies else 1
    lists = in_lists(chain(first, tasks), size)
    waiting = deque((task, 0) for task in islice(lists, 1))

    def start_actor(deaths: int) -> None:
        try:
            handle = actor.remote(worker)
        except TypeError:
            raise UsageError("with ray, model must be a name or a function that can be pickled") from None
        calls[handle.ready.remote()] = handle, None, deaths

    try:
        for _ in range(count):
            start_actor(0)
        while waiting or any(task for _, task, _ in calls.values()):
            [call], _ = ray.wait(list(calls))
            handle, task, deaths = calls.pop(call)
            try:
                answer = ray.get(call)
            except ray.exceptions.RayError as error:
                ray.kill(handle)
                if deaths == _RETRIES:
                    raise ModelError(f"its Ray workers failed: {_gist(error)}") from None
                start_actor(0 if task else deaths + 1)
                waiting += [(task, deaths + 1)] if task else []
                answer = None
            else:
                idle.append(handle)
            if isinstance(answer, ModelError):
                raise answer
            while idle and waiting:
                handle, (task, deaths) = idle.pop(), waiting.popleft()
                calls[handle.work.remote(task)] = handle, task, deaths
                waiting += [(following, 0) for following in islice(lists, 0 if waiting else 1)]
            yield from answer or ()
    finally:
        for handle in [*idle, *(handle for handle, _, _ in calls.values())]:
            ray.kill(handle)


def _gist(error: Exception) -> str:
    """Ray says what happened on the first line, and why on the last."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(line[:200] for line in dict.fromkeys([lines[0], lines[-1]]))
