"""Writing a pick, and the ways in which a span ends: a stop, a token that does not continue it, its budget.

The cursor and the output hold the same text, but for the beginning of a stop that the grammar cannot take.
"""

from collections.abc import Iterable
from typing import NamedTuple

from constrain.backends.base import Backend
from constrain.decoding.prompt.encoding import splits_word
from constrain.decoding.spans import budget
from constrain.decoding.spans.cursor import Cursor, OpenSpan, RewindableMatcher
from constrain.decoding.spans.labels import Gen, Limit, Select, past_options
from constrain.decoding.spans.output import Output
from constrain.decoding.spans.stops import StopMatch, find_stop
from constrain.errors import MatchError, VocabularyError
from constrain.grammar.nodes import Marked, Node
from constrain.matching import Matcher


class BudgetCut(NamedTuple):
    """A span that its budget ended. The model's own text goes up to `at`."""

    start: int
    at: int
    end: int


class Writer:
    def __init__(self, backend: Backend, cursor: Cursor, output: Output) -> None:
        self._backend, self._vocabulary = backend, backend.vocabulary
        self.cursor, self.output = cursor, output
        self._has_stops = any(isinstance(node.label, Gen) and node.label.stop for node in cursor.nodes)
        self._ended = False
        self._begun_stop: StopMatch | None = None
        self._spellable: Node | None = None
        self.stuck = False
        """A pick neither went on with the text nor ended anything, which only a wrong mask can cause."""

        self.ended_freely = False
        """Whether the text ends where the model or a budget ended it, with nothing forced since."""

        self.cuts: list[BudgetCut] = []
        self.stop_texts: dict[tuple[Marked, int], bytes] = {}
        """By the gen's node and end."""

    @property
    def done(self) -> bool:
        return self._ended or (self.cursor.matcher.must_end and not self.cursor.active(Gen))

    @property
    def has_unmatched_bytes(self) -> bool:
        """Whether the output has bytes that the grammar did not take, such as the beginning of a stop."""
        return len(self.output.data) > self.cursor.offset

    @property
    def visible(self) -> int:
        """How many bytes of the output are not the beginning of a stop."""
        return self._begun_stop.start if self._begun_stop and not self.done else len(self.output.data)

    @property
    def settled(self) -> int:
        """How many bytes of the output nothing can take back, or 0 where that is not known."""
        is_safe = not self.has_unmatched_bytes and budget.keeps_text(
            self._vocabulary, self.cursor, self.output
        )
        return self.visible if is_safe else 0

    def overrun_grammar(self) -> tuple[Node, bytes] | None:
        """Where a token may run past a span's end: what the model may write there, and has written."""
        if (overrun_grammar := self._overrun_grammar()) and overrun_grammar[0] is not self._spellable:
            try:
                Matcher(self._vocabulary, overrun_grammar[0])
            except VocabularyError:
                # A small vocabulary may have no token for a stop, or for anything after an option.
                return None
            self._spellable = overrun_grammar[0]
        return overrun_grammar

    def _overrun_grammar(self) -> tuple[Node, bytes] | None:
        cursor, data = self.cursor, self.output.data
        for span, label in cursor.active(Gen):
            if label.allowed_text and cursor.can_close(span):
                return label.allowed_text, bytes(data[span.start :])
            if label.stop:
                return label.stop.overrun_grammar, bytes(data[span.start :])
        for span, choice in cursor.active(Select)[:1]:
            if choice.options and choice.overrun_grammar and not cursor.ending() and not span.decided:
                text = bytes(data[span.start :])
                if not cursor.closings(span.node, span.start):
                    return choice.overrun_grammar, text
                # An option that the text has already passed cannot end in the next token.
                if left := tuple(option for option in choice.options if option.startswith(text)):
                    return past_options(left), text
        return None

    def begin_with(self, given: bytes) -> None:
        if given:
            taken = self.cursor.feed(given)
            if taken < len(given):
                raise MatchError(f"the constraint does not allow {given[taken:]!r:.40} after byte {taken}")
            self.output.rewrite(0, given)
            self._begun_stop = self._find_stop(0)

    def take(
        self, token: int, log_prob: float | None, ending: RewindableMatcher | None, *, forced: bool
    ) -> bool:
        """Write a pick. False if it ended a span instead, in which case at most a head of it stays."""
        cursor, output = self.cursor, self.output
        start, has_unmatched_bytes = cursor.offset, self.has_unmatched_bytes
        self.ended_freely = False
        if token in self._vocabulary.special_ids:
            self._drop_unmatched_bytes()
            is_end = has_unmatched_bytes or (token in self._vocabulary.eos_ids and cursor.matcher.can_end)
            if is_end or not cursor.feed_special(token):
                self._close(ending)
                return False
            output.add(token, log_prob, forced=forced, picked=True)
            self._begun_stop = None
            return True

        # Where nothing can end yet, only a token with a stop or the end of an option runs past the grammar.
        ending = ending or next((span for span, _ in cursor.active(Select)), None)
        output.add(token, log_prob, forced=forced, picked=True)
        if not has_unmatched_bytes:
            cursor.feed(output.tokens[-1].data)
        found = self._begun_stop = self._find_stop(start)
        if found and found.end is not None:
            stop_text = bytes(output.data[found.start : found.end])
            self.stop_texts[found.span.node, found.start] = stop_text
            self._close_at(found.span, found.start)
            return False
        if not self.has_unmatched_bytes:
            return True
        if found:
            cursor.rewind(found.start)
            if found.span in cursor.active_since(found.start):
                return True
            # The span's text cannot change, and its stop is not captured, so the stop need not be completed.
            self._close_at(found.span, found.start)
        else:
            self._close_at(ending, self._last_end(ending, start))
        return False

    def _find_stop(self, token_start: int) -> StopMatch | None:
        if not self._has_stops:
            return None
        since = self._begun_stop.start if self._begun_stop else token_start
        for span in self.cursor.active_since(token_start):
            label = span.node.label
            if isinstance(label, Gen) and label.stop:
                found = find_stop(self.cursor, span, label.stop, self.output.data, since)
                if found:
                    return found
        return None

    def _last_end(self, ending: RewindableMatcher | None, start: int) -> int:
        """The last offset in the token after `start` at which `ending` can close without breaking a word."""
        cursor = self.cursor
        token = bytes(self.output.data[start:])
        for offset in range(cursor.offset, start, -1):
            cursor.rewind(offset)
            if ending and cursor.can_close(ending) and not splits_word(token, offset - start):
                return offset
        return start

    def _drop_unmatched_bytes(self) -> None:
        if self.has_unmatched_bytes:
            self.output.rewrite(self.cursor.offset)

    def _close_at(self, span: RewindableMatcher | None, offset: int) -> None:
        self.cursor.rewind(offset)
        self.output.rewrite(offset)
        self._close(span)

    def _close(self, span: RewindableMatcher | None) -> None:
        cursor = self.cursor
        self.output.finish_healing()
        self._begun_stop, self.ended_freely = None, True
        if not isinstance(span, OpenSpan):
            self._ended, self.stuck = True, not cursor.matcher.can_end
        elif span.start < cursor.offset or not cursor.has_closed(span.node):
            self.stuck = not cursor.close(span)
        else:
            self._leave_repeat(span.node)

    def _leave_repeat(self, node: Marked) -> None:
        """Leave a repeat whose span keeps ending empty, by the shortest way to a later span or the end."""
        cursor = self.cursor
        later = [
            each
            for each in cursor.nodes[cursor.nodes.index(node) :]
            if isinstance(each.label, Gen | Select) and not cursor.has_closed(each)
        ]
        ids = budget.shortest_ending(self._vocabulary, cursor.matcher)
        if ids is None:
            raise VocabularyError("the model's tokens cannot spell the shortest valid text")
        for token in ids:
            if cursor.enter_any(later):
                return
            budget.write_tokens(self._vocabulary, cursor, self.output, [token])
        self._ended = not cursor.enter_any(later)

    def spent_budget(self) -> tuple[OpenSpan, int] | None:
        """The innermost active span that has no token left, and its limit."""
        for span, label in self.cursor.active(Limit):
            if self.output.count(span.start, len(self.output.data)) >= label.max_tokens:
                return span, label.max_tokens
        return None

    def close_at_limit(self, span: OpenSpan, limit: int) -> int:
        """End a span within its budget. Returns the offset from which the text is not the model's."""
        self._drop_unmatched_bytes()
        at = self.cursor.offset
        if not self.cursor.can_close(span) or self.output.count(span.start, at) > limit:
            at = budget.close_within_budget(self._backend, self.cursor, self.output, span, limit)
        self.cuts = [cut for cut in self.cuts if cut.end <= at] + [
            BudgetCut(span.start, at, self.cursor.offset)
        ]
        self._close(span)
        return at

    def fill(self, span: OpenSpan, texts: Iterable[bytes]) -> int:
        """Make a span the first of `texts` that the budgets around it have room for.

        Returns the offset from which the text is not the model's.
        """
        cursor, output = self.cursor, self.output
        cursor.rewind(span.start)
        self._ended, limits, tight = False, cursor.active(Limit), None
        for text in texts:
            trial = output.rewritten(span.start, text)
            end = span.start + len(text)
            over = [each for each in limits if trial.count(each[0].start, end) > each[1].max_tokens]
            if not over:
                cursor.feed(text)
                output.rewrite(span.start, text)
                self._close(span)
                self.ended_freely = False
                self.cuts += [BudgetCut(tight[0].start, span.start, end)] if tight else []
                return span.start
            tight = over[0]
        assert tight is not None
        output.rewrite(span.start)
        return self.close_at_limit(tight[0], tight[1].max_tokens)
