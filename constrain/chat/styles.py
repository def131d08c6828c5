"""Templates differ in the messages that they take. This rewrites ours so that none is lost."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from constrain.chat.format import ReplyFormat, write_calls
from constrain.chat.messages import REASONING_KEYS, Message


@dataclass(frozen=True)
class Style:
    """What one template needs. The defaults pass a message on as it is."""

    lists_tools: bool = True
    writes_calls: bool = True
    has_tool_role: bool = True
    has_system_role: bool = True
    has_developer_role: bool = True
    arguments_as_json: bool = False
    null_content: bool = False
    """Whether the content beside calls must be None when there is none."""

    short_ids: bool = False
    """Whether the id of a call must have nine letters and digits."""

    writes_reasoning: bool = False
    reasoning_as_part: bool = False


def wrap_result(result: str) -> str:
    """A tool's result for a template that has no role for it."""
    return f"<tool_response>\n{result}\n</tool_response>"


def fully_described(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool for a template that demands a description of each argument."""
    function = tool["function"]
    properties = {
        key: {"description": ""} | (schema if isinstance(schema, dict) else {})
        for key, schema in function["parameters"].get("properties", {}).items()
    }
    parameters = {"required": [], **function["parameters"], "properties": properties}
    return tool | {"function": function | {"parameters": parameters}}


def restyle(messages: Iterable[Message], style: Style, format: ReplyFormat) -> list[Message]:
    linked = list(_linked(messages))
    restyled: list[Message] = []
    role = None
    for message in _one_call_each(linked) if format.call_separator is None else linked:
        last_role, role = role, message["role"]
        if role == "assistant":
            restyled.append(_assistant(message, style, format))
        elif role == "tool" and not style.has_tool_role:
            # Many templates want the roles to alternate, so results share one message.
            earlier = restyled.pop()["content"] + "\n" if last_role == "tool" else ""
            restyled.append({"role": "user", "content": earlier + wrap_result(message["content"])})
        elif role == "developer" and not style.has_developer_role:
            restyled.append(message | {"role": "system"})
        elif "tool_call_id" in message:
            restyled.append(message | {"tool_call_id": _id(message["tool_call_id"], style)})
        else:
            restyled.append(message)
    return restyled


def _linked(messages: Iterable[Message]) -> Iterator[Message]:
    """Give each result the id and name of its call. One that names no call answers the next in order."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = list(message.get("tool_calls", ()))
        elif waiting:
            call = next((each for each in waiting if each["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {**message, "tool_call_id": call["id"]}
            message.setdefault("name", call["function"]["name"])
        yield message


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Parallel calls as one turn after another, each with its result."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            yield from (result for result in results if result.get("tool_call_id") == call["id"])
            results = [result for result in results if result.get("tool_call_id") != call["id"]]
            message = {"role": "assistant", "content": ""}
        yield from results


def _assistant(given: Message, style: Style, format: ReplyFormat) -> Message:
    message = dict(given)
    if calls := message.pop("tool_calls", None):
        if style.writes_calls:
            message["tool_calls"] = [_call(call, style) for call in calls]
            message["content"] = message["content"] or (None if style.null_content else "")
        else:
            message["content"] = "\n".join(filter(None, (message["content"], write_calls(format, calls))))
    if reasoning := message.pop("reasoning_content", None):
        if style.reasoning_as_part:
            text = {"type": "text", "text": message["content"] or ""}
            message["content"] = [{"type": "thinking", "thinking": reasoning}, text]
        else:
            message |= dict.fromkeys((*REASONING_KEYS, "tool_plan"), reasoning)
    return message


def _call(call: dict[str, Any], style: Style) -> dict[str, Any]:
    function = call["function"]
    if style.arguments_as_json:
        function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return call | {"id": _id(call["id"], style), "function": function}


def _id(given: str, style: Style) -> str:
    fits = not style.short_ids or (len(given) == 9 and given.isalnum())
    return given if fits else sha256(given.encode()).hexdigest()[:9]
