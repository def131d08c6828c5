"""One case on one model: the constrained run, the free run, and every check of them."""

import time
from dataclasses import replace

from constrain import decoding
from constrain.audit.cases.case import Case, takes_whole, undecided
from constrain.audit.compare.observed import explain_observed
from constrain.audit.compare.teacher_forcing import TeacherForcedScorer, reference_step
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun
from constrain.backends.base import Backend
from constrain.errors import (
    BudgetError,
    ChatTemplateError,
    ContextOverflowError,
    GrammarError,
    LimitError,
    NumericsError,
    VocabularyError,
)
from constrain.grammar.nodes import Node
from constrain.matching import text_matcher
from constrain.verify.free import FreeRun
from constrain.verify.inspection import Inspection
from constrain.verify.records import Cause
from constrain.verify.scorer import Follower, Ids

_OF_THE_CASE = (
    BudgetError,
    ChatTemplateError,
    ContextOverflowError,
    GrammarError,
    LimitError,
    NumericsError,
    VocabularyError,
)
"""Errors after which the model can go on with the next case."""


def examine(
    backend: Backend,
    case: Case,
    settings: AuditSettings,
    reference: ReferenceTrace | None = None,
    trace: ReferenceTrace | None = None,
) -> CaseRun:
    """Compare with the `reference` if there is one. Lay down the steps in `trail` if there is one."""
    try:
        return _examine(backend, case, settings, reference or ReferenceTrace(), trace)
    except _OF_THE_CASE as error:
        if trace:
            trace.steps.clear()
        return CaseRun(error=str(error))


def _context(backend: Backend, case: Case) -> decoding.Context:
    context = decoding.Context(backend)
    if case.messages:
        return context.chat([message.model_dump() for message in case.messages])
    return context.append(case.prompt or "", special=True)


def _prompt_text(backend: Backend, case: Case) -> str:
    """What the model should read, worked out without a `Context`."""
    if case.messages:
        messages = [message.model_dump() for message in case.messages]
        return backend.tokenizer.render_chat(messages, generation_prompt=True)
    return case.prompt or ""


def as_the_dsl_builds(case: Case, grammar: Node, max_tokens: int) -> Node:
    if case.select is not None:
        return decoding.select_node([option.encode() for option in dict.fromkeys(case.select)])
    if case.regex is not None:
        return decoding.gen_node(grammar, max_tokens=max_tokens)
    return decoding.limited(grammar, max_tokens)


def _examine(
    backend: Backend,
    case: Case,
    settings: AuditSettings,
    reference: ReferenceTrace,
    trace: ReferenceTrace | None,
) -> CaseRun:
    started = time.perf_counter()
    context, grammar, decode = _context(backend, case), case.grammar(), decoding.Settings(heal=settings.heal)
    node, prompt_tokens = as_the_dsl_builds(case, grammar, settings.max_tokens), len(context.ids)
    preparing = time.perf_counter() - started
    inspection = Inspection(context, node, decode, settings.probes)
    budget = max(settings.max_tokens, *(len(option.encode()) + 1 for option in case.select or [""]))
    free = FreeRun(context, grammar, undecided(case), heal=settings.heal, max_tokens=budget)
    forced = TeacherForcedScorer(backend.vocabulary, grammar, reference)
    made = _follow(inspection, _prompt_text(backend, case), free, forced, trace)
    _check_answer(inspection, grammar, free, made)

    answer, seconds = inspection.run.result.text, inspection.stopwatch.seconds
    seconds["generation"] += preparing
    audit_seconds = time.perf_counter() - started - sum(seconds.values())
    free_text = free.text.decode(errors="replace")
    free_answer = None if free.answer is None else free.answer.decode(errors="replace")
    return CaseRun(
        answer=answer,
        right=case.is_right(answer),
        free_text=free_text,
        free_answer=free_answer,
        free_right=case.opens_right(free_text) and (free_answer is None or case.is_right(free_answer)),
        prompt_tokens=prompt_tokens,
        steps=inspection.steps,
        on_reference=forced.comparisons,
        flags=sorted(inspection.flags, key=lambda flag: flag.step),
        observed=None if case.observed is None else explain_observed(case, context, grammar, made, answer),
        generation_seconds=seconds["generation"] + seconds["free"],
        constrained_seconds=seconds["generation"],
        audit_seconds=audit_seconds,
        probe_seconds=seconds["probes"],
    )


def _follow(
    inspection: Inspection,
    prompt: str,
    free: FreeRun,
    forced: TeacherForcedScorer,
    trace: ReferenceTrace | None,
) -> list[decoding.Step]:
    """Make all three runs, and give the steps of the constrained one."""
    freely, on_reference = (Follower(inspection.scorer, each.walk()) for each in (free, forced))
    made: list[decoding.Step] = []
    ids: Ids = ()
    for scored in inspection.follow(prompt, [freely, on_reference]):
        if trace:
            trace.steps.append(reference_step(scored, ids))
        made.append(replace(scored.made, logits=None, mask=None, moves=()))
        ids = scored.ids
    with inspection.stopwatch.timing("free"):
        freely.finish()
    on_reference.finish()
    for index, finding in forced.findings:
        inspection.flag(index, finding)
    return made


def _check_answer(inspection: Inspection, grammar: Node, free: FreeRun, made: list[decoding.Step]) -> None:
    result = inspection.run.result
    answer = result.text.encode()
    if not takes_whole(text_matcher(grammar), result.text):
        inspection.flag(max(0, len(made) - 1), (Cause.MASK, "The answer does not satisfy the constraint."))
    for span in result.spans:
        inspection.check_myopia(span, range(len(made)))
    parted = free.answer not in (None, answer) and free.parting(made)
    # A valid free answer is steered away from only if its last token held more whitespace than may stay.
    explained = [
        flag.step
        for flag in inspection.flags
        if flag.kind != "note" or (flag.cause is Cause.STEERED and free.trimmed)
    ]
    if parted and not any(step <= parted[0] for step in explained):
        inspection.flag(*parted)
