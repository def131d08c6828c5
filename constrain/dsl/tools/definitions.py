"""A tool: a Python function, and the grammar of what the model may pass to it."""

import inspect
import json as jsonlib
import re
import typing
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any

from constrain._arguments import shown
from constrain.decoding import gen_node
from constrain.dsl.values.functions import GuidanceFunction
from constrain.dsl.values.grammars import Grammar, as_grammar
from constrain.dsl.verbs import formats
from constrain.errors import SchemaError, ToolError
from constrain.grammar.regex import read_regex

Function = Callable[..., Any]
ErrorFormatter = Callable[[type[BaseException], BaseException, TracebackType | None], str]


@dataclass(frozen=True, eq=False)
class Tool:
    """A function for `gen(tools=...)`. Make one with a `from_` method."""

    name: str
    description: str
    callable: Function
    grammar: Grammar = field(repr=False)
    """What the model writes to call it."""

    parameters: Mapping[str, Any] | None = None
    """The JSON Schema of its keyword arguments, or None if it takes one string."""

    format: Mapping[str, str] | None = None
    """The `syntax` and `definition` of that string, where it has one."""

    exc_formatter: ErrorFormatter | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and callable(self.callable) and isinstance(self.grammar, Grammar)):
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
            grammar = formats.json(schema={"type": "object", **source} if source is schema else source)
        except (PydanticUserError, SchemaError, NameError) as error:
            reason = str(error).partition(". ")[0]
            raise ToolError(f"the arguments of {name} cannot be described: {reason:.200}") from error
        return cls(name, description, callable, grammar, parameters=schema)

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
        try:
            return self.callable(*args, **kwargs)
        except Exception as error:
            return self._failure(error)

    def _answer(self, written: str) -> Any:
        """The result for what the model wrote, with the arguments turned into their declared types."""
        if self.parameters is None:
            return self.call(written)
        try:
            arguments = (self.grammar.convert or jsonlib.loads)(written)
        except Exception as error:  # A type's own validator may refuse what its schema allows.
            return self._failure(error)
        return self.call(**_keywords(arguments))

    def _failure(self, error: Exception) -> str:
        if self.exc_formatter is not None:
            return self.exc_formatter(type(error), error, error.__traceback__)
        return f"{type(error).__name__}: {error}"

    def with_name(self, name: str) -> "Tool":
        return replace(self, name=_named(self.callable, name, self.description)[0])

    def to_openai_style(self) -> dict[str, Any]:
        """The description that OpenAI's API takes."""
        about: dict[str, Any] = {"name": self.name, "description": self.description}
        if self.parameters is not None:
            return {"type": "function", "function": about | {"parameters": self.parameters, "strict": True}}
        shape = {"type": "text"} if self.format is None else {"type": "grammar", "grammar": self.format}
        return {"type": "custom", "custom": about | {"format": shape}}


def _named(function: object, name: str | None, description: str | None) -> tuple[str, str]:
    if isinstance(function, GuidanceFunction) or not callable(function):
        raise ToolError(f"a tool is made from a plain Python function, not {type(function).__name__}")
    if inspect.iscoroutinefunction(function):
        raise ToolError("a tool cannot be async: wrap it in a function that waits for its result")
    name = getattr(function, "__name__", None) if name is None else name
    if not isinstance(name, str) or not name:
        raise ToolError(f"{shown(function, 60)} needs a name: pass name=...")
    if re.search("[\0\ud800-\udfff]", name):
        raise ToolError(f"the name of a tool cannot be {shown(name)}")
    return name, inspect.cleandoc(function.__doc__ or "") if description is None else description


class _Arguments:
    """Marks the models made from a signature, whose fields are known to the function by their aliases."""


def _arguments_model(function: Function, name: str) -> type:
    from pydantic import ConfigDict, Field, create_model

    try:
        signature = inspect.signature(function, eval_str=True)
    except ValueError:
        raise ToolError(f"{name} has no signature: pass parameters=...") from None
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(signature.parameters.values()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ToolError(f"{name} has the {parameter.kind.description} parameter {parameter.name!r}")
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, a parameter may have any name, even one that pydantic keeps for itself.
        fields[f"argument_{index}"] = typing.Annotated[hint, Field(alias=parameter.name)], default
    model: type = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
    return type(name, (model, _Arguments), {"__module__": __name__})


def _keywords(arguments: Any) -> Mapping[str, Any]:
    if isinstance(arguments, _Arguments):
        fields = type(arguments).model_fields  # type: ignore[attr-defined]
        return {info.alias: getattr(arguments, key) for key, info in fields.items()}
    return arguments if isinstance(arguments, Mapping) else vars(arguments)
