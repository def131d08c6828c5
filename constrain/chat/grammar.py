"""The grammar of the assistant's turn in a format, and the calls that a match of it holds."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from constrain._arguments import shown
from constrain.chat.arguments import ArgumentGrammar, json_node, read_values
from constrain.chat.format import (
    HERMES,
    MARKER,
    PLACEHOLDER,
    ReplyFormat,
    reasoning_markers,
    trigger,
    triggers_in_content,
)
from constrain.chat.markup import blanks, markup, text_without
from constrain.chat.tools import Signature, closed
from constrain.errors import GrammarError, ToolError
from constrain.grammar import nodes, ranges
from constrain.grammar.build import choice, repeat, sequence
from constrain.grammar.nodes import EMPTY, NOTHING, Marked, Node

_ID_CHARACTERS = "0123456789_.:-ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_ID = nodes.Terminal(nodes.Repeat(nodes.Chars(ranges.of_text(_ID_CHARACTERS)), 1, 64))
_OUTER_MARKERS = re.compile(rf"(?s)((?:\s|{MARKER})*)(.*?)((?:\s|{MARKER})*)\Z")


class Call(NamedTuple):
    name: str
    arguments: Any
    start: int
    """Its place in the text, in bytes."""

    json_text: str | None
    """The arguments as the model wrote them, if that was JSON or the one string of a tool."""


@dataclass(frozen=True, eq=False)
class _Called:
    """The label of a call."""

    name: str


def read_calls(spans: Iterable[tuple[object, int, int]], data: bytes) -> Iterator[Call]:
    """The calls among the spans of a match, which come as (label, start, end) in closing order."""
    inside: list[tuple[object, int, int]] = []
    for label, start, end in spans:
        if not isinstance(label, _Called):
            inside.append((label, start, end))
            continue
        reader, first, last = inside[-1]
        written = data[first:last].decode() if reader in (json.loads, str) else None
        yield Call(label.name, read_values(inside, data), start, written)
        inside = []


@dataclass(frozen=True, eq=False)
class ReplyGrammar:
    """The parts of a turn's grammar, for one model."""

    format: ReplyFormat
    specials: re.Pattern[str]
    flexible: bool = True
    """Whether the model has a say in the whitespace."""

    def fixed(self, text: str) -> Node:
        return markup(text, self.specials, flexible=self.flexible)

    def reply(
        self,
        tools: Sequence[Signature],
        *,
        required: bool,
        parallel: bool,
        in_reasoning: bool,
        in_content: bool,
        answer: Node | None = None,
        reasons: bool = True,
        masked: Callable[[Node], Node],
    ) -> Node:
        """The whole turn, without its end token. Its content is `answer`, or else free text.

        `masked` wraps free text that a token must not end by spelling a trigger and going on wrongly.
        """
        format = self.format
        opener, closer = reasoning_markers(format)
        calls = sequence((blanks(), self.calls(tools, None if parallel else 1), self._after_calls()))
        content = self._content(calls, masked) if answer is None else answer
        if format.content_opener and not in_content:
            content = sequence((blanks(), self.fixed(format.content_opener), content))
            if required and format.before_calls is not None:
                # Some templates write the markers of an empty content before the calls.
                empty = self.fixed(format.content_opener + format.before_calls.strip())
                calls = sequence((repeat(empty, 0, 1), calls))
        rest = calls if required else choice((calls, content))
        if not reasons:
            return sequence((self.fixed(closer), rest)) if in_reasoning else rest
        thought = sequence((self.thought(), self.fixed(closer.lstrip()), rest))
        if in_reasoning:
            return choice((thought, calls if format.skips_reasoning else NOTHING))
        if required and not format.reasoning_opener:
            return rest
        # Some templates write a closer where there was no reasoning.
        starts = (sequence((self.fixed(opener.strip()), thought)), sequence((self.fixed(closer), rest)))
        return choice((sequence((blanks(), choice(starts))), rest))

    def thought(self) -> Node:
        """Reasoning up to its closer. The special tokens of a call are no more than words in it."""
        text = text_without([trigger(reasoning_markers(self.format)[1])])
        special = choice(map(nodes.Special, self.specials_in_thought()))
        return sequence((text, repeat(sequence((special, text)))))

    def specials_in_thought(self) -> list[bytes]:
        texts = (each if isinstance(each, tuple) else (each,) for each in astuple(self.format))
        spelled = self.specials.findall(" ".join(str(text) for each in texts for text in each))
        closer = reasoning_markers(self.format)[1]
        return [text.encode() for text in dict.fromkeys(spelled) if text not in closer]

    def _content(self, calls: Node, masked: Callable[[Node], Node]) -> Node:
        format = self.format
        opener, triggers = reasoning_markers(format)[0].strip(), triggers_in_content(format)
        starts = [] if format.content_opener else [opener, *map(trigger, format.heads)]
        closer = repeat(self.fixed(format.content_closer), 0, 1)
        free = text_without(triggers, starts=starts)
        ways = [sequence((free if all(map(self.specials.fullmatch, triggers)) else masked(free), closer))]
        if format.before_calls is not None:
            text = text_without([*triggers, opener], starts=starts)
            ways.append(sequence((text, self.fixed(format.before_calls.strip()), calls)))
        return choice(ways)

    def _after_calls(self) -> Node:
        return sequence((repeat(self.fixed(self.format.calls_end), 0, 1), blanks()))

    def calls(
        self,
        tools: Sequence[Signature],
        at_most: int | None = None,
        wrap: Callable[[list[Node]], Node] = choice,
    ) -> Node:
        """One call or more, with the markers around them. `wrap` joins the alternatives of one call."""
        if not tools:
            return NOTHING
        format, call = self.format, self.call(tools, wrap)
        more: Node = EMPTY
        if format.call_separator is not None:
            next_call = sequence((self.fixed(format.call_separator), call))
            more = repeat(next_call, 0, None if at_most is None else at_most - 1)
        return sequence((self.fixed(format.calls_opener), call, more, self.fixed(format.calls_closer)))

    def call(self, tools: Sequence[Signature], wrap: Callable[[list[Node]], Node] = choice) -> Node:
        arguments = [self._arguments(tool) for tool in tools]
        ways = []
        for pattern in self.format.calls:
            # The markers around a call stay outside `wrap`, and so outside its budget of tokens.
            opener, core, closer = _OUTER_MARKERS.findall(pattern)[0]
            cores = [self._core(core, tool, node) for tool, node in zip(tools, arguments, strict=True)]
            ways.append(sequence((self.fixed(opener), wrap(cores), self.fixed(closer))))
        return choice(ways)

    def _core(self, pattern: str, tool: Signature, arguments: Node) -> Node:
        if tool.parameters is None:
            pattern = pattern.replace('"arguments"', '"input"')
        quoted = json.dumps(tool.name, ensure_ascii=False)[1:-1] if '"$name"' in pattern else tool.name
        holes = {"$name": nodes.Literal(quoted.encode()), "$arguments": arguments, "$id": _ID}
        parts = (holes.get(part) or self.fixed(part) for part in PLACEHOLDER.split(pattern))
        return Marked(sequence(parts), _Called(tool.name))

    def _arguments(self, tool: Signature) -> Node:
        if tool.parameters is None:
            if tool.node is None or self.format.call != HERMES.call:
                raise ToolError(
                    f"{shown(tool.name)} takes one string, which this model's format cannot write"
                )
            return Marked(tool.node, str)
        try:
            schema = closed(tool.parameters)
            # This also checks the whole schema, so that an error names its place in it.
            as_json = tool.node or json_node(schema)
            if as_json is NOTHING:
                raise GrammarError("no value satisfies the schema")
            if self.format.argument is None and not self.format.python_arguments:
                return Marked(as_json, json.loads)
            return ArgumentGrammar(schema, self.format, self.specials).node()
        except GrammarError as error:
            raise ToolError(f"the arguments of {shown(tool.name)} cannot be enforced: {error}") from error
