from contextlib import nullcontext

import pytest

from constrain.audit.run.workers import in_this_process


@pytest.fixture
def no_plots(monkeypatch):
    """They take longer than all the rest, and have their own tests."""
    monkeypatch.setattr("constrain.audit.report.page.plots", lambda overview: [])


@pytest.fixture
def no_child(monkeypatch):
    """The command runs its models in this process, which is quicker and sees what a test has patched."""
    monkeypatch.setattr("constrain.audit.run.runner.child_executor", lambda: nullcontext(in_this_process))
