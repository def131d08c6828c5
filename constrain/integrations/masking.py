"""What the adapters share: following tokens that another engine picks, and masking its logits."""

import logging
from collections.abc import Iterable, Sequence
from copy import copy
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from constrain.backends import device
from constrain.decoding.spans.labels import Gen, Limit, SamplingOverride, Search, Select, steering_nodes
from constrain.dsl.values.grammars import Grammar
from constrain.errors import ConstrainError, UsageError
from constrain.integrations.constraints import Constraint
from constrain.matching import Matcher

_log = logging.getLogger(__name__)


def check_maskable(grammar: object) -> Grammar:
    """Raise for what only constrain's own decode loop can honour."""
    if not isinstance(grammar, Grammar):
        raise UsageError(f"expected a grammar such as regex(...) or json(...), not {type(grammar).__name__}")
    for node in steering_nodes(grammar.node):
        match node.label:
            case Limit():
                option = "max_tokens"
            case SamplingOverride():
                option = "temperature or top_p"
            case Gen() if node.label.stop is not None:
                option = "a stop or suffix"
            case Select(method="likelihood") | Search(particles=None):
                option = 'method="likelihood"'
            case Search():
                option = "particles"
            case _:
                continue
        raise UsageError(f"a logits processor only masks, so its grammar cannot have {option}")
    return grammar


@lru_cache(maxsize=256)
def read_maskable(constraint: Constraint) -> Grammar:
    """Requests with one constraint share the grammar, and so its compiled form."""
    return check_maskable(Grammar(constraint.read()))


class RequestMatcher:
    """A matcher for one request of another engine's server, where an error would stop every request.

    After a failure, as at one of `constrain.limits`, it offers only EOS and then refuses that. The engine
    thus ends this request with an error, and not as if its text were valid.
    """

    def __init__(self, matcher: Matcher, stop_ids: Iterable[int] = ()) -> None:
        """`stop_ids` end the request as EOS does, so they are allowed only where the text may end."""
        self._matcher, self._mask = matcher, matcher.vocabulary.new_mask()
        stops = (token for token in stop_ids if 0 <= token < matcher.vocabulary.size)
        self._ends = sorted({*matcher.vocabulary.eos_ids, *stops})
        self._in_text = self.length = 0
        self.failure: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.length > self._in_text

    def restarted(self) -> "RequestMatcher":
        matcher = self._matcher.fork()
        matcher.rollback(self._in_text)
        return RequestMatcher(matcher, self._ends)

    def accept(self, token: int) -> bool:
        """Tokens after the end are only counted, since an engine that runs ahead may have picked some."""
        try:
            if self.failure or not (self.has_ended or self._take(token)):
                return False
        except ConstrainError as error:
            self._fail(error)
            return False
        self.length += 1
        return True

    def _take(self, token: int) -> bool:
        if token in self._ends:
            return self._matcher.can_end
        taken = 0 <= token < self._matcher.vocabulary.size and self._matcher.accept(token)
        self._in_text += taken
        return taken

    def accept_all(self, tokens: Sequence[int]) -> bool:
        """Take all the tokens, or none."""
        before = self.length
        if not (accepted := all(map(self.accept, tokens))):
            self.rollback(self.length - before)
        return accepted

    def rollback(self, count: int) -> None:
        self.length -= count
        if self._in_text > self.length:
            self._matcher.rollback(self._in_text - self.length)
            self._in_text = self.length

    def fill_mask(self, out: NDArray[np.int32]) -> None:
        """`out` is as wide as the model's logits, which may be fewer than the tokenizer's tokens."""
        mask, may_end = self._mask, True
        try:
            if not self.failure:
                self._matcher.fill_mask(mask)
                may_end = self._matcher.can_end
        except ConstrainError as error:
            self._fail(error)
        if self.failure:
            mask.fill(0)
        for token in self._ends:
            byte, bit = mask.view(np.uint8)[token // 8 : token // 8 + 1], np.uint8(1 << token % 8)
            byte[:] = byte | bit if may_end else byte & ~bit
        if not mask[: len(out)].any():
            self._fail(UsageError("the request's stop tokens are all that could continue its constraint"))
            allow_only(self._ends, mask)
        out[:] = mask[: len(out)]

    def _fail(self, error: ConstrainError) -> None:
        _log.error("ending a request whose constraint cannot be followed: %s", error)
        self.failure = str(error)


class Follower:
    """A matcher that keeps up with a row of generated tokens, which may be taken back or may be invalid."""

    def __init__(self, matcher: Matcher) -> None:
        self.tokens: list[int] = []
        self._matcher = matcher
        self._accepted = 0

    @property
    def is_open(self) -> bool:
        """False after EOS, and after an invalid token such as padding or a draft that will be rejected."""
        ended = bool(self.tokens) and self.tokens[-1] in self._matcher.vocabulary.eos_ids
        return self._accepted == len(self.tokens) and not ended

    def fork(self) -> Self:
        twin = copy(self)
        twin.tokens, twin._matcher = self.tokens.copy(), self._matcher.fork()
        return twin

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        if self._accepted > length:
            self._matcher.rollback(self._accepted - length)
            self._accepted = length

    def push(self, token: int) -> None:
        if self.is_open and 0 <= token < self._matcher.vocabulary.size and self._matcher.accept(token):
            self._accepted += 1
        self.tokens.append(token)

    def fill_mask(self, out: NDArray[np.int32]) -> None:
        if self.is_open:
            self._matcher.fill_mask(out)
        else:
            allow_only(self._matcher.vocabulary.eos_ids, out)


def allow_only(tokens: Sequence[int], out: NDArray[np.int32]) -> None:
    out.fill(0)
    for token in tokens:
        out.view(np.uint8)[token // 8] |= 1 << token % 8


def masked(logits: torch.Tensor, masks: NDArray[np.int32]) -> torch.Tensor:
    """A copy of `logits` with -inf where a row's mask has no bit. The masks are unpacked on the device."""
    return device.masked(logits, device.upload(masks, logits.device))
