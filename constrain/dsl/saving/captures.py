"""Captures as JSON and back.

A select's probabilities can cost many passes, so they are not worked out for saving. Its options and the
ids before it are stored instead, and the loaded capture scores them when it is asked.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from constrain.backends.base import Backend
from constrain.decoding import Context, OptionScores, Sampling, Settings, score_options
from constrain.decoding.prompt.chat import Conversation
from constrain.decoding.prompt.saving import Chain, below, dump_chain, load_chain, typed, valid_text
from constrain.decoding.prompt.token_buffer import State
from constrain.dsl.lm.captures import (
    Captured,
    Captures,
    Generated,
    Probabilities,
    Stored,
    Stretch,
    probabilities_by_key,
)
from constrain.errors import ContextOverflowError, StateError

_SCALARS = (str, int, float, bool, type(None))


class Options(NamedTuple):
    texts: tuple[bytes, ...]
    keys: tuple[Any, ...]
    """What `probabilities` calls each option."""


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """All that the probabilities of a select depend on."""

    before: Context
    options: Options
    settings: Settings

    @cached_property
    def _scores(self) -> OptionScores:
        return score_options(self.before, self.options.texts, self.settings)

    def probabilities(self) -> Probabilities:
        return probabilities_by_key(self.options.keys, self._scores)


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Chosen(Stored):
    """A loaded capture of a select."""

    choice: Choice


def captures_to_json(captures: Captures, passes: str) -> dict[str, Any]:
    writer = _Writer()
    entries = {
        name: [writer.capture(name, each) for each in entry]
        if isinstance(entry, tuple)
        else writer.capture(name, entry)
        for name, entry in captures.items()
    }
    return {"captures": entries, "choices": writer.tables(passes)}


class _Writer:
    """Writes captures, and gathers what their selects share: a loop uses one list of options many times."""

    def __init__(self) -> None:
        self._states: list[State] = []
        self._options_of: dict[tuple[int, int], Options] = {}
        self._options: dict[int, tuple[int, Options]] = {}
        self._settings: dict[Settings, int] = {}

    def capture(self, name: str, captured: Captured) -> dict[str, Any]:
        if not _is_json(captured.text):
            kind = type(captured.text).__name__
            raise StateError(f"cannot save {name!r}: a {kind} here is not plain JSON; remove it")
        data = {"text": captured.text, "log_prob": _log_prob(captured), "cut_short": captured.cut_short}
        if (choice := self._choice(captured)) is not None:
            self._states.append(choice.before.state)
            place, _ = self._options.setdefault(id(choice.options), (len(self._options), choice.options))
            data["choice"] = {
                "state": len(self._states) - 1,
                "options": place,
                "settings": self._settings.setdefault(choice.settings, len(self._settings)),
            }
        return data | _value_to_json(captured)

    def _choice(self, captured: Captured) -> Choice | None:
        if not isinstance(captured, Generated):
            return captured.choice if isinstance(captured, Chosen) else None
        if (select := captured.select()) is None:
            return None
        texts, convert = select[1], captured.label.convert or str
        if (key := (id(texts), id(convert))) not in self._options_of:
            self._options_of[key] = Options(texts, tuple(_key(convert, text.decode()) for text in texts))
        return Choice(captured.span.before(), self._options_of[key], captured.output.settings)

    def tables(self, passes: str) -> dict[str, Any]:
        return {
            "states": dump_chain(Chain(passes, [((), state) for state in self._states], Conversation())),
            "options": [
                [[text.decode(), key] for text, key in zip(*options, strict=True)]
                for _, options in self._options.values()
            ],
            "settings": [asdict(settings) for settings in self._settings],
        }


def _key(convert: Any, text: str) -> Any:
    """An option that is a Python object, such as a member of an `Enum`, goes by its text."""
    key = convert(text)
    return key if type(key) in _SCALARS else text


def _log_prob(captured: Captured) -> float | None:
    try:
        return captured.log_prob
    except ContextOverflowError:
        # A block may be longer than the model's context. That must not keep the session from being saved.
        if isinstance(captured, Stretch):
            return None
        raise


def _value_to_json(captured: Captured) -> dict[str, Any]:
    # A type's own validator may fail in any way, and the text is still worth saving.
    with suppress(Exception):
        if (value := captured.value) is captured.text:
            return {}
        if _is_json(value):
            return {"parsed": [value]}
        if _is_literal(value) and ast.literal_eval(literal := repr(value)) == value:
            return {"literal": literal}
    return {"parsed": []}


def _is_json(value: object) -> bool:
    """Whether JSON gives back the very same types."""
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return type(value) in _SCALARS


def _is_literal(value: Any) -> bool:
    """Whether it is plain data that JSON has no form for: tuples, sets, bytes, keys that are numbers."""
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_literal, value.items() if type(value) is dict else value))
    return type(value) in (*_SCALARS, bytes)


def captures_from_json(backend: Backend, document: Mapping[str, Any]) -> Captures:
    tables = _Tables.read(backend, document["choices"]) if "choices" in document else _Tables([], [], [])
    return {
        name: tuple(_stored(each, tables) for each in entry)
        if isinstance(entry, list)
        else _stored(entry, tables)
        for name, entry in typed(document["captures"], dict).items()
    }


class _Tables(NamedTuple):
    state: list[Context]
    options: list[Options]
    settings: list[Settings]

    @staticmethod
    def read(backend: Backend, data: Mapping[str, Any]) -> "_Tables":
        chain = load_chain(data["states"], len(backend.vocabulary.tokens))
        empty = Context(backend, chain.passes)
        return _Tables(
            [_context_at(empty, typed(state, State)) for _, state in chain.links],
            [_options_from_json(each) for each in typed(data["options"], list)],
            [settings_from_json(each) for each in typed(data["settings"], list)],
        )

    def choice(self, places: Mapping[str, Any]) -> Choice:
        return Choice(*(table[below(places[name], len(table))] for name, table in self._asdict().items()))


def _context_at(empty: Context, state: State) -> Context:
    return empty.with_output((), lambda: state)


def _options_from_json(data: object) -> Options:
    texts, keys = zip(*(typed(pair, list) for pair in typed(data, list)), strict=True)
    if any(type(key) not in _SCALARS for key in keys):
        raise TypeError("an option is neither text nor a number")
    return Options(tuple(valid_text(text).encode() for text in texts), keys)


def settings_from_json(data: Mapping[str, Any]) -> Settings:
    return Settings(**{**data, "sampling": Sampling().updated(data["sampling"])})


def _stored(data: Mapping[str, Any], tables: _Tables) -> Stored:
    if type(log_prob := data["log_prob"]) not in (float, int, type(None)):
        raise TypeError(f"{log_prob!r:.20} is not a log-probability")
    parts = data["text"], log_prob, typed(data["cut_short"], bool), _value_from_json(data)
    return Chosen(*parts, choice=tables.choice(data["choice"])) if "choice" in data else Stored(*parts)


def _value_from_json(data: Mapping[str, Any]) -> tuple[Any, ...] | None:
    if "literal" not in data:
        return tuple(typed(data["parsed"], list)) if "parsed" in data else None
    try:
        return (ast.literal_eval(typed(data["literal"], str)),)
    except (SyntaxError, MemoryError):
        raise ValueError("a value is not a Python literal") from None
