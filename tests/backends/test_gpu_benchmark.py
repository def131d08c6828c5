"""The device benchmark runs from nothing, and says where it ran."""

import re

import pytest

from bench import gpu
from tests.tiny_models import DEVICE


@pytest.mark.gpu
def test_every_table_is_filled(capsys):
    options = "--size tiny --steps 8 --batches 2 --length 4 --repeats 1 --precisions fp32 --peers llguidance"
    gpu.main(options.split())
    report = capsys.readouterr().out
    assert report.startswith(f"Device: {DEVICE}")
    assert "1,024 tokens" in report
    for row in ("`generate`, free", "constrain, JSON", "during", "after", "2", "fp32"):
        assert re.search(rf"^\| {row} \| [0-9]", report, re.MULTILINE), row
