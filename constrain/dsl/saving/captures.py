"""Captures as JSON and back.

A select's probabilities can cost many passes, so they are not worked out for saving. Its options and the
ids before it are stored instead, and the loaded capture scores them when it is asked.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import Field, Strict

from constrain.backends.base import Backend
from constrain.chat.template import Template
from constrain.decoding import Context, Sampling, Settings
from constrain.decoding.prompt.chat import Conversation
from constrain.decoding.prompt.saving import Chain, Count, Flag, Saved, Text, dump_chain, load_chain
from constrain.decoding.prompt.token_buffer import TokenState
from constrain.dsl.lm.captures import (
    Answers,
    Captured,
    Captures,
    Choice,
    Generated,
    Options,
    Stored,
    TextRange,
)
from constrain.errors import ContextOverflowError, StateError

_SCALARS = (str, int, float, bool, type(None))

_Probability = Annotated[float, Strict(), Field(ge=0, allow_inf_nan=False)]


class _Places(Saved):
    """The rows of the tables that a select's probabilities depend on."""

    state: Count
    options: Count
    settings: Count


class _Answers(Saved):
    weights: dict[Text, _Probability]
    valid_mass: _Probability
    proved: Flag


class _Capture(Saved):
    text: Any
    log_prob: Annotated[float, Strict()] | None
    cut_short: Flag
    choice: _Places | None = None
    parsed: Annotated[tuple[Any, ...], Field(max_length=1)] | None = None
    literal: Text | None = None
    answers: _Answers | None = None


class _Tables(Saved):
    states: dict[str, Any]
    options: list[Annotated[list[tuple[Text, str | bool | int | float | None]], Field(min_length=1)]]
    settings: list[dict[str, Any]]


class SavedCaptures(Saved):
    captures: dict[str, _Capture | list[_Capture]]
    choices: _Tables | None = None


def captures_to_json(captures: Captures, context: Context) -> dict[str, Any]:
    writer = _Writer()
    entries = {
        name: [writer.capture(name, each) for each in entry]
        if isinstance(entry, tuple)
        else writer.capture(name, entry)
        for name, entry in captures.items()
    }
    return {"captures": entries, "choices": writer.tables(context)}


class _Writer:
    """Writes captures, and gathers what their selects share: a loop uses one list of options many times."""

    def __init__(self) -> None:
        self._states: list[TokenState] = []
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
        if not isinstance(captured, TextRange) and (answers := captured.answers) is not None:
            data["answers"] = {"weights": answers, "valid_mass": answers.valid_mass, "proved": answers.proved}
        return data | _value_to_json(captured)

    def _choice(self, captured: Captured) -> Choice | None:
        if not isinstance(captured, Generated):
            return captured.choice if isinstance(captured, Stored) else None
        if (texts := captured.options) is None:
            return None
        convert = captured.label.convert or str
        if (key := (id(texts), id(convert))) not in self._options_of:
            self._options_of[key] = Options(texts, tuple(_key(convert, text.decode()) for text in texts))
        return Choice(captured.span.before(), self._options_of[key], captured.run.settings)

    def tables(self, context: Context) -> dict[str, Any]:
        no_chat = Conversation(Template(context.backend))
        return {
            "states": dump_chain(Chain(context.passes, [((), state) for state in self._states], no_chat)),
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
        if isinstance(captured, TextRange):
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


def captures_from_json(backend: Backend, saved: SavedCaptures) -> Captures:
    contexts: list[Context] = []
    options: list[Options] = []
    settings: list[Settings] = []
    if (tables := saved.choices) is not None:
        chain = load_chain(tables.states, backend)
        contexts = [_context_at(Context(backend, chain.passes), state) for _, state in chain.links]
        for pairs in tables.options:
            options.append(Options(tuple(text.encode() for text, _ in pairs), tuple(key for _, key in pairs)))
        settings = list(map(settings_from_json, tables.settings))

    def stored(data: _Capture) -> Stored:
        parts = data.text, data.log_prob, data.cut_short, _value_from_json(data)
        if (places := data.choice) is None:
            return Stored(*parts, Answers(**dict(data.answers)) if data.answers else None)
        choice = Choice(contexts[places.state], options[places.options], settings[places.settings])
        return Stored(*parts, choice=choice)

    return {
        name: tuple(map(stored, entry)) if isinstance(entry, list) else stored(entry)
        for name, entry in saved.captures.items()
    }


def _context_at(empty: Context, state: TokenState | None) -> Context:
    if state is None:
        raise ValueError("a select has no token ids")
    return empty.with_output((), state)


def settings_from_json(data: Mapping[str, Any]) -> Settings:
    return Settings(**{**data, "sampling": Sampling().updated(data["sampling"])})


def _value_from_json(data: _Capture) -> tuple[Any, ...] | None:
    if data.literal is None:
        return data.parsed
    try:
        return (ast.literal_eval(data.literal),)
    except (SyntaxError, MemoryError):
        raise ValueError("a value is not a Python literal") from None
