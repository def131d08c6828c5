"""One case on one model: the constrained run, the free run, and every check of them."""

import math
from dataclasses import replace
from typing import Any

from constrain import decoding
from constrain.audit.cases.case import Case, takes_whole, undecided, validate
from constrain.audit.compare.observed import explain_observed
from constrain.audit.compare.teacher_forcing import TeacherForcedScorer, reference_step
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun
from constrain.backends.base import Backend
from constrain.decoding.loop.scoring import OptionTree
from constrain.decoding.scheduler import run_alone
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
from constrain.verify.batching import Check, Stopwatch, run_check, with_empty_cache
from constrain.verify.free import FreeRun
from constrain.verify.inspection import Inspection, Scored
from constrain.verify.prompts import check_split
from constrain.verify.records import Cause
from constrain.verify.scorer import Follower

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
    """Examine one case alone."""
    return run_check(examination(backend, case, settings, reference, trace), backend)


def examination(
    backend: Backend,
    case: Case,
    settings: AuditSettings,
    reference: ReferenceTrace | None,
    trace: ReferenceTrace | None,
    *,
    batched: bool = False,
) -> Check[CaseRun]:
    """Compare with the `reference` if there is one. Record the steps in `trace` if there is one."""
    try:
        return (yield from _examine(backend, case, settings, reference or ReferenceTrace(), trace, batched))
    except _OF_THE_CASE as error:
        if trace:
            trace.steps.clear()
        return CaseRun(error=str(error))


def _context(backend: Backend, case: Case) -> decoding.Context:
    context = decoding.Context(backend)
    if case.messages:
        return context.chat([message.model_dump() for message in case.messages])
    return context.append(case.prompt or "", special=not case.as_text)


def _prompt_text(backend: Backend, case: Case) -> str:
    """What the model should read, worked out without a `Context`."""
    if case.messages:
        messages = [message.model_dump() for message in case.messages]
        return backend.tokenizer.render_chat(messages, generation_prompt=True)
    return case.prompt or ""


def _as_the_dsl_builds(case: Case, grammar: Node, max_tokens: int) -> Node:
    if case.select is not None:
        options = [option.encode() for option in dict.fromkeys(case.select)]
        return decoding.select_node(options, method=case.method or "greedy")
    if case.regex is not None:
        return decoding.gen_node(grammar, max_tokens=max_tokens)
    return decoding.limited(grammar, max_tokens)


def _examine(
    backend: Backend,
    case: Case,
    settings: AuditSettings,
    reference: ReferenceTrace,
    trace: ReferenceTrace | None,
    batched: bool,
) -> Check[CaseRun]:
    stopwatch, decode = Stopwatch(), decoding.Settings(heal=settings.heal)
    with stopwatch.timing("generation"):
        context, grammar = _context(backend, case), case.grammar()
        node, prompt_tokens = _as_the_dsl_builds(case, grammar, settings.max_tokens), len(context.ids)
    probes = 0 if batched else settings.probes
    inspection = Inspection(context, node, decode, stopwatch, probes=probes, batched=batched)
    budget = max(settings.max_tokens, *(len(option.encode()) + 1 for option in case.select or [""]))
    free = FreeRun(context, grammar, undecided(case), heal=settings.heal, max_tokens=budget)
    forced = TeacherForcedScorer(backend.vocabulary, grammar, reference)
    prompt = _prompt_text(backend, case)
    made = yield from _follow(inspection, stopwatch, prompt, free, forced, trace)
    _check_split(inspection, case, context, prompt, made)
    yield from _check_answer(inspection, case, grammar, free, made)
    choice: dict[str, Any] = {"confidence": min(inspection.confidence, 1.0)} if case.select else {}
    if case.method == "likelihood":
        choice = yield from _check_likelihood(inspection, stopwatch, context, decode, batched)

    answer, seconds = inspection.run.result.text, stopwatch.seconds
    audit_seconds = stopwatch.elapsed - sum(seconds.values())
    # Whether other chunks reproduce an observed output is a question for the stock model.
    explains = case.observed is not None and not batched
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
        flags=sorted(inspection.flags, key=lambda flag: (flag.step, flag.kind == "note")),
        observed=explain_observed(case, context, grammar, made, answer) if explains else None,
        generation_seconds=seconds["generation"] + seconds["free"],
        constrained_seconds=seconds["generation"],
        audit_seconds=audit_seconds,
        probe_seconds=seconds["probes"],
        **choice,
    )


def _follow(
    inspection: Inspection,
    stopwatch: Stopwatch,
    prompt: str,
    free: FreeRun,
    forced: TeacherForcedScorer,
    trace: ReferenceTrace | None,
) -> Check[list[decoding.Step]]:
    """Make all three runs, and give the steps of the constrained one."""
    freely, on_reference = (Follower(inspection.scorer, each.walk()) for each in (free, forced))
    made: list[decoding.Step] = []

    def on_step(scored: Scored) -> None:
        if trace:
            trace.steps.append(reference_step(scored, made[-1].feed.ids if made else ()))
        made.append(replace(scored.made, logits=None, mask=None, moves=()))
        forced.latest = scored

    yield from inspection.follow(prompt, on_step, [freely, on_reference])
    forced.latest = None
    with stopwatch.timing("free"):
        yield from freely.finish()
    yield from on_reference.finish()
    for index, finding in forced.findings:
        inspection.flag(index, finding)
    return made


def _check_split(
    inspection: Inspection, case: Case, context: decoding.Context, prompt: str, made: list[decoding.Step]
) -> None:
    if any((flag.cause, flag.kind) == (Cause.BOUNDARY, "fault") for flag in inspection.flags):
        return
    data = "".join(message.role + message.content for message in case.messages or ())
    detail = check_split(context.backend, context.ids, prompt, prompt if case.as_text else data)
    # Healing takes tokens off the end. If it takes them all, the model reads a start token instead.
    first = made[0].feed.ids[: len(context.ids)] if made and made[0].kind not in ("scored", "closing") else ()
    if len(first) > 1 and first != context.ids[: len(first)]:
        detail = "The run began with other ids than the tokenizer's own split of the prompt."
    if detail:
        inspection.fault(0, (Cause.BOUNDARY, detail))


def _check_answer(
    inspection: Inspection, case: Case, grammar: Node, free: FreeRun, made: list[decoding.Step]
) -> Check[None]:
    result = inspection.run.result
    answer = result.text.encode()
    problem = validate(case, result.text)
    if problem or not takes_whole(text_matcher(grammar), result.text):
        detail = f"The answer does not satisfy the constraint{f': {problem}' if problem else ''}."
        inspection.flag(max(0, len(made) - 1), (Cause.MASK, detail))
    for span in result.spans:
        yield from inspection.check_myopia(span, range(len(made)))
    # A select by likelihood need not follow the free run.
    parted = case.method != "likelihood" and free.answer not in (None, answer) and free.parting(made)
    # A valid free answer is steered away from only if its last token held more whitespace than may stay.
    explained = [
        flag.step
        for flag in inspection.flags
        if flag.kind != "note" or (flag.cause is Cause.STEERED and free.trimmed)
    ]
    if parted and not any(step <= parted[0] for step in explained):
        inspection.flag(*parted)


def _check_likelihood(
    inspection: Inspection,
    stopwatch: Stopwatch,
    context: decoding.Context,
    settings: decoding.Settings,
    batched: bool,
) -> Check[dict[str, Any]]:
    """Score the options again for the scorer, and give the run's confidence and margin."""
    [span] = inspection.run.result.spans
    assert isinstance(span.label, decoding.Select)
    options = span.label.options or ()
    tree = OptionTree(context, context.state, options, settings)
    own = span.option_scores()
    if batched:
        scores = tree.scores((yield from stopwatch.wait_for(tree.ask(), for_scorer=True)))
    else:
        scores = tree.scores(run_alone(with_empty_cache(context.backend), tree.ask()))
    if own != scores:
        inspection.fault(
            0, (Cause.NUMERICS, "The same passes on another cache give the options other scores.")
        )
    elif options[own.best] != span.text.encode():
        inspection.fault(
            0, (Cause.SAMPLER, "The answer is not the likeliest option by the run's own scores.")
        )
    best, *others = sorted(scores.log_probs, reverse=True)
    margin = best - others[0] if others and math.isfinite(others[0]) else None
    return {"confidence": min(scores.probabilities[scores.best], 1.0), "option_margin": margin}
