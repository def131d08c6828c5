"""Reads what vLLM hands to the processor and to the back end: a request's own keys, and the tokenizer."""

import json
from typing import Any

import numpy as np

from constrain.errors import UsageError, VocabularyError
from constrain.integrations.constraints import Constraint
from constrain.matching import Vocabulary

_KEYS = ("constrain_select", "constrain_regex", "constrain_schema", "constrain_lark", "constrain_gbnf")
_CLASHING = (
    "allowed_token_ids",
    "bad_words",
    "ignore_eos",
    "min_tokens",
    "structured_outputs",
    "thinking_token_budget",
)
"""These can forbid every token that the grammar allows, or force one that it does not."""


def our_keys(arguments: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (arguments or {}).items() if key.startswith("constrain_")}


def keyed_constraint(params: Any) -> Constraint | None:
    """The constraint that a request gives under a key of our own, if it does."""
    if not (given := our_keys(params.extra_args)):
        return None
    if len(given) > 1 or given.keys().isdisjoint(_KEYS):
        raise UsageError(f"give exactly one of {', '.join(_KEYS)}, not {', '.join(given)[:200]}")
    for name in _CLASHING:
        if getattr(params, name, None):
            raise UsageError(f"{name} cannot be combined with a constraint")
    ((key, value),) = given.items()
    if key == "constrain_select":
        if not isinstance(value, list | tuple) or not all(isinstance(option, str) for option in value):
            raise UsageError(f"{key} must be a list of strings")
        return Constraint("choice", json.dumps(value))
    if key == "constrain_schema" and isinstance(value, dict | bool):
        try:
            value = json.dumps(value)
        except TypeError as error:
            raise UsageError(f"{key} must be plain JSON data: {error}") from error
    if not isinstance(value, str):
        raise UsageError(f"{key} must be text, not {type(value).__name__}")
    if key == "constrain_schema":
        return Constraint("json", value)
    return Constraint("regex" if key == "constrain_regex" else "grammar", value)


def read_vocabulary(tokenizer: Any, model_config: Any, size: int) -> Vocabulary:
    if tokenizer is None:
        raise VocabularyError("constraints need the model's tokenizer; do not skip its initialisation")
    stops = model_config.try_get_generation_config().get("eos_token_id")
    eos_ids = [] if stops is None else np.ravel(stops).tolist()
    # vLLM's own wrapper for Mistral's older models holds a SentencePiece model.
    inner = tokenizer.tokenizer._model if getattr(tokenizer, "is_spm", False) else tokenizer
    return Vocabulary.from_tokenizer(inner, eos_ids=eos_ids, size=max(size, len(tokenizer)))
