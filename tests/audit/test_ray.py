"""A real local Ray, on loopback, with two workers of which one is killed."""

import os
import signal
from functools import partial

import pytest

from constrain.audit import audit, suite
from tests.audit.helpers import findings_of, rounded

pytest.importorskip("ray")


def _dies_once(marks, precision):
    """The first worker to get well into precision `d` is killed."""
    backend, streams = rounded(precision), []
    stream = backend.stream
    (marks / f"{precision} {os.getpid()}").touch()

    def counted():
        streams.append(None)
        if precision == "d" and len(streams) == 5:
            try:
                (marks / "killed").touch(exist_ok=False)
            except FileExistsError:
                return stream()
            os.kill(os.getpid(), signal.SIGKILL)
        return stream()

    backend.stream = counted
    return backend


def test_ray_finds_the_same_though_a_worker_is_killed(tmp_path):
    cases = suite("classification", 16)
    audit(cases, partial(_dies_once, tmp_path), "a,d", out=tmp_path / "ray", ray="local", workers=2)
    assert (tmp_path / "killed").exists()
    assert (len(list(tmp_path.glob("a *"))), len(list(tmp_path.glob("d *")))) == (2, 3)
    audit(cases, rounded, "a,d", out=tmp_path / "plain")
    assert findings_of(tmp_path / "ray") == findings_of(tmp_path / "plain")
