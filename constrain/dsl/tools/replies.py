"""Tools on their way to a chat template, and the grammar and parser of the reply that follows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from constrain._arguments import shown
from constrain.chat import ReplyFormat, ReplyParser
from constrain.chat.escaping import end_spellings
from constrain.chat.format import with_hermes_calls
from constrain.chat.messages import plain_json
from constrain.chat.template import Template
from constrain.chat.tools import TOOL_PROMPT_OPENING, Signature, ToolChoice, read_tool_choice
from constrain.decoding import Context
from constrain.decoding.spans.labels import masked_text
from constrain.dsl.tools.definitions import Tools, read_tools
from constrain.dsl.values.grammars import Grammar
from constrain.errors import UsageError


def updated_template(
    context: Context, tools: Tools | None, format: ReplyFormat | None, variables: Mapping[str, Any]
) -> Template:
    """The conversation's template with what `lm.chat` was given, or the very same if nothing changes."""
    old = context.template
    if not isinstance(format, ReplyFormat | None):
        raise UsageError(f"reply_format must be a ReplyFormat, not {shown(format)}")
    described = old.tools if tools is None else tuple(tool._for_template() for tool in read_tools(tools))
    merged = {**old.variables, **plain_json(variables, "a variable of the template")}
    new = replace(old, tools=described, variables=merged, given_format=format or old.given_format)
    if (list(new.tools), new.variables, new.given_format) == (
        list(old.tools),
        old.variables,
        old.given_format,
    ):
        return old
    if new.tools and not old.tools:
        new.warn_of_fallback()
    return new


def reply_format(context: Context, *, warn: bool = True) -> ReplyFormat:
    template = context.template
    if template.tools or template.given_format:
        return template.format
    system_texts = (message["content"] for message in context.first_messages if message["role"] == "system")
    if any(TOOL_PROMPT_OPENING in text for text in system_texts):
        return with_hermes_calls(template.format)
    if warn:
        template.warn_of_fallback()
    return template.format


def reply_grammar(context: Context, tools: Tools | None, tool_choice: ToolChoice, parallel: bool) -> Grammar:
    signatures = _signatures(context, tools)
    names, required = read_tool_choice(tool_choice, [tool.name for tool in signatures])
    format = reply_format(context, warn=bool(names))
    node = context.template.grammar(format).reply(
        [tool for tool in signatures if tool.name in names],
        required=required,
        parallel=parallel,
        in_reasoning=_in_reasoning(context, format),
        in_content=context.in_content(format),
        masked=masked_text,
    )
    return Grammar(node)


def reply_parser(context: Context, tools: Tools | None) -> ReplyParser:
    signatures = _signatures(context, tools)
    format = reply_format(context, warn=bool(signatures))
    ends = end_spellings(context.backend.vocabulary)
    return ReplyParser(context.template.grammar(format), signatures, _in_reasoning(context, format), ends)


def _signatures(context: Context, tools: Tools | None) -> list[Signature]:
    if tools is None:
        return context.template.signatures
    return [tool._signature() for tool in read_tools(tools)]


def _in_reasoning(context: Context, format: ReplyFormat) -> bool:
    """Outside the assistant's turn, the next one will begin as the generation prompt has it."""
    if context.role == "assistant":
        return context.in_reasoning(format)
    return context.template.findings.opens_reasoning
