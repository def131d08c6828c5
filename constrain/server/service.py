"""From a request to the deltas of its answers. Whatever may take long happens off the event loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import anyio.to_thread

from constrain._arguments import shown
from constrain.backends.base import Backend
from constrain.chat import ReplyParser
from constrain.chat.escaping import end_spellings
from constrain.chat.format import reasoning_markers
from constrain.chat.messages import plain_json
from constrain.chat.template import Template
from constrain.chat.tools import read_tool_choice
from constrain.decoding import Context, Settings, limited
from constrain.decoding.scheduler import Task
from constrain.decoding.spans.labels import through_specials
from constrain.dsl.verbs.generation import gen
from constrain.grammar.nodes import Node
from constrain.server.compiling import (
    Compiler,
    Turn,
    TurnSource,
    compile_constraint,
    compile_turn,
    describe_tools,
)
from constrain.server.engine import Engine
from constrain.server.options import ServerOptions
from constrain.server.protocol import ChatRequest, CompletionRequest, GenerationRequest, Refusal
from constrain.server.rows import Delta, Row, Wanted

_USUAL_CONTEXT = 4096
"""For a model that has no limit of its own."""

# The engine keeps what it has compiled by node, so equal requests should get the very same one.
_limited = lru_cache(64)(limited)


class Generation(NamedTuple):
    contexts: list[Context]
    deltas: AsyncIterator[Delta]


class Service:
    """It belongs to one event loop."""

    def __init__(self, backend: Backend, options: ServerOptions) -> None:
        self._backend, self._options = backend, options
        self.engine = Engine(backend, options.batch_size)
        self.context_size = min(
            filter(None, [backend.context_size, options.max_context]), default=_USUAL_CONTEXT
        )
        self._compiler = Compiler(options.compile_seconds)
        self._explainer = anyio.CapacityLimiter(1)
        self._admitted = 0

    async def start(self, request: ChatRequest | CompletionRequest, cleanup: ExitStack) -> Generation:
        """Raises for all that can be known before the model runs. Closing `cleanup` frees the rows."""
        self._admit(request, cleanup)
        if isinstance(request, ChatRequest):
            context, turn = await self._chat(request)
            contexts, top_logprobs = [context], request.top_logprobs if request.logprobs else None
        else:
            contexts = [Context(self._backend).append(prompt, special=True) for prompt in request.prompt]
            turn, top_logprobs = await self._completion(request), request.logprobs
        constraint, structured = request.constraint(), request.structured_outputs
        is_choice = constraint is not None and constraint.kind == "choice"
        # The parser trims whitespace and looks for calls, which only JSON with no tools is safe from.
        is_parsed = constraint is None or (constraint.kind == "json" and not getattr(request, "tools", None))
        wanted = Wanted(
            top_logprobs,
            probabilities=is_choice and structured is not None and structured.probabilities,
            is_choice=is_choice,
            content_is_parsed=is_parsed,
        )
        rows = await anyio.to_thread.run_sync(self._rows, request, contexts, turn, wanted)
        return Generation(contexts, self._submit(request, rows, cleanup))

    def _admit(self, request: GenerationRequest, cleanup: ExitStack) -> None:
        options = self._options
        if request.model not in (None, options.name):
            message = f"the model here is {options.name!r}, not {shown(request.model, 100)}"
            raise Refusal(404, message, param="model", code="model_not_found")
        # An idle server takes any request, or a large one would be told for ever to try again.
        if self._admitted and self._admitted + request.answers > options.batch_size + options.max_queue:
            raise Refusal(429, "the queue is full; try again shortly", code="rate_limit_exceeded")
        self._count(request.answers)
        cleanup.callback(self._count, -request.answers)

    def _count(self, answers: int) -> None:
        self._admitted += answers

    async def _completion(self, request: CompletionRequest) -> Turn:
        if (constraint := request.constraint()) is None:
            return Turn(await anyio.to_thread.run_sync(_free_text, tuple(request.stop), ()))
        _refuse_stop(request)
        return await self._compiler.run(compile_constraint, constraint)

    async def _chat(self, request: ChatRequest) -> tuple[Context, Turn]:
        tools = await self._compiler.run(describe_tools, json.dumps(request.tools)) if request.tools else []
        context, turn = await anyio.to_thread.run_sync(self._lay_out, request, tools)
        return context, turn if isinstance(turn, Turn) else await self._compiler.run(compile_turn, turn)

    def _lay_out(
        self, request: ChatRequest, tools: Sequence[dict[str, Any]]
    ) -> tuple[Context, Turn | TurnSource]:
        """The prompt, and the turn that follows it if that is free text, or else what to compile."""
        template = Template(
            self._backend, tools, plain_json(request.chat_template_kwargs, "a template variable")
        )
        if request.reasoning_effort not in (None, "none"):
            template = _with_effort(template, request)
        continues = request.continue_final_message
        context = Context(self._backend).chat(request.messages, template, continue_last=continues)
        grammar, format, constraint = template.grammar(), template.format, request.constraint()
        functions = [tool["function"] for tool in tools]
        names, required = read_tool_choice(request.tool_choice, [each["name"] for each in functions])
        closer, ends = reasoning_markers(format)[1], tuple(end_spellings(self._backend.vocabulary))
        in_reasoning = context.in_reasoning(format)
        # A template turns reasoning off by closing it in the prompt.
        can_reason = in_reasoning or (
            bool(format.reasoning_opener)
            and not (continues or context.text.rstrip().endswith(closer.strip()))
        )
        # With tools alone, the turn is that of `lm.reply_grammar` and the audit, where any model may reason.
        reasons = (can_reason or (bool(tools) and not constraint)) and request.reasoning_effort != "none"
        if not (constraint or tools) and reasons == can_reason:
            markers = (*grammar.specials_in_thought(), *map(str.encode, grammar.specials.findall(closer)))
            free = _free_text(tuple(request.stop), markers)
            # The parser would trim the space that continues a sentence.
            is_plain = continues and not in_reasoning
            return context, Turn(free, None if is_plain else ReplyParser(grammar, (), in_reasoning, ends))
        _refuse_stop(request)
        return context, TurnSource(
            format,
            grammar.specials,
            ends,
            constraint,
            json.dumps([each for each in functions if each["name"] in names]),
            required=required,
            parallel=request.parallel_tool_calls,
            in_reasoning=in_reasoning,
            in_content=context.in_content(format),
            reasons=reasons,
            continues=continues,
        )

    def _rows(
        self, request: GenerationRequest, contexts: list[Context], turn: Turn, wanted: Wanted
    ) -> list[Row]:
        sampling, rows = request.sampling(), list[Row]()
        for context in contexts:
            # An empty prompt gets a start token.
            room = self.context_size - max(len(context.ids), 1)
            if (request.max_tokens or 1) > room:
                raise Refusal(
                    400,
                    f"a prompt of {len(context.ids):,} tokens and {request.max_tokens or 1:,} more "
                    f"do not fit the context of {self.context_size:,}",
                    code="context_length_exceeded",
                )
            within = turn._replace(grammar=_limited(turn.grammar, request.max_tokens or room))
            for sample in range(request.n):
                settings = Settings(heal=self._options.heal, sampling=sampling.for_sample(sample))
                rows.append(Row(len(rows), context, within, settings, wanted))
        return rows

    def _submit(
        self, request: GenerationRequest, rows: list[Row], cleanup: ExitStack
    ) -> AsyncIterator[Delta]:
        reports: asyncio.Queue[Delta | Task[Delta]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def report(news: Delta | Task[Delta]) -> None:
            loop.call_soon_threadsafe(reports.put_nowait, news)

        for row in rows:
            job = row.job(report if request.stream else None)
            self.engine.submit(job, report)
            cleanup.callback(self.engine.cancel, job)
        return self._collect(reports, rows, explains=request.explain)

    async def _collect(
        self, reports: "asyncio.Queue[Delta | Task[Delta]]", rows: list[Row], *, explains: bool
    ) -> AsyncIterator[Delta]:
        for _ in rows:
            while isinstance(report := await reports.get(), Delta):
                yield report
            last = report.result()
            if explains:
                explanation = rows[last.index].explanation
                last.extras["explanation"] = await anyio.to_thread.run_sync(
                    explanation, limiter=self._explainer
                )
            yield last


@lru_cache(64)
def _free_text(stop: tuple[str, ...], specials: tuple[bytes, ...]) -> Node:
    """Any text, which goes on through these special tokens and ends at another."""
    return through_specials(gen(stop=stop or None).node, specials)


def _refuse_stop(request: GenerationRequest) -> None:
    if request.stop:
        message = "stop applies only to free text: it would cut a constraint, a call or the turn's form short"
        raise Refusal(400, message, param="stop")


def _with_effort(template: Template, request: ChatRequest) -> Template:
    def at(effort: object) -> Template:
        return replace(template, variables={**template.variables, "reasoning_effort": effort})

    sample = [{"role": "user", "content": "?"}], {"role": "assistant"}
    if at("low").render(*sample) == at("high").render(*sample):
        message = "this model's chat template has no levels of reasoning_effort; only 'none' can be kept to"
        raise Refusal(400, message, param="reasoning_effort")
    return at(request.reasoning_effort)
