"""Tool calls on local models: free text, a constrained call, its result, and so on until the model is done.

Calls are written `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, each part on its own line, as in
the chat templates of Hermes and Qwen.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from constrain._arguments import shown
from constrain.decoding import Context, limited, select_node, tempered
from constrain.dsl.lm import running
from constrain.dsl.lm.captures import Captured, Stored
from constrain.dsl.lm.model import Model
from constrain.dsl.tools.definitions import Function, Tool
from constrain.dsl.values.grammars import Grammar, Text, encode
from constrain.errors import ChatTemplateError, ToolError
from constrain.grammar import nodes
from constrain.grammar.nodes import Capture, Marked, Node

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_CUT_SHORT = "Error: the call ran past max_tokens, and was not made."


def read_tools(tools: Iterable[Tool | Function] | Tool | Function | None) -> list[Tool]:
    given = [] if tools is None else list(tools) if isinstance(tools, Iterable) else [tools]
    listed = [tool if isinstance(tool, Tool) else Tool.from_callable(tool) for tool in given]
    names = [tool.name for tool in listed]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ToolError(f"two tools are named {twice!r}; rename one with Tool.with_name")
    return listed


def tool_prompt(tools: Iterable[Tool | Function]) -> Grammar:
    """Text for the system message that tells the model which tools it has, and how to call them."""
    lines = "\n".join(map(_described, read_tools(tools)))
    example = '\n{"name": <function name>, "arguments": <arguments>}\n'
    return Grammar(
        Text(f"You can call these functions:\n<tools>\n{lines}\n</tools>\nTo call one, write:\n"),
        Text(_OPENER + example + _CLOSER, "markup"),
    )


def _described(tool: Tool) -> str:
    try:
        takes = (
            {"input": tool.format or "text"} if tool.parameters is None else {"parameters": tool.parameters}
        )
        return json.dumps({"name": tool.name, "description": tool.description} | takes, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ToolError(f"the tool {shown(tool.name)} cannot be described in JSON: {error}") from None


@dataclass(frozen=True, eq=False)
class ToolLoop:
    """What `gen(tools=...)` runs."""

    tools: list[Tool]
    text_node: Callable[[Capture | None, Node | None], Node]
    """The free text, given its capture and its stop."""

    label: Capture | None
    required: bool
    max_calls: int
    hide_calls: bool
    max_tokens: int | None
    temperature: float | None
    top_p: float | None

    def run(self, lm: Model) -> Model:
        calls: list[Captured] = []
        before = lm._state.captures
        for count in range(self.max_calls + 1):
            if count or not self.required:
                lm += Grammar(self.text_node(self.label, nodes.Literal(_OPENER.encode())))
                if count == self.max_calls or not _began_call(lm):
                    break
                # Only the last stretch of text is the answer.
                lm = lm._with(lm._state._replace(captures=before))
            lm, call = self._call(lm)
            calls.append(call)
        key = "tool_calls" if self.label is None else f"{self.label.name}_tool_calls"
        return lm._with(lm._state._replace(captures={**lm._state.captures, key: tuple(calls)}))

    def _call(self, lm: Model) -> tuple[Model, Stored]:
        choice = select_node([_call_node(tool) for tool in self.tools])
        node = tempered(limited(choice, self.max_tokens), self.temperature, self.top_p)
        grammar = Grammar(Text(_OPENER + "\n", "markup"), node, Text("\n" + _CLOSER, "markup"))
        called = running.add_grammar(lm._state, grammar, None if self.hide_calls else lm._watcher())
        assert called.history is not None
        result = called.history.output.result
        tool, span = next((span.label, span) for span in result.spans if isinstance(span.label, Tool))
        # A closed call is valid, but not what the model meant: half a path, say.
        answer = _CUT_SHORT if result.cut_short else _as_text(tool._answer(span.text))
        arguments = span.text if tool.parameters is None else json.loads(span.text)
        record = {"name": tool.name, "arguments": arguments, "result": answer}
        state = lm._state if self.hide_calls else called
        state = running.with_context(state, _with_answer(state.context, answer), lm._watcher())
        return lm._with(state), Stored(record, cut_short=result.cut_short)


def _call_node(tool: Tool) -> Node:
    key = "input" if tool.parameters is None else "arguments"
    head = encode(f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{key}": ')
    return nodes.Sequence((nodes.Literal(head), Marked(tool.grammar.node, tool), nodes.Literal(b"}")))


def _began_call(lm: Model) -> bool:
    """Whether the text ended at the opener, spelled out or as a special token."""
    result = lm._latest(None).result
    if any(span.stop_text for span in result.spans):
        return True
    tokens = lm.engine.vocabulary.tokens
    return any(step.kind == "end" and tokens[step.token] == _OPENER.encode() for step in result.steps[-1:])


def _as_text(result: Any) -> str:
    if not isinstance(result, str):
        from pydantic_core import to_jsonable_python

        result = json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
    return str(result).encode(errors="replace").decode()


def _with_answer(context: Context, answer: str) -> Context:
    """In a chat the answer is a message of its own, from the user if the template has no role for tools."""
    wrapped = f"<tool_response>\n{answer}\n</tool_response>"
    if context.role != "assistant":
        return context.append(f"\n{wrapped}\n")
    closed = context.close_role()
    try:
        return closed.open_role("tool").append(answer).close_role().open_role("assistant")
    except ChatTemplateError:
        return closed.open_role("user").append(wrapped).close_role().open_role("assistant")
