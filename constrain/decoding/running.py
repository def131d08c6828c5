"""Driving the decode loop with a model, to its end or step by step."""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from threading import RLock
from typing import TypeVar

from constrain.backends.base import Backend, Logits, PickRequest
from constrain.decoding.functions import in_function_job, run_in_function_job
from constrain.decoding.loop.decoder import Decoder
from constrain.decoding.loop.result import Finished, Result
from constrain.decoding.prompt.context import Context
from constrain.decoding.records import Question, Step
from constrain.decoding.scheduler import Job, run_alone, steps_alone
from constrain.decoding.settings import Settings
from constrain.errors import ConstrainError
from constrain.grammar.nodes import Node

_Value = TypeVar("_Value")


class Driver:
    """Holds a decoder between its requests, and finishes it when a result needs its tokens."""

    def __init__(
        self,
        context: Context,
        grammar: Node,
        settings: Settings,
        given: bytes,
        *,
        inspect: bool,
        batched: bool,
    ) -> None:
        self._job, self._given = (context, grammar, settings), given
        self._inspect, self._batched = inspect, batched
        # A run that was begun alone is also finished alone, so that no later batch can change its bits.
        self._run = _run if in_function_job(context.backend) else run_alone
        self._lock = RLock()
        self._finished: Finished | None = None
        self._restart()

    def _restart(self) -> None:
        self.decoder = Decoder(*self._job, inspect=self._inspect)
        self.decoder.writer.begin_with(self._given)
        self._machine = self.decoder.run(batched=self._batched)
        self._steps: list[Step] = []
        self._request: Question | None = None
        self._broken = False

    def steps(self) -> Job[None]:
        """The job that makes the steps that are left."""
        while self._finished is None:
            if self._broken:
                # An exception has ended the generator. A new one makes the same picks.
                self._restart()
            request = self._request
            logits = None if request is None else (yield request)
            # Another function of the same batch may have been given the answer first.
            if self._finished is None and request is self._request and (step := self._send(logits)):
                yield step

    def advance(self, logits: Iterable[Logits] | None = None) -> Question | Result:
        """Go on until the model is needed for the text, or the text is known."""
        self._send(logits)
        while self._request is None and self._finished is None:
            self._send(None)
        if isinstance(self._request, PickRequest):
            return self._request
        tail = b"" if self._request is None else self.decoder.decided_tail()
        if tail is None and self._request is not None:
            return self._request
        return Result(self.decoder, tail or b"", self.finish)

    def finish(self) -> Finished:
        with self._lock if self._finished is None else nullcontext():
            if self._finished is None:
                self._run(self._job[0].backend, self.steps())
        assert self._finished is not None
        return self._finished

    def _send(self, logits: Iterable[Logits] | None) -> Step | None:
        """Let the loop go on to its next step or request, or to its end."""
        self._request, self._broken = None, True
        try:
            event = self._machine.send(logits)
        except StopIteration:
            self._finished = Finished(self.decoder, tuple(self._steps))
            return None
        self._broken = False
        if not isinstance(event, Step):
            self._request = event
            return None
        self._steps.append(replace(event, logits=None, mask=None, moves=()) if self._inspect else event)
        return event


class Run:
    """A run that is watched: iterate over it for its steps. It is a function of its arguments alone.

    The output begins with `given`. With `inspect`, each step also carries the logits, the mask and the
    matcher's moves.
    """

    def __init__(
        self,
        context: Context,
        grammar: Node,
        settings: Settings,
        *,
        given: bytes = b"",
        inspect: bool = False,
    ) -> None:
        self._driver = Driver(context, grammar, settings, given, inspect=inspect, batched=False)

    def __iter__(self) -> Iterator[Step]:
        return steps_alone(self._driver.decoder.context.backend, self.job())

    @property
    def decoder(self) -> Decoder:
        """Where the run stands."""
        return self._driver.decoder

    def job(self) -> Job[None]:
        """The rest of the run, for a scheduler that runs it beside others."""
        return self._driver.steps()

    @property
    def visible(self) -> str:
        """The text so far, but for the beginning of a stop or of a character.

        Only a budget or a search can take some of it back.
        """
        decoder = self._driver.decoder
        return codecs.utf_8_decode(decoder.output.data[: decoder.writer.visible], "replace", False)[0]

    @property
    def result(self) -> Result:
        """The result, after any steps that are left."""
        return Result(self._driver.finish().decoder, b"", self._driver.finish)


def generation(context: Context, grammar: Node, settings: Settings, *, batched: bool) -> Job[Result]:
    """The job that runs a grammar after a context, until its text is known."""
    driver = Driver(context, grammar, settings, b"", inspect=False, batched=batched)
    outcome = driver.advance()
    while not isinstance(outcome, Result):
        outcome = driver.advance((yield outcome))
    return outcome


def generate(context: Context, grammar: Node, settings: Settings) -> Result:
    """Run a grammar after a context."""
    return _run(context.backend, generation(context, grammar, settings, batched=False))


def _run(backend: Backend, job: Job[_Value]) -> _Value:
    return run_in_function_job(job) if in_function_job(backend) else run_alone(backend, job)


def row_error(error: Exception) -> ConstrainError:
    """What a row that failed holds: an error of ours, with any other as its cause."""
    if isinstance(error, ConstrainError):
        return error
    ours = ConstrainError(f"{type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours
