"""The messages of a context, and the text that the chat template has made of them.

A template may change what came before: trim a message, move the system prompt, drop earlier reasoning. So a
new turn is laid out together with the earlier ones. In a long conversation, only the first and the latest
messages are rendered, once it is checked that the template writes those as it did in the whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from constrain.chat.escaping import unescape
from constrain.chat.messages import Message
from constrain.chat.template import Template
from constrain.decoding.prompt.encoding import Piece
from constrain.errors import ChatTemplateError

_WINDOW = 12
"""How many of the latest messages are rendered again."""

_LONG = 40
"""The number of messages from which a conversation is no longer rendered whole."""


class Layout(NamedTuple):
    """The template's text, as `pieces` that take the place of all from `start` on."""

    start: int
    pieces: list[Piece]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Conversation:
    """One step of a conversation. It holds only what it adds to the `earlier` step. Messages are escaped."""

    template: Template
    earlier: "Conversation | None" = None
    added: tuple[Message, ...] = ()
    count: int = 0
    """Of all closed messages."""

    head: tuple[Message, ...] = ()
    """The first messages, up to the user's first."""

    opened: Message | None = None
    """The message that is being written: its role and, if it was given a beginning, that."""

    kept: int = 0
    text: str = ""
    """The template's text is the first `kept` characters of the earlier step's, and then this."""

    end: int = 0
    """Where the template's text ends in the context's text."""

    unbroken: int = 0
    """How many characters at the end of it have had no text from outside a role put among them."""

    @property
    def length(self) -> int:
        return self.kept + len(self.text)

    def _steps(self) -> Iterator["Conversation"]:
        step: Conversation | None = self
        while step is not None:
            yield step
            step = step.earlier

    def messages(self, latest: int | None = None) -> list[Message]:
        backward = (message for step in self._steps() for message in reversed(step.added))
        return list(islice(backward, latest))[::-1]

    def rendered(self, start: int = 0) -> str:
        """The template's text from `start` on."""
        parts, end = [], self.length
        for step in self._steps():
            if end <= start:
                break
            if step.kept < end:
                parts.append(step.text[max(start - step.kept, 0) : end - step.kept])
                end = step.kept
        return "".join(reversed(parts))

    def then(self, added: Sequence[Message], opened: Message | None) -> "Conversation":
        """The next step, with the same text so far. Calls that have no id get one."""
        numbered = tuple(_with_ids(message, self.count + index) for index, message in enumerate(added))
        head = self.head
        for message in numbered:
            if head and head[-1]["role"] == "user":
                break
            head += (message,)
        step = replace(self, earlier=self, added=numbered, count=self.count + len(added), head=head)
        return replace(step, opened=opened, kept=self.length, text="")

    def layout(self) -> Layout:
        """The template's text for this step."""
        template, earlier = self.template, self.earlier
        if earlier and earlier.count >= _LONG and earlier.template is template and template.keeps_old_turns:
            try:
                if layout := self._layout_of_latest(earlier):
                    return layout
            except ChatTemplateError:
                pass  # The template may refuse a part of a conversation that it takes as a whole.
        return Layout(0, _pieces(template.render(self.messages(), self.opened)))

    def _layout_of_latest(self, earlier: "Conversation") -> Layout | None:
        latest = earlier.messages(_WINDOW)
        first = next((at for at, message in enumerate(latest) if message["role"] == "assistant"), None)
        window, new = latest[first:], [*self.added, *filter(None, [self.opened])]
        # The check below says nothing of a kind of message that the window lacks.
        kinds = {*map(_kind, window), *((message["role"], False) for message in window)}
        if first is None or len(self.head) + _WINDOW > earlier.count or not kinds.issuperset(map(_kind, new)):
            return None
        render = self.template.render
        skipped = len(_text(render(self.head, None)))
        before = _text(render([*self.head, *window], earlier.opened))
        after = render([*self.head, *window, *self.added], self.opened)
        start = earlier.length - len(before[skipped:])
        if not 0 <= start < earlier.length or earlier.rendered(start) != before[skipped:]:
            return None
        if not _text(after).startswith(before[:skipped]):
            return None
        return Layout(start, slice_pieces(_pieces(after), skipped))


def _kind(message: Message) -> tuple[str, bool]:
    return message["role"], "tool_calls" in message


def _with_ids(message: Message, number: int) -> Message:
    if "tool_calls" not in message:
        return message
    # Nine letters and digits are an id that every template takes.
    calls = enumerate(message["tool_calls"])
    return message | {"tool_calls": [{"id": f"c{number % 10**5:05}{at:03}", **call} for at, call in calls]}


def _pieces(escaped: str) -> list[Piece]:
    return [Piece(text, special) for text, special in unescape(escaped) if text]


def _text(escaped: str) -> str:
    return "".join(text for text, _ in unescape(escaped))


def slice_pieces(pieces: Sequence[Piece], start: int, end: int | None = None) -> list[Piece]:
    """The pieces that hold the characters from `start` to `end` of their joint text."""
    kept, offset = [], 0
    for text, special in pieces:
        if part := text[max(start - offset, 0) : None if end is None else max(end - offset, 0)]:
            kept.append(Piece(part, special))
        offset += len(text)
    return kept
