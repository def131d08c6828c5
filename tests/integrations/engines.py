"""What the tests of the SGLang and vLLM back ends share."""

import json
import re
import tomllib
from pathlib import Path

import jsonschema
import numpy as np

from tests.tiny_models import tiny_tokenizer

EOS = [0, 2]
PET = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "legs": {"enum": [2, 4]}},
    "required": ["name", "legs"],
    "additionalProperties": False,
}


def declare_plugins(folder):
    """Write the entry points of pyproject.toml as pip does, so that an engine's own loader finds them."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    info = folder / "plugins-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 0\n")
    groups = project["entry-points"].items()
    lines = (f"[{group}]\nconstrain = {points['constrain']}\n" for group, points in groups)
    (info / "entry_points.txt").write_text("".join(lines))
    return folder


def allowed(words):
    return np.flatnonzero(np.unpackbits(np.asarray(words).view(np.uint8), bitorder="little")).tolist()


def starting(*texts):
    """The tokens that one of the texts begins with, found without a matcher."""
    tokenizer = tiny_tokenizer()
    spelled = enumerate(tokenizer.batch_decode([[token] for token in range(len(tokenizer))]))
    return [token for token, piece in spelled if any(text.startswith(piece) for text in texts)]


def check(rule, tokens):
    """`rule` is a regex or a schema."""
    text = tiny_tokenizer().decode(tokens)
    if isinstance(rule, str):
        assert re.fullmatch(rule, text)
    else:
        jsonschema.validate(json.loads(text), rule)
