"""Compiles what a client has sent in another process, which holds none of our locks and can be killed."""

import asyncio
import json
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import anyio.to_process
import anyio.to_thread

from constrain.chat import ReplyFormat, ReplyParser
from constrain.chat.grammar import ReplyGrammar
from constrain.chat.tools import Signature
from constrain.decoding.spans.labels import masked_text
from constrain.dsl.tools.definitions import read_tools
from constrain.errors import ConstrainError, LimitError, VocabularyError
from constrain.grammar.nodes import Marked, Node
from constrain.integrations.constraints import Constraint
from constrain.matching import text_matcher

ANSWER = "answer"
"""The label of the span that a request's constraint binds."""

_PROCESSES = 4
_REMEMBERED = 64

_Source = TypeVar("_Source", bound=Hashable)
_Compiled = TypeVar("_Compiled")


class TurnSource(NamedTuple):
    """All that the grammar of the assistant's turn depends on."""

    format: ReplyFormat
    specials: re.Pattern[str]
    ends: tuple[str, ...]
    constraint: Constraint | None
    tools: str
    """Those that may be called, as JSON."""

    required: bool
    parallel: bool
    in_reasoning: bool
    in_content: bool
    reasons: bool
    continues: bool


class Turn(NamedTuple):
    grammar: Node
    parser: ReplyParser | None = None
    """None if all the text is content."""


def compile_constraint(constraint: Constraint) -> Turn:
    return Turn(_tried(constraint.read()))


def describe_tools(definitions: str) -> list[dict[str, Any]]:
    """The tools as a chat template takes them. This compiles their schemas, to refuse a bad one."""
    return [tool._for_template() for tool in read_tools(json.loads(definitions))]


def compile_turn(source: TurnSource) -> Turn:
    grammar = ReplyGrammar(source.format, source.specials)
    tools = [Signature(each["name"], each["parameters"]) for each in json.loads(source.tools)]
    answer = None if source.constraint is None else Marked(_tried(source.constraint.read()), ANSWER)
    node = grammar.reply(
        tools,
        required=source.required,
        parallel=source.parallel,
        in_reasoning=source.in_reasoning,
        in_content=source.in_content,
        answer=answer,
        reasons=source.reasons,
        masked=masked_text,
    )
    if answer is not None and node is answer:
        return Turn(answer.body)
    return Turn(_tried(node), ReplyParser(grammar, tools, source.in_reasoning, source.ends, source.continues))


def _tried(node: Node) -> Node:
    """Automata are built as they are used. What a first token needs of them counts as compiling."""
    # Token ids need the model's vocabulary, which this process does not have.
    with suppress(VocabularyError):
        matcher = text_matcher(node)
        matcher.fill_mask(matcher.vocabulary.new_mask())
        matcher.completion()
    return node


def _pickled(function: Callable[[Any], object], source: object) -> bytes:
    return pickle.dumps(function(source))


@dataclass
class _Attempt:
    """What the requests that want one source at the same time share."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    error: ConstrainError | None = None


class Compiler:
    """It keeps the latest results. A failure is not kept, since a busy machine may have been its cause."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._processes = anyio.CapacityLimiter(_PROCESSES)
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._attempts: WeakValueDictionary[object, _Attempt] = WeakValueDictionary()
        self._known: OrderedDict[object, Any] = OrderedDict()

    async def run(self, function: Callable[[_Source], _Compiled], source: _Source) -> _Compiled:
        key = function, source
        attempt = self._attempts.setdefault(key, _Attempt())
        async with attempt.lock:
            if attempt.error:
                raise copy(attempt.error)
            try:
                compiled: _Compiled = self._known.pop(key, None) or await self._compile(function, source)
            except ConstrainError as error:
                # The error itself would keep the attempt alive, through its traceback.
                attempt.error = copy(error)
                raise
            self._known[key] = compiled
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
            return compiled

    async def _compile(self, function: Callable[[Any], object], source: object) -> Any:
        async with self._turns:
            try:
                return await self._in_a_process(function, source)
            except anyio.BrokenWorkerProcess:
                # A SIGTERM to the whole process group ends the compilers, while their requests still drain.
                return await self._in_a_process(function, source)

    async def _in_a_process(self, function: Callable[[Any], object], source: object) -> Any:
        run, limiter = anyio.to_process.run_sync, self._processes
        # A client that leaves should not cost a process, so only the deadline kills one. The time that a new
        # process takes to start does not count toward it.
        with anyio.CancelScope(shield=True):
            await run(_pickled, str, "", limiter=limiter)
        with anyio.move_on_after(self._seconds, shield=True):
            data = await run(_pickled, function, source, cancellable=True, limiter=limiter)
            return await anyio.to_thread.run_sync(pickle.loads, data)
        raise LimitError(f"the constraint takes more than {self._seconds} s to compile")
