"""What `gen(tools=...)` runs: reasoning, free text, constrained calls, their results, and so on.

Where the tools went through the chat template, calls are in its format. Otherwise they are in that of Hermes,
which `tool_prompt` asks for, with fixed whitespace.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from constrain.chat.format import (
    HERMES,
    first_text,
    reasoning_markers,
    trigger,
    triggers_in_content,
    with_hermes_calls,
)
from constrain.chat.grammar import Call, read_calls
from constrain.chat.markup import any_of, blanks
from constrain.chat.styles import wrap_result
from constrain.decoding import Context, Limit, Result, gen_node, generate, limited, select_node, tempered
from constrain.decoding.spans.labels import through_specials
from constrain.dsl.lm import running
from constrain.dsl.lm.captures import Captures, Stored, TextRange
from constrain.dsl.lm.model import Model
from constrain.dsl.tools.definitions import Tool
from constrain.dsl.values.grammars import Grammar, Text
from constrain.errors import ChatTemplateError
from constrain.grammar.build import choice, sequence
from constrain.grammar.nodes import Capture, Marked, Node

_CUT_SHORT = "Error: the call ran past max_tokens, and was not made."
_MOST_THOUGHTS = 8
"""How often a model may begin to reason in one turn. `max_tokens` bounds only each time."""

_Next = Literal["reasoning", "calls", "answer"]


@dataclass(frozen=True, eq=False)
class ToolOptions:
    """The arguments of `gen` that the loop needs."""

    tools: list[Tool]
    """Those that may be called."""

    text_node: Callable[[Capture | None, Node | None, Node | None], Node]
    """The free text, given its capture, its stop and what else is banned in it."""

    label: Capture | None
    constrained: bool
    """Whether that text must match a regex."""

    required: bool
    parallel: bool
    max_calls: int
    hide_calls: bool
    max_tokens: int | None
    temperature: float | None
    top_p: float | None


def run_tools(options: ToolOptions, lm: Model) -> Model:
    return _ToolLoop(options, lm).run()


class _ToolLoop:
    """One run. Each step moves `lm` on."""

    def __init__(self, options: ToolOptions, lm: Model) -> None:
        self.options, self.lm = options, lm
        template = self.context.template
        self.native = self.context.role == "assistant" and bool(template.tools or template.given_format)
        if self.native:
            self.grammar = template.grammar()
        else:
            format = with_hermes_calls(template.format) if self.context.role == "assistant" else HERMES
            self.grammar = replace(template.grammar(format), flexible=False)
        self.format = self.grammar.format
        self.opener, self.closer = reasoning_markers(self.format)
        self.signatures = [tool._signature(with_grammar=not self.native) for tool in options.tools]
        self.records: list[Stored] = []

    @property
    def context(self) -> Context:
        return self.lm._state.context

    @property
    def _content_opener(self) -> str:
        return "" if self.context.in_content(self.format) else self.format.content_opener

    def run(self) -> Model:
        options, before = self.options, self.lm._state.captures
        while True:
            # Only the last stretch of text is the answer.
            self._set(captures=before)
            if not self._text_before_calls(options.required and not self.records) or not self._make_calls():
                break
        key = "tool_calls" if options.label is None else f"{options.label.name}_tool_calls"
        self._set(captures={**self.lm._state.captures, key: tuple(self.records)})
        return self.lm

    def _set(self, **fields: Any) -> None:
        self.lm = self.lm._with(self.lm._state._replace(**fields))

    def _move_to(self, context: Context) -> None:
        self.lm = self.lm._with(running.with_context(self.lm._state, context, self.lm._watcher()))

    def _mark(self, text: str) -> None:
        self.lm += Grammar(Text(text, "markup"))

    def _try(self, node: Node) -> Result:
        """What the model would write next. None of it is kept."""
        options = self.options
        return generate(
            self.context, tempered(node, options.temperature, options.top_p), self.lm._state.settings
        )

    def _ended_at(self, result: Result, markers: list[str]) -> tuple[str | None, str]:
        """The marker that ended a text, and the part of it that comes before a special token that did."""
        vocabulary = self.context.backend.vocabulary
        if stop := next((span.stop_text for span in result.spans if span.stop_text), None):
            return stop, ""
        for step in result.steps()[-1:]:
            if step.kind == "end" and step.token in vocabulary.special_ids.difference(vocabulary.eos_ids):
                spelling = vocabulary.tokens[step.token].decode(errors="replace")
                if marker := next((marker for marker in markers if spelling in marker), None):
                    return marker, marker.partition(spelling)[0]
        return None, ""

    def _write_until(self, node: Node, markers: list[str]) -> tuple[Result, str | None]:
        """Write a text whose stops are `markers`, and give the one that ended it, which is left out."""
        self.lm += Grammar(node)
        result = self.lm._latest(None).result
        marker, begun = self._ended_at(result, markers)
        if not result.text.endswith(begun):
            return result, None
        if begun:
            self._move_to(self.context.truncated(len(self.context) - len(begun)))
        return result, marker

    def _comes_next(self, text: str) -> bool:
        """Whether the model, left free, would begin `text` now."""
        start = [trigger(text)]
        return self._ended_at(self._try(gen_node(blanks(), stop=any_of(start))), start)[0] is not None

    def _text_before_calls(self, must_call: bool) -> bool:
        """Write a turn up to its calls, and say whether there are any."""
        may_call = bool(self.signatures) and len(self.records) < self.options.max_calls
        start, captures, constrained = self.context, self.lm._state.captures, self.options.constrained
        # Where the format is the model's own, reasoning that opens the turn is no part of the answer.
        skip_reasoning = self.native or constrained
        in_reasoning, calls = self.context.in_reasoning(self.format), must_call
        for thoughts_left in reversed(range(_MOST_THOUGHTS + 1)):
            closed = not in_reasoning or self._reason(must_close=must_call or constrained)
            start = self.context if skip_reasoning else start
            if not closed or (not thoughts_left and (must_call or not constrained)):
                break
            step = self._choose(may_call, must_call) if thoughts_left else "answer"
            if step == "calls":
                calls = True
                break
            if step == "answer":
                is_whole = start is self.context
                result, marker = self._answer()
                calls = may_call and marker not in (None, trigger(self.opener))
                if marker != trigger(self.opener):
                    if not is_whole or self.context is not result.context:
                        self._capture(captures, start)
                    self._mark((self.format.before_calls or "") * calls)
                    return calls
                skip_reasoning &= not result.text.strip()
            # Free text has already written any whitespace before the opener.
            self._mark(self.opener.lstrip() if step == "answer" else self.opener)
            in_reasoning = True
        # A turn of calls has no answer, and an empty one might break its regex.
        if not constrained:
            self._capture(captures, start)
        return calls

    def _capture(self, captures: Captures, start: Context) -> None:
        """Make the text since `start` the answer, on top of the earlier `captures`."""
        if label := self.options.label:
            text_range = TextRange(start, self.context, self.lm._state.history)
            state = self.lm._state._replace(captures=captures)
            self.lm = self.lm._with(state.with_captures([(label.name, text_range, label.list_append)]))

    def _reason(self, must_close: bool) -> bool:
        """Write reasoning to its end. False if the model ends its turn instead."""
        options, closer = self.options, trigger(self.closer)
        thought = through_specials(gen_node(stop=any_of([closer])), self.grammar.specials_in_thought())
        thought = tempered(limited(thought, options.max_tokens), options.temperature, options.top_p)
        result, marker = self._write_until(thought, [closer])
        if closed := bool(must_close or result.cut_short or marker):
            self._mark(self.closer.lstrip())
        return closed

    def _choose(self, may_call: bool, must_call: bool) -> _Next:
        """What the model goes on with, where free text would not show it."""
        format, options, fixed = self.format, self.options, self.grammar.fixed
        if must_call and not (self.native and format.reasoning_opener):
            return "calls"
        if not (must_call or self._content_opener or (options.constrained and may_call)):
            only_at_start = may_call and format.before_calls is None
            return "calls" if only_at_start and any(map(self._comes_next, format.heads)) else "answer"
        ways: dict[_Next, Node] = {"reasoning": fixed(self.opener.strip())}
        if may_call:
            names = any_of(tool.name for tool in options.tools)
            ways["calls"] = choice(fixed(head.strip()) if head.strip() else names for head in format.heads)
        if not must_call:
            opener = self._content_opener.strip()
            ways["answer"] = fixed(opener) if opener else options.text_node(None, None, None)
        result = self._try(sequence((blanks(), choice(Marked(node, name) for name, node in ways.items()))))
        return next(name for span in result.spans for name in ways if span.label == name)

    def _answer(self) -> tuple[Result, str | None]:
        """Write content, and give the start of the calls or the reasoning that ended it, if any did."""
        options = self.options
        self._mark(self._content_opener)
        # A marker that also closes content does not show that a call follows.
        triggers = [
            text for text in triggers_in_content(self.format) if text not in self.format.content_closer
        ]
        banned = any_of(triggers) if triggers and not options.tools else None
        stops = [] if options.constrained else [trigger(self.opener)]
        # A special token cannot be banned, so it ends the text even where no call may follow.
        stops += [text for text in triggers if options.tools or self.grammar.specials.fullmatch(text)]
        node = options.text_node(options.label, any_of(stops) if stops else None, banned)
        return self._write_until(node, stops)

    def _make_calls(self) -> bool:
        """Write and make the calls of a turn, and feed back the results. False if the user must make one."""
        tools = {tool.name: tool for tool in self.options.tools}
        before, results = self.lm, []
        for call, cut_short in self._write_calls():
            tool, result = tools[call.name], None
            if cut_short:
                # A call that was closed for the model is valid, but not what it meant: half a path, say.
                result = _CUT_SHORT
            elif tool.callable is not None:
                written = json.dumps(call.arguments) if call.json_text is None else call.json_text
                result = _as_text(tool._answer(written))
            record = {"name": tool.name, "arguments": call.arguments, "result": result}
            self.records.append(Stored(record, cut_short=cut_short))
            results.append(result)
        self.lm = before if self.options.hide_calls else self.lm
        answers = [result for result in results if result is not None]
        if len(answers) < len(results):
            return False
        if self.native and not self.options.hide_calls:
            closed = self.context.close_role(tool._for_template() for tool in tools.values())
            context = closed.chat({"role": "tool", "content": answer} for answer in answers)
        else:
            context = _with_answers(self.context, answers)
        self._move_to(context)
        return True

    def _write_calls(self) -> list[tuple[Call, bool]]:
        """The calls of one turn, each with whether `max_tokens` cut it short."""
        options, format = self.options, self.format
        at_most = options.max_calls - len(self.records) if options.parallel else 1

        def one_of(calls: list[Node]) -> Node:
            return tempered(
                limited(select_node(calls), options.max_tokens), options.temperature, options.top_p
            )

        if format.calls_closer.strip() or format.call_separator is None:
            return self._run_calls(self.grammar.calls(self.signatures, at_most, one_of))
        # Nothing closes these calls, so one grammar for several would make a line break commit to another.
        call = self.grammar.call(self.signatures, one_of)
        calls = self._run_calls(sequence((self.grammar.fixed(format.calls_opener), call)))
        while len(calls) < at_most and self._comes_next(format.call_separator + first_text(format.calls[0])):
            calls += self._run_calls(sequence((self.grammar.fixed(format.call_separator), call)))
        return calls

    def _run_calls(self, node: Node) -> list[tuple[Call, bool]]:
        watcher = None if self.options.hide_calls else self.lm._watcher()
        self.lm = self.lm._with(running.add_grammar(self.lm._state, Grammar(node), watcher))
        result = self.lm._latest(None).result
        spans = [(span.label, span.start, span.end) for span in result.spans]
        cut = {span.start for span in result.spans if span.cut_short and isinstance(span.label, Limit)}
        return [(call, call.start in cut) for call in read_calls(spans, result.text.encode())]


def _as_text(result: Any) -> str:
    if not isinstance(result, str):
        from pydantic_core import to_jsonable_python

        result = json.dumps(to_jsonable_python(result, fallback=_plain), ensure_ascii=False)
    return str(result).encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    """Arrays and scalars of numpy, torch and pandas read as their values, and other objects as their text."""
    convert = getattr(value, "to_dict", None) or getattr(value, "tolist", None)
    plain = convert() if callable(convert) and not isinstance(value, type) else value
    return str(value) if type(plain) is type(value) else plain


def _with_answers(context: Context, answers: list[str]) -> Context:
    """In a chat an answer is a message of its own, from the user if the template has no role for tools."""
    wrapped = "\n".join(map(wrap_result, answers))
    if context.role != "assistant":
        return context.append(f"\n{wrapped}\n")
    answered = closed = context.close_role()
    try:
        for answer in answers:
            answered = answered.open_role("tool").append(answer).close_role()
        return answered.open_role("assistant")
    except ChatTemplateError:
        return closed.open_role("user").append(wrapped).close_role().open_role("assistant")
