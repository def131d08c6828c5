"""Many runs side by side: one pass a round for all rows, and a new row for each that finishes."""

from collections.abc import Iterable, Iterator, Sequence

from constrain.backends.base import Backend, Batch, Logits
from constrain.decoding.context import Context
from constrain.decoding.records import Request
from constrain.decoding.result import Result
from constrain.decoding.running import Driver
from constrain.decoding.settings import Settings, check_count
from constrain.errors import ConstrainError, UsageError
from constrain.grammar.nodes import Node

Job = tuple[Context, Node, Settings]
Outcome = tuple[int, Result | ConstrainError]

_LARGEST_SHARED_TREE = 64
"""A batch returns all its logits at once, so a row with more paths than this is evaluated alone."""


def generate_many(jobs: Iterable[Job], batch_size: int = 16) -> Iterator[Outcome]:
    """Run jobs on one model. Gives each job's index and its result or error, in the order that they
    finish."""
    return _outcomes(enumerate(jobs), check_count("batch_size", batch_size, 1))


def row_error(error: Exception) -> ConstrainError:
    """What a row that failed holds: an error of ours, with any other as its cause."""
    if isinstance(error, ConstrainError):
        return error
    ours = ConstrainError(f"{type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours


def _outcomes(waiting: Iterator[tuple[int, Job]], batch_size: int) -> Iterator[Outcome]:
    rows: _Rows | None = None
    for index, job in waiting:
        rows = rows or _Rows(job[0].backend)
        yield from rows.add(index, job)
        while rows.live >= batch_size:
            yield from rows.round()
    while rows and rows.live:
        yield from rows.round()


class _Rows:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._batch = backend.batch()
        self._rows: dict[int, tuple[Driver, Request]] = {}

    @property
    def live(self) -> int:
        return len(self._rows)

    def add(self, index: int, job: Job) -> Iterator[Outcome]:
        if job[0].backend is not self._backend:
            raise UsageError("the jobs of one batch must share a model")
        try:
            driver = Driver(*job, b"", inspect=False, batched=True)
        except ConstrainError as error:
            yield index, error
        else:
            yield from self._advance(index, driver, None)

    def round(self) -> Iterator[Outcome]:
        rows, self._rows = self._rows, {}
        requests = [request for _, request in rows.values()]
        answers: Sequence[Iterable[Logits] | Request] = requests
        try:
            answers = _ask_together(self._batch, requests)
        except Exception:
            # Each row asks alone, so that only those that are to blame fail. That also takes less memory.
            self._batch = self._backend.batch()
        for (index, (driver, _)), answer in zip(rows.items(), answers, strict=True):
            yield from self._advance(index, driver, answer)

    def _advance(
        self, index: int, driver: Driver, answer: Iterable[Logits] | Request | None
    ) -> Iterator[Outcome]:
        try:
            outcome = driver.advance(answer.ask(self._backend) if isinstance(answer, Request) else answer)
            while isinstance(outcome, Request) and len(outcome.paths) > _LARGEST_SHARED_TREE:
                outcome = driver.advance(outcome.ask(self._backend))
        except Exception as error:  # torch raises its own errors, as when memory runs out.
            yield index, row_error(error)
            return
        if isinstance(outcome, Request):
            self._rows[index] = driver, outcome
        else:
            yield index, outcome


def _ask_together(batch: Batch, requests: list[Request]) -> list[list[Logits]]:
    if any(each.paths for each in requests):
        trees = [each.as_tree() for each in requests]
        return batch.branches([each.feed for each in trees], [each.paths for each in trees])
    return batch.logits_each([each.feed for each in requests], [each.positions for each in requests])
