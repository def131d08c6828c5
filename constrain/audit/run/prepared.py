"""A case as one model sees it. With tools, its prompt and its grammar both depend on the chat template."""

from constrain import decoding
from constrain.audit.cases.calls import calls_as_json, calls_problem
from constrain.audit.cases.case import Case, validate
from constrain.audit.records import Loaded
from constrain.backends.base import Backend
from constrain.chat.parsing import parse_reply
from constrain.chat.template import Template
from constrain.dsl.tools import replies
from constrain.dsl.tools.definitions import read_tools
from constrain.grammar.nodes import Node


def note_fallback(backend: Backend, case: Case, model: Loaded) -> None:
    """Note when the template has no format for tool calls, since the model may do badly in the fallback."""
    failure = Template(backend, variables=case.template_variables or {}).findings.failure
    note = f"Its calls are written in the format of Hermes, since {failure}."
    if failure and note not in model.notes:
        model.notes.append(note)


class PreparedCase:
    """`context` holds the prompt, and `grammar` is the constraint."""

    def __init__(self, backend: Backend, case: Case) -> None:
        self._case, context = case, decoding.Context(backend)
        self._messages = [message.model_dump(exclude_none=True) for message in case.messages or ()]
        if self._messages:
            tools = tuple(tool._for_template() for tool in read_tools(case.tools))
            template = Template(backend, tools, case.template_variables or {}, case.reply_format)
            continues = bool(case.continue_final_message)
            self.context = context.chat(self._messages, template, continue_last=continues)
        else:
            self.context = context.append(case.prompt or "", special=not case.as_text)
        if case.kind == "tools":
            choice, parallel = case.tool_choice or "auto", case.parallel_tool_calls is not False
            self.grammar = replies.reply_grammar(self.context, None, choice, parallel).node
        else:
            self.grammar = case.grammar()

    def prompt_text(self) -> str:
        """What the model should read. For plain messages, that is worked out without a `Context`."""
        case, messages = self._case, self._messages
        if not messages:
            return case.prompt or ""
        is_plain = all(len(message) == 2 and message["role"] != "developer" for message in messages)
        if case.tools or case.template_variables or case.continue_final_message or not is_plain:
            return self.context.text
        return self.context.backend.tokenizer.render_chat(messages, generation_prompt=True)

    @property
    def data(self) -> str:
        """The user's texts in the prompt, where the spelling of a special token is not one."""
        case = self._case
        if not self._messages:
            return (case.prompt or "") if case.as_text else ""
        return f"{self._messages}{case.tools}{case.template_variables}"

    def decoding_node(self, max_tokens: int) -> Node:
        """The grammar with its budget and method, as the DSL's verb for it would build it."""
        case = self._case
        if case.select is not None:
            options = [option.encode() for option in dict.fromkeys(case.select)]
            return decoding.select_node(options, method=case.method or "greedy")
        if case.regex is not None:
            return decoding.gen_node(self.grammar, max_tokens=max_tokens)
        return decoding.limited(self.grammar, max_tokens)

    def answer(self, text: str) -> str:
        """What is compared of a text that the model wrote: of a reply with tools, only its calls."""
        if self._case.kind != "tools":
            return text
        return calls_as_json(parse_reply(replies.reply_parser(self.context, None), text)["tool_calls"])

    def problem(self, text: str) -> str | None:
        """What a validator that is not ours finds wrong with a text."""
        if self._case.kind != "tools":
            return validate(self._case, text)
        required = self._case.tool_choice not in (None, "auto", "none")
        return calls_problem(self.answer(text), self.context.template.signatures, required=required)
