"""Reads the assistant's turn back, whole or piece by piece. The pieces' sizes make no difference.

Calls are read by their own grammar, so a parsed call is always valid. One that is not stays in the content.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any

from constrain._arguments import shown
from constrain.chat.format import reasoning_markers, triggers_in_content
from constrain.chat.grammar import ReplyGrammar, read_calls
from constrain.chat.markup import blanks
from constrain.chat.tools import Signature
from constrain.errors import UsageError
from constrain.grammar.build import repeat, sequence
from constrain.matching import Matcher, text_matcher

Reply = dict[str, Any]
_State = Callable[[], bool]
"""Takes what it can from the buffer, and says whether another state has taken over."""


class ReplyParser:
    """Parses a reply as it streams. `lm.reply_parser(tools)` makes one.

    `feed` and `finish` return what is new, as a dict of `content`, `reasoning` and `tool_calls`. Text that
    may yet turn out to be a marker is held back, and calls come whole.
    """

    def __init__(
        self,
        grammar: ReplyGrammar,
        tools: Sequence[Signature],
        in_reasoning: bool,
        ends: Iterable[str] = (),
        continues: bool = False,
    ) -> None:
        self._format = format = grammar.format
        self._opener, self._closer = map(str.strip, reasoning_markers(format))
        self._ends = [
            end for each in (format.content_closer, format.calls_end, *ends) if (end := each.strip())
        ]
        self._triggers = triggers_in_content(format) if tools else []
        bridge = repeat(grammar.fixed((format.before_calls or "").strip()), 0, 1)
        self._calls = sequence((bridge, blanks(), grammar.calls(tools))) if tools else None
        self._in_reasoning, self._continues_content = in_reasoning, continues and not in_reasoning
        self._reset()

    def _reset(self) -> None:
        self._buffer, self._finished = "", False
        self._new: Reply = {"content": "", "reasoning": "", "tool_calls": []}
        # For the content and the reasoning, once begun, the whitespace that waits for more of them.
        self._gaps = {"content": ""} if self._continues_content else {}
        self._matcher: Matcher | None = None
        self._matched = 0
        self._state: _State = self._first_thought if self._in_reasoning else self._start

    def for_another_reply(self) -> "ReplyParser":
        """A new parser like this one, which need not compile the tools again."""
        parser = copy(self)
        parser._reset()
        return parser

    def feed(self, text: str) -> Reply:
        """Take the next piece of the reply."""
        if not isinstance(text, str):
            raise UsageError(f"a reply is a string, not {shown(text)}")
        if self._finished:
            raise UsageError("this parser has finished its reply: make a new one")
        self._buffer += text
        return self._drain()

    def finish(self) -> Reply:
        """End the reply, and give what was held back."""
        self._finished = True
        return self._drain()

    def _drain(self) -> Reply:
        while self._state():
            pass
        new, self._new = self._new, {"content": "", "reasoning": "", "tool_calls": []}
        return new

    def _go(self, state: _State, skip: int = 0) -> bool:
        self._state, self._buffer, self._matcher = state, self._buffer[skip:], None
        return True

    def _undecided(self, markers: Iterable[str]) -> bool:
        """Whether the buffer, which loses its leading whitespace, may still grow into one of the markers."""
        rest = self._buffer.lstrip()
        if self._continues_content:
            self._gaps["content"] += self._buffer.removesuffix(rest)
        self._buffer = rest
        return not self._finished and any(
            marker.startswith(self._buffer) and marker != self._buffer for marker in markers
        )

    def _start(self) -> bool:
        states = {self._opener: self._reasoning, self._closer: self._start}
        if self._format.content_opener:
            states[self._format.content_opener.lstrip()] = self._content
        if self._undecided(states):
            return False
        for marker, state in states.items():
            if self._buffer.startswith(marker):
                return self._go(state, len(marker))
        return self._take_calls(otherwise=self._content)

    def _first_thought(self) -> bool:
        """Reasoning that the prompt has opened."""
        if self._undecided([self._opener]):
            return False
        if self._format.skips_reasoning:
            return self._take_calls(otherwise=self._reasoning, only_if_all=True)
        return self._go(self._reasoning, len(self._opener) if self._buffer.startswith(self._opener) else 0)

    def _thought_or_calls(self) -> bool:
        """Calls with text after them. They were only thought about, unless that text is an end token."""
        if self._closer in self._buffer:
            return self._go(self._reasoning)
        return self._finished and self._take_calls(otherwise=self._reasoning, only_if_all=True)

    def _reasoning(self) -> bool:
        return bool(self._text_until("reasoning", [self._closer])) and self._go(
            self._start, len(self._closer)
        )

    def _content(self) -> bool:
        marker = self._text_until("content", [self._opener, *self._triggers])
        if marker is None:
            return False
        return self._go(self._late_thought if marker == self._opener else self._calls_after_content)

    def _late_thought(self) -> bool:
        """An opener in mid-content may be a mere mention, so it stays. Nothing up to its closer is a call."""
        return bool(self._text_until("content", [self._closer])) and self._go(self._content)

    def _calls_after_content(self) -> bool:
        return self._take_calls(otherwise=self._rest)

    def _rest(self) -> bool:
        """After a broken call nothing is a call, since it might be a string inside that one."""
        self._text_until("content", [])
        return False

    def _text_until(self, key: str, markers: list[str]) -> str | None:
        """Pass text on, up to the first marker. Whitespace and end tokens wait for more text to follow."""
        buffer = self._buffer
        found = min(((at, marker) for marker in markers if (at := buffer.find(marker)) >= 0), default=None)
        text = buffer[: found[0]] if found else buffer
        if not found and not self._finished:
            text = text[: len(text) - _partial_length(text, [*markers, *self._ends])]
        text = self._without_ends(text)
        if text:
            self._new[key] += self._gaps[key] + text if key in self._gaps else text.lstrip()
            self._gaps[key] = ""
        if found and key in self._gaps:
            self._gaps[key] += buffer[len(text) : found[0]]
        self._buffer = buffer[found[0] if found else len(text) :]
        return found[1] if found else None

    def _without_ends(self, text: str) -> str:
        text = text.rstrip()
        while end := next((end for end in self._ends if text.endswith(end)), None):
            text = text.removesuffix(end).rstrip()
        return text

    def _take_calls(self, otherwise: _State, only_if_all: bool = False) -> bool:
        """Wait while the buffer may be calls. Then take the longest start of it that is."""
        if self._calls is None:
            return self._go(otherwise)
        if self._matcher is None:
            self._matcher, self._matched = text_matcher(self._calls), 0
        if not self._finished and self._matcher.accept_bytes(_encoded(self._buffer[self._matched :])):
            self._matched = len(self._buffer)
            return False
        matcher, data = text_matcher(self._calls), _encoded(self._buffer)
        taken = end = 0
        while matcher.accept_bytes(data[taken : taken + 1] or b"\xff"):
            taken += 1
            end = taken if matcher.can_end else end
        rest = data[end:].decode(errors="surrogatepass") if end else ""
        if end and only_if_all and not self._finished:
            return self._go(self._thought_or_calls)
        if not end or (only_if_all and self._without_ends(rest)):
            return self._go(otherwise)
        matcher.rollback(taken - end)
        spans = ((span.node.label, span.start, span.end) for span in matcher.spans())
        calls = read_calls(spans, data)
        self._new["tool_calls"] += [{"name": call.name, "arguments": call.arguments} for call in calls]
        return self._go(self._content, len(self._buffer) - len(rest))


def parse_reply(parser: ReplyParser, text: str) -> Reply:
    first, last = parser.feed(text), parser.finish()
    return {key: first[key] + last[key] for key in first}


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _partial_length(text: str, markers: Iterable[str]) -> int:
    """How many characters at the end of `text` may be the start of a marker."""
    lengths = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
    return max(lengths, default=0)
