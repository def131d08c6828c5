"""How a model writes its turn: reasoning, content and tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from constrain._arguments import shown
from constrain.errors import UsageError

MARKER = r"<[^<>\s$=]+>|\[/?[A-Z_]{2,}\]"
"""What looks like a token of its own: `<tool_call>`, `<|end|>`, `[ARGS]`."""

PLACEHOLDER = re.compile(r"(\$(?:name|arguments|id|key|value))")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """The markers of the assistant's turn. The defaults are those of Hermes, as in `tool_prompt`.

    A turn is reasoning, then content, then calls, and each part may be missing.
    """

    call: str | tuple[str, ...] = '<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>'
    """One call, or several ways to write one. It may also hold `$id`."""

    call_separator: str | None = "\n"
    """None if a turn holds at most one call."""

    calls_opener: str = ""
    calls_closer: str = ""
    calls_end: str = ""
    """What may follow the calls, or be left out."""

    python_arguments: bool = False
    """Whether `$arguments` may be a Python dict in place of a JSON object."""

    argument: str | None = None
    """One argument, with `$key` and a JSON or Python `$value`. If None, `$arguments` is a JSON object."""

    string_argument: str | tuple[str, ...] = ()
    """An argument whose `$value` is a string that is written as it is, with no escapes."""

    argument_separator: str = ""
    quote: str = ""
    """If set, it stands around the strings inside lists and objects, whose keys are then bare."""

    reasoning_opener: str = ""
    reasoning_closer: str = ""
    """Without these two, a turn that opens with `<think>` is still read as reasoning."""

    skips_reasoning: bool = False
    """Whether a turn of nothing but calls may leave open the reasoning that its prompt began."""

    content_opener: str = ""
    content_closer: str = ""
    before_calls: str | None = ""
    """What stands between content and calls. None if calls cannot follow content."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, list):
                object.__setattr__(self, field.name, value := tuple(value))
            items = value if isinstance(value, tuple) else ()
            kinds = (tuple, str) if field.name in ("call", "string_argument") else field.type
            texts = [text for text in (value, *items) if isinstance(text, str)]
            is_text = len(texts) >= len(items) and not re.search("[\ud800-\udfff]", "".join(texts))
            if not isinstance(value, kinds) or not is_text:  # type: ignore[arg-type]
                raise UsageError(f"the {field.name} of a ReplyFormat cannot be {shown(value)}")
        if not self.calls or not all(_holds(call, "$name", "$arguments", "$id") for call in self.calls):
            raise UsageError("the call of a ReplyFormat must hold $name, and $arguments once")
        patterns = () if self.argument is None else (self.argument, *self.string_arguments)
        if len({pattern.partition("$key")[0] for pattern in patterns}) > 1 or not all(
            _holds(pattern, "$key", "$value") and "$key" in pattern.partition("$value")[0]
            for pattern in patterns
        ):
            raise UsageError("the arguments of a ReplyFormat must begin alike, and hold $key and then $value")
        if self.argument is None and (self.string_argument or self.argument_separator or self.quote):
            raise UsageError("string_argument, argument_separator and quote need argument")
        if not all(pattern.partition("$value")[2] for pattern in self.string_arguments):
            raise UsageError("a string_argument needs text after $value, to show where the string ends")
        if bool(self.reasoning_opener.strip()) != bool(self.reasoning_closer.strip()):
            raise UsageError("a ReplyFormat needs both reasoning_opener and reasoning_closer, or neither")
        if not (self.content_opener.strip() or all(map(trigger, self.heads))):
            raise UsageError("nothing in this ReplyFormat tells the start of a call from content")

    @property
    def calls(self) -> tuple[str, ...]:
        """Every way to write a call."""
        return (self.call,) if isinstance(self.call, str) else self.call

    @property
    def string_arguments(self) -> tuple[str, ...]:
        """Every way to write a string argument."""
        given = self.string_argument
        return (given,) if isinstance(given, str) else given

    @property
    def heads(self) -> list[str]:
        """The fixed text that the first call of a turn begins with."""
        return [self.calls_opener + first_text(call) for call in self.calls]


def _holds(pattern: str, repeatable: str, once: str, *optional: str) -> bool:
    found = PLACEHOLDER.findall(pattern)
    return repeatable in found and found.count(once) == 1 and set(found) <= {repeatable, once, *optional}


def first_text(pattern: str) -> str:
    """A pattern up to its first placeholder."""
    return PLACEHOLDER.split(pattern)[0]


def trigger(text: str) -> str:
    """The start of `text` that commits a model to the rest: its first marker, or else all of it."""
    first = re.match(MARKER, text.lstrip())
    return first[0] if first else text.strip().rstrip("\"' ")


def triggers_in_content(format: ReplyFormat) -> list[str]:
    """The texts that end content and begin the calls."""
    if format.before_calls is None:
        return []
    return [text for head in format.heads if (text := trigger(format.before_calls + head))]


def reasoning_markers(format: ReplyFormat) -> tuple[str, str]:
    return format.reasoning_opener or "<think>", format.reasoning_closer or "</think>"


def fill(pattern: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda match: values.get(match[0][1:], match[0]), pattern)


def write_calls(format: ReplyFormat, calls: Sequence[Mapping[str, Any]]) -> str:
    """The calls of a message as text, for a template that does not write them itself."""

    def argument(key: str, value: object) -> str:
        if isinstance(value, str) and format.string_arguments:
            return fill(format.string_arguments[0], key=key, value=value)
        return fill(format.argument or "", key=key, value=json.dumps(value, ensure_ascii=False))

    def write(call: Mapping[str, Any]) -> str:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if format.argument is None:
            text = json.dumps(arguments, ensure_ascii=False)
        else:
            text = format.argument_separator.join(argument(*pair) for pair in arguments.items())
        return fill(format.calls[0], name=name, arguments=text, id=call["id"])

    return format.calls_opener + (format.call_separator or "").join(map(write, calls)) + format.calls_closer


HERMES = ReplyFormat()


def with_hermes_calls(format: ReplyFormat) -> ReplyFormat:
    """The format of a model that `tool_prompt` has told how to call. It still reasons in its own way."""
    return ReplyFormat(reasoning_opener=format.reasoning_opener, reasoning_closer=format.reasoning_closer)
