"""One case on one model: the constrained run, the free run, and every check of them."""

from typing import Any

from constrain import decoding
from constrain.audit.cases.case import Case, needs_more_text, takes_whole
from constrain.audit.compare.observed import explain_observed
from constrain.audit.compare.teacher_forcing import TeacherForcedScorer, reference_step
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun
from constrain.audit.run.prepared import PreparedCase
from constrain.backends.base import Backend
from constrain.backends.common import is_out_of_memory
from constrain.decoding.loop.scoring import SMALL_TREE, OptionTree
from constrain.decoding.scheduler import run_alone
from constrain.errors import (
    BudgetError,
    ChatTemplateError,
    ContextOverflowError,
    GrammarError,
    LimitError,
    ModelError,
    NumericsError,
    ToolError,
    VocabularyError,
)
from constrain.matching import text_matcher
from constrain.verify.batching import Check, Stopwatch, with_empty_cache
from constrain.verify.free import FreeRun
from constrain.verify.inspection import Inspection, Scored
from constrain.verify.prompts import check_split
from constrain.verify.records import Cause
from constrain.verify.scorer import SharedScorer

_OF_THE_CASE = (
    BudgetError,
    ChatTemplateError,
    ContextOverflowError,
    GrammarError,
    LimitError,
    NumericsError,
    ToolError,
    VocabularyError,
)
"""Errors after which the model can go on with the next case."""


def ends_the_precision(error: Exception) -> bool:
    """Whether the model itself has failed, so that its other cases would too."""
    return (isinstance(error, ModelError) and not isinstance(error, _OF_THE_CASE)) or is_out_of_memory(error)


def recording_errors(check: Check[CaseRun], trace: ReferenceTrace | None) -> Check[CaseRun]:
    """`check`, but an error that is the case's own becomes its run."""
    try:
        return (yield from check)
    except _OF_THE_CASE as error:
        if trace:
            trace.steps.clear()
        return CaseRun(error=str(error))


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
    return recording_errors(
        _examine(backend, case, settings, reference or ReferenceTrace(), trace, batched), trace
    )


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
        prepared = PreparedCase(backend, case)
        context, grammar = prepared.context, prepared.grammar
        node, prompt_tokens = prepared.decoding_node(settings.max_tokens), len(context.ids)
    probes = 0 if batched else settings.probes
    inspection = Inspection(context, node, decode, stopwatch, probes=probes, batched=batched)
    budget = max(settings.max_tokens, *(len(option.encode()) + 1 for option in case.select or [""]))
    free = FreeRun(context, grammar, needs_more_text(case), heal=settings.heal, max_tokens=budget)
    forced = TeacherForcedScorer(backend.vocabulary, grammar, reference)
    prompt = prepared.prompt_text()
    yield from _follow(inspection, stopwatch, prompt, free, forced, trace)
    _check_split(inspection, prepared, prompt)
    yield from _check_answer(inspection, case, prepared, free)
    choice: dict[str, Any] = {"confidence": min(inspection.confidence, 1.0)} if case.select else {}
    if case.method == "likelihood":
        choice = yield from _check_likelihood(inspection, stopwatch, context, decode, batched)

    text, seconds = inspection.run.result.text, stopwatch.seconds
    answer = prepared.answer(text)
    audit_seconds = stopwatch.elapsed - sum(seconds.values())
    # Chunking changes nothing on the runtime, so an observed output is explained in the run on stock.
    explains = case.observed is not None and not batched
    free_text = free.text.decode(errors="replace")
    free_answer = None if free.answer is None else prepared.answer(free.answer.decode(errors="replace"))
    if case.kind == "tools":
        free_right = None if case.expected is None else free_answer is not None and case.is_right(free_answer)
    else:
        free_right = case.opens_right(free_text) and (free_answer is None or case.is_right(free_answer))
    return CaseRun(
        answer=answer,
        reply=text if case.kind == "tools" else None,
        right=case.is_right(answer),
        free_text=free_text,
        free_answer=free_answer,
        free_right=free_right,
        prompt_tokens=prompt_tokens,
        steps=inspection.steps,
        on_reference=forced.comparisons,
        flags=sorted(inspection.flags, key=lambda flag: (flag.step, flag.kind == "note")),
        observed=explain_observed(case, context, grammar, inspection.made, answer) if explains else None,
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
) -> Check[None]:
    """Make the constrained run, the free one, and the one on the reference's ids."""
    freely, on_reference = (SharedScorer(inspection.scorer, each.walk()) for each in (free, forced))
    made = inspection.made

    def on_step(scored: Scored) -> None:
        if trace:
            trace.steps.append(reference_step(scored, made[-2].feed.ids if len(made) > 1 else ()))
        forced.latest = scored

    yield from inspection.follow(prompt, on_step, [freely, on_reference])
    forced.latest = None
    with stopwatch.timing("free"):
        yield from freely.finish()
    yield from on_reference.finish()
    for index, finding in forced.findings:
        inspection.flag(index, finding)


def _check_split(inspection: Inspection, prepared: PreparedCase, prompt: str) -> None:
    if any((flag.cause, flag.kind) == (Cause.BOUNDARY, "fault") for flag in inspection.flags):
        return
    context, made = prepared.context, inspection.made
    detail = check_split(context.backend, context.ids, prompt, prepared.data)
    # Healing takes tokens off the end. If it takes them all, the model reads a start token instead.
    first = made[0].feed.ids[: len(context.ids)] if made and made[0].kind not in ("scored", "closing") else ()
    if len(first) > 1 and first != context.ids[: len(first)]:
        detail = "The run began with other ids than the tokenizer's own split of the prompt."
    if detail:
        inspection.fault(0, (Cause.BOUNDARY, detail))


def _check_answer(inspection: Inspection, case: Case, prepared: PreparedCase, free: FreeRun) -> Check[None]:
    result, made = inspection.run.result, inspection.made
    answer = result.text.encode()
    problem = prepared.problem(result.text)
    if problem or not takes_whole(text_matcher(prepared.grammar), result.text):
        detail = f"The answer does not satisfy the constraint{f': {problem}' if problem else ''}."
        inspection.flag(max(0, len(made) - 1), (Cause.MASK, detail))
    # The last span to close is the whole answer.
    yield from inspection.check_myopia(result.spans[-1], range(len(made)))
    # A select by likelihood need not follow the free run.
    divergence = (
        case.method != "likelihood" and free.answer not in (None, answer) and free.first_divergence(made)
    )
    # Steering explains a difference from a valid free answer only if that had whitespace trimmed off its end.
    explained = [
        flag.step
        for flag in inspection.flags
        if flag.kind != "note" or (flag.cause is Cause.STEERED and free.trimmed)
    ]
    if divergence and not any(step <= divergence[0] for step in explained):
        inspection.flag(*divergence)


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
        # The search of a large tree makes other passes than its scores do.
        may_round = not context.backend.exact and len(tree.paths) > SMALL_TREE
        cause = Cause.NUMERICS if may_round else Cause.SAMPLER
        inspection.flag(0, (cause, "The answer is not the likeliest option by the run's own scores."))
    return {"confidence": min(scores.probabilities[scores.best], 1.0), "option_margin": scores.margin}
