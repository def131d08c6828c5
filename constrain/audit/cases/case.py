"""One audit case: a prompt, a constraint, and perhaps the right answer and another engine's answer."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from constrain.audit.cases.calls import are_expected, call_fields, check_expected
from constrain.audit.cases.values import fields_of, leading_json
from constrain.chat import ReplyFormat, read_messages
from constrain.chat.tools import read_tool_choice
from constrain.dsl.tools.definitions import read_tools
from constrain.dsl.values.markers import has_markers
from constrain.errors import CaseError, GrammarError, LimitError, ToolError, UsageError
from constrain.grammar.nodes import Node, Options
from constrain.grammar.regex import read_regex
from constrain.matching import Matcher, text_matcher
from constrain.schema import compile_schema
from constrain.verify.validators import lark_problem, regex_problem, schema_problem

CONSTRAINTS = ("select", "regex", "schema", "lark", "tools")
OF_A_CHAT = (
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("template_variables", "continue_final_message", "reply_format"),
)
"""The fields that go with `messages`. They mean what they do for `lm.chat` and `lm.reply_grammar`."""

_JSON_PIECE = re.compile(r'"(?:[^"\\]|\\.)*"|[\s,:]|-?[0-9.]+[eE][-+]?[0-9]{1,3}(?![0-9])')


class Message(BaseModel):
    """One turn of a conversation, as `read_messages` gives it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    role: str
    content: str
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Case(BaseModel):
    """It has `prompt` or `messages`, and one of `select`, `regex`, `schema`, `lark` and `tools`."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)

    id: str = ""
    prompt: str | None = None
    messages: list[Message] | None = None
    select: list[str] | None = None
    regex: str | None = None
    json_schema: dict[str, Any] | bool | None = Field(default=None, alias="schema")
    lark: str | None = None
    expected: str | None = None
    observed: str | None = None
    method: Literal["greedy", "likelihood"] | None = None
    """How a select chooses. By default, greedily."""

    as_text: bool | None = None
    """Whether the spelling of a special token in the prompt is ordinary text."""

    row: dict[str, Any] | None = None
    """What a program is given. It stands in place of a prompt and a constraint."""

    tools: list[dict[str, Any]] | None = None
    """Beside another constraint, they are only described in the prompt."""

    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    template_variables: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    reply_format: ReplyFormat | None = None

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise CaseError(first_problem(error)) from None

    @field_validator("messages", mode="before")
    @classmethod
    def _read_messages(cls, given: Any) -> Any:
        return read_messages(given) if given else given

    @field_validator("json_schema", mode="before")
    @classmethod
    def _describe_type(cls, given: Any) -> Any:
        return (
            given.model_json_schema() if isinstance(given, type) and issubclass(given, BaseModel) else given
        )

    @field_validator("tools", mode="before")
    @classmethod
    def _define_functions(cls, given: Any) -> Any:
        """A report holds only the definition of a function, which the audit never runs."""
        if not isinstance(given, list | tuple):
            return given
        try:
            return [
                tool if isinstance(tool, dict) else read_tools([tool])[0]._for_template() for tool in given
            ]
        except ToolError as error:
            raise ValueError(error) from None

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        try:
            text = json.dumps(self.model_dump(), ensure_ascii=False)
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the text holds half of a surrogate pair") from None
        except TypeError as error:
            raise ValueError(f"the {'schema' if self.row is None else 'row'} is not JSON: {error}") from None
        if has_markers(text):
            raise ValueError("a grammar stands in its text; give it as the constraint, or audit a program")
        if self.method and self.select is None:
            raise ValueError("method applies only to a select")
        self._check_chat()
        if self.row is not None:
            if self.prompt or self.messages or self._constraints() or self.observed is not None:
                raise ValueError("a program's row comes with no prompt, constraint or observed output")
            return self
        if bool(self.prompt) == bool(self.messages):
            raise ValueError(
                "a case needs either a prompt or messages" + (", not both" if self.prompt else "")
            )
        if len(self._constraints()) != 1:
            found = " and ".join(self._constraints()) or "none"
            raise ValueError(f"a case needs exactly one of {', '.join(CONSTRAINTS)}; this one has {found}")
        if self.select == []:
            raise ValueError("select has no options")
        if self.method == "likelihood" and self.observed is not None:
            raise ValueError("an observed output can be explained only for a greedy select")
        return self

    def _check_chat(self) -> None:
        for name in OF_A_CHAT:
            if getattr(self, name) is not None and not self.messages:
                raise ValueError(f"{name} needs messages")
        if self._constraints() == ["tools"]:
            if self.observed is not None:
                raise ValueError("an observed output cannot be explained for tools")
        elif self.tool_choice is not None or self.parallel_tool_calls is not None:
            raise ValueError("tool_choice and parallel_tool_calls apply only where tools are the constraint")
        last = self.messages[-1] if self.messages and self.continue_final_message else None
        if last and (last.role != "assistant" or last.tool_calls):
            raise ValueError("only a message of the assistant without tool calls can be continued")

    def _constraints(self) -> list[str]:
        values = (self.select, self.regex, self.json_schema, self.lark)
        given = [name for name, value in zip(CONSTRAINTS, values, strict=False) if value is not None]
        return given or ["tools"] * bool(self.tools)

    @property
    def kind(self) -> str:
        """Which of `CONSTRAINTS` it has, or "row"."""
        return self._constraints()[0] if self.row is None else "row"

    @property
    def is_structured(self) -> bool:
        """Whether its answers are JSON: under a schema, tool calls, or a program's captures."""
        return self.kind in ("schema", "tools", "row")

    def answer_fields(self, answer: str) -> dict[str, str]:
        """The parts of a structured answer that are compared one by one."""
        return call_fields(answer) if self.kind == "tools" else fields_of(answer)

    def first_difference(self, first: str, second: str) -> str | None:
        """The name of the first field that two structured answers differ in."""
        ours, theirs = self.answer_fields(first), self.answer_fields(second)
        return next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None)

    def same_answer(self, first: str, second: str) -> bool:
        """Whether two answers are the same. JSON is compared by value."""
        value = leading_json(first) if self.is_structured else None
        return first == second or (value is not None and value == leading_json(second))

    def digest(self, *, question_only: bool = False) -> str:
        """A hash of the whole case, or of its prompt and constraint alone."""
        ignored = {"id", "expected", "observed"} if question_only else set()
        return hashlib.sha256(self.model_dump_json(exclude=ignored, exclude_none=True).encode()).hexdigest()

    def grammar(self) -> Node:
        if self.select is not None:
            return Options(tuple(option.encode() for option in dict.fromkeys(self.select)))
        if self.regex is not None:
            return read_regex(self.regex)
        if self.lark is not None:
            # The lark package is slow to import.
            from constrain.grammar.lark import read_lark

            return read_lark(self.lark, compile_schema=partial(compile_schema, whitespace_flexible=True)).node
        if self.json_schema is None:
            raise UsageError("the grammar of tools or of a program depends on the model")
        return compile_schema(self.json_schema)

    def check(self) -> None:
        """Raise `CaseError` if the constraint is broken or `expected` does not fit it."""
        if self.tools:
            self._check_tools()
        if self.kind in ("row", "tools"):
            return
        if self.select is not None:
            if self.expected is not None and not any(map(self.is_right, self.select)):
                raise CaseError(f"expected {self.expected[:60]!r} is not one of the options")
            return
        try:
            matcher = text_matcher(self.grammar())
        except (GrammarError, LimitError) as error:
            raise CaseError(f"{self.kind}: {error}") from error
        if self.json_schema is not None and self.expected is not None and leading_json(self.expected) is None:
            raise CaseError(f"expected {self.expected[:60]!r} is not JSON")
        if self.json_schema is None and self.expected is not None and _padded(matcher, self.expected) is None:
            raise CaseError(f"expected {self.expected[:60]!r} does not satisfy the {self.kind}")

    def _check_tools(self) -> None:
        try:
            names = [tool.name for tool in read_tools(self.tools)]
            names, required = read_tool_choice(self.tool_choice or "auto", names)
        except (ToolError, UsageError, LimitError) as error:
            raise CaseError(f"tools: {error}") from error
        if self.kind == "tools" and self.expected is not None:
            parallel = self.parallel_tool_calls is not False
            check_expected(self.expected, names, required=required, parallel=parallel)

    def respell(self, text: str) -> str:
        """`text` as the grammar would lay it out: with its outer whitespace, or as plain JSON."""
        if self.select is not None:
            alike = [option for option in self.select if option.strip() == text.strip()]
            return alike[0] if len(alike) == 1 else text
        if self.json_schema is None:
            return _padded(text_matcher(self.grammar()), text) or text
        try:
            json.loads(text)
            return _JSON_PIECE.sub(_plain_json_piece, text).encode().decode()
        except (ValueError, RecursionError):
            return text

    def is_right(self, answer: str) -> bool | None:
        """Whether `answer` is the expected one, if any is, outer whitespace and JSON's layout aside."""
        if self.expected is None:
            return None
        if self.kind == "tools":
            return are_expected(answer, self.expected)
        if self.row is not None:
            return fields_of(self.expected).items() <= fields_of(answer).items()
        if self.json_schema is not None:
            return leading_json(answer) == leading_json(self.expected)
        if self.select is not None and self.expected in self.select and answer in self.select:
            return answer == self.expected
        return answer.strip() == self.expected.strip()

    def opens_right(self, text: str) -> bool | None:
        """Whether free text opens with the expected answer, as a whole word."""
        if self.expected is None or self.json_schema is not None:
            return self.is_right(text)
        text, expected = text.lstrip(), self.expected.strip()
        runs_on = expected[-1:].isalnum() and text[len(expected) :][:1].isalnum()
        return text.startswith(expected) and not runs_on


def validate(case: Case, answer: str) -> str | None:
    """What a validator that is not ours finds wrong with `answer`."""
    if case.select is not None:
        return None if answer in case.select else "it is not one of the options"
    if case.regex is not None:
        return regex_problem(case.regex, answer)
    return schema_problem(case.json_schema, answer) if case.lark is None else lark_problem(case.lark, answer)


def needs_more_text(case: Case) -> Callable[[bytes], bool]:
    """A test of whether free text must go on before `opens_right` can judge it."""
    if case.expected is None or case.kind == "tools":
        return lambda text: False
    if case.json_schema is not None:
        with suppress(GrammarError, LimitError, ValueError):
            value = json.loads(case.expected)
            start = text_matcher(compile_schema({"const": value}, whitespace_flexible=True, key_order="any"))
            longest = 2 * len(json.dumps(value, indent=1))

            def is_open(text: bytes) -> bool:
                if b"\\" in text:
                    # The grammar knows one escape for each character, and the model may use another.
                    return leading_json(text.decode(errors="replace")) is None and len(text) < longest
                matcher = start.fork()
                return matcher.accept_bytes(text.lstrip()) and (not matcher.can_end or text[-1:].isdigit())

            return is_open
    expected, is_word = case.expected.strip().encode(), case.expected.strip()[-1:].isalnum()
    return lambda text: expected.startswith(text.lstrip()) and (is_word or text.lstrip() != expected)


def is_instance(case: Case, text: str) -> bool:
    """Whether `text` is valid under the case's schema, with its keys in any order."""
    plain = case.respell(text)
    if takes_whole(text_matcher(case.grammar()), plain):
        return True
    try:
        return takes_whole(text_matcher(compile_schema(case.json_schema, key_order="any")), plain)
    except (GrammarError, LimitError):
        return False


def _plain_json_piece(piece: re.Match[str]) -> str:
    """A string with the fewest escapes, a number with no exponent, or a separator and its one space."""
    text = piece[0]
    if text.startswith('"'):
        return json.dumps(json.loads(text), ensure_ascii=False)
    if len(text) > 1:
        return f"{Decimal(text):f}"
    return "" if text.isspace() else f"{text} "


def _padded(matcher: Matcher, text: str) -> str | None:
    """`text` with the outer whitespace that makes it match, if any does."""
    blanks = ("", " ", "\n")
    padded = (before + text.strip() + after for before in blanks for after in blanks)
    return next((each for each in (text, *padded) if takes_whole(matcher.fork(), each)), None)


def takes_whole(matcher: Matcher, text: str) -> bool:
    return matcher.accept_bytes(text.encode()) and matcher.can_end


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Put a file's name, or a line, before the message of a `CaseError`."""
    try:
        yield
    except CaseError as error:
        raise CaseError(f"{place}: {error}") from None


def first_problem(error: ValidationError) -> str:
    """pydantic's first complaint, on one line and with its place."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message[0].lower()}{message[1:]}" if place else message
