"""The requests that the server takes. A field that is not here is refused, and null means "not given"."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from constrain.decoding import Sampling
from constrain.integrations.constraints import ANY_OBJECT, Constraint

_MOST_ANSWERS = 128
_MOST_SCORED_OPTIONS, _MOST_SCORED_BYTES = 256, 8192
"""The other rows wait while the options of a choice are scored."""

_SAMPLING = (
    *("temperature", "top_p", "min_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)

_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
_TopCount = Annotated[int, Field(ge=0, le=20)]


class Refusal(Exception):
    """A request that gets this status, and an error in OpenAI's shape."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None} if type(data) is dict else data
        )


class JsonSchema(_Fields):
    schema_: dict[str, Any] | bool = Field(default=True, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True
    """A schema is enforced either way."""


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    def constraint(self) -> Constraint | None:
        if self.json_schema is not None:
            return Constraint("json", json.dumps(self.json_schema.schema_))
        return Constraint("json", ANY_OBJECT) if self.type == "json_object" else None


class StructuredOutputs(_Fields):
    """vLLM's field. `method` and `probabilities` are our own."""

    json_: dict[str, Any] | bool | str | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    method: Literal["greedy", "likelihood"] = "greedy"
    probabilities: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_fields_set
        if len(given & {"json_", "json_object", "regex", "choice", "grammar"}) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        if "whitespace_pattern" in given and not given & {"json_", "json_object"}:
            raise ValueError("whitespace_pattern applies only to JSON")
        if self.choice is None and given & {"method", "probabilities"}:
            raise ValueError("method and probabilities apply only to a choice")
        sizes = [len(option.encode(errors="replace")) for option in self.choice or ()]
        is_large = len(sizes) > _MOST_SCORED_OPTIONS or sum(sizes) > _MOST_SCORED_BYTES
        if is_large and (self.probabilities or self.method != "greedy"):
            raise ValueError(
                f"at most {_MOST_SCORED_OPTIONS} options, of {_MOST_SCORED_BYTES:,} bytes, are scored; "
                'a longer choice needs "probabilities": false and the greedy method'
            )
        return self

    def constraint(self) -> Constraint:
        if self.choice is not None:
            return Constraint("choice", json.dumps(self.choice), self.method)
        if self.regex is not None:
            return Constraint("regex", self.regex)
        if self.grammar is not None:
            return Constraint("grammar", self.grammar)
        schema = ANY_OBJECT if self.json_object else self.json_
        source = schema if isinstance(schema, str) else json.dumps(schema)
        return Constraint("json", source, whitespace_pattern=self.whitespace_pattern)


class StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationRequest(_Fields):
    """What the two endpoints share."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_ANSWERS)] = 1
    stop: Annotated[list[_Stop], Field(max_length=16), _OneOrMore] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    explain: bool = False
    user: str = ""

    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = 0
    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    """To vLLM's clients, -1 means every token too."""

    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.001)] = 1
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}

    @model_validator(mode="after")
    def _check_shared(self) -> Self:
        if self.structured_outputs and self.response_format.type != "text":
            raise ValueError("give response_format or structured_outputs, not both")
        if "stream_options" in self.model_fields_set and not self.stream:
            raise ValueError("stream_options needs stream")
        if self.structured_outputs and self.structured_outputs.method == "likelihood":
            defaults = GenerationRequest.model_fields
            for name in (*_SAMPLING, "top_k"):
                if getattr(self, name) != defaults[name].default:
                    raise ValueError(f"the likelihood method goes by raw probabilities, and takes no {name}")
        return self

    def constraint(self) -> Constraint | None:
        return (self.structured_outputs or self.response_format).constraint()

    def sampling(self) -> Sampling:
        given = {name: getattr(self, name) for name in _SAMPLING}
        given["logit_bias"] = {int(token): amount for token, amount in self.logit_bias.items()}
        return Sampling(**given, top_k=max(self.top_k, 0), seed=self.seed % 2**64)

    @property
    def answers(self) -> int:
        """How many rows it takes."""
        return self.n


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    # The first three are only labels. The rest take just the values that match what the server does.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("add_generation_prompt must be the opposite of continue_final_message")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str], Field(min_length=1), _OneOrMore]
    max_tokens: Annotated[int, Field(ge=1)] | None = 16
    logprobs: _TopCount | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.answers > _MOST_ANSWERS:
            raise ValueError(f"n answers to each prompt are more than {_MOST_ANSWERS}")
        return self

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)
