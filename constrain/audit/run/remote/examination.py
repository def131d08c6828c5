"""One case on a server. Only its text and its top log-probabilities can be seen."""

import json
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from time import perf_counter

from constrain.audit.cases.calls import calls_as_json, calls_problem
from constrain.audit.cases.case import Case, takes_whole, validate
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun, Loaded, ServedRun
from constrain.audit.run.remote.client import Client, Refused
from constrain.audit.run.remote.protocol import Choice, Completion, ListedModel, ModelList, parse, request_for
from constrain.chat.messages import plain_json, read_call
from constrain.chat.tools import read_tool_choice
from constrain.dsl.tools.definitions import read_tools
from constrain.errors import CaseError, ModelError, UsageError
from constrain.matching import text_matcher
from constrain.verify.records import Cause, Flag
from constrain.verify.wording import quoted

_Top = Mapping[str, float]


class RemoteModel:
    """Many threads may examine cases on it."""

    def __init__(self, url: str, settings: AuditSettings) -> None:
        base, _, name = url.partition("#")
        self.client, self._settings = Client(base), settings
        listed = parse(ModelList, self.client.ask("/models")).data
        self._model = _chosen(listed, name or (listed[0].id if len(listed) == 1 else settings.model))
        self._has_logprobs = True
        self.loaded = Loaded(
            name=self._model.id,
            revision="",
            precision="unknown",
            # The weights cannot be seen, but an audit should not resume on a model of another name.
            weights_hash=sha256(self._model.id.encode()).hexdigest()[:16],
            device="server",
            memory_bytes=0,
            exact=False,
        )

    def examine(self, case: Case, reference: ReferenceTrace) -> CaseRun:
        started = perf_counter()
        try:
            first = self._ask(case)
            seconds = perf_counter() - started
            repeats = [self._ask(case) for _ in range(self._settings.probes)]
        except (CaseError, Refused) as error:
            return CaseRun(error=str(error))
        answer, problem = (_read_calls if case.kind == "tools" else _read_text)(case, first)
        texts = ["".join([each.answer, *map(json.dumps, each.calls)]) for each in (first, *repeats)]
        other, tops = next((text for text in texts if text != texts[0]), None), first.top_tokens()
        flags = []
        if problem:
            why = "it was cut off" if first.finish_reason == "length" else "the server may have ignored that"
            detail = f"The answer does not satisfy the constraint ({problem}); {why}."
            flags.append(Flag(cause=Cause.MASK, kind="fault", step=0, detail=detail))
        if other is not None:
            detail = f"The same request was also answered with {quoted(other)}."
            flags.append(Flag(cause=Cause.NUMERICS, kind="warning", step=0, detail=detail))
        noise = [shift for each in repeats for shift in _shifts(_pairs(tops, each.top_tokens()))]
        pairs = list(_pairs(_top_tokens(reference), tops))
        return CaseRun(
            answer=answer,
            reply=texts[0] if case.kind == "tools" else None,
            right=case.is_right(answer),
            flags=flags,
            served=ServedRun(
                repeats_agree=other is None if repeats else None,
                noise=max(noise, default=None),
                shifts=list(_shifts(pairs)),
                same_top=[
                    max(theirs, key=theirs.__getitem__) == max(ours, key=ours.__getitem__)
                    for theirs, ours in pairs
                ],
            ),
            generation_seconds=seconds,
            constrained_seconds=seconds,
            audit_seconds=perf_counter() - started - seconds,
        )

    def _ask(self, case: Case) -> Choice:
        def ask(logprobs: bool) -> Choice:
            path, body = request_for(case, self._model, self._settings.max_tokens, logprobs=logprobs)
            return parse(Completion, self.client.ask(path, body)).choices[0]

        if self._has_logprobs:
            try:
                return ask(logprobs=True)
            except Refused as refusal:
                if refusal.status not in (400, 422):
                    raise
        choice = ask(logprobs=False)
        # Only now is it clear that they were what the server refused.
        self._has_logprobs = False
        return choice


def _chosen(listed: list[ListedModel], name: str) -> ListedModel:
    for model in listed:
        if model.id == name:
            return model
    names = ", ".join(quoted(model.id) for model in listed[:10]) or "none"
    raise ModelError(f"the server has no model {quoted(name)}, but {names}; name one after a # in the URL")


def _read_text(case: Case, choice: Choice) -> tuple[str, str | None]:
    """The answer, and what is wrong with it."""
    # A chat server trims its answers, and lays JSON out in its own way.
    answer = case.respell(choice.answer)
    if problem := validate(case, answer):
        return answer, problem
    # JSON is left to `jsonschema`, since our grammar takes only one of a value's spellings.
    is_valid = case.is_structured or takes_whole(text_matcher(case.grammar()), answer)
    return answer, None if is_valid else "the grammar rejects it"


def _read_calls(case: Case, choice: Choice) -> tuple[str, str | None]:
    tools = read_tools(case.tools)
    names, required = read_tool_choice(case.tool_choice or "auto", [tool.name for tool in tools])
    try:
        calls = [plain_json(read_call(call)["function"], "a call") for call in choice.calls]
    except UsageError as error:
        return "[]", str(error)
    answer = calls_as_json(calls)
    if any(call["name"] not in names for call in calls) or (case.parallel_tool_calls is False and calls[1:]):
        return answer, "it makes a call that the request rules out"
    return answer, calls_problem(answer, [tool._signature() for tool in tools], required=required)


def _top_tokens(reference: ReferenceTrace) -> dict[str, _Top]:
    """A step that heals the prompt comes before any text that a server tells of."""
    return {
        step.text.decode(errors="replace"): step.top
        for step in reference.steps
        if step.top and not step.prefix
    }


def _pairs(first: Mapping[str, _Top], second: Mapping[str, _Top]) -> Iterator[tuple[_Top, _Top]]:
    """The top tokens of two runs, wherever both had written the same text."""
    return ((top, second[text]) for text, top in first.items() if text in second)


def _shifts(pairs: Iterable[tuple[_Top, _Top]]) -> Iterator[float]:
    """For each pair that shares a token, the largest move of one."""
    for first, second in pairs:
        if shared := first.keys() & second.keys():
            yield max(abs(first[token] - second[token]) for token in shared)
