import pytest


@pytest.fixture
def no_plots(monkeypatch):
    """They take longer than all the rest, and have their own tests."""
    monkeypatch.setattr("constrain.audit.report.page.plots", lambda overview: [])
