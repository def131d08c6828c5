"""Conversations, laid out by the tokenizer's own template and by nothing else.

At each turn the whole conversation is rendered again, since a template may change what came before: trim a
message, move the system prompt, drop earlier reasoning.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from constrain.backends.base import Backend
from constrain.decoding.prompt.encoding import Piece, special_spellings
from constrain.errors import ChatTemplateError, UsageError

Message = tuple[str, str]
"""A role and its content."""

# Unicode sets these code points aside for programs. Content that holds one is escaped like the rest.
_ESCAPE, _END = "\ufdd0", "\ufdd1"
_ESCAPED = re.compile(f"{_ESCAPE}([0-9]+){_END}")
_HOLE = f"{_ESCAPE}{_END}"


@dataclass(frozen=True, slots=True)
class Conversation:
    """The closed messages of a context, and what the template has laid out so far."""

    messages: tuple[Message, ...] = ()
    role: str | None = None
    """The role that is open."""

    rendered: str = ""
    """The template's text, up to the open role's content."""

    end: int = 0
    """Where `rendered` ends in the context's text."""

    unbroken: int = 0
    """How many characters at the end of `rendered` have had no text from outside a role put among them."""


def read_messages(given: Iterable[Mapping[str, str]]) -> tuple[Message, ...]:
    messages = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else []
    if not messages:
        raise UsageError("messages must be a list of at least one {'role': ..., 'content': ...}")
    for index, message in enumerate(messages):
        well_formed = isinstance(message, Mapping) and set(message) == {"role", "content"}
        if not (well_formed and all(isinstance(each, str) for each in message.values()) and message["role"]):
            raise UsageError(
                f"message {index} must hold a role and a content, both strings, and nothing else"
            )
    return tuple((message["role"], message["content"]) for message in messages)


def render_opened(backend: Backend, messages: Sequence[Message], role: str) -> list[Piece]:
    """The conversation up to where the content of a new message begins."""
    if role == "assistant" and messages:
        return _render(backend, messages, generation_prompt=True)
    try:
        return _render(backend, messages, holes=[role])
    except ChatTemplateError:
        if role != "system":
            raise
        # Some templates lay out a system message only together with the user's first.
        return _render(backend, messages, holes=[role, "user"])


def render_closed(backend: Backend, messages: Sequence[Message]) -> list[Piece] | None:
    """The whole conversation, or None if its last message is a system one that waits for a user's."""
    if messages[-1][0] == "system":
        try:
            _render(backend, messages[:-1], holes=["system"])
        except ChatTemplateError:
            return None
    return _render(backend, messages)


def _render(
    backend: Backend,
    messages: Sequence[Message],
    *,
    holes: Sequence[str] = (),
    generation_prompt: bool = False,
) -> list[Piece]:
    """The template's text. With `holes`, messages of those roles follow, and it ends at the first one's
    content."""
    hidden: list[str] = []

    def hide(match: re.Match[str]) -> str:
        hidden.append(match.group())
        return f"{_ESCAPE}{len(hidden) - 1}{_END}"

    risky = re.compile(f"{_ESCAPE}|{special_spellings(backend.vocabulary).pattern}")
    escaped = [{"role": risky.sub(hide, role), "content": risky.sub(hide, text)} for role, text in messages]
    for index, role in enumerate(holes):
        escaped.append({"role": risky.sub(hide, role), "content": "?" if index else _HOLE})
    text = backend.tokenizer.render_chat(escaped, generation_prompt=generation_prompt)
    if holes:
        text, found, _ = text.partition(_HOLE)
        if not found:
            raise ChatTemplateError(f"the chat template leaves out a message of the role {holes[0]!r:.40}")
    parts = _ESCAPED.split(text)
    return [Piece(hidden[int(part)]) if index % 2 else Piece(part, True) for index, part in enumerate(parts)]
