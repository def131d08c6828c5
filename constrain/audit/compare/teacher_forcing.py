"""Scores one precision on the reference's own token ids, and records the trace that makes that possible."""

from constrain.audit.compare.traces import TOP_TOKENS, ReferenceStep, ReferenceTrace
from constrain.audit.records import Comparison
from constrain.grammar.nodes import Node
from constrain.matching import Matcher, Vocabulary
from constrain.verify.causes import Finding
from constrain.verify.inspection import Scored
from constrain.verify.records import Cause, ScoredStep
from constrain.verify.scorer import Ids, LogProbs, Walk
from constrain.verify.topk import TopKLogProbs
from constrain.verify.validity import Position, Ranking, accept_text
from constrain.verify.wording import nats, quoted


def reference_step(scored: Scored, ids_before: Ids) -> ReferenceStep:
    position, top = scored.position, scored.step.top_valid
    kept = len(ids_before) if scored.ids[: len(ids_before)] == ids_before else 0
    everything, spellings = TopKLogProbs.of(scored.values), position.vocabulary.tokens
    return ReferenceStep(
        kept=kept,
        added=list(scored.ids[kept:]),
        spelled=_spelled(position.vocabulary, scored.ids[kept:]),
        text=position.text,
        prefix=position.prefix,
        own=position.own,
        may_end=position.may_end,
        forced=scored.step.forced,
        top_valid=top,
        top={
            spellings[token].decode(errors="backslashreplace"): float(scored.values[token])
            for token in everything.leading(TOP_TOKENS)
            if token < len(spellings)
        },
        everything=everything,
        valid=TopKLogProbs.of(scored.values, position.valid),
    )


def _spelled(vocabulary: Vocabulary, ids: Ids | list[int]) -> bytes:
    return b"\0".join(b"".join(vocabulary.tokens[token : token + 1]) for token in ids)


class TeacherForcedScorer:
    """A model whose vocabulary spells the reference's ids another way is not compared."""

    def __init__(self, vocabulary: Vocabulary, grammar: Node, trace: ReferenceTrace) -> None:
        self._vocabulary, self._grammar, self._trace = vocabulary, grammar, trace
        self.comparisons: list[Comparison] = []
        self.findings: list[tuple[int, Finding]] = []
        self.latest: Scored | None = None
        """The latest step of this precision's own run. Its ranking is reused if the ids are the same."""

    def walk(self) -> Walk:
        if all(_spelled(self._vocabulary, step.added) == step.spelled for step in self._trace.steps):
            for ids, step in self._trace.walk():
                self._compare(step, ids, (yield ids))

    def _rank(self, theirs: ReferenceStep, ids: Ids, values: LogProbs) -> Ranking | ScoredStep:
        if self.latest and self.latest.values is values:
            here = self.latest.position
            if (here.text, here.prefix, here.may_end) == (theirs.text, theirs.prefix, theirs.may_end):
                return self.latest.step
        matcher = Matcher(self._vocabulary, self._grammar)
        accept_text(matcher, theirs.text, ids)
        return Position(
            self._vocabulary, [matcher], may_end=theirs.may_end, prefix=theirs.prefix, own=theirs.own
        ).rank(values)

    def _compare(self, theirs: ReferenceStep, ids: Ids, values: LogProbs) -> None:
        ours = self._rank(theirs, ids, values)
        if ours.top_valid.choice != theirs.top_valid.choice and not theirs.forced:
            lead = ours.top_valid.log_prob - float(values[min(theirs.top_valid.id, len(values) - 1)])
            detail = (
                f"On the reference's ids the top valid token is {quoted(ours.top_valid.text)}, "
                f"{nats(lead)} nats above the reference's {quoted(theirs.top_valid.text)}."
            )
            self.findings.append((len(self.comparisons), (Cause.PRECISION, detail)))
        self.comparisons.append(
            Comparison(
                free_top=ours.free_top,
                top_valid=ours.top_valid,
                margin=ours.margin,
                kl=theirs.everything.divergence(values),
                kl_valid=theirs.valid.divergence(values),
            )
        )
