"""What the other precisions need of the reference's run: its ids, and each step's top log-probabilities.

Models are loaded one at a time, and whole distributions would take gigabytes. The other tokens are lumped
into one, which can only lower KL.
"""

from collections.abc import Iterator

from constrain.verify.records import ScoredToken
from constrain.verify.scorer import Ids
from constrain.verify.topk import Packed, TopKLogProbs

TOP_TOKENS = 5
"""How many tokens of a step are compared with a server's. OpenAI's completions give no more."""


class ReferenceStep(Packed):
    """One step of the reference."""

    kept: int
    added: list[int]
    """Its ids are the first `kept` of the step before, and these."""

    spelled: bytes
    """The bytes of `added`, which show whether another model reads the ids alike."""

    text: bytes
    prefix: bytes
    own: int | None
    may_end: bool
    forced: bool
    top_valid: ScoredToken
    everything: TopKLogProbs
    valid: TopKLogProbs
    top: dict[str, float] = {}
    """The likeliest tokens by their text, which is all that a server tells of one."""


class ReferenceTrace(Packed):
    steps: list[ReferenceStep] = []

    def walk(self) -> Iterator[tuple[Ids, ReferenceStep]]:
        ids: Ids = ()
        for step in self.steps:
            ids = (*ids[: step.kept], *step.added)
            yield ids, step
