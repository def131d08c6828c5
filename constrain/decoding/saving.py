"""A context as JSON and back. Passes are stored once each, as a tree, since outputs share most of theirs."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple, TypeVar

from constrain.backends.base import Feed
from constrain.decoding.chat import Conversation
from constrain.decoding.prompts import PASSES, Append, Piece
from constrain.decoding.tape import State, Tape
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
            append |= {"feed": number(state.tape.closed), "pending": list(state.tape.pending)}
            append |= {"sealed": state.sealed, "loose": state.loose, "drawn": list(state.drawn)}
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
        for each in data["feeds"]:
            feeds.append(feeds[_below(each["after"], len(feeds))].then(_ids(each["ids"], vocabulary_size)))
        links = [_link(each, feeds, vocabulary_size) for each in data["appends"]]
        return Chain(data["passes"], links, _conversation(data["chat"]))
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"the saved text is damaged: {error!r:.80}") from None


def _link(data: Mapping[str, Any], feeds: list[Feed], vocabulary_size: int) -> tuple[Append, State | None]:
    pieces = tuple(Piece(_typed(text, str), _typed(special, bool)) for text, special in data["pieces"])
    if "feed" not in data:
        return pieces, None
    tape = Tape(feeds[_below(data["feed"], len(feeds))], _ids(data["pending"], vocabulary_size))
    position, lap = data["drawn"]
    drawn = (_typed(position, int), _typed(lap, int))
    return pieces, State(
        tape, _typed(data["sealed"], int), _below(data["loose"], len(tape.pending) + 1), drawn
    )


def _conversation(data: Mapping[str, Any]) -> Conversation:
    return Conversation(
        tuple((_typed(role, str), _typed(content, str)) for role, content in data["messages"]),
        None if data["role"] is None else _typed(data["role"], str),
        _typed(data["rendered"], str),
        _typed(data["end"], int),
        _typed(data["unbroken"], int),
    )


def _typed(value: object, kind: type[_Value]) -> _Value:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.20} is not of type {kind.__name__}")
    return value


def _below(value: object, bound: int) -> int:
    number = _typed(value, int)
    if not 0 <= number < bound:
        raise ValueError(f"{number} is out of range")
    return number


def _ids(values: list[object], vocabulary_size: int) -> tuple[int, ...]:
    return tuple(_below(value, vocabulary_size) for value in values)
