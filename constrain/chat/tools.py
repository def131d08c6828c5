"""What a prompt and a grammar need to know of a tool, and which tools a turn may call."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from constrain._arguments import shown
from constrain.errors import UsageError
from constrain.grammar.nodes import Node

TOOL_PROMPT_OPENING = "You can call these functions:\n<tools>\n"
HERMES_EXAMPLE = '<tool_call>\n{"name": <function name>, "arguments": <arguments>}\n</tool_call>'

ToolChoice = str | Mapping[str, Any]


class Signature(NamedTuple):
    name: str
    parameters: Mapping[str, Any] | None
    """A JSON Schema, or None for a tool that takes one string."""

    node: Node | None = None
    """The grammar of that string, or one for the arguments that is used in place of the schema."""


def closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The schema of a tool's arguments. One that lists its properties takes no others, unless it says so."""
    combined = parameters.keys() & {"allOf", "anyOf", "oneOf", "if", "$ref", "dependentSchemas"}
    listed = parameters.get("properties")
    required = parameters.get("required")
    complete = isinstance(listed, Mapping) and not combined and "unevaluatedProperties" not in parameters
    if complete and all(
        key in list(listed or ()) for key in (required if isinstance(required, list) else ())
    ):
        return {"type": "object", "additionalProperties": False, **parameters}
    return {"type": "object", **parameters}


def list_tools(descriptions: Iterable[Mapping[str, Any]]) -> str:
    """The text of a tool prompt, up to its example of a call."""
    lines = "\n".join(json.dumps(each, ensure_ascii=False) for each in descriptions)
    return f"{TOOL_PROMPT_OPENING}{lines}\n</tools>\nTo call one, write:\n"


def read_tool_choice(tool_choice: ToolChoice, names: Sequence[str]) -> tuple[list[str], bool]:
    """The names of the tools that may be called, and whether one must be."""
    name: object = tool_choice
    if isinstance(tool_choice, Mapping):
        function = tool_choice.get("function", tool_choice)
        name = function.get("name") if isinstance(function, Mapping) else None
    elif isinstance(tool_choice, str) and tool_choice in ("auto", "none", "required"):
        if tool_choice == "required" and not names:
            raise UsageError("the choices other than 'auto' and 'none' of tool_choice need tools")
        return ([] if tool_choice == "none" else list(names)), tool_choice == "required"
    if not isinstance(name, str) or name not in names:
        raise UsageError(
            f"tool_choice must be 'auto', 'required', 'none' or the name of a tool, not {shown(tool_choice)}"
        )
    return [name], True
