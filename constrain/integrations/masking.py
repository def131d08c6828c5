"""What the adapters share: following tokens that another engine picks, and masking its logits."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from constrain.backends import device
from constrain.decoding.spans.labels import Gen, Limit, SamplingOverride, Search, Select, steering_nodes
from constrain.dsl.values.grammars import Grammar
from constrain.errors import UsageError
from constrain.matching import Matcher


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
