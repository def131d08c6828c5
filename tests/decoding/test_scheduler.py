"""Jobs join, share passes, leave and fail without changing each other's results."""

import warnings
from types import SimpleNamespace

import pytest

from constrain import ConstrainError, ConstrainWarning, gen, models
from constrain.backends.base import Feed
from constrain.backends.mock import MockBackend
from constrain.decoding import Scheduler
from constrain.decoding.records import Request
from constrain.errors import ContextOverflowError
from constrain.runtime import runner
from tests.tiny_models import tiny_backend


def greedy(first, count):
    feed = Feed([first])
    for _ in range(count):
        [logits] = yield Request(feed)
        feed = feed.then([logits.best()[0]])
    return feed.ids


def alone(first, count):
    backend, feed = MockBackend(), Feed([first])
    for _ in range(count):
        feed = feed.then([backend.logits(feed).best()[0]])
    return feed.ids


def test_a_job_can_join_a_running_batch_and_another_leave_it():
    backend = MockBackend()
    scheduler = Scheduler(backend, max_rows=2)
    long, dropped, queued = (scheduler.submit(greedy(first, 6)) for first in (5, 6, 7))
    assert scheduler.step() == scheduler.step() == []
    scheduler.cancel(dropped)
    scheduler.cancel(queued)
    late = scheduler.submit(greedy(8, 2))
    assert [scheduler.step() for _ in range(4)] == [[], [late], [], [long]]
    assert (long.result(), late.result(), len(scheduler)) == (alone(5, 6), alone(8, 2), 0)
    assert (backend.counters.passes, backend.counters.tokens) == (6, 6 + 2 + 2)
    with pytest.raises(ConstrainError, match="cancelled"):
        dropped.result()


def test_a_text_that_is_too_long_fails_alone_and_costs_the_others_no_pass():
    backend = MockBackend(context_size=3)
    with warnings.catch_warnings(action="error"):
        tasks = dict(Scheduler(backend, 2).run([greedy(5, 9), greedy(6, 3)]))
    assert isinstance(tasks[0].error, ContextOverflowError)
    assert (tasks[1].result(), backend.counters.passes) == (alone(6, 3), 3)


def test_a_failed_pass_is_reported_once_and_fails_only_the_row_at_fault():
    def script(context):
        if context.ids[0] in (6, 9):
            raise RuntimeError("planted")

    with pytest.warns(ConstrainWarning, match="a pass over 3 rows failed.*planted") as caught:
        tasks = dict(Scheduler(MockBackend(script=script), 3).run(greedy(first, 3) for first in range(5, 11)))
    assert len(caught) == 1
    assert [task.value for _, task in sorted(tasks.items())] == [
        None if first in (6, 9) else alone(first, 3) for first in range(5, 11)
    ]


def test_when_memory_is_short_fewer_rows_are_run_and_it_is_said_once(monkeypatch):
    backend = tiny_backend(exact=True, device="cpu")
    lm, prompts = models.from_backend(backend), [f"{number} is the answer" for number in range(12)]
    expected = [str(row) for row in lm.map(prompts, gen(max_tokens=4))]
    backend.clear_cache()
    # A page takes 8,192 bytes.
    monkeypatch.setattr(runner.psutil, "virtual_memory", lambda: SimpleNamespace(available=50_000))
    with pytest.warns(ConstrainWarning, match="memory is short for 12 rows") as caught:
        assert [str(row) for row in lm.map(prompts, gen(max_tokens=4))] == expected
    assert len(caught) == 1

    backend.clear_cache()
    with pytest.raises(ConstrainError, match="MB are free"):
        lm + "long " * 100 + gen(max_tokens=1)
