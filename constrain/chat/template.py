"""A model's chat template, with the tools and variables of one conversation."""

import inspect
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from constrain.backends.base import Backend, Tokenizer
from constrain.chat.escaping import HOLE, end_spellings, escape, special_spellings
from constrain.chat.format import HERMES, ReplyFormat, reasoning_markers, write_calls
from constrain.chat.grammar import ReplyGrammar
from constrain.chat.messages import Message
from constrain.chat.parsing import ReplyParser, parse_reply
from constrain.chat.probing import Findings, probe
from constrain.chat.styles import fully_described, restyle
from constrain.chat.tools import HERMES_EXAMPLE, Signature, list_tools
from constrain.errors import ChatTemplateError, ConstrainWarning

_REMEMBERED_PROBES = 32
_LONG_SAMPLE = 128
_probed: WeakKeyDictionary[Tokenizer, dict[str, Findings]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Template:
    """It takes escaped messages and gives escaped text; see `escaping`."""

    backend: Backend
    tools: Sequence[dict[str, Any]] = ()
    """In OpenAI's form."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    given_format: ReplyFormat | None = None

    @cached_property
    def findings(self) -> Findings:
        """What the template does with these variables. Finding out takes some dozens of small renderings."""
        known: dict[str, Findings] = {}
        # A tokenizer of the user's own need not be hashable, and is then probed for each conversation.
        with suppress(TypeError):
            known = _probed.setdefault(self.backend.tokenizer, known)
        key = json.dumps(self.variables, sort_keys=True)
        if (findings := known.get(key)) is None:
            if len(known) >= _REMEMBERED_PROBES:
                known.clear()
            findings = known[key] = probe(self._apply, end_spellings(self.backend.vocabulary))
        return findings

    @cached_property
    def keeps_old_turns(self) -> bool:
        """Whether the start of a long conversation stays as it is when turns are added."""
        sample = [{"role": ("user", "assistant")[at % 2], "content": f"m{at}."} for at in range(_LONG_SAMPLE)]
        try:
            short, long = (self.render(sample[:count], None) for count in (8, _LONG_SAMPLE))
        except ChatTemplateError:
            return False
        return "m4." in short and long.startswith(short.partition("m4.")[0] + "m4.")

    @property
    def format(self) -> ReplyFormat:
        return self.given_format or self.findings.format

    @property
    def signatures(self) -> list[Signature]:
        return [Signature(tool["function"]["name"], tool["function"]["parameters"]) for tool in self.tools]

    def warn_of_fallback(self) -> None:
        if self.given_format is None and self.findings.failure:
            advice = "calls are written in the format of Hermes; to choose another, pass reply_format to chat"
            warnings.warn(f"{self.findings.failure}, so {advice}", ConstrainWarning, stacklevel=4)

    def grammar(self, format: ReplyFormat | None = None) -> ReplyGrammar:
        return ReplyGrammar(format or self.format, special_spellings(self.backend.vocabulary))

    def render(self, messages: Sequence[Message], opened: Message | None) -> str:
        """The conversation and, if a message is `opened`, the text up to where its content goes on."""
        if opened is None:
            return self._render(messages)
        role = opened["role"]
        try:
            if opened == {"role": "assistant"} and messages:
                return self._render(messages, generation_prompt=True)
            return self._up_to_hole(messages, opened)
        except ChatTemplateError:
            if not may_wait(messages, role):
                raise
            return self._up_to_hole(messages, opened, {"role": "user", "content": "?"})

    def waits_for_user(self, messages: Sequence[Message]) -> bool:
        """Whether the template lays out the last message only once a user's follows it."""
        try:
            self._up_to_hole(messages[:-1], {"role": messages[-1]["role"]})
        except ChatTemplateError:
            return True
        return False

    def _up_to_hole(self, messages: Sequence[Message], opened: Message, *after: Message) -> str:
        holed = opened | {"content": opened.get("content", "") + HOLE}
        text, found, _ = self._render([*messages, holed, *after]).partition(HOLE)
        if not found:
            raise ChatTemplateError(
                f"the chat template leaves out a message of the role {opened['role']!r:.40}"
            )
        return text

    def _render(self, messages: Sequence[Message], generation_prompt: bool = False) -> str:
        plain = all(len(message) == 2 and message["role"] != "developer" for message in messages)
        if plain and not self.tools:
            return self._apply(list(messages), generation_prompt, None)
        style = self.findings.style
        if self.format != self.findings.format:
            style = replace(style, writes_calls=False)
        restyled = restyle(messages, style, self.format)
        # A template's own list of tools may ask for a format that we could not read.
        if not self.tools or (style.lists_tools and (self.given_format or style.writes_calls)):
            try:
                return self._apply(restyled, generation_prompt, self._escaped_tools or None)
            except ChatTemplateError:
                if not self.tools:
                    raise
                return self._apply(
                    restyled, generation_prompt, list(map(fully_described, self._escaped_tools))
                )
        first = restyled[0]
        if first["role"] == "system" or not style.has_system_role:
            parts = (first["content"], self._tool_prompt)
            restyled[0] = first | {
                "content": "\n\n".join(parts if first["role"] == "system" else parts[::-1])
            }
        else:
            restyled.insert(0, {"role": "system", "content": self._tool_prompt})
        return self._apply(restyled, generation_prompt, None)

    @cached_property
    def _escaped_tools(self) -> list[dict[str, Any]]:
        return list(escape(list(self.tools), self.backend.vocabulary))

    @cached_property
    def _tool_prompt(self) -> str:
        call = {"id": "call00000", "function": {"name": "function_name", "arguments": {"key": "value"}}}
        example = HERMES_EXAMPLE if self.format.call == HERMES.call else write_calls(self.format, [call])
        return list_tools(tool["function"] for tool in self._escaped_tools) + example

    def _apply(self, messages: list[Message], generation_prompt: bool, tools: list[Any] | None) -> str:
        render_chat = self.backend.tokenizer.render_chat
        variables = escape(dict(self.variables), self.backend.vocabulary) if self.variables else {}
        variables |= {"tools": tools} if tools else {}
        if variables:
            try:
                inspect.signature(render_chat).bind(
                    messages, generation_prompt=generation_prompt, **variables
                )
            except TypeError:
                raise ChatTemplateError(
                    f"this tokenizer's render_chat does not take {', '.join(variables):.100}"
                ) from None
        return render_chat(messages, generation_prompt=generation_prompt, **variables)

    def read_turn(self, prompt_end: str, text: str, has_markup: bool) -> Message:
        """The message for a turn of the assistant. What the template writes from fields must reach it so."""
        message = {"role": "assistant", "content": text}
        if not (self.tools or has_markup or "</think>" in text):
            return message
        in_reasoning = is_in_reasoning(self.format, prompt_end, "")
        reply = parse_reply(ReplyParser(self.grammar(), self.signatures, in_reasoning), text)
        calls = [{"type": "function", "function": call} for call in reply["tool_calls"]]
        has_reasoning = reply["reasoning"] and self.findings.style.writes_reasoning
        # An answer written while the prompt's reasoning is still open would be dropped as reasoning.
        is_complete = not is_in_reasoning(self.format, prompt_end, text)
        if calls or (is_complete and (has_reasoning or self.format.content_opener)):
            extras = {"reasoning_content": reply["reasoning"], "tool_calls": calls}
            message |= {"content": reply["content"]} | {key: value for key, value in extras.items() if value}
        return message


def is_in_reasoning(format: ReplyFormat, prompt_end: str, written: str) -> bool:
    """Whether a turn is inside reasoning, given how its prompt ends and what it holds so far."""
    opener, closer = map(str.strip, reasoning_markers(format))
    text = opener + written if prompt_end.rstrip().endswith(opener) else written
    return text.rfind(opener) > text.rfind(closer)


def may_wait(earlier: Sequence[Message], role: str) -> bool:
    """Whether a template might take a message of this role only with a user's after it."""
    return role == "system" or (role != "user" and all(message["role"] != "user" for message in earlier))
