"""Names the cause where a pick and the scorer disagree. Only the first check that fails is reported."""

import numpy as np

from constrain import decoding
from constrain.decoding.loop.masks import unpack
from constrain.decoding.records import Mask
from constrain.verify.records import Cause, ScoredStep
from constrain.verify.scorer import LogProbs, max_logprob_delta, top_indexes
from constrain.verify.validity import Position
from constrain.verify.wording import counted, nats, percent, quoted

Finding = tuple[Cause, str]

_LITTLE_MASS = 0.5
BEYOND_ROUNDING = 2.0
"""A shift of more nats than this is too large to put down to rounding."""

_SAMPLE = 128
"""How many unlikely tokens that a mask allows, and how many that it hides, are checked at each step."""


def check_pick(
    made: decoding.Step,
    step: ScoredStep,
    position: Position,
    scored: LogProbs,
    run: LogProbs | None,
    *,
    greedy: bool,
    exact: bool,
) -> Finding | None:
    """What went wrong between the model and the pick. `run` is `scored` itself if no bit of them differs."""
    if not position.is_valid(made.token):
        return Cause.MASK, f"The pick {quoted(step.pick.text)} is not valid here."
    own = step if run is None or run is scored else position.rank(run)
    if made.mask is not None and (finding := _check_mask(made.mask, position, scored, made.feed.key)):
        return finding
    # A forced token need not be the top valid one, unless the model's free top token is valid.
    must_be_top = made.kind != "forced" or position.is_valid(own.free_top.id)
    if greedy and must_be_top and own.top_valid.choice != step.pick.choice:
        return _wrong_pick(step, own.top_valid.text, was_forced=made.kind == "forced" or run is None)
    if run is None or run is scored:
        return None
    if (
        greedy
        and (must_be_top or position.is_valid(step.free_top.id))
        and step.top_valid.choice != step.pick.choice
    ):
        return Cause.NUMERICS, _other_logits(step, max_logprob_delta(scored, run))
    if (moved := max(max_logprob_delta(scored, run), max_logprob_delta(run, scored))) > BEYOND_ROUNDING:
        detail = f"The run's logits lie {nats(moved)} nats from a fresh pass's: suspect a stale cache."
        return Cause.NUMERICS, detail
    if exact:
        return Cause.NUMERICS, f"The model is exact, yet the scorer's logits differ by {nats(moved)} nats."
    return None


def _check_mask(mask: Mask, position: Position, scored: LogProbs, seed: bytes) -> Finding | None:
    allowed = unpack(mask, len(scored))
    # The search for the top valid token stopped at the likely ones.
    chance = np.random.default_rng(int.from_bytes(seed))
    for side in (allowed, ~allowed):
        tokens = np.flatnonzero(side & ~position.decided)
        for token in chance.choice(tokens, min(_SAMPLE, len(tokens)), replace=False).tolist():
            position.is_valid(token)
    wrong = position.decided & (allowed != position.valid)
    if not wrong.any():
        return None
    [token] = top_indexes(scored, 1, wrong).tolist()
    fault = "let the invalid token {} through" if allowed[token] else "hid the valid token {}"
    more = f", and is wrong on {counted(int(wrong.sum()) - 1, 'more token')}" if wrong.sum() > 1 else ""
    return Cause.MASK, f"The mask {fault.format(quoted(position.token(token, scored).text))}{more}."


def _wrong_pick(step: ScoredStep, wanted: str, *, was_forced: bool) -> Finding:
    pick, top = quoted(step.pick.text), quoted(wanted)
    if was_forced:
        return (
            Cause.BOUNDARY,
            f"{pick} was forced where the model would write {top}, so it read other ids than a free run.",
        )
    return Cause.SAMPLER, f"The pick was {pick}, but {top} was the top valid token of the run's own logits."


def _other_logits(step: ScoredStep, moved: float) -> str:
    hint = " That is too far for rounding: suspect a stale cache." if moved > BEYOND_ROUNDING else ""
    return (
        f"{quoted(step.pick.text)} was right for the run's logits, but a fresh pass over the same ids puts "
        f"{quoted(step.top_valid.text)} on top. Log-probabilities moved by up to {nats(moved)} nats.{hint}"
    )


def check_steering(step: ScoredStep, position: Position) -> Finding | None:
    """What the model wanted, if the constraint did not let it."""
    if position.is_valid(step.free_top.id):
        return None
    vocabulary, top = position.vocabulary, step.free_top
    wanted = "to stop" if top.id in vocabulary.eos_ids else quoted(top.text)
    detail = f"The model wanted {wanted} ({percent(top.probability)})"
    if step.valid_mass < _LITTLE_MASS:
        # The spelling of a special token is no text that could be spelled another way.
        if top.id not in vocabulary.special_ids and top.id not in vocabulary.eos_ids:
            detail += _near_miss(position, position.data(top.id))
        detail += f"; valid tokens held {percent(step.valid_mass)}"
    return Cause.STEERED, f"{detail}."


def _near_miss(position: Position, wanted: bytes) -> str:
    """The small change, if there is one, that keeps `wanted` out."""
    bare = wanted.lstrip()
    spaced = wanted[: len(wanted) - len(bare)]
    space = "a leading space" if spaced == b" " else "leading whitespace"
    case = "a capital" if bare[:1].isupper() else "lower case"
    recased = bare[:1].swapcase() + bare[1:]
    for respelled, cause in (
        (bare, space),
        (b" " + wanted, "no leading space"),
        (spaced + recased, case),
        (recased, f"{space} and {case}"),
        (b" " + recased, f"no leading space and {case}"),
    ):
        if bare and position.admits(respelled):
            return f", which is invalid only for having {cause}"
    return ""
