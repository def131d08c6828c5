"""The child process that runs the models."""

import multiprocessing

import pytest

from constrain.audit.records import AuditSettings
from constrain.audit.run.workers import Task, Worker, child_executor
from constrain.errors import ModelError
from tests.audit.helpers import PET, rounded


def test_precisions_share_a_child_until_one_fails_or_brings_code_of_its_own():
    others = set(multiprocessing.active_children())

    def child_of(precision, loader=None, *, is_killed=False):
        with execute(Worker(loader, precision, AuditSettings(model="mock"), False)) as run:
            [child] = set(multiprocessing.active_children()) - others
            if is_killed:
                child.kill()
            [outcome] = run(iter([Task(PET)]))
        assert outcome.model.precision == precision
        return child

    with child_executor() as execute:
        first = child_of("fp16")
        assert child_of("int8") is first
        with pytest.raises(ModelError, match="lack of memory"):
            child_of("nf4", is_killed=True)
        second = child_of("fp4")
        third = child_of("a", rounded)
        assert len({first, second, third}) == 3
        assert not third.is_alive()
        last = child_of("fp16")
    assert not last.is_alive()
