"""Many runs side by side: one pass a round for all rows, and a new row for each that finishes."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from constrain.backends.base import Backend, Batch, Logits, Look, RemoteLogits
from constrain.decoding.loop.result import Result
from constrain.decoding.prompt.context import Context
from constrain.decoding.records import Question, Request, answer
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
    while jobs := list(islice(waiting, min(batch_size, sys.maxsize) - (rows.live if rows else 0))):
        rows = rows or _Rows(jobs[0][1][0].backend)
        yield from rows.add(jobs)
        while rows.live >= batch_size:
            yield from rows.round()
    while rows and rows.live:
        yield from rows.round()


class _Rows:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._batch = backend.batch()
        self._rows: dict[int, tuple[Driver, Request]] = {}
        self._looking: dict[int, tuple[Driver, Look[RemoteLogits]]] = {}

    @property
    def live(self) -> int:
        return len(self._rows)

    def add(self, jobs: list[tuple[int, Job]]) -> Iterator[Outcome]:
        """One stage at a time for all the jobs, which is faster than one job at a time."""
        if any(job[0].backend is not self._backend for _, job in jobs):
            raise UsageError("the jobs of one batch must share a model")
        for _, (context, _, _) in jobs:
            # Its driver meets the same error again.
            with suppress(ConstrainError):
                _ = context.state
        drivers = {}
        for index, job in jobs:
            try:
                drivers[index] = Driver(*job, b"", inspect=False, batched=True)
            except ConstrainError as error:
                yield index, error
        for index, driver in drivers.items():
            yield from self._advance(index, driver, None)
        yield from self._look()

    def round(self) -> Iterator[Outcome]:
        # In the order of the jobs, however many picks each row has made since the last pass.
        rows, self._rows = dict(sorted(self._rows.items())), {}
        requests = [request for _, request in rows.values()]
        answers: Sequence[Iterable[Logits] | Request] = requests
        try:
            answers = _ask_together(self._batch, requests)
        except Exception:
            # Each row asks alone, so that only those that are to blame fail. That also takes less memory.
            self._batch = self._backend.batch()
        for (index, (driver, _)), given in zip(rows.items(), answers, strict=True):
            yield from self._advance(index, driver, given)
        yield from self._look()

    def _look(self) -> Iterator[Outcome]:
        """The rows have filled their masks while the device ran the pass. Pick for all of them at once."""
        while self._looking:
            rows, self._looking = self._looking, {}
            looks = [look for _, look in rows.values()]
            answers: Sequence[Iterable[Logits] | Question] = looks
            # As after a failed pass, each row then asks alone.
            with suppress(Exception):
                answers = [[logits] for logits in looks[0].logits.bring_to_host(looks)]
            for (index, (driver, _)), given in zip(rows.items(), answers, strict=True):
                yield from self._advance(index, driver, given)

    def _advance(
        self, index: int, driver: Driver, given: Iterable[Logits] | Question | None
    ) -> Iterator[Outcome]:
        try:
            outcome = driver.advance(
                answer(given, self._backend) if isinstance(given, Request | Look) else given
            )
            while isinstance(outcome, Request) and len(outcome.paths) > _LARGEST_SHARED_TREE:
                outcome = driver.advance(outcome.ask(self._backend))
        except Exception as error:  # torch raises its own errors, as when memory runs out.
            yield index, row_error(error)
            return
        if isinstance(outcome, Request):
            self._rows[index] = driver, outcome
        elif isinstance(outcome, Look):
            self._looking[index] = driver, outcome
        else:
            yield index, outcome


def _ask_together(batch: Batch, requests: list[Request]) -> list[list[Logits]]:
    if any(each.paths for each in requests):
        trees = [each.as_tree() for each in requests]
        return batch.branches([each.feed for each in trees], [each.paths for each in trees])
    return batch.logits_each([each.feed for each in requests], [each.positions for each in requests])
