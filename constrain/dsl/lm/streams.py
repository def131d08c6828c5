"""`lm.stream()`: the partial results of a program, as they come."""

import threading
from collections.abc import Iterator
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Generic

from constrain.dsl.lm.blocks import Block, entered_blocks
from constrain.dsl.lm.protocol import AnyLm
from constrain.dsl.lm.running import Source, State, Watcher
from constrain.dsl.values.grammars import Addable, Grammar, Program, read_string

listener: ContextVar[Watcher | None] = ContextVar("listener", default=None)

_Addition = tuple[tuple[Block, ...], Grammar | Program]


class _Abandoned(BaseException):
    """Unwinds a program whose reader has gone. A user's `except Exception` must not catch it."""


class ModelStream(Generic[AnyLm]):
    """Add to it, then iterate: each item is an `lm` with more text, and the last is the result."""

    def __init__(self, lm: AnyLm, additions: tuple[_Addition, ...] = ()) -> None:
        self._lm, self._additions = lm, additions

    def __add__(self, other: Addable) -> "ModelStream[AnyLm]":
        if not isinstance(other, str | Grammar | Program):
            return NotImplemented
        addition = entered_blocks.get(), read_string(other) if isinstance(other, str) else other
        return ModelStream(self._lm, (*self._additions, addition))

    def __iter__(self) -> Iterator[AnyLm]:
        # A stateful function cannot be paused from outside, so it gets a thread. That runs only while the
        # reader waits for the next item, and thus stops when the reader does.
        items: SimpleQueue[tuple[AnyLm | BaseException, bool]] = SimpleQueue()
        go_on: SimpleQueue[bool] = SimpleQueue()

        def hand_over(state: State, _taken_back: int, _text: str, _source: Source) -> None:
            items.put((self._lm._with(state), False))
            if not go_on.get():
                go_on.put(False)
                raise _Abandoned

        def work() -> None:
            listener.set(hand_over)
            try:
                items.put((self._run(), True))
            except BaseException as error:
                items.put((error, True))

        threading.Thread(
            target=copy_context().run, args=(work,), name="constrain stream", daemon=True
        ).start()
        try:
            done = False
            while not done:
                item, done = items.get()
                if isinstance(item, BaseException):
                    raise item
                yield item
                go_on.put(True)
        finally:
            go_on.put(False)

    def _run(self) -> AnyLm:
        lm, around_reader = self._lm, entered_blocks.get()
        for blocks, value in self._additions:
            entered_blocks.set(blocks or around_reader)
            lm += value
        return lm
