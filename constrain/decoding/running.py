"""Runs the decode loop on a model: to its end, step by step, or only until its text is known."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from threading import RLock
from typing import TypeVar

from constrain.backends.base import Backend, Logits
from constrain.decoding.functions import in_function_job, run_in_function_job
from constrain.decoding.loop.decoder import Decoder
from constrain.decoding.loop.result import Result
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.token_buffer import TokenState
from constrain.decoding.records import Question, Request, Step
from constrain.decoding.scheduler import Job, run_alone, steps_alone
from constrain.decoding.settings import Settings
from constrain.grammar.nodes import Node

_Value = TypeVar("_Value")


class Run:
    """One run of a grammar, which can be paused. Iterate over it for its steps.

    The output begins with `given`. With `inspect`, each step also carries the logits, the mask and the
    matcher's moves. `batched` says that its passes are shared with other rows.
    """

    def __init__(
        self,
        context: Context,
        grammar: Node,
        settings: Settings,
        *,
        given: bytes = b"",
        inspect: bool = False,
        batched: bool = False,
    ) -> None:
        self._backend, self._inspect, self._batched = context.backend, inspect, batched
        self._new_decoder = partial(Decoder, context.finished(), grammar, settings, given, inspect=inspect)
        # A run that was begun alone is also finished alone, so that no later batch can change its bits.
        self._run_job = _run_job if in_function_job(context.backend) else run_alone
        self._lock = RLock()
        self.is_finished = False
        self._restart()

    def _restart(self) -> None:
        self.decoder = self._new_decoder()
        self.steps: list[Step] = []
        self._loop = self.decoder.run(batched=self._batched)
        self._question: Question | None = None
        self._has_raised = False

    def __iter__(self) -> Iterator[Step]:
        return steps_alone(self._backend, self.job())

    def job(self) -> Job[None]:
        """The rest of the run, for a scheduler."""
        while not self.is_finished:
            if self._has_raised:
                # An exception has ended the generator. A new one makes the same picks.
                self._restart()
            question = self._question
            logits = None if question is None else (yield question)
            # Another function of the same batch may have been given the answer first.
            if not self.is_finished and question is self._question and (step := self._send(logits)):
                yield step

    def until_text_is_known(self) -> Job[Result]:
        """Like `job`, but it stops where all that is left to the model is how to split a decided text."""
        logits = None
        while True:
            self._send(logits)
            if self.is_finished:
                return self.result
            if isinstance(self._question, Request) and (tail := self.decoder.decided_tail()):
                return Result(self, tail)
            logits = None if self._question is None else (yield self._question)

    def finish(self) -> Decoder:
        """Make the passes that are left, if any."""
        if not self.is_finished:
            with self._lock:
                self._run_job(self._backend, self.job())
        return self.decoder

    @property
    def state(self) -> TokenState:
        return self.decoder.state

    @property
    def result(self) -> Result:
        assert self.is_finished, "the run has steps left"
        return Result(self, b"")

    @property
    def visible(self) -> str:
        """The text so far, but for the beginning of a stop or of a character.

        Only a budget or a search can take some of it back.
        """
        data = self.decoder.output.data[: self.decoder.writer.visible]
        return codecs.utf_8_decode(data, "replace", False)[0]

    def _send(self, logits: Iterable[Logits] | None) -> Step | None:
        """Let the loop go on to its next step or question, or to its end."""
        self._question, self._has_raised = None, True
        try:
            event = self._loop.send(logits)
        except StopIteration:
            self.is_finished = True
            return None
        self._has_raised = False
        if not isinstance(event, Step):
            self._question = event
            return None
        self.steps.append(replace(event, logits=None, mask=None, moves=()) if self._inspect else event)
        return event


def generate(context: Context, grammar: Node, settings: Settings) -> Result:
    """Run a grammar after a context, until its text is known."""
    return _run_job(context.backend, Run(context, grammar, settings).until_text_is_known())


def _run_job(backend: Backend, job: Job[_Value]) -> _Value:
    return run_in_function_job(job) if in_function_job(backend) else run_alone(backend, job)
