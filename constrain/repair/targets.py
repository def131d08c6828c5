"""What a repair learns from: the ids that the reference read, and its distributions over valid tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from constrain._sequences import common_length
from constrain.audit.compare.traces import ReferenceTrace


class Target(NamedTuple):
    """One choice of the reference, made after the token at `position`."""

    position: int
    tokens: NDArray[np.int32]
    probabilities: NDArray[np.float32]


class Example(NamedTuple):
    """A prompt with the reference's answer, up to its last choice."""

    ids: tuple[int, ...]
    targets: list[Target]


def examples_of(trace: ReferenceTrace) -> list[Example]:
    """A case has several where healing or a program took ids back."""
    examples: list[Example] = []
    for ids, step in trace.walk():
        tokens, values = np.frombuffer(step.valid.tokens, "<i4"), np.frombuffer(step.valid.values, "<f4")
        if step.forced or len(tokens) < 2:
            continue
        goes_on = examples and ids[: len(examples[-1].ids)] == examples[-1].ids
        earlier = examples.pop().targets if goes_on else []
        target = Target(len(ids) - 1, tokens.copy(), np.exp(values - np.logaddexp.reduce(values)))
        examples.append(Example(ids, [*earlier, target]))
    return examples


def within_tokens(cases: Sequence[list[Example]], tokens: int) -> list[list[Example]]:
    """The first cases, until they have about so many tokens beside the prefixes that they share."""
    before: tuple[int, ...] = ()
    for count, case in enumerate(cases, 1):
        for ids, _ in case:
            tokens, before = tokens - len(ids) + common_length(before, ids), ids
        if tokens <= 0:
            return list(cases[:count])
    return list(cases)
