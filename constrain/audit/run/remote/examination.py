"""One case on a server. Only its text and its top log-probabilities can be seen."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from time import perf_counter

from constrain.audit.cases.case import Case, takes_whole, validate
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun, Loaded, ServedRun
from constrain.audit.run.remote.client import Client, Refused
from constrain.audit.run.remote.protocol import Choice, Completion, ListedModel, ModelList, parse, request_for
from constrain.errors import CaseError, ModelError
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
        # A chat server trims its answers, and lays JSON out in its own way.
        answer, tops = case.respell(first.answer), first.top_tokens()
        other = next((each.answer for each in repeats if each.answer != first.answer), None)
        flags = []
        if problem := _problem(case, answer):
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


def _problem(case: Case, answer: str) -> str | None:
    """JSON is left to `jsonschema`, since our grammar takes only one of a value's spellings."""
    if problem := validate(case, answer):
        return problem
    is_valid = case.is_structured or takes_whole(text_matcher(case.grammar()), answer)
    return None if is_valid else "the grammar rejects it"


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
