"""A context as JSON and back. Passes are stored once each, as a tree, since outputs share most of theirs."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple, TypeVar

from constrain.backends.base import Feed
from constrain.decoding.prompt.chat import Conversation
from constrain.decoding.prompt.encoding import PASSES, Append, Piece
from constrain.decoding.prompt.token_buffer import State, TokenBuffer
from constrain.errors import StateError

VERSION = 1

_Value = TypeVar("_Value")


class Chain(NamedTuple):
    """A context laid flat: each append, with the state after it if it is the output of a run."""

    passes: str
    links: list[tuple[Append, State | None]]
    chat: Conversation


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
            append |= {"sealed": state.sealed, "loose": state.retokenize_count, "drawn": list(state.drawn)}
        appends.append(append)
    chat = asdict(chain.chat) | {"messages": [list(message) for message in chain.chat.messages]}
    return {"version": VERSION, "passes": chain.passes, "feeds": feeds, "appends": appends, "chat": chat}


def load_chain(data: Mapping[str, Any], vocabulary_size: int) -> Chain:
    try:
        if data["version"] != VERSION:
            raise StateError(
                f"the saved text has format {data['version']!r:.20}; this release reads {VERSION}"
            )
        if data["passes"] not in PASSES:
            raise ValueError("unknown passes")
        feeds = [Feed()]
        for each in typed(data["feeds"], list):
            feeds.append(feeds[below(each["after"], len(feeds))].then(_ids(each["ids"], vocabulary_size)))
        links = [_link(typed(each, dict), feeds, vocabulary_size) for each in typed(data["appends"], list)]
        return Chain(data["passes"], links, _conversation(data["chat"]))
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"the saved text is damaged: {damage(error)}") from None


def _link(data: Mapping[str, Any], feeds: list[Feed], vocabulary_size: int) -> tuple[Append, State | None]:
    pieces = tuple(Piece(valid_text(text), typed(special, bool)) for text, special in _pairs(data["pieces"]))
    if data.keys() == {"pieces"}:
        return pieces, None
    buffer = TokenBuffer(feeds[below(data["feed"], len(feeds))], _ids(data["pending"], vocabulary_size))
    position, lap = typed(data["drawn"], list)
    drawn = (typed(position, int), typed(lap, int))
    return pieces, State(
        buffer, typed(data["sealed"], int), below(data["loose"], len(buffer.pending) + 1), drawn
    )


def _conversation(data: Mapping[str, Any]) -> Conversation:
    return Conversation(
        tuple((valid_text(role), valid_text(content)) for role, content in _pairs(data["messages"])),
        None if data["role"] is None else valid_text(data["role"]),
        valid_text(data["rendered"]),
        typed(data["end"], int),
        typed(data["unbroken"], int),
    )


def damage(error: Exception) -> str:
    """What a failed check of saved JSON found."""
    return f"{error!s:.60} is missing" if isinstance(error, KeyError) else f"{error!s:.100}"


def typed(value: object, kind: type[_Value]) -> _Value:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise TypeError(f"{value!r:.20} is not of type {kind.__name__}")
    return value


def valid_text(value: object) -> str:
    """JSON can spell a lone surrogate, which no tokenizer takes."""
    return typed(value, str).encode().decode()


def below(value: object, bound: int) -> int:
    number = typed(value, int)
    if not 0 <= number < bound:
        raise ValueError(f"{number!s:.20} is out of range")
    return number


def _pairs(values: object) -> list[list[object]]:
    return [typed(pair, list) for pair in typed(values, list)]


def _ids(values: object, vocabulary_size: int) -> tuple[int, ...]:
    return tuple(below(value, vocabulary_size) for value in typed(values, list))
