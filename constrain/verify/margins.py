"""How close the closest call of a run was. The audit's `least_margin` is the same figure."""

import math
from collections.abc import Iterable

from constrain import decoding
from constrain.errors import UsageError
from constrain.grammar.nodes import Node
from constrain.verify.inspection import position_of
from constrain.verify.scorer import log_probs


def least_margin(
    context: decoding.Context,
    grammar: Node,
    settings: decoding.Settings,
    result: decoding.Result,
    given: bytes,
    start: int = 0,
    stop: float = math.inf,
) -> float:
    """Repeat a run, and look at the picks that begin before the byte `stop` and reach `start`."""
    if any(span.found and span.start < stop and span.end > start for span in result.spans):
        raise UsageError(
            "a search or particles may miss the runner-up, so there is no margin; see lm.answers"
        )
    margins = option_margins(span for span in result.spans if start <= span.start and span.end <= stop)
    for made in decoding.Run(context, grammar, settings, given=given, inspect=True):
        if made.logits is None or made.kind == "forced":
            continue
        position = position_of(made, context.backend.vocabulary, grammar)
        offset = len(position.text)
        if offset < stop and offset + max(len(made.data), 1) > start:
            margin = position.rank(log_probs(made.logits)).margin
            if margin is not None and not position.forced:
                margins.append(margin)
    return min(margins, default=math.inf)


def option_margins(spans: Iterable[decoding.SpanResult]) -> list[float]:
    """The leads of those spans that are selects by likelihood."""
    scored = (
        span.option_scores().margin
        for span in spans
        if isinstance(span.label, decoding.Select) and span.label.method == "likelihood"
    )
    return [margin for margin in scored if margin is not None]
