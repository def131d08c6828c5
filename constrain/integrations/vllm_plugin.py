"""The plugin that makes constrain a structured-output back end of vLLM, where `CONSTRAIN_VLLM=1` asks for it.

vLLM has no place to register one, so this wraps some of its private methods, in the releases that it knows.
vLLM imports every installed plugin in each of its processes, so nothing here imports vLLM until it is asked.
"""

import json
import os
from collections.abc import Callable
from functools import cache, partialmethod
from typing import Any

import numpy as np

from constrain.errors import MissingDependencyError, UsageError, VocabularyError
from constrain.integrations.constraints import Constraint
from constrain.matching import Vocabulary

SWITCH = "CONSTRAIN_VLLM"

_BACKEND = "constrain"
_RELEASES = ("0.35.", "0.36.")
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

_OF_THE_SERVER = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
"""A request can hold these, but vLLM does not pass them on to a back end."""


def is_enabled() -> bool:
    value = os.environ.get(SWITCH) or "0"
    if value not in ("0", "1"):
        raise UsageError(f"{SWITCH} must be 0 or 1, not {value!r:.40}")
    return value == "1"


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    if not is_enabled():
        return
    import vllm

    if not vllm.__version__.startswith(_RELEASES):
        known = " and ".join(release.rstrip(".") for release in _RELEASES)
        raise MissingDependencyError(f"{SWITCH} works with vLLM {known}, and this is {vllm.__version__}")
    _wrap_methods()


@cache
def _wrap_methods() -> None:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.sampling_params import SamplingParams
    from vllm.v1.structured_output import StructuredOutputManager

    for owner, name, wrapper in (
        (SamplingParams, "_validate_structured_outputs", _admit),
        (StructuredOutputManager, "_get_backend", _get_backend),
        (ChatCompletionRequest, "to_beam_search_params", _search_beams),
        (CompletionRequest, "to_beam_search_params", _search_beams),
    ):
        setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))


def _admit(
    params: Any, original: Callable[..., None], model_config: Any, config: Any, tokenizer: Any
) -> None:
    """This runs on the API's event loop, so it compiles nothing."""
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import StructuredOutputsParams

    try:
        keyed = keyed_constraint(params)
    except UsageError as error:
        raise VLLMValidationError(str(error)) from None
    if keyed is not None:
        value = json.loads(keyed.source) if keyed.kind == "choice" else keyed.source
        params.structured_outputs = StructuredOutputsParams(**{keyed.kind: value})
        params.extra_args = {key: each for key, each in params.extra_args.items() if key not in _KEYS}
    given = params.structured_outputs
    # vLLM's own back end takes a structural tag, and its own check refuses what no back end can serve.
    if given is None or given.structural_tag is not None or tokenizer is None or model_config.is_diffusion:
        original(params, model_config, config, tokenizer)
        return
    if name := next((name for name in _OF_THE_SERVER if getattr(given, name)), None):
        raise VLLMValidationError(f"{name} cannot be set by a request")
    given._backend = _BACKEND


def _get_backend(manager: Any, original: Callable[..., Any], name: str) -> Any:
    from constrain.integrations.vllm_backend import ConstrainBackend

    if name == _BACKEND and name not in manager.backends:
        config = manager.vllm_config
        manager.backends[name] = ConstrainBackend(
            config, manager.tokenizer, config.model_config.get_vocab_size()
        )
    return original(manager, name)


def _search_beams(request: Any, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    from vllm.exceptions import VLLMValidationError

    if request.extract_structured_outputs() is not None or _keys_in(request.vllm_xargs):
        raise VLLMValidationError("beam search would drop the constraint", parameter="use_beam_search")
    return original(request, *arguments, **keywords)


def _keys_in(arguments: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (arguments or {}).items() if key.startswith("constrain_")}


def keyed_constraint(params: Any) -> Constraint | None:
    """The constraint that a request gives under a key of our own, if it does."""
    if not (given := _keys_in(params.extra_args)):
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
