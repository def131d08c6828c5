"""A grammar back end for SGLang: `--grammar-backend constrain`."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from sglang.srt.arg_groups.choices import add_grammar_backend_choices
from sglang.srt.constrained.base_grammar_backend import (
    BaseGrammarBackend,
    BaseGrammarObject,
    GrammarStats,
    InvalidGrammarObject,
    register_grammar_backend,
)
from sglang.srt.constrained.reasoner_grammar_backend import ReasonerGrammarBackend
from sglang.srt.constrained.torch_ops.token_filter_torch_ops import set_token_filter_torch
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.runtime_context import get_serving

from constrain.backends import device
from constrain.errors import ConstrainError, MatchError, UsageError
from constrain.integrations.constraints import Constraint
from constrain.integrations.masking import RequestMatcher, read_maskable
from constrain.matching import Matcher, Vocabulary

_ANY_JSON = "$$ANY$$"


def register() -> None:
    """The entry point in `sglang.srt.plugins`."""
    register_grammar_backend("constrain", _create)
    add_grammar_backend_choices(["constrain"])


def _create(server_args: Any, tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int] | None) -> Any:
    """SGLang makes only its own back ends wait for the reasoning to end, so ours is wrapped here."""
    serving = get_serving()
    if serving.constrained_json_max_whitespace_cnt is not None:
        raise UsageError("constrain takes --constrained-json-whitespace-pattern in place of a count")
    backend = ConstrainBackend(tokenizer, vocab_size, list(eos_token_ids or ()))
    if not serving.reasoning_parser:
        return backend
    parser = ReasoningParser(model_type=serving.reasoning_parser, stream_reasoning=False, tokenizer=tokenizer)
    if not parser.detector.get_think_end_token_ids(tokenizer):
        return backend
    return ReasonerGrammarBackend(backend, parser, tokenizer, serving.enable_strict_thinking)


class _Bitmasks:
    """SGLang asks both the back end and its grammars for these. The layout is that of its own back ends."""

    @staticmethod
    def allocate_vocab_mask(vocab_size: int, batch_size: int, device: Any) -> torch.Tensor:
        return torch.full((batch_size, -(-vocab_size // 32)), -1, dtype=torch.int32, device="cpu")

    @staticmethod
    def reset_vocab_mask(vocab_mask: torch.Tensor) -> None:
        vocab_mask.fill_(-1)

    @staticmethod
    def move_vocab_mask(vocab_mask: torch.Tensor, device: Any) -> torch.Tensor:
        return vocab_mask.to(device, non_blocking=True)

    @staticmethod
    def apply_vocab_mask(logits: torch.Tensor, vocab_mask: torch.Tensor) -> None:
        logits.copy_(device.masked(logits, vocab_mask))


class ConstrainBackend(_Bitmasks, BaseGrammarBackend):  # type: ignore[misc]
    is_support_token_filter = True
    set_token_filter = staticmethod(set_token_filter_torch)

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: list[int]) -> None:
        super().__init__()
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        size = max(vocab_size, len(tokenizer))
        self._vocabulary = Vocabulary.from_tokenizer(tokenizer, eos_ids=eos_ids, size=size)
        self._compact = get_serving().constrained_json_disable_any_whitespace
        self._whitespace = get_serving().constrained_json_whitespace_pattern

    def dispatch_json(self, key_string: str) -> Any:
        source = "true" if key_string == _ANY_JSON else key_string
        return self._compile(
            Constraint("json", source, compact=self._compact, whitespace_pattern=self._whitespace)
        )

    def dispatch_regex(self, key_string: str) -> Any:
        return self._compile(Constraint("regex", key_string))

    def dispatch_ebnf(self, key_string: str) -> Any:
        return self._compile(Constraint("grammar", key_string))

    def dispatch_structural_tag(self, key_string: str) -> Any:
        """SGLang writes these for tool calls, in xgrammar's own format. They can share a batch with ours."""
        return self._xgrammar.dispatch_structural_tag(key_string)

    @cached_property
    def _xgrammar(self) -> Any:
        from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend

        return XGrammarGrammarBackend(
            self._tokenizer,
            vocab_size=self._vocab_size,
            model_eos_token_ids=self._eos_ids or None,
            any_whitespace=not self._compact,
        )

    def _compile(self, constraint: Constraint) -> Any:
        try:
            matcher = Matcher(self._vocabulary, read_maskable(constraint))
        except ConstrainError as error:
            return InvalidGrammarObject(str(error))
        return ConstrainGrammar(RequestMatcher(matcher), GrammarStats(dispatch_type=constraint.kind))


class ConstrainGrammar(_Bitmasks, BaseGrammarObject):  # type: ignore[misc]
    def __init__(self, matcher: RequestMatcher, stats: Any) -> None:
        super().__init__()
        self._matcher, self.grammar_stats = matcher, stats

    def accept_token(self, token: int) -> None:
        # SGLang ends the request on a ValueError, which this is.
        if not self.try_accept_tokens([token]):
            raise MatchError(self._matcher.failure or f"the constraint does not allow token {token}")

    def try_accept_tokens(self, tokens: list[int]) -> bool:
        if (accepted := self._matcher.accept_all(tokens)) and tokens:
            self.current_token = tokens[-1]
        return accepted

    def rollback(self, k: int) -> None:
        self._matcher.rollback(k)

    def is_terminated(self) -> bool:
        return self._matcher.has_ended

    def fill_vocab_mask(self, vocab_mask: torch.Tensor, idx: int) -> None:
        self._matcher.fill_mask(vocab_mask[idx].numpy())

    def copy(self) -> "ConstrainGrammar":
        """The same grammar at its start, which is what SGLang's cache wants."""
        stats = GrammarStats(dispatch_type=self.grammar_stats.dispatch_type, is_cache_hit=True)
        return ConstrainGrammar(self._matcher.restarted(), stats)
