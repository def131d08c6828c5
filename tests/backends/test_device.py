"""Whole programs in each precision, with the masks applied by the code that a GPU runs."""

import json

import jsonschema
import pytest
import torch

import constrain
from constrain.backends.transformers import logits
from tests.backends.helpers import cold

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("precision", ["fp16", "int8", "nf4"])]

SCHEMA = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "dog"]}, "age": {"type": "integer", "minimum": 0, "maximum": 30}},
    "required": ["pet", "age"],
    "additionalProperties": False,
}


@pytest.fixture
def lm(precision, monkeypatch):
    monkeypatch.setattr(logits, "_HOST", None)
    yield constrain.models.from_backend(cold("llama", precision), heal=False, passes="whole")
    cold("llama", precision)


def test_a_masked_pick_is_the_best_option_of_plain_transformers(lm, monkeypatch):
    backend, prompt = lm.engine, "The quick brown fox"
    ids = torch.tensor([backend.hf_tokenizer.encode(prompt)], device=backend.model.device)
    with torch.no_grad():
        row = backend.model(input_ids=ids, logits_to_keep=1).logits[0, -1]
    expected = max("abcdefgh", key=lambda letter: row[backend.hf_tokenizer.convert_tokens_to_ids(letter)])
    monkeypatch.setattr(logits.DeviceLogits, "numpy", lambda _: pytest.fail("the logits left the device"))
    assert (lm + prompt + constrain.select(list("abcdefgh"), name="letter"))["letter"] == expected


def test_sampled_and_batched_json_is_valid(lm):
    rows = lm.map(["The cat", "The lazy dog", "Is"], constrain.json("pet", schema=SCHEMA), progress=False)
    rows.append(lm + "The" + constrain.json("pet", schema=SCHEMA, temperature=1.0))
    for row in rows:
        jsonschema.validate(json.loads(row["pet"]), SCHEMA)
