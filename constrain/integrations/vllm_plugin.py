"""The plugin that makes constrain a structured-output back end of vLLM, where `CONSTRAIN_VLLM=1` asks for it.

vLLM has no place to register one, so this wraps some of its private methods, in the releases that it knows.
vLLM imports every installed plugin in each of its processes, so nothing here imports vLLM until it is asked.
"""

import json
import os
from collections.abc import Callable
from functools import cache, partialmethod
from typing import Any

from constrain.errors import MissingDependencyError, UsageError
from constrain.integrations.vllm_inputs import keyed_constraint, our_keys

SWITCH = "CONSTRAIN_VLLM"

_BACKEND = "constrain"
_RELEASES = ("0.35.", "0.36.")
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
        ours = our_keys(params.extra_args)
        params.extra_args = {key: each for key, each in params.extra_args.items() if key not in ours}
    given = params.structured_outputs
    # vLLM's own back end takes a structural tag, and its own check refuses what no back end can serve.
    if given is None or given.structural_tag is not None or tokenizer is None or model_config.is_diffusion:
        original(params, model_config, config, tokenizer)
        return
    if name := next((name for name in _OF_THE_SERVER if getattr(given, name)), None):
        raise VLLMValidationError(f"{name} cannot be set by a request")
    if config.disable_additional_properties:
        raise VLLMValidationError(f"{SWITCH} does not take the server's disable_additional_properties")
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

    if request.extract_structured_outputs() is not None or our_keys(request.vllm_xargs):
        raise VLLMValidationError("beam search would drop the constraint", parameter="use_beam_search")
    return original(request, *arguments, **keywords)
