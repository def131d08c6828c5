"""What importing the package does."""

import subprocess
import sys
from importlib.metadata import version

import constrain

PROGRAM = """
import sys
from constrain import Matcher, Vocabulary, json, lark, models, select

Matcher(Vocabulary([b"1"]), json(schema={"type": "integer"}) + lark('start: "1"'))
models.Mock() + "a" + select(["b", "c"])
print(sorted({"torch", "transformers", "matplotlib"} & sys.modules.keys()))
"""


def test_grammars_and_the_mock_model_need_no_model_library():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).strip() == "[]"


def test_the_version_is_that_of_the_distribution():
    assert constrain.__version__ == version("constrain-lm")


def test_every_exported_error_is_a_constrain_error():
    errors = [getattr(constrain, name) for name in constrain.__all__ if name.endswith("Error")]
    assert len(errors) > 1
    assert all(issubclass(error, constrain.ConstrainError) for error in errors)
