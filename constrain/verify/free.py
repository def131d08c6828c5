"""The same prompt with no constraint, which a constrained run must equal wherever it can.

It is decoded here, from the scorer's logits, so it shares neither a cache nor a loop with the run.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from constrain import decoding
from constrain.decoding.prompt.healing import HealingPoint, find_healing_points, running_past
from constrain.grammar.nodes import Node
from constrain.matching import Matcher
from constrain.verify.causes import Finding
from constrain.verify.records import Cause
from constrain.verify.scorer import Ids, LogProbs, Walk, top_indexes
from constrain.verify.wording import quoted

_LOOK_AHEAD = 2
"""How many invalid tokens may go by in search of one that shows what the model wanted."""


class _Pick(NamedTuple):
    ids: Ids
    token: int
    data: bytes


class FreeRun:
    """Greedy generation, until the answer is known and `wants_more` is false for the text."""

    def __init__(
        self,
        context: decoding.Context,
        grammar: Node,
        wants_more: Callable[[bytes], bool],
        *,
        heal: bool,
        max_tokens: int,
    ) -> None:
        self._vocabulary = vocabulary = context.backend.vocabulary
        self._prompt = context.ids
        self._healing_points = find_healing_points(vocabulary, context.state) if heal else []
        self._room = context.backend.context_size
        self._wants_more, self._left = wants_more, max_tokens
        self._matcher: Matcher | None = Matcher(vocabulary, grammar)
        self._picks: list[_Pick] = []
        self._invalid = 0
        self.text = b""
        self.answer: bytes | None = None
        """The text up to the first token that leaves the constraint, if the constraint may end there."""

        self.trimmed = False
        """Whether the answer ends inside that token."""

    def walk(self) -> Walk:
        ids, going = self._prompt, True
        for healing_point in self._healing_points:
            before = self._prompt[: healing_point.position]
            seen = before or self._vocabulary.eos_ids[:1]
            token = self._best_at(healing_point, (yield seen))
            if token != healing_point.own[0]:
                ids, going = (*before, token), self._write(seen, token, len(healing_point.prefix))
                break
            self._picks.append(_Pick(seen, token, b""))
        # A model that rambles to the end of its context has not made the constrained run fail.
        while going and len(ids) <= (self._room or len(ids)):
            token = self._best((yield ids))
            ids, going = (*ids, token), self._write(ids, token, 0)
        if self._matcher and self._matcher.can_end:
            self.answer = self._matcher.text

    def _best_at(self, healing_point: HealingPoint, values: LogProbs) -> int:
        tokens = sorted([healing_point.own[0], *running_past(self._vocabulary, healing_point.prefix)])
        return tokens[int(values[tokens].argmax())]

    def _best(self, values: LogProbs) -> int:
        """The top token, but for empty ones and the padding of the logits."""
        tokens, ends = self._vocabulary.tokens, self._vocabulary.eos_ids
        among = np.arange(len(values)) < len(tokens)
        while not tokens[top := int(top_indexes(values, 1, among)[0])] and top not in ends:
            among[top] = False
        return top

    def _write(self, ids: Ids, token: int, healed: int) -> bool:
        """Add a token less its first `healed` bytes, and say whether to go on."""
        is_special, ends = token in self._vocabulary.special_ids, token in self._vocabulary.eos_ids
        # The markers around a tool call may be special tokens, and are then part of the text.
        is_marker = is_special and self._matcher is not None and self._matcher.allows(token)
        is_marker &= not (ends and self._matcher is not None and self._matcher.can_end)
        ends = (ends or is_special) and not is_marker
        data = b"" if ends else self._vocabulary.tokens[token][healed:]
        self._picks.append(_Pick(ids, token, data))
        self.text, self._left = self.text + data, self._left - 1
        if self._matcher and not (
            self._matcher.accept(token) if is_marker else self._matcher.accept_bytes(data)
        ):
            self.trimmed = bool(self._matcher.viable_length(data))
            self.answer, self._matcher = _ended(self._matcher, data), None
        if self._matcher:
            settled = self._matcher.must_end
        else:
            self._invalid += 1
            settled = self.answer is not None or bool(data.strip()) or self._invalid >= _LOOK_AHEAD
        return not ends and self._left > 0 and (not settled or self._wants_more(self.text))

    def first_divergence(self, made: Sequence[decoding.Step]) -> tuple[int, Finding] | None:
        """Where and why a run with no flag at that step left this one."""
        for index, (theirs, ours) in enumerate(zip(self._picks, made, strict=False)):
            if theirs.ids != ours.feed.ids:
                return index, (Cause.BOUNDARY, "The free run saw other token ids for the same text.")
            if theirs.token != ours.token:
                wrote = quoted(theirs.data.decode(errors="backslashreplace"))
                detail = f"On the same ids, fed another way, the free run wrote {wrote}."
                return index, (Cause.NUMERICS, detail)
        return None


def _ended(matcher: Matcher, data: bytes) -> bytes | None:
    """The answer, given the token that leaves. Of `"\\n\\n"` an option may keep one newline."""
    viable = matcher.viable_length(data)
    if viable and not data[viable:].strip():
        matcher.accept_bytes(data[:viable])
    return matcher.text if matcher.can_end else None
