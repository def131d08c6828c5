"""A case as a request, and the parts of a response that the audit reads.

OpenAI's API has fields only for tools and for a JSON Schema. For other constraints each server has its own,
and the `owned_by` of its model says which it is.
"""

import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, FiniteFloat, ValidationError

from constrain.audit.cases.case import Case, first_problem
from constrain.audit.compare.traces import TOP_TOKENS
from constrain.chat.tools import read_tool_choice
from constrain.dsl.tools.definitions import read_tools
from constrain.errors import CaseError, ModelError

_Parsed = TypeVar("_Parsed", bound=BaseModel)


class ListedModel(BaseModel):
    id: str
    owned_by: str | None = None


class ModelList(BaseModel):
    data: list[ListedModel]


class _Alternative(BaseModel):
    token: str
    logprob: FiniteFloat | None = None


class _Entry(_Alternative):
    top_logprobs: list[_Alternative] | None = None


class _LogProbs(BaseModel):
    """A chat has `content`, and a completion the two lists. llama.cpp writes `content` for both."""

    content: list[_Entry] | None = None
    tokens: list[str] | None = None
    top_logprobs: list[dict[str, FiniteFloat | None] | None] | None = None


class _Message(BaseModel):
    content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Choice(BaseModel):
    message: _Message = _Message()
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _LogProbs | None = None

    @property
    def answer(self) -> str:
        return self.text or self.message.content or ""

    @property
    def calls(self) -> list[Any]:
        """Without their ids, which may differ each time."""
        return [call.get("function") for call in self.message.tool_calls or ()]

    def top_tokens(self) -> dict[str, dict[str, float]]:
        """The likeliest next tokens, with their log-probabilities, by the text that came before them."""
        given = self.logprobs or _LogProbs()
        steps = [*zip(given.tokens or (), given.top_logprobs or (), strict=False)] or [
            (entry.token, {each.token: each.logprob for each in entry.top_logprobs or ()})
            for entry in given.content or ()
        ]
        found, text = {}, ""
        for token, top in steps:
            if known := {name: value for name, value in (top or {}).items() if value is not None}:
                found[text] = known
            text += token
        return found


class Completion(BaseModel):
    choices: tuple[Choice]


def parse(kind: type[_Parsed], data: bytes) -> _Parsed:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        raise ModelError(f"the server's response is not in OpenAI's form: {first_problem(error)}") from None


def request_for(
    case: Case, model: ListedModel, max_tokens: int, *, logprobs: bool
) -> tuple[str, dict[str, Any]]:
    """The path and the body. It raises `CaseError` if this server has no way to take the constraint."""
    if case.reply_format:
        raise CaseError("a server has its own reply_format, and cannot be sent another")
    # As on our own models, a select has room for any option.
    max_tokens = max([max_tokens, *(len(option.encode()) + 1 for option in case.select or ())])
    body = {"model": model.id, "temperature": 0, "seed": 0, "max_tokens": max_tokens}
    body |= _constraint(case, model.owned_by)
    if not case.messages:
        return "/completions", body | {"prompt": case.prompt} | ({"logprobs": TOP_TOKENS} if logprobs else {})
    body |= _conversation(case)
    if model.owned_by == "constrain" and case.kind != "tools":
        # The reference answers at once. Other servers may refuse this value.
        body["reasoning_effort"] = "none"
    return "/chat/completions", body | ({"logprobs": True, "top_logprobs": TOP_TOKENS} if logprobs else {})


def _conversation(case: Case) -> dict[str, Any]:
    messages = [message.model_dump(exclude_none=True) for message in case.messages or ()]
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    fields: dict[str, Any] = {"messages": messages}
    if case.tools:
        # Beside another constraint, tools are only described.
        tools = [tool._for_template() for tool in read_tools(case.tools)]
        fields |= {"tools": tools} | ({} if case.kind == "tools" else {"tool_choice": "none"})
    if case.template_variables:
        fields["chat_template_kwargs"] = case.template_variables
    if case.continue_final_message:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return fields


def _constraint(case: Case, server: str | None) -> dict[str, Any]:
    if case.kind == "tools":
        choice = case.tool_choice or "auto"
        if choice not in ("auto", "none", "required"):
            [name], _ = read_tool_choice(choice, [tool.name for tool in read_tools(case.tools)])
            choice = {"type": "function", "function": {"name": name}}
        return {"tool_choice": choice, "parallel_tool_calls": case.parallel_tool_calls is not False}
    if case.method == "likelihood" and server != "constrain":
        raise CaseError("only constrain's own server can select by likelihood")
    if case.kind == "schema":
        if server == "llamacpp" and not case.messages:
            return {"json_schema": case.json_schema}
        schema = {"name": "answer", "schema": case.json_schema}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}
    if server == "llamacpp" and case.select:
        return {"grammar": "root ::= " + " | ".join(map(_gbnf_literal, case.select))}
    if server == "sglang" and case.kind != "lark":
        return {"regex": "|".join(map(re.escape, case.select)) if case.select else case.regex}
    if server in ("llamacpp", "sglang"):
        raise CaseError(f"this server has no field for a constraint of the kind {case.kind}")
    if case.select:
        own = {"method": case.method, "probabilities": False} if server == "constrain" else {}
        return {"structured_outputs": {"choice": case.select} | own}
    return {"structured_outputs": {"regex": case.regex} if case.lark is None else {"grammar": case.lark}}


def _gbnf_literal(text: str) -> str:
    escaped = re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", text)
    return f'"{escaped}"'
