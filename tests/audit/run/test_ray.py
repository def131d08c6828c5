"""A real local Ray, on loopback, whose workers are killed, or find no room."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from constrain.audit import audit, read_report, suite
from constrain.audit.run.cluster import _PRIVATE, ray_executor
from tests.audit.helpers import findings_of, rounded

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster():
    """The address of a private Ray, to which this process is attached."""
    with ray_executor("local", None):
        yield ray.get_runtime_context().gcs_address


def _dies_once(marks, precision):
    """The first worker to get well into precision `d` is killed."""
    backend, streams = rounded(precision), []
    stream = backend.stream
    (marks / f"{precision} {os.getpid()}").touch()
    # Mock cases are so quick that one worker would do them all before the other has started.
    while len(list(marks.glob(f"{precision} *"))) < 2:
        time.sleep(0.05)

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
    assert len(list(tmp_path.glob("a *"))) == 2
    audit(cases, rounded, "a,d", out=tmp_path / "plain")
    assert findings_of(tmp_path / "ray") == findings_of(tmp_path / "plain")


def _always_dies(precision):
    if precision == "d":
        os.kill(os.getpid(), signal.SIGKILL)
    return rounded(precision)


def test_a_precision_that_kills_every_worker_is_reported_and_the_others_go_on(tmp_path, monkeypatch, cluster):
    monkeypatch.setattr("constrain.audit.run.cluster._RETRIES", 1)
    overview = audit(suite("classification", 2), _always_dies, "d,a", out=tmp_path, ray="local", workers=1)
    assert "Ray workers failed" in overview.precisions[0].error
    assert (overview.reference, overview.precisions[1].figures.cases) == ("a", 2)


def test_a_worker_that_finds_no_room_holds_nothing_up(tmp_path, cluster):
    cores = int(ray.cluster_resources()["CPU"])
    if cores < 2:
        pytest.skip("one core leaves no room to take")
    taken = ray.util.placement_group([{"CPU": cores - min(cores // 2, 4)}])
    assert taken.wait(60)
    assert audit(suite("classification", 4), rounded, "a", out=tmp_path, ray="local", workers=2).passed
    ray.util.remove_placement_group(taken)


def test_a_private_ray_is_on_loopback_and_has_no_api_server(cluster):
    """Ray's API server is what asks the cloud's metadata addresses and reports usage."""
    assert cluster.startswith(("127.0.0.1:", "[::1]:"))
    commands = [
        " ".join(child.as_dict(["cmdline"])["cmdline"] or ()) for child in psutil.Process().children()
    ]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_the_command_attaches_to_an_address(tmp_path, cluster):
    arguments = f"audit recall --model mock --precisions fp16 --limit 2 --ray {cluster}".split()
    command = [sys.executable, "-m", "constrain.cli", *arguments, "--out", tmp_path]
    subprocess.run(command, check=True, env=os.environ | _PRIVATE)
    assert read_report(tmp_path).precisions[0].figures.cases == 2
