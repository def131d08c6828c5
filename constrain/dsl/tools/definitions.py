"""A tool: a name, the grammar of what the model may pass to it, and mostly a Python function."""

import functools
import inspect
import json as jsonlib
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any

from constrain._arguments import shown
from constrain.chat.messages import as_dict, plain_json
from constrain.chat.tools import HERMES_EXAMPLE, Signature, closed, list_tools
from constrain.decoding import gen_node
from constrain.dsl.values.functions import GuidanceFunction
from constrain.dsl.values.grammars import Grammar, Text, as_grammar
from constrain.dsl.verbs import formats
from constrain.errors import GrammarError, SchemaError, ToolError, UsageError
from constrain.grammar.regex import read_regex

Function = Callable[..., Any]
ErrorFormatter = Callable[[type[BaseException], BaseException, TracebackType | None], str]

_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")
_DEFINITION_KEYS = {"name", "description", "strict", "title", "annotations", "outputSchema", "icons", "_meta"}


@dataclass(frozen=True, eq=False)
class Tool:
    """A function for `gen(tools=...)`. Make one with a `from_` method."""

    name: str
    description: str
    callable: Function | None
    """None if its calls are returned instead of made."""

    grammar: Grammar = field(repr=False)
    """What the model writes to call it."""

    parameters: Mapping[str, Any] | None = None
    """The JSON Schema of its keyword arguments, or None if it takes one string."""

    format: Mapping[str, str] | None = None
    """The `syntax` and `definition` of that string, where it has one."""

    exc_formatter: ErrorFormatter | None = None
    _definition: Mapping[str, Any] = field(default_factory=dict, repr=False, kw_only=True)
    """The definition that it was made from, which a template gets with its keys as they were."""

    def __post_init__(self) -> None:
        runs = self.callable is None or callable(self.callable)
        kinds = isinstance(self.name, str) and isinstance(self.grammar, Grammar)
        if not (runs and kinds and isinstance(self._definition, Mapping)):
            raise ToolError("a Tool needs a name, a function and a grammar; its from_ methods make them")

    @classmethod
    def from_callable(
        cls,
        callable: Function,
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: type | Mapping[str, Any] | None = None,
    ) -> "Tool":
        """A tool whose arguments follow the type hints, or `parameters`: a pydantic model or a schema."""
        from pydantic import PydanticUserError, TypeAdapter

        name, description = _named(callable, name, description)
        if isinstance(parameters, Sized | int) and not isinstance(parameters, type | Mapping):
            raise ToolError(f"parameters must be a pydantic model or a schema, not {shown(parameters)}")
        try:
            source = _arguments_model(callable, name) if parameters is None else parameters
            schema = source if isinstance(source, Mapping) else TypeAdapter(source).json_schema()
            if schema.get("type", "object") != "object":
                raise ToolError(
                    f"the parameters of {name} must describe an object, with a key for each argument"
                )
            grammar = formats.json(
                schema={"type": "object", **source} if source is schema else source, key_order="any"
            )
        except (PydanticUserError, SchemaError, NameError) as error:
            reason = str(error).partition(". ")[0]
            raise ToolError(f"the arguments of {name} cannot be described: {reason:.200}") from error
        return cls(name, description, callable, grammar, parameters=schema)

    @classmethod
    def from_definition(cls, definition: Mapping[str, Any], callable: Function | None = None) -> "Tool":
        """A tool from a definition of OpenAI or MCP. Without a `callable`, calls are only returned."""
        try:
            given = as_dict(definition, "the definition of a tool")
            if not isinstance(kind := given.pop("type", "function"), str) or kind != "function":
                raise ToolError(f"only tools of type 'function' are supported, not {shown(kind)}")
            function = plain_json(as_dict(given.get("function", given), "a function"), "a tool's definition")
        except UsageError as error:
            raise ToolError(str(error)) from None
        key = next(filter(function.__contains__, _SCHEMA_KEYS), "parameters")
        name, description = _checked_name(function.get("name")), function.get("description", "")
        schema = function.get(key) or {"type": "object", "properties": {}}
        if unknown := sorted(function.keys() - _DEFINITION_KEYS if key not in function else ()):
            raise ToolError(f"{shown(name)} has no parameters, but has the unknown key {shown(unknown[0])}")
        if not isinstance(description, str) or not isinstance(schema, dict):
            raise ToolError(f"the description of {shown(name)} must be a string, and its {key} a schema")
        if schema.get("type", "object") != "object":
            raise ToolError(
                f"the {key} of {shown(name)} must have the type 'object', not {shown(schema['type'])}"
            )
        try:
            grammar = formats.json(schema=closed(schema), key_order="any")
        except GrammarError as error:
            raise ToolError(f"the arguments of {shown(name)} cannot be enforced: {error}") from error
        if callable is not None:
            _named(callable, name, description)
        kept = function if key == "parameters" else {}
        return cls(name, description, callable, grammar, parameters=schema, _definition=kept)

    @classmethod
    def from_regex(
        cls, pattern: str, callable: Function, *, name: str | None = None, description: str | None = None
    ) -> "Tool":
        """A tool that takes one string, which matches `pattern`."""
        tool = cls.from_grammar(
            Grammar(gen_node(read_regex(pattern))), callable, name=name, description=description
        )
        return replace(tool, format={"syntax": "regex", "definition": pattern})

    @classmethod
    def from_lark(
        cls, lark: str, callable: Function, *, name: str | None = None, description: str | None = None
    ) -> "Tool":
        """A tool that takes one string of a Lark grammar."""
        tool = cls.from_grammar(formats.lark(lark), callable, name=name, description=description)
        return replace(tool, format={"syntax": "lark", "definition": lark})

    @classmethod
    def from_grammar(
        cls, grammar: Grammar, callable: Function, *, name: str | None = None, description: str | None = None
    ) -> "Tool":
        """A tool that takes one string of a grammar."""
        return cls(
            *_named(callable, name, description), callable, as_grammar(grammar, "the grammar of a tool")
        )

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """The function's result or, if it raises, a line about the error for the model to read."""
        if self.callable is None:
            raise ToolError(f"{shown(self.name)} is only a definition, and has no function to call")
        try:
            return self.callable(*args, **kwargs)
        except Exception as error:
            return self._failure(error)

    def _answer(self, written: str) -> Any:
        """The result for what the model wrote, with the arguments turned into their declared types."""
        if self.parameters is None:
            return self.call(written)
        try:
            arguments = _keywords((self.grammar.convert or jsonlib.loads)(written))
            if isinstance(self.callable, functools.partial) and (
                taken := arguments.keys()
                & self.callable.keywords.keys() - set(self.parameters.get("properties", ()))
            ):
                raise TypeError(f"unexpected argument {min(taken)!r}")
        except Exception as error:  # A type's own validator may refuse what its schema allows.
            return self._failure(error)
        return self.call(**arguments)

    def _failure(self, error: Exception) -> str:
        if self.exc_formatter is not None:
            return self.exc_formatter(type(error), error, error.__traceback__)
        return f"{type(error).__name__}: {error}"

    def with_name(self, name: str) -> "Tool":
        return replace(
            self, name=_checked_name(name) if name is not None else _named(self.callable, None, "")[0]
        )

    def _signature(self, with_grammar: bool = False) -> Signature:
        if with_grammar or self.parameters is None:
            return Signature(self.name, self.parameters, self.grammar.node)
        return Signature(self.name, plain_json(self.parameters, f"the schema of {shown(self.name)}"))

    def _for_template(self) -> dict[str, Any]:
        if self.parameters is None:
            raise ToolError(
                f"{shown(self.name)} takes one string, so no template can describe it: use tool_prompt"
            )
        about = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = plain_json({**self._definition, **about}, f"the definition of {shown(self.name)}")
        return {"type": "function", "function": function}

    def to_openai_style(self) -> dict[str, Any]:
        """The description that OpenAI's API takes."""
        about: dict[str, Any] = {"name": self.name, "description": self.description}
        if self.parameters is not None:
            return {"type": "function", "function": about | {"parameters": self.parameters, "strict": True}}
        shape = {"type": "text"} if self.format is None else {"type": "grammar", "grammar": self.format}
        return {"type": "custom", "custom": about | {"format": shape}}


Tools = Iterable[Tool | Function | Mapping[str, Any]]


def read_tools(tools: Tools | Tool | Function | None) -> list[Tool]:
    is_list = isinstance(tools, Iterable) and not _is_definition(tools)
    given = [] if tools is None else list(tools) if is_list else [tools]  # type: ignore[arg-type]
    listed = list(map(_as_tool, given))
    names = [tool.name for tool in listed]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ToolError(f"two tools are named {twice!r}; rename one with Tool.with_name")
    return listed


def _is_definition(value: object) -> bool:
    return isinstance(value, Mapping) or (hasattr(value, "model_dump") and not callable(value))


def _as_tool(value: Any) -> Tool:
    if isinstance(value, Tool):
        return value
    return Tool.from_definition(value) if _is_definition(value) else Tool.from_callable(value)


def tool_prompt(tools: Tools) -> Grammar:
    """Text for the system message that tells the model which tools it has, and how to call them."""
    return Grammar(Text(list_tools(map(_described, read_tools(tools)))), Text(HERMES_EXAMPLE, "markup"))


def _described(tool: Tool) -> dict[str, Any]:
    syntax = "text" if tool.format is None else tool.format
    takes = {"input": syntax} if tool.parameters is None else {"parameters": tool.parameters}
    try:
        return dict(plain_json({"name": tool.name, "description": tool.description} | takes, "it"))
    except UsageError as error:
        raise ToolError(f"the tool {shown(tool.name)} cannot be described: {error}") from None


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name or re.search("[\0\ud800-\udfff]", name):
        raise ToolError(f"the name of a tool cannot be {shown(name)}")
    return name


def _named(function: object, name: str | None, description: str | None) -> tuple[str, str]:
    if isinstance(function, GuidanceFunction) or not callable(function):
        raise ToolError(f"a tool is made from a plain Python function, not {type(function).__name__}")
    if inspect.iscoroutinefunction(function):
        raise ToolError("a tool cannot be async: wrap it in a function that waits for its result")
    # A partial has the docstring of its class, and no name, unless it was given its own.
    while isinstance(function, functools.partial) and not vars(function).keys() & {"__name__", "__doc__"}:
        function = function.func
    name = getattr(function, "__name__", None) if name is None else name
    if name is None:
        raise ToolError(f"{shown(function, 60)} needs a name: pass name=...")
    return _checked_name(name), inspect.cleandoc(
        function.__doc__ or ""
    ) if description is None else description


class _Arguments:
    """Marks the models made from a signature, whose fields are known to the function by their aliases."""


def _arguments_model(function: Function, name: str) -> type:
    from pydantic import ConfigDict, Field, create_model

    try:
        signature = inspect.signature(function, eval_str=True)
    except ValueError:
        raise ToolError(f"{name} has no signature: pass parameters=...") from None
    fields: dict[str, Any] = {}
    extras: dict[str, Any] = {}
    # What a partial has bound is the program's choice, and the model must neither see nor change it.
    bound = function.keywords if isinstance(function, functools.partial) else {}
    for index, parameter in enumerate(signature.parameters.values()):
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        if parameter.kind is parameter.VAR_KEYWORD:
            extras["__pydantic_extra__"] = dict[str, hint]  # type: ignore[valid-type]
        elif parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ToolError(f"{name} has the {parameter.kind.description} parameter {parameter.name!r}")
        elif parameter.name not in bound:
            default = ... if parameter.default is parameter.empty else parameter.default
            # Under an alias, a parameter may have any name, even one that pydantic keeps for itself.
            fields[f"argument_{index}"] = typing.Annotated[hint, Field(alias=parameter.name)], default
    config = ConfigDict(extra="allow" if extras else "forbid")
    model: type = create_model(name, __config__=config, **fields)
    return type(name, (model, _Arguments), {"__module__": __name__, "__annotations__": extras})


def _keywords(arguments: Any) -> Mapping[str, Any]:
    if isinstance(arguments, _Arguments):
        model: Any = arguments
        named = {info.alias: getattr(model, key) for key, info in type(model).model_fields.items()}
        return (model.model_extra or {}) | named
    return arguments if isinstance(arguments, Mapping) else vars(arguments)
