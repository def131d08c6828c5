"""A context as JSON and back. Passes are stored once each, as a tree, since outputs share most of theirs.

In version 1 a message is a role and its unescaped content, and a conversation has no tools or variables.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, Strict, ValidationError

from constrain.backends.base import Backend, Feed
from constrain.chat import ReplyFormat, read_messages
from constrain.chat.escaping import escape
from constrain.chat.messages import plain_json
from constrain.chat.template import Template
from constrain.decoding.prompt.chat import Conversation
from constrain.decoding.prompt.encoding import Append, Piece
from constrain.decoding.prompt.token_buffer import TokenBuffer, TokenState
from constrain.errors import StateError

VERSION = 2

Count = Annotated[int, Strict(), Field(ge=0)]
Flag = Annotated[bool, Strict()]
# JSON can spell a lone surrogate, which no tokenizer takes.
Text = Annotated[str, Strict(), AfterValidator(lambda text: text.encode().decode())]
_Json = Annotated[dict[str, Any], AfterValidator(lambda value: plain_json(value, "it"))]


class Saved(BaseModel):
    """A part of a saved state, as it must be to be loaded."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Feed(Saved):
    after: Count
    ids: list[Count]


class _Prompt(Saved):
    pieces: list[tuple[Text, Flag]]


class _Output(_Prompt):
    feed: Count
    pending: list[Count]
    sealed: Count
    loose: Count
    drawn: tuple[Annotated[int, Strict()], Count]


class _Rendered(Saved):
    rendered: Text
    end: Count
    unbroken: Count


class _Chat1(_Rendered):
    messages: list[tuple[Text, Text]]
    role: Text | None


class _Function(Saved, extra="allow"):
    name: Text
    description: Text
    parameters: _Json


class _Chat(_Rendered):
    messages: list[_Json]
    opened: _Json | None
    tools: list[_Json]
    variables: _Json
    reply_format: _Json | None


class _Chain(Saved):
    version: Count
    passes: Literal["whole", "appends", "blocks"]
    feeds: list[_Feed]
    appends: list[_Prompt | _Output]
    chat: dict[str, Any]


class Chain(NamedTuple):
    """A context laid flat: each append, with the state after it if it is the output of a run."""

    passes: str
    links: list[tuple[Append, TokenState | None]]
    chat: Conversation


@contextmanager
def reporting_damage(subject: str) -> Iterator[None]:
    """Turn what goes wrong in reading saved JSON into one short `StateError`."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise StateError(f"{subject} is damaged: {place!a:.60}: {first['msg']:.80}") from None
    except KeyError as error:
        raise StateError(f"{subject} is damaged: {error!s:.60} is missing") from None
    except (IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise StateError(f"{subject} is damaged: {error!s:.100}") from None


def dump_chain(chain: Chain) -> dict[str, Any]:
    numbers = {Feed(): 0}
    feeds: list[dict[str, Any]] = []

    def number(feed: Feed) -> int:
        new, known = [], feed
        while known not in numbers and known.parent is not None:
            new.append(known)
            known = known.parent
        for each in reversed(new):
            feeds.append({"after": numbers[known], "ids": list(each.last)})
            numbers[each], known = len(feeds), each
        return numbers[feed]

    appends = []
    for pieces, state in chain.links:
        append: dict[str, Any] = {"pieces": [list(piece) for piece in pieces]}
        if state is not None:
            append |= {"feed": number(state.buffer.closed), "pending": list(state.buffer.pending)}
            append |= {
                "sealed": state.sealed,
                "loose": state.retokenize_count,
                "drawn": list(state.rng_position),
            }
        appends.append(append)
    chat = _dump_chat(chain.chat)
    return {"version": VERSION, "passes": chain.passes, "feeds": feeds, "appends": appends, "chat": chat}


def _dump_chat(chat: Conversation) -> dict[str, Any]:
    template = chat.template
    return {
        "messages": chat.messages(),
        "opened": chat.opened,
        "rendered": chat.rendered(),
        "end": chat.end,
        "unbroken": chat.unbroken,
        "tools": [tool["function"] for tool in template.tools],
        "variables": template.variables,
        "reply_format": template.given_format and asdict(template.given_format),
    }


def load_chain(data: Mapping[str, Any], backend: Backend) -> Chain:
    with reporting_damage("the saved text"):
        if data["version"] not in (1, VERSION):
            raise StateError(
                f"the saved text has format {data['version']!r:.20}; this release reads up to {VERSION}"
            )
        saved, tokens = _Chain.model_validate(data), backend.vocabulary.tokens
        feeds = [Feed()]
        for each in saved.feeds:
            feeds.append(feeds[each.after].then(_ids(each.ids, len(tokens))))
        links = [_link(append, feeds, tokens) for append in saved.appends]
        chat = _upgraded(saved.chat, backend) if saved.version == 1 else _Chat.model_validate(saved.chat)
        return Chain(saved.passes, links, _conversation(chat, backend))


def _ids(ids: list[int], count: int) -> tuple[int, ...]:
    if max(ids, default=0) >= count:
        raise ValueError("a token id is out of range")
    return tuple(ids)


def _link(saved: _Prompt, feeds: list[Feed], tokens: tuple[bytes, ...]) -> tuple[Append, TokenState | None]:
    pieces = tuple(Piece(*piece) for piece in saved.pieces)
    if not isinstance(saved, _Output):
        return pieces, None
    buffer = TokenBuffer(feeds[saved.feed], _ids(saved.pending, len(tokens)))
    if saved.loose > len(saved.pending):
        raise ValueError("more ids are to be tokenised again than there are")
    # The ids that the next append tokenises again must spell a text.
    b"".join(tokens[token] for token in saved.pending[len(saved.pending) - saved.loose :]).decode()
    return pieces, TokenState(buffer, saved.sealed, saved.loose, saved.drawn)


def _upgraded(data: dict[str, Any], backend: Backend) -> _Chat:
    old = _Chat1.model_validate(data)
    return _Chat(
        **old.model_dump(exclude={"messages", "role"}),
        messages=escape([{"role": role, "content": text} for role, text in old.messages], backend.vocabulary),
        opened=None if old.role is None else escape({"role": old.role}, backend.vocabulary),
        tools=[],
        variables={},
        reply_format=None,
    )


def _conversation(saved: _Chat, backend: Backend) -> Conversation:
    tools = [{"type": "function", "function": function} for function in saved.tools]
    for function in saved.tools:
        _Function.model_validate(function)
    format = None if saved.reply_format is None else ReplyFormat(**saved.reply_format)
    if saved.opened is not None:
        read_messages([{"content": "", **saved.opened}])
    messages = read_messages(saved.messages) if saved.messages else []
    chat = Conversation(Template(backend, tools, saved.variables, format)).then(messages, saved.opened)
    return replace(chat, text=saved.rendered, end=saved.end, unbroken=saved.unbroken)
