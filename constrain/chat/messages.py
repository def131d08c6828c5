"""Checks messages in OpenAI's form, and brings them to the one shape that the rest of the package reads."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from constrain._arguments import shown
from constrain.errors import UsageError

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_KEYS = ("role", "content", "name", "tool_call_id", *REASONING_KEYS, "refusal")


def read_messages(messages: Iterable[Any]) -> list[Message]:
    """The messages as plain dicts, or a `UsageError` that names the first wrong one.

    Each has a `role` and a string as its `content`. It may have `name`, `tool_call_id`, `reasoning_content`
    and `tool_calls`, whose arguments are a dict. Reading the result again changes nothing.
    """
    is_list = isinstance(messages, Iterable) and not isinstance(messages, str | Mapping)
    read = []
    for index, message in enumerate(messages if is_list else ()):
        try:
            read.append(_read_message(message))
        except UsageError as error:
            raise UsageError(f"message {index}: {error}") from None
    if not read:
        raise UsageError("messages must be a list of at least one {'role': ..., 'content': ...}")
    return read


def as_dict(value: Any, what: str) -> dict[str, Any]:
    """A mapping, or an object of OpenAI's or MCP's client, without the keys whose value is None."""
    if hasattr(type(value), "model_dump"):
        value = value.model_dump(by_alias=True, warnings=False)
    if not isinstance(value, Mapping):
        raise UsageError(f"{what} must be a dict, not {shown(value)}")
    return {key: item for key, item in value.items() if item is not None}


def plain_json(value: object, what: str) -> Any:
    """A copy of `value`, which a tokenizer can take and a saved state can hold."""
    try:
        return json.loads(json.dumps(value, ensure_ascii=False).encode())
    except UnicodeEncodeError:
        raise UsageError(f"{what} has a lone surrogate") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{what} must be plain JSON data: {error!s:.80}") from None


def _read_message(given: object) -> Message:
    fields = as_dict(given, "it")
    calls = fields.pop("tool_calls", [])
    # OpenAI's client adds this to a message whose content it has parsed.
    fields.pop("parsed", None)
    if isinstance(fields.get("content"), list | tuple):
        fields |= _join_parts(fields["content"])
    for key, value in fields.items():
        if key in _TEXT_KEYS and not isinstance(value, str):
            raise UsageError(f"its {key} must be a string, not {shown(value)}")
        # OpenAI's replies come with an empty list of annotations.
        if key not in _TEXT_KEYS and not (isinstance(value, list) and not value):
            raise UsageError(f"it has the unknown key {shown(key)}")
    if not isinstance(calls, list | tuple):
        raise UsageError(f"its tool_calls must be a list, not {shown(calls)}")
    reasoning = next(filter(None, map(fields.get, REASONING_KEYS)), "")
    if not fields.get("role") or not (calls or reasoning or fields.keys() & {"content", "refusal"}):
        raise UsageError("it needs a role and a content")
    if (calls or reasoning) and fields["role"] != "assistant":
        raise UsageError("only the assistant's messages can hold tool_calls or reasoning")
    extras = {key: fields.get(key) for key in ("name", "tool_call_id")}
    extras |= {"reasoning_content": reasoning, "tool_calls": [read_call(call) for call in calls]}
    message = {"role": fields["role"], "content": fields.get("content") or fields.get("refusal", "")}
    return dict(plain_json(message | {key: value for key, value in extras.items() if value}, "it"))


def _join_parts(parts: Iterable[object]) -> dict[str, str]:
    joined = {"content": ""}
    for part in parts:
        fields = as_dict(part, "a part of its content")
        kind = fields.get("type")
        if not isinstance(kind, str) or kind not in ("text", "refusal", "thinking"):
            raise UsageError(f"its content has a part of type {shown(kind)}, and only text is supported")
        if not isinstance(fields.get(kind), str):
            raise UsageError(f"a part of type {kind!r} needs a string under that key")
        key = "reasoning_content" if kind == "thinking" else "content"
        joined[key] = joined.get(key, "") + fields[kind]
    return joined


def read_call(given: object) -> dict[str, Any]:
    call = as_dict(given, "a tool call")
    function = as_dict(call.get("function", call), "the function of a tool call")
    name, arguments = function.get("name"), function.get("arguments", "")
    if not isinstance(name, str) or not name or not isinstance(call.get("id", ""), str):
        raise UsageError("a tool call needs a name, and its id must be a string")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            raise UsageError(f"the arguments of {shown(name)} are not JSON: {shown(arguments)}") from None
    if not isinstance(arguments, Mapping):
        raise UsageError(f"the arguments of {shown(name)} must be an object, not {shown(arguments)}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}
