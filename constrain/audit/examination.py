"""One case on one model: the constrained run, the free run, and every check of them."""

import time
from dataclasses import replace

from constrain import decoding
from constrain.audit.cases import Case
from constrain.audit.free import check_agreement, run_free
from constrain.audit.inspection import Inspection
from constrain.audit.observed import explain_observed
from constrain.audit.records import Cause, Run, Settings
from constrain.audit.scorer import Ids
from constrain.audit.shadowing import Shadow, footprint
from constrain.audit.trails import Trail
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
    settings: Settings,
    reference: Trail | None = None,
    trail: Trail | None = None,
) -> Run:
    """Compare with the `reference` if there is one. Lay down the steps in `trail` if there is one."""
    try:
        return _examine(backend, case, settings, reference or Trail(), trail)
    except _OF_THE_CASE as error:
        if trail:
            trail.steps.clear()
        return Run(error=str(error))


def _context(backend: Backend, case: Case) -> decoding.Context:
    context = decoding.Context(backend)
    if case.messages:
        return context.chat([message.model_dump() for message in case.messages])
    return context.append(case.prompt or "", special=True)


def _as_the_dsl_builds(case: Case, grammar: Node, max_tokens: int) -> Node:
    if case.select is not None:
        return decoding.select_node([option.encode() for option in dict.fromkeys(case.select)])
    if case.regex is not None:
        return decoding.gen_node(grammar, max_tokens=max_tokens)
    return decoding.limited(grammar, max_tokens)


def _examine(backend: Backend, case: Case, settings: Settings, reference: Trail, trail: Trail | None) -> Run:
    started = time.perf_counter()
    context, grammar, decode = _context(backend, case), case.grammar(), decoding.Settings(heal=settings.heal)
    inspection = Inspection(
        context, _as_the_dsl_builds(case, grammar, settings.max_tokens), decode, settings.probes
    )
    shadow = Shadow(backend.vocabulary, grammar, reference, inspection.scorer)
    made: list[decoding.Step] = []
    ids: Ids = ()
    for scored in inspection.follow(shadow.before_scoring):
        shadow.after_scoring(scored.values)
        if trail:
            trail.steps.append(footprint(backend.vocabulary, scored, ids))
        made.append(replace(scored.made, logits=None, mask=None, moves=()))
        ids = scored.ids
    shadow.finish()
    for index, finding in shadow.findings:
        inspection.flag(index, finding)

    result = inspection.run.result
    answer, matcher = result.text, text_matcher(grammar)
    if not (matcher.accept_bytes(answer.encode()) and matcher.can_end):
        inspection.flag(max(0, len(made) - 1), (Cause.MASK, "The answer does not satisfy the constraint."))
    for span in result.spans:
        inspection.check_myopia(span, range(len(made)))

    with inspection.stopwatch.timing("generation"):
        enough = len((case.expected or "").strip().encode())
        budget = max(settings.max_tokens, *(len(option.encode()) + 1 for option in case.select or [""]))
        free = run_free(context, grammar, decode, max_tokens=budget, enough=enough)
    parted = free.answer not in (None, answer.encode()) and check_agreement(free, made)
    # A valid free answer is steered away from only if its last token held more whitespace than may stay.
    explained = [
        flag.step
        for flag in inspection.flags
        if flag.kind != "note" or (flag.cause is Cause.STEERED and free.trimmed)
    ]
    if parted and not any(step <= parted[0] for step in explained):
        inspection.flag(*parted)

    seconds = inspection.stopwatch.seconds
    audit_seconds = time.perf_counter() - started - sum(seconds.values())
    free_text = free.text.decode(errors="replace")
    free_answer = None if free.answer is None else free.answer.decode(errors="replace")
    return Run(
        answer=answer,
        right=case.is_right(answer),
        free_text=free_text,
        free_answer=free_answer,
        free_right=case.opens_right(free_text) and (free_answer is None or case.is_right(free_answer)),
        prompt_tokens=len(context.ids),
        steps=inspection.steps,
        on_reference=shadow.comparisons,
        flags=sorted(inspection.flags, key=lambda flag: flag.step),
        observed=None if case.observed is None else explain_observed(case, context, grammar, made, answer),
        generation_seconds=seconds["generation"],
        audit_seconds=audit_seconds,
        probe_seconds=seconds["probes"],
    )
