"""Which of the runtime's cases run again on stock transformers, and what that adds to their runs.

The run and its scorer both use our kernels, so only this check can see an error that the kernels always make.
"""

import math
from collections.abc import Mapping

from constrain.audit.records import CaseRun, Loaded, StockRun
from constrain.verify.causes import BEYOND_ROUNDING
from constrain.verify.records import Cause, Flag
from constrain.verify.wording import nats, quoted

_BEYOND_ROUNDING = {"fp32": 0.1, "fp16": 0.5, "int8": 5.0}
"""In nats. Stock int8 chooses outliers over a whole pass and the runtime for each token, so they lie far
apart. A 4-bit model may compute in bf16, so it has the general limit."""


def choose(margins: Mapping[str, float | None], count: int) -> list[str]:
    """Half are the closest calls, and the rest are random. The keys are digests, which sort at random."""
    by_margin = sorted(margins, key=lambda key: (math.inf if margins[key] is None else margins[key], key))
    closest = (count + 1) // 2
    return by_margin[:closest] + sorted(by_margin[closest:])[: count - closest]


def merge(run: CaseRun, stock: CaseRun, model: Loaded) -> CaseRun:
    """`run` with what `stock` found. Stock's noise says nothing of a model that is to be shipped exact."""
    if stock.error:
        return CaseRun(error=f"on stock transformers: {stock.error}")
    flags, shift, own_noise = list(run.flags), 0.0, 0.0
    if run.option_margin is not None and stock.option_margin is not None:
        lead = stock.option_margin if run.answer == stock.answer else -stock.option_margin
        shift = abs(run.option_margin - lead) / 2
    for index, (ours, theirs) in enumerate(zip(run.steps, stock.steps, strict=False)):
        known = {each.id: each.log_prob for each in (theirs.top_valid, theirs.runner_up) if each}
        pair = [each for each in (ours.top_valid, ours.runner_up) if each and each.id in known]
        moves = [abs(each.log_prob - known[each.id]) for each in pair]
        moves = moves or [abs(ours.top_valid.log_prob - theirs.top_valid.log_prob)]
        if ours.top_valid.choice != theirs.top_valid.choice:
            moves.append(((ours.margin or 0) + (theirs.margin or 0)) / 2)
        own_noise = max(own_noise, theirs.noise.shift if theirs.noise else 0)
        if not ours.forced:
            shift = max(shift, *moves)
        if not model.exact:
            ours.noise = theirs.noise
        if shift > 2 * own_noise + _BEYOND_ROUNDING.get(model.precision, BEYOND_ROUNDING):
            detail = f"The runtime's log-probabilities lie {nats(shift)} nats from stock transformers'."
            flags.append(Flag(cause=Cause.NUMERICS, kind="fault", step=index, detail=detail))
            break
        if ours.pick.id != theirs.pick.id:
            if run.answer != stock.answer and not model.exact:
                detail = (
                    f"On stock it picks {quoted(theirs.pick.text)} and answers {quoted(stock.answer)}, "
                    f"with log-probabilities up to {nats(shift)} nats from the runtime's."
                )
                flags.append(Flag(cause=Cause.NUMERICS, kind="warning", step=index, detail=detail))
            break
    flags += [
        flag.model_copy(update={"detail": f"On stock transformers: {flag.detail}"})
        for flag in stock.flags
        if flag.kind == "fault" or (flag.kind == "warning" and not model.exact)
    ]
    seconds = stock.generation_seconds + stock.audit_seconds + stock.probe_seconds
    added = {
        "flags": sorted(flags, key=lambda flag: flag.step),
        "observed": stock.observed,
        "stock": StockRun(answer=stock.answer, shift=shift, seconds=seconds),
    }
    return run.model_copy(update=added)
