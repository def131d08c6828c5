"""The grammar of a call's arguments, and their values from the spans of a match.

Any value may be written as JSON, where the schema compiler enforces every keyword. Formats that write each
argument by itself also get the spellings that templates use: bare strings, Python's, and a quote token. Those
are offered only where they can be enforced in full, so no spelling loosens a schema.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from constrain.chat.format import ReplyFormat, fill, first_text, trigger
from constrain.chat.markup import any_of, markup, text_without
from constrain.errors import SchemaError, UnsatisfiableError
from constrain.grammar import nodes
from constrain.grammar.build import choice, literal, repeat, sequence
from constrain.grammar.nodes import EMPTY, NOTHING, Marked, Node
from constrain.grammar.regex import read_regex
from constrain.matching import text_matcher

Schema = dict[str, Any]

_TYPES = ("null", "boolean", "number", "array", "object", "string")
_COMBINING = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if"}
_ONLY_IN_JSON = _COMBINING | {
    *("enum", "const", "prefixItems", "contains", "uniqueItems", "unevaluatedItems", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "unevaluatedProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas"),
}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}

_JSON_WHITESPACE = r" |\n[ \t]{0,60}"
_BARE_KEY = r"[0-9A-Za-z_\u00c0-\U0010ffff]([0-9A-Za-z_\u00c0-\U0010ffff. -]*[0-9A-Za-z_\u00c0-\U0010ffff])?"
_PYTHON_CHARACTER = r"""[^'\\\n\r\0]|\\[\\'"nrt]|\\x[0-9a-f]{2}|\\u[0-9a-cef][0-9a-f]{3}"""

# The labels of spans. A scalar's label is the function that reads its text.
_LIST, _OBJECT, _KEY, _MEMBER = "list", "object", "key", "member"


def read_values(spans: Iterable[tuple[object, int, int]], data: bytes) -> Any:
    """The value of the last of these spans, which come in the order in which they close."""
    stack: list[tuple[int, Any]] = []
    for label, start, end in spans:
        inside: list[Any] = []
        while label in (_LIST, _OBJECT, _MEMBER) and stack and stack[-1][0] >= start:
            inside.append(stack.pop()[1])
        if label == _MEMBER:
            key_start, _ = stack.pop()
            stack.append((key_start, (data[key_start:start].decode(), inside[0])))
        elif label in (_LIST, _OBJECT, _KEY):
            stack.append((start, dict(inside[::-1]) if label == _OBJECT else inside[::-1]))
        elif callable(label):
            stack.append((start, label(data[start:end].decode())))
    return stack[-1][1]


def json_node(schema: Mapping[str, Any]) -> Node:
    """JSON with its keys in any order, on one line or indented."""
    return _compiled(json.dumps(schema))


@lru_cache(maxsize=1024)
def _compiled(schema: str) -> Node:
    from constrain.schema import compile_schema

    try:
        return compile_schema(
            json.loads(schema), whitespace_flexible=True, whitespace_pattern=_JSON_WHITESPACE, key_order="any"
        )
    except UnsatisfiableError:
        return NOTHING


_pattern = lru_cache(read_regex)


class ArgumentGrammar:
    """Writes the arguments of one tool where they need not be a JSON object."""

    def __init__(self, schema: Schema, format: ReplyFormat, specials: re.Pattern[str]) -> None:
        self._format, self._specials = format, specials
        self._definitions = {key: schema[key] for key in ("$defs", "definitions", "$schema") if key in schema}
        self._schema = schema
        self._rules: dict[str, Node] = {}

    def node(self) -> Node:
        schema, format = self._schema, self._format
        if format.argument and (unusable := sorted(schema.keys() & _ONLY_IN_JSON)):
            raise SchemaError(f"{unusable[0]} cannot be enforced where each argument is written by itself")
        if found := re.search(r'"\$ref": "(?!#/(?:\$defs|definitions)/)([^"]{0,60})', json.dumps(schema)):
            raise SchemaError(f"the reference {found[1]!r} must lead into $defs")
        if format.argument is None:
            return self._spelled(schema)
        opener, _, rest = format.argument.partition("$key")
        return self._members(schema, opener, format.argument_separator, self._argument, "$key" not in rest)

    def _fixed(self, text: str) -> Node:
        return markup(text, self._specials, flexible=True)

    def _members(
        self,
        schema: Schema,
        opener: str,
        separator: str,
        after_key: Callable[[str, Any], Node],
        takes_others: bool = True,
    ) -> Node:
        required, others = schema.get("required", ()), schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        named = tuple(
            nodes.NamedMember(key.encode(), Marked(after_key(key, value), _MEMBER), key in required)
            for key, value in properties.items()
        )
        unnamed = []
        if others is not False and takes_others:
            unnamed.append(nodes.OtherMember(_pattern(_BARE_KEY), Marked(after_key("", others), _MEMBER)))
        start = sequence((self._fixed(opener), Marked(EMPTY, _KEY)))
        return Marked(nodes.Members(named, tuple(unnamed), start, self._fixed(separator), False), _OBJECT)

    def _argument(self, key: str, schema: Any) -> Node:
        """All of an argument after its key. Text that could be another type's value is read as that."""

        def around(pattern: str) -> list[str]:
            return [fill(part, key=key) for part in pattern.partition("$key")[2].split("$value")]

        patterns = self._format.string_arguments
        branches = list(self._branches(schema))
        strings = [branch for branch in branches if patterns and _is_string(branch)]
        before, after = around(self._format.argument or "")
        values = choice(self._spelled(branch) for branch in branches if branch not in strings)
        ways = [sequence((self._fixed(before), values, self._fixed(after)))]
        for before, after in map(around, patterns):
            # Whitespace beside a bare string would be a part of it, so it cannot vary.
            body = after.rstrip() or after
            text = choice(self._bare_string(branch, self._string_ends(after)) for branch in strings)
            opener, closer = markup(before, self._specials), markup(body, self._specials)
            ways.append(sequence((opener, Marked(text, str), closer, self._fixed(after[len(body) :]))))
        return choice(ways)

    def _string_ends(self, closer: str) -> list[str]:
        """What a bare string must not hold. Between plain quotes it may hold a quote that ends nothing."""
        if closer not in "\"'":
            return [trigger(closer) or closer]
        format = self._format
        tail = first_text(format.calls[0].partition("$arguments")[2]) + format.calls_closer
        return [closer + text.strip()[:1] for text in (format.argument_separator, tail)]

    def _branches(self, schema: Any, followed: tuple[str, ...] = ()) -> Iterator[Schema]:
        """Schemas that together allow what `schema` does. Each has one type, or combines others."""
        if schema is False:
            return
        schema = {} if schema is True else {key: schema[key] for key in schema if key not in _ANNOTATIONS}
        if schema.keys() == {"$ref"} and schema["$ref"] not in followed:
            table, _, name = schema["$ref"][2:].partition("/")
            if name in self._definitions[table]:
                yield from self._branches(self._definitions[table][name], (*followed, schema["$ref"]))
                return
        if schema.keys() == {"anyOf"}:
            for each in schema["anyOf"]:
                yield from self._branches(each, followed)
        elif schema.keys() & _COMBINING:
            yield schema
        else:
            kinds = schema.get("type", _TYPES)
            yield from (schema | {"type": kind} for kind in ([kinds] if isinstance(kinds, str) else kinds))

    def _json(self, branch: Schema) -> Node:
        return json_node(branch | self._definitions)

    def _valid(self, branch: Schema, values: Iterable[Any]) -> list[Any]:
        def is_valid(value: Any) -> bool:
            matcher = text_matcher(node)
            return matcher.accept_bytes(json.dumps(value, ensure_ascii=False).encode()) and matcher.can_end

        node = self._json(branch)
        return [] if node is NOTHING else list(filter(is_valid, values))

    def _value(self, schema: Any) -> Node:
        key = json.dumps(schema)
        if key not in self._rules:
            rule = self._rules[key] = nodes.Rule("value")
            rule.body = choice(self._spelled(branch) for branch in self._branches(schema))
        return self._rules[key]

    def _spelled(self, branch: Schema) -> Node:
        if (as_json := self._json(branch)) is NOTHING:
            return NOTHING
        return choice((Marked(as_json, json.loads), self._other_spelling(branch)))

    def _other_spelling(self, branch: Schema) -> Node:
        kind, quote = branch.get("type"), self._format.quote
        if kind in ("null", "boolean"):
            return Marked(any_of(map(repr, self._valid(branch, [None, True, False]))), ast.literal_eval)
        if _is_string(branch):
            if not quote and branch.keys() <= {"type", "minLength", "maxLength"}:
                quoted = sequence((literal("'"), _counted(_pattern(_PYTHON_CHARACTER), branch), literal("'")))
                return Marked(nodes.Terminal(quoted), ast.literal_eval)
            mark = markup(quote or "'", self._specials)
            text = self._bare_string(branch, [quote] if quote else ["'", "\\"])
            return sequence((mark, Marked(text, str), mark))
        if branch.keys() & _ONLY_IN_JSON or isinstance(branch.get("items"), list):
            return NOTHING
        if kind == "array":
            item = self._value(branch.get("items", True))
            low, high = int(branch.get("minItems", 0)), branch.get("maxItems")
            more = sequence((self._fixed(", "), item))
            items = sequence((item, repeat(more, max(low - 1, 0), int(high) - 1 if high else None)))
            items = repeat(items, min(low, 1), 0 if high == 0 else 1)
            return Marked(sequence((literal("["), items, literal("]"))), _LIST)
        if kind == "object":
            mark_text = "" if quote else "'"
            colon = self._fixed(mark_text + ": ")
            members = self._members(
                branch, mark_text, ", ", lambda _, value: sequence((colon, self._value(value)))
            )
            return sequence((literal("{"), members, literal("}")))
        return NOTHING

    def _bare_string(self, branch: Schema, ends: list[str]) -> Node:
        """The strings of `branch`, with no quotes and no escapes."""
        if branch.keys() & {"enum", "const"}:
            return text_without(ends, any_of(self._valid(branch, branch.get("enum", [branch.get("const")]))))
        if (as_json := self._json(branch)) is NOTHING:
            return NOTHING
        if branch.keys() & {"pattern", "format"} and as_json is not self._json({"type": "string"}):
            # Where it needs no escape, a string is spelled as it is in JSON.
            return text_without([*ends, "\\"], _unquoted(_unquoted(as_json, 0), -1))
        return text_without(ends, _counted(nodes.ANY_CHAR, branch))


def _counted(character: Node, branch: Schema) -> Node:
    high = branch.get("maxLength")
    return repeat(character, int(branch.get("minLength", 0)), None if high is None else int(high))


def _is_string(branch: Schema) -> bool:
    return branch.get("type") == "string" and not branch.keys() & _COMBINING


def _unquoted(node: Node, side: int) -> Node:
    """The regular tree of JSON strings, without the quote at their start (0) or at their end (-1)."""

    def strip(data: bytes) -> bytes:
        return data[:-1] if side else data[1:]

    match node:
        case nodes.Terminal(body):
            return _unquoted(body, side)
        case nodes.Literal(data) if data:
            return nodes.Literal(strip(data))
        case nodes.Options(options):
            return nodes.Options(tuple(map(strip, options)))
        case nodes.Sequence(parts):
            inner = [part.body if isinstance(part, nodes.Terminal) else part for part in parts]
            inner[side] = _unquoted(inner[side], side)
            return nodes.Sequence(tuple(inner))
        case nodes.Choice(alternatives):
            return replace(node, alternatives=tuple(_unquoted(each, side) for each in alternatives))
        case nodes.Intersection(parts):
            return replace(node, parts=tuple(_unquoted(each, side) for each in parts))
    raise SchemaError("this pattern or format cannot be enforced on a string without quotes")
