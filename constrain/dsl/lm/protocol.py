"""What batches and streams need of an `lm`. `Model` imports them, so they cannot import it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar

from constrain.backends.base import Backend
from constrain.dsl.lm.running import State
from constrain.dsl.values.grammars import Addable

Messages = Sequence[Mapping[str, Any]]


class Lm(Protocol):
    echo: bool
    _state: State

    @property
    def engine(self) -> Backend: ...

    def __add__(self, other: Addable, /) -> Self: ...

    def chat(self, messages: Messages, /) -> Self: ...

    def copy(self) -> Self: ...

    def _with(self, state: State, /) -> Self: ...


AnyLm = TypeVar("AnyLm", bound=Lm)
