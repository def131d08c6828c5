"""Explains another engine's output: where it left the top valid token, and what would make it do so."""

from collections.abc import Callable, Sequence

from constrain import decoding
from constrain.audit.cases.case import Case, is_instance
from constrain.audit.cases.values import leading_json
from constrain.audit.records import Observation
from constrain.grammar.nodes import Node
from constrain.matching import Matcher
from constrain.verify.records import Cause
from constrain.verify.scorer import Ids, LogProbs, Scorer, other_cuts, top_indexes
from constrain.verify.validity import Position
from constrain.verify.wording import nats, quoted

_CHUNKINGS = 4


def explain_observed(
    case: Case, context: decoding.Context, grammar: Node, made: Sequence[decoding.Step], answer: str
) -> Observation:
    """`made` holds the steps of our own run, which gave `answer`."""
    assert case.observed is not None
    start = Matcher(context.backend.vocabulary, grammar)
    observed = case.respell(case.observed).encode()
    is_json = case.json_schema is not None and is_instance(case, case.observed)
    if observed == case.respell(answer).encode() or (
        is_json and leading_json(case.observed) == leading_json(answer)
    ):
        return Observation(agrees=True, detail="The observed output is the same.")
    viable, ended = start.viable_length(observed), start.fork()
    if not (ended.accept_bytes(observed) and ended.can_end):
        if is_json:
            detail = (
                "The observed output is valid and differs, but has its keys in another order than this run's."
            )
            return Observation(agrees=False, detail=detail)
        rest = observed[viable:].decode(errors="replace")
        where = f"from {quoted(rest)} on" if rest else "since it stops short"
        return Observation(
            agrees=False, cause=Cause.MASK, detail=f"The observed output is not valid, {where}."
        )

    index, matcher = _first_difference(start, made, observed)
    ours = made[index]
    if ours.kind == "closing":
        return Observation(
            agrees=False, step=index, detail="The outputs agree until max_tokens cuts ours short."
        )
    position = Position(
        context.backend.vocabulary, [matcher], may_end=ours.may_end, prefix=ours.prefix, own=ours.own
    )

    def values_under(cuts: Callable[[int], Sequence[int]]) -> LogProbs:
        scorer = Scorer(context.backend, cuts)
        scorer.at(made[0].feed.ids)
        return scorer.at(ours.feed.ids)

    def leads_to_observed(values: LogProbs) -> bool:
        return _fits(position, values, position.rank(values).top_valid.id, observed)

    values = values_under(lambda length: ())
    top = position.rank(values).top_valid
    theirs = next(
        token
        for token in top_indexes(values, len(values)).tolist()
        if _fits(position, values, token, observed)
    )
    rival, margin = position.token(theirs, values), top.log_prob - float(values[theirs])
    if not margin or any(leads_to_observed(values_under(other_cuts(index))) for index in range(_CHUNKINGS)):
        cause, reason = Cause.NUMERICS, "Another chunking of the same ids reproduces that."
    elif _forcing_gives(observed, context, start):
        cause = Cause.BOUNDARY
        reason = "Splitting at the prompt's end, and feeding forced text as its own tokens, reproduces it."
    else:
        cause = None
        reason = (
            "No chunking or forced split reproduces it: suspect that engine's prompt, sampler or weights."
        )
    best = "ending there" if top.ends else quoted(top.text)
    took = "ended" if rival.ends else f"took {quoted(rival.text)}"
    detail = f"At step {index} the observed output {took}, {nats(margin)} nats below {best}. {reason}"
    return Observation(agrees=False, step=index, margin=margin, cause=cause, detail=detail)


def _first_difference(start: Matcher, made: Sequence[decoding.Step], observed: bytes) -> tuple[int, Matcher]:
    """The first of our steps that `observed` does not take, and a matcher that stands before it."""
    matcher = start.fork()
    for index, step in enumerate(made[:-1]):
        if not observed.startswith(matcher.text + step.data):
            return index, matcher
        matcher.accept_bytes(step.data)
    return len(made) - 1, matcher


def _fits(position: Position, values: LogProbs, token: int, observed: bytes) -> bool:
    """Whether `observed` could have come of picking `token`."""
    if not position.is_valid(token):
        return False
    if position.token(token, values).ends:
        return observed == position.text
    return observed.startswith(position.text + position.data(token))


def _forcing_gives(observed: bytes, context: decoding.Context, start: Matcher) -> bool:
    """Whether greedy decoding gives `observed` when nothing is healed and all decided text is forced."""
    backend, matcher = context.backend, start.fork()
    scorer = Scorer(backend)
    ids: Ids = context.ids
    scorer.at(ids)
    while observed.startswith(matcher.text):
        forced = matcher.forced_bytes()
        # Half a character cannot be tokenised.
        text = forced.decode(errors="ignore")
        if text and forced.startswith(text.encode()):
            matcher.accept_bytes(text.encode())
            ids += tuple(backend.tokenizer.encode(text, special=False, at_start=False))
            continue
        if matcher.must_end:
            break
        top = Position(backend.vocabulary, [matcher], may_end=matcher.can_end).rank(scorer.at(ids)).top_valid
        if top.ends or not matcher.accept(top.id):
            break
        ids += (top.id,)
    return matcher.text == observed
