"""The same prompt with no constraint, which a constrained run must equal wherever it can."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from constrain import decoding
from constrain.audit.causes import Finding
from constrain.audit.records import Cause
from constrain.audit.wording import quoted
from constrain.errors import ContextOverflowError
from constrain.grammar.nodes import Node
from constrain.matching import Matcher

_LOOK_AHEAD = 2
"""How many invalid tokens are kept, to show what the model wanted."""


@dataclass
class FreeRun:
    steps: list[decoding.Step] = field(default_factory=list)
    text: bytes = b""
    answer: bytes | None = None
    """The text up to the first token that leaves the constraint, if the constraint may end there."""

    trimmed: bool = False
    """Whether the answer ends inside that token."""


def run_free(
    context: decoding.Context, grammar: Node, settings: decoding.Settings, *, max_tokens: int, enough: int
) -> FreeRun:
    """Generate greedily until the answer is settled and the text is more than `enough` bytes long."""
    free = FreeRun()
    matcher: Matcher | None = Matcher(context.backend.vocabulary, grammar)
    beyond = 0
    for step in _free_steps(context, settings, max_tokens):
        free.steps.append(step)
        free.text += step.data
        if matcher and not matcher.accept_bytes(step.data):
            free.trimmed = bool(matcher.viable_length(step.data))
            free.answer, matcher = _ended(matcher, step.data), None
        beyond += matcher is None
        settled = matcher.must_end if matcher else free.answer is not None or beyond >= _LOOK_AHEAD
        if settled and len(free.text.lstrip()) > enough:
            break
    if matcher and matcher.can_end:
        free.answer = matcher.text
    return free


def _free_steps(
    context: decoding.Context, settings: decoding.Settings, max_tokens: int
) -> Iterator[decoding.Step]:
    # A model that rambles to the end of its context has not made the constrained run fail.
    with suppress(ContextOverflowError):
        yield from decoding.Run(context, decoding.gen_node(max_tokens=max_tokens), settings)


def _ended(matcher: Matcher, data: bytes) -> bytes | None:
    """The answer, given the token that leaves. Of `"\\n\\n"` an option may keep one newline."""
    viable = matcher.viable_length(data)
    if viable and not data[viable:].strip():
        matcher.accept_bytes(data[:viable])
    return matcher.text if matcher.can_end else None


def check_agreement(free: FreeRun, made: list[decoding.Step]) -> tuple[int, Finding] | None:
    """Where and why a run with no flag at that step parted from a free run whose answer was valid."""
    for index, (theirs, ours) in enumerate(zip(free.steps, made, strict=False)):
        if theirs.feed.ids != ours.feed.ids:
            return index, (Cause.BOUNDARY, "The free run saw other token ids for the same text.")
        if theirs.token != ours.token:
            wrote = quoted(theirs.data.decode(errors="backslashreplace"))
            return index, (Cause.NUMERICS, f"On the same ids, fed another way, the free run wrote {wrote}.")
    return None
