"""Tool calls as answers. An answer is a JSON list of calls, whatever format the model wrote them in."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from constrain._arguments import shown
from constrain.audit.cases.values import fields_of, leading_json
from constrain.chat.messages import read_call
from constrain.chat.tools import Signature, closed
from constrain.errors import CaseError, GrammarError, UsageError
from constrain.schema import compile_schema
from constrain.verify.validators import schema_problem

Call = dict[str, Any]


def calls_as_json(calls: Iterable[Call]) -> str:
    """Calls and keys are sorted, since order does not count, and would hide where two answers differ."""
    tidied = [{"name": call["name"]} | json.loads(json.dumps(call, sort_keys=True)) for call in calls]
    ordered = sorted(tidied, key=lambda call: (call["name"], leading_json(json.dumps(call)) or ""))
    return json.dumps(ordered, ensure_ascii=False)


def expected_calls(expected: str) -> list[Call]:
    """Each call has a `name`, and its `arguments`, a `schema` that they must fit, or neither."""
    if not expected.lstrip().startswith(("[", "{")):
        return [{"name": expected.strip()}]
    try:
        given = json.loads(expected)
        return [_expected_call(call) for call in (given if isinstance(given, list) else [given])]
    except (UsageError, ValueError, RecursionError) as error:
        raise CaseError(f"expected must be tool calls as JSON, or a tool's name: {error}") from None


def _expected_call(given: Any) -> Call:
    call: Call = read_call(given)["function"]
    keys = given.get("function", given).keys() - {"name", "id", "type", "index"}
    if keys == {"arguments"}:
        return call
    if keys - {"schema"}:
        raise UsageError(f"a call has a name, and arguments or a schema, not {shown(sorted(keys))}")
    return {"name": call["name"]} | {key: given.get("function", given)[key] for key in keys}


def check_expected(expected: str, names: Sequence[str], *, required: bool, parallel: bool) -> None:
    """Raise if no valid reply could be right. `names` are those of the tools that may be called."""
    calls = expected_calls(expected)
    if (required and not calls) or (not parallel and len(calls) > 1):
        raise CaseError(
            f"expected has {len(calls)} calls, which tool_choice or parallel_tool_calls rules out"
        )
    for call in calls:
        if call["name"] not in names:
            raise CaseError(f"expected calls {shown(call['name'])}, which is no tool that may be called")
        try:
            compile_schema(call.get("schema", True))
        except GrammarError as error:
            raise CaseError(f"the schema of the expected call: {error}") from error


def are_expected(answer: str, expected: str) -> bool:
    """Whether the calls pair off with the expected ones."""
    made, wanted = json.loads(answer), expected_calls(expected)
    fitting = [[index for index, call in enumerate(made) if _fits(call, each)] for each in wanted]
    partners: dict[int, int] = {}

    # Kuhn's matching: a call that fits two expected ones must go to the one that needs it.
    def pair(want: int, tried: set[int]) -> bool:
        for index in fitting[want]:
            if index not in tried:
                tried.add(index)
                if index not in partners or pair(partners[index], tried):
                    partners[index] = want
                    return True
        return False

    return len(made) == len(wanted) and all(pair(want, set()) for want in range(len(wanted)))


def _fits(call: Call, wanted: Call) -> bool:
    arguments = json.dumps(call["arguments"], ensure_ascii=False)
    if call["name"] != wanted["name"]:
        return False
    if "arguments" in wanted:
        return leading_json(arguments) == leading_json(json.dumps(wanted["arguments"]))
    return schema_problem(wanted.get("schema", True), arguments) is None


def call_fields(text: str) -> dict[str, str]:
    """The tools that are called, and each argument as `tool.argument`, or `tool#2.argument` later on."""
    calls = json.loads(calls_as_json(expected_calls(text)))
    fields, seen = {"tools called": json.dumps([call["name"] for call in calls])}, Counter[str]()
    for call in calls:
        seen[name := call["name"]] += 1
        prefix = name if seen[name] == 1 else f"{name}#{seen[name]}"
        arguments = fields_of(json.dumps(call.get("arguments", {})))
        fields |= {f"{prefix}.{key}": value for key, value in arguments.items()}
    return fields


def calls_problem(answer: str, tools: Iterable[Signature], *, required: bool) -> str | None:
    """What `jsonschema` finds wrong with the calls."""
    schemas: Mapping[str, Any] = {tool.name: closed(tool.parameters or {}) for tool in tools}
    calls = json.loads(answer)
    for call in calls:
        if problem := schema_problem(
            schemas[call["name"]], json.dumps(call["arguments"], ensure_ascii=False)
        ):
            return f"in the call of {call['name']}, {problem}"
    return "it parses to no call" if required and not calls else None
