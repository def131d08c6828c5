"""The two classes that vLLM asks of a structured-output back end. `vllm_plugin` puts them in place."""

from collections.abc import Set
from functools import cached_property
from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.v1.structured_output.backend_types import StructuredOutputBackend, StructuredOutputGrammar

from constrain.errors import ConstrainError
from constrain.integrations.constraints import ANY_OBJECT, Constraint
from constrain.integrations.masking import RequestMatcher, read_maskable
from constrain.integrations.vllm_inputs import read_vocabulary
from constrain.matching import Matcher, Vocabulary


class ConstrainBackend(StructuredOutputBackend):  # type: ignore[misc]
    """vLLM compiles on a pool of threads, where an error fails only its own request."""

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.tokenizer, self.vllm_config.model_config, self.vocab_size)

    def compile_grammar(
        self, request_type: Any, grammar_spec: str, stop_token_ids: Set[int] | None = None
    ) -> "ConstrainGrammar":
        kind = request_type.name.lower().removesuffix("_object")
        source = ANY_OBJECT if request_type.name == "JSON_OBJECT" else grammar_spec
        compact = self.vllm_config.structured_outputs_config.disable_any_whitespace
        try:
            matcher = Matcher(self._vocabulary, read_maskable(Constraint(kind, source, compact=compact)))
        except ConstrainError as error:
            raise VLLMValidationError(str(error)) from error
        return ConstrainGrammar(RequestMatcher(matcher, stop_token_ids or ()))

    def destroy(self) -> None:
        """All that it holds goes with its last reference."""


class ConstrainGrammar(StructuredOutputGrammar):  # type: ignore[misc]
    def __init__(self, matcher: RequestMatcher) -> None:
        self._matcher = matcher

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return self._matcher.accept_all(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        count = 0
        while count < len(tokens) and not self._matcher.has_ended and self._matcher.accept(tokens[count]):
            count += 1
        self._matcher.rollback(count)
        return tokens[:count]

    def rollback(self, num_tokens: int) -> None:
        self._matcher.rollback(num_tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self._matcher.fill_mask(bitmask[batch_index].numpy())

    def is_terminated(self) -> bool:
        return self._matcher.has_ended

    def reset(self) -> None:
        self._matcher.rollback(self._matcher.length)
