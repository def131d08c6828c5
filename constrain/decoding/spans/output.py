"""The tokens that a run has written, on the buffer of its prompt. They can be taken back to any byte."""

from bisect import bisect_left, bisect_right
from copy import copy

from constrain.backends.base import Backend
from constrain.decoding.prompt.encoding import spell
from constrain.decoding.prompt.healing import HealingPoint, healed_spelling
from constrain.decoding.prompt.overflow import non_empty
from constrain.decoding.prompt.token_buffer import TokenState
from constrain.decoding.records import Token


class Output:
    def __init__(self, backend: Backend, state: TokenState, healing_points: list[HealingPoint]) -> None:
        self._backend, self._start = backend, state
        buffer = non_empty(backend, state.buffer)
        self._healing_points = {each.position: each for each in healing_points}
        self._prompt_length = len(buffer)
        self.buffer = buffer.truncated(healing_points[0].position) if healing_points else buffer
        """While healing goes on, it ends inside the prompt."""

        self.tokens: list[Token] = []
        self.ends: list[int] = []
        """The offset in `data` at which each token ends."""

        self.data = bytearray()
        self._picked = 0

    @property
    def healing_point(self) -> HealingPoint | None:
        """The healing point that has been reached, if healing still goes on."""
        if self.tokens:
            return None
        return self._healing_points.get(len(self.buffer))

    @property
    def ends_in_a_pick(self) -> bool:
        return 0 < self._picked == len(self.tokens)

    @property
    def retokenize_count(self) -> int:
        """How many tokens at the end the model had no say in, if they can be tokenised again as text."""
        vocabulary = self._backend.vocabulary
        ids = [token.id for token in self.tokens[self._picked :]]
        data = b"".join(vocabulary.tokens[token] for token in ids)
        is_text = vocabulary.special_ids.isdisjoint(ids) and data.decode(errors="ignore").encode() == data
        return len(ids) if is_text and len(ids) <= len(self.buffer.pending) else 0

    def count(self, start: int, end: int) -> int:
        """How many tokens overlap these bytes."""
        return bisect_left(self.ends, end) - bisect_right(self.ends, start) + 1 if start < end else 0

    def keep_own(self, point: HealingPoint) -> None:
        """Put back the prompt's own tokens, up to the next healing point."""
        later = (position for position in self._healing_points if position > point.position)
        self.buffer = self.buffer.extended(point.own[: next(later, self._prompt_length) - point.position])

    def finish_healing(self) -> None:
        if point := self.healing_point:
            self.buffer = self.buffer.extended(point.own)

    def add(self, token: int, log_prob: float | None, *, forced: bool, picked: bool = False) -> None:
        """Write a token. At a healing point it must run past the prompt."""
        point = self.healing_point
        data = self._backend.vocabulary.tokens[token][len(point.prefix) if point else 0 :]
        self.buffer = self.buffer.extended((token,))
        self.tokens.append(Token(token, data, log_prob, forced))
        self.data += data
        self.ends.append(len(self.data))
        if picked:
            self._picked = len(self.tokens)

    def rewrite(self, offset: int, data: bytes = b"") -> None:
        """Put `data` in place of the text after `offset`. The head of a token that is cut is spelled anew."""
        whole = bisect_right(self.ends, offset)
        start = self.ends[whole - 1] if whole else 0
        head = bytes(self.data[start:offset])
        cut = self.tokens[whole] if head and not data else None
        self.buffer = self.buffer.truncated(len(self.buffer) - len(self.tokens) + whole)
        del self.tokens[whole:], self.ends[whole:], self.data[start:]
        self._picked = min(self._picked, whole)
        for index, token in enumerate(self._spelling(head + data)):
            if cut is None or cut.log_prob is None:
                self.add(token, None, forced=True)
            else:
                # The model picked the token that was cut, so its head keeps that log-probability.
                self.add(token, 0.0 if index else cut.log_prob, forced=cut.forced)

    def _spelling(self, data: bytes) -> list[int]:
        """The ids to write for `data`. This settles any healing."""
        while point := self.healing_point:
            if healed := healed_spelling(self._backend, point, data):
                return healed
            self.keep_own(point)
        return spell(self._backend, data)

    def rewritten(self, offset: int, data: bytes = b"") -> "Output":
        """A copy, after `rewrite`."""
        twin = copy(self)
        twin.tokens, twin.ends, twin.data = self.tokens.copy(), self.ends.copy(), self.data.copy()
        twin.rewrite(offset, data)
        return twin

    def state_at(self, offset: int) -> TokenState:
        """The context's state at a byte of the output."""
        if not offset:
            return self._start
        return self._start._replace(buffer=self.rewritten(offset).buffer, retokenize_count=0)
