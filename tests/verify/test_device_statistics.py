"""The audit's statistics on the device are those on the host, and no row of logits leaves the device."""

import pytest

from constrain.audit import audit, suite
from constrain.backends.transformers import logits
from tests.tiny_models import tiny_backend

pytestmark = pytest.mark.gpu


def numbers(value):
    if isinstance(value, dict):
        return [each for name, part in value.items() if "seconds" not in name for each in numbers(part)]
    if isinstance(value, list):
        return [each for part in value for each in numbers(part)]
    return [value] if isinstance(value, int | float) else []


def test_an_audit_finds_the_same_on_the_device(monkeypatch, tmp_path):
    cases = [*suite("recall", 1, entries=3), *suite("extraction", 1)]

    def no_search(*_, **__):
        yield from ()

    # The search for a likelier answer reads its logits on the host.
    monkeypatch.setattr("constrain.verify.inspection.find_likelier", no_search)

    def figures(name):
        overview = audit(
            cases,
            lambda each: tiny_backend("llama", each, exact=True),
            "fp32,nf4",
            out=tmp_path / name,
            max_tokens=40,
            verify=0,
        )
        assert overview.passed, overview
        assert overview.precisions[1].figures.against.kl.mean > 0
        return numbers([each.figures.model_dump(mode="json") for each in overview.precisions])

    with monkeypatch.context() as patched:
        patched.setattr(logits.DeviceLogits, "for_statistics", None)
        on_host = figures("host")
    monkeypatch.setattr(logits, "_HOST", None)
    monkeypatch.setattr(logits.DeviceLogits, "numpy", lambda _: pytest.fail("the logits left the device"))
    assert figures("device") == pytest.approx(on_host, rel=1e-4, abs=1e-6)
