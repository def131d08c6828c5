"""A logits processor for vLLM's V2 model runner. A request names its constraint in `extra_args`.

One request must never stop the server: bad constraints are refused on admission, and a later error ends only
the request that caused it. Where `vllm_plugin` is enabled, it takes those requests over and this stays idle.
"""

import logging
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from constrain.dsl.values.grammars import Grammar
from constrain.errors import ConstrainError, MissingDependencyError, UsageError, VocabularyError
from constrain.integrations.masking import Follower, allow_only, masked, read_maskable
from constrain.integrations.vllm_inputs import keyed_constraint, read_vocabulary
from constrain.integrations.vllm_plugin import SWITCH, is_enabled
from constrain.matching import Matcher, text_matcher

try:
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor
except ImportError as error:
    raise MissingDependencyError(
        f"this needs vLLM with its V2 model runner, such as 0.35: {error}"
    ) from error

__all__ = ["ConstrainLogitsProcessor"]

_log = logging.getLogger(__name__)


class ConstrainLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Load it with `--logits-processors constrain.integrations.vllm:ConstrainLogitsProcessor`."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        from vllm.tokenizers import cached_tokenizer_from_config

        if not is_enabled():
            _log.warning(
                "set %s=1, or constraints do not wait for reasoning to end, and beam search drops them",
                SWITCH,
            )
        self._states, config = req_states, vllm_config.model_config
        self._vocabulary = read_vocabulary(
            cached_tokenizer_from_config(config), config, req_states.vocab_size
        )
        self._followers: dict[int, Follower | None] = {}
        """By request slot. None for a request that failed."""

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        try:
            _grammar_of(sampling_params)
        except ConstrainError as error:
            # vLLM turns only this type into a client error.
            raise UsageError(str(error)) from error

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._followers.pop(req_idx, None)
        try:
            if (grammar := _grammar_of(sampling_params)) is not None:
                self._followers[req_idx] = Follower(Matcher(self._vocabulary, grammar))
        except ConstrainError as error:
            self._fail(req_idx, error)
        return req_idx in self._followers

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if self._followers.keys().isdisjoint(ctx.idx_mapping_np.tolist()):
            return logits
        # The step's one wait for the device.
        columns = torch.stack([ctx.expanded_idx_mapping.long(), ctx.pos.long(), ctx.input_ids.long()], dim=1)
        rows = {row: values for row, values in enumerate(columns.tolist()) if values[0] in self._followers}
        masks = np.empty((len(rows), len(self._vocabulary.new_mask())), np.int32)
        for (slot, position, token), mask in zip(rows.values(), masks, strict=True):
            self._fill_mask(slot, position, token, mask)
        index = torch.tensor(list(rows), dtype=torch.long, device=logits.device)
        logits[index] = masked(logits[index], masks)
        return logits

    def _fill_mask(self, slot: int, position: int, token: int, out: NDArray[np.int32]) -> None:
        if (follower := self._followers[slot]) is not None:
            try:
                self._catch_up(follower, slot, position, token)
                follower.fill_mask(out)
                return
            except ConstrainError as error:
                self._fail(slot, error)
        allow_only(self._vocabulary.eos_ids, out)

    def _catch_up(self, follower: Follower, slot: int, position: int, token: int) -> None:
        """Bring the follower to the row whose input is `token`, at `position` of the request's sequence."""
        prompt_length = int(self._states.prompt_len.np[slot])
        if position < prompt_length:
            return
        # Drafts from this position on were rejected.
        follower.truncate(position - prompt_length)
        known = prompt_length + len(follower.tokens)
        # A request that was preempted comes back with output that this slot has not seen.
        missed = self._states.all_token_ids.gpu[slot, known:position].tolist() if known < position else []
        for each in (*missed, token):
            follower.push(each)

    def _fail(self, slot: int, error: ConstrainError) -> None:
        _log.error("ending a request whose constraint cannot be followed: %s", error)
        self._followers[slot] = None


def _grammar_of(params: Any) -> Grammar | None:
    if (constraint := keyed_constraint(params)) is None:
        return None
    grammar = read_maskable(constraint)
    # Compiling finds what reading does not, such as a grammar that nothing matches. Token ids have to wait
    # for the model's vocabulary.
    with suppress(VocabularyError):
        text_matcher(grammar)
    return grammar
