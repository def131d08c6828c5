"""Each example runs on a real model, and does what it says."""

import runpy
from pathlib import Path

import pytest

from constrain import models

EXAMPLES = Path(__file__).parents[2] / "examples"

CHECKS = {
    "classify": lambda labels: labels == ["positive", "negative"],
    "extract": lambda person: person.model_dump() == {"name": "Maria Lopez", "age": 34, "city": "Madrid"},
    "quote": lambda quotes: quotes == ["ten pence", "six"],
    "recall": lambda answers: [free == chosen for free, chosen in answers] == [True, True],
    "sql": lambda rows: rows == [("Ada",)],
    "tools": lambda answer: answer == 1234 * 56,
}

# That one loads its own models, and tests/audit/test_tools.py runs it.
PATHS = sorted(set(EXAMPLES.glob("*.py")) - {EXAMPLES / "audit_tools.py"})


@pytest.mark.model
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_an_example_works(path, smollm):
    result = runpy.run_path(str(path))["main"](models.from_backend(smollm))
    assert CHECKS[path.stem](result), result
