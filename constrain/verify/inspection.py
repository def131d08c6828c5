"""Follows one run of the decode loop, and rescores each of its steps."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from constrain import decoding
from constrain.backends.base import Logits
from constrain.decoding.records import Request
from constrain.decoding.scheduler import Job
from constrain.grammar.nodes import Node
from constrain.matching import Boundary, Matcher, Vocabulary
from constrain.verify.batching import Check, Stopwatch, with_empty_cache
from constrain.verify.causes import BEYOND_ROUNDING, Finding, check_pick, check_steering
from constrain.verify.myopia import find_likelier
from constrain.verify.prompts import check_prompt, spelled
from constrain.verify.records import Cause, Flag, Probe, ScoredStep
from constrain.verify.scorer import (
    BatchedScorer,
    Ids,
    LogProbs,
    Scorer,
    SharedScorer,
    log_probs,
    max_logprob_delta,
    other_cuts,
    same_logits,
    top_indexes,
)
from constrain.verify.topk import TopKLogProbs
from constrain.verify.validity import Position, accept_text, may_end_at
from constrain.verify.wording import nats, quoted

_WRITTEN = ("closing", "scored")
"""The kinds of step that no sampler had a part in."""

_RIVALS = 8
"""How many tokens at a step are looked at as the start of a likelier text."""

_WINDOW = 8
"""How many steps a batched run makes before its scorer catches up. Their logits are held meanwhile."""


class Scored(NamedTuple):
    """A step, and what is known of it only until the next one."""

    ids: Ids
    position: Position
    values: LogProbs
    step: ScoredStep


class Inspection:
    """`follow` makes the run; `steps` and `flags` fill up meanwhile."""

    def __init__(
        self,
        context: decoding.Context,
        grammar: Node,
        settings: decoding.Settings,
        stopwatch: Stopwatch,
        *,
        probes: int = 0,
        batched: bool = False,
    ) -> None:
        self._context, self._backend = context.finished(), context.backend
        self._grammar, self._settings, self._stopwatch = grammar, settings, stopwatch
        self._prompt = spelled(self._backend, context.ids)
        self._probes = [Scorer(self._backend, other_cuts(index)) for index in range(probes)]
        self._rivals: dict[int, list[tuple[float, bytes]]] = {}
        with stopwatch.timing("generation"):
            self.run = decoding.Run(context, grammar, settings, inspect=True)
        self.scorer = BatchedScorer(stopwatch) if batched else Scorer(self._backend)
        self._window = _WINDOW if batched else 1
        # Each request of a stock run, with the step that it was for and a checksum of its answer.
        self._requests: list[tuple[int, Request, int]] = []
        self._bits_differ = False
        self.confidence = 1.0
        """The probability that sampling under the constraint makes the choices so far."""
        self.steps: list[ScoredStep] = []
        self.made: list[decoding.Step] = []
        """The loop's own record of each step, without its logits."""
        self._offsets: list[int] = []
        self.flags: list[Flag] = []

    def follow(
        self, prompt: str, on_step: Callable[[Scored], None], followers: Sequence[SharedScorer] = ()
    ) -> Check[None]:
        """`prompt` is the text that the model should have been given."""
        if detail := check_prompt(self._backend, self._context.ids, prompt):
            self.fault(0, (Cause.BOUNDARY, detail))
        job, going = self.run.job(), True
        while going:
            with self._stopwatch.timing("generation"):
                window = yield from self._stopwatch.wait_for(self._next_steps(job))
            going = len(window) == self._window
            if window:
                yield from self.scorer.prepare([made.feed.ids for made in window])
            while window:
                made = window.pop(0)
                ids = made.feed.ids
                for follower in followers:
                    follower.before_scoring(ids)
                scored = self._score(made, ids)
                on_step(scored)
                for follower in followers:
                    follower.after_scoring(scored.values)
        if self._bits_differ and self._requests:
            self._replay()

    def _next_steps(self, job: Job[None]) -> Job[list[decoding.Step]]:
        steps: list[decoding.Step] = []
        answer: Iterable[Logits] | None = None
        while len(steps) < self._window:
            try:
                event, answer = job.send(answer), None
            except StopIteration:
                break
            if isinstance(event, decoding.Step):
                steps.append(event)
                if event.kind == "kept" and event.logits is None and not self._backend.exact:
                    # The run makes this pass next and drops its logits, which `check_myopia` needs.
                    yield Request(event.feed)
                continue
            answer = yield event
            if isinstance(event, Request) and not event.paths and not self._backend.exact:
                answer = list(answer or ())
                self._requests.append((len(self.steps), event, _checksum(answer)))
        return steps

    def _replay(self) -> None:
        """Other chunks may round otherwise, but the run's own requests on an empty cache must not."""
        cold = with_empty_cache(self._backend)
        for step, request, checksum in self._requests:
            if _checksum(request.ask(cold)) != checksum:
                detail = "The run's own passes give other logits on an empty cache, so its cache was stale."
                self.fault(min(step, len(self.steps) - 1), (Cause.NUMERICS, detail))
                return

    def fault(self, step: int, finding: Finding) -> None:
        """Flag a finding that is a fault whatever its cause. It replaces a warning of the same cause."""
        cause, detail = finding
        self.flags[:] = [
            flag for flag in self.flags if (flag.step, flag.cause, flag.kind) != (step, cause, "warning")
        ]
        self.flags.append(Flag(cause=cause, kind="fault", step=step, detail=detail))

    def flag(self, step: int, finding: Finding | None) -> None:
        if finding:
            cause, detail = finding
            self.flags.append(
                Flag(cause=cause, kind=cause.kind(exact=self._backend.exact), step=step, detail=detail)
            )

    def _score(self, made: decoding.Step, ids: Ids) -> Scored:
        position, logits = self._position(made, ids), self.scorer.logits(ids)
        values, run = log_probs(logits), None
        if made.logits is not None:
            is_same = same_logits(made.logits, logits)
            run = values if is_same else log_probs(made.logits)
            self._bits_differ |= not is_same
        ranking = position.rank(values)
        step = ScoredStep(
            pick=position.token(made.token, values),
            free_top=ranking.free_top,
            top_valid=ranking.top_valid,
            margin=ranking.margin,
            runner_up=ranking.runner_up,
            valid_mass=ranking.valid_mass,
            forced=made.kind in ("forced", *_WRITTEN) or ranking.margin is None or position.forced,
        )
        greedy, finding = self._is_greedy(made), None
        if made.kind not in _WRITTEN:
            finding = check_pick(made, step, position, values, run, greedy=greedy, exact=self._backend.exact)
        if self._probes and not step.forced:
            with self._stopwatch.timing("probes"):
                step.noise, noise_finding = self._probe(ids, position, values, step)
            finding = finding or noise_finding
        if not step.forced:
            self.confidence *= position.share(step.pick, values)
        index = len(self.steps)
        self._check_ids(made, ids, position)
        self.flag(index, finding)
        if finding and run is not None and (stale := self._stale(made, values, run)):
            self.fault(index, stale)
        self.flag(index, check_steering(step, position))
        self._rivals[index] = [
            (float(values[token]), position.text + position.data(token))
            for token in top_indexes(values, _RIVALS, position.valid).tolist()
            if token != made.token
        ]
        self.steps.append(step)
        self.made.append(replace(made, logits=None, mask=None, moves=()))
        self._offsets.append(len(position.text))
        return Scored(ids, position, values, step)

    def _stale(self, made: decoding.Step, values: LogProbs, run: LogProbs) -> Finding | None:
        """Rounding cannot explain a large difference from a scorer that made the very same passes."""
        if self._backend.exact or made.ahead or not isinstance(self.scorer, Scorer):
            return None
        moved = max(max_logprob_delta(values, run), max_logprob_delta(run, values))
        if moved > BEYOND_ROUNDING and self.scorer.made_the_passes_of(made.feed):
            return (
                Cause.NUMERICS,
                f"The same passes, made afresh, differ by {nats(moved)} nats: a stale cache.",
            )
        return None

    def _check_ids(self, made: decoding.Step, ids: Ids, position: Position) -> None:
        """The scorer is given the run's ids, so it would agree with a run that fed the model another text."""
        # An overflow drops text, and the start of a stop is fed without being part of the text.
        if made.kind in _WRITTEN or made.overrun_grammar or self._settings.on_overflow != "error":
            return
        if not (spelled(self._backend, ids) + made.prefix).endswith(self._prompt + position.text):
            detail = "The ids that the model read do not spell the prompt and the answer so far."
            self.fault(len(self.steps), (Cause.BOUNDARY, detail))

    def _position(self, made: decoding.Step, ids: Ids) -> Position:
        if made.kind in _WRITTEN:
            return self._position_after(ids, made.token)
        return position_of(made, self._backend.vocabulary, self._grammar)

    def _position_after(self, ids: Ids, token: int) -> Position:
        """Where the text of `ids` stands, for a step that does not say."""
        vocabulary = self._backend.vocabulary
        prompt, text = self._prompt, spelled(self._backend, ids)
        matcher = Matcher(vocabulary, self._grammar)
        if text.startswith(prompt) and accept_text(matcher, text[len(prompt) :], ids):
            return Position(vocabulary, [matcher], may_end=matcher.can_end)
        # Either the token heals the prompt, or an overflow dropped text and nothing can be said.
        heals = prompt.startswith(text) and vocabulary.tokens[token].startswith(prompt[len(text) :])
        return Position(
            vocabulary, [matcher], may_end=not heals, prefix=prompt[len(text) :] if heals else b""
        )

    def _probe(
        self, ids: Ids, position: Position, values: LogProbs, step: ScoredStep
    ) -> tuple[Probe, Finding | None]:
        probed = [probe.at(ids) for probe in self._probes]
        top_k = TopKLogProbs.of(values)
        rivals = [
            top for each in probed if (top := position.rank(each).top_valid).choice != step.top_valid.choice
        ]
        noise = Probe(
            shift=max(max_logprob_delta(values, each) for each in probed),
            kl=max(map(top_k.divergence, probed)),
            flipped=bool(rivals),
        )
        if not rivals and not (noise.shift and self._backend.exact):
            return noise, None
        effect = (
            f"puts {quoted(rivals[0].text)} above {quoted(step.top_valid.text)}" if rivals else "is not exact"
        )
        detail = f"Cutting the prompt another way {effect}, moving tokens by up to {nats(noise.shift)} nats."
        return noise, (Cause.NUMERICS, detail)

    def steps_of(self, start: int, end: int) -> range:
        """The steps that made these bytes of the output."""
        inside = [
            index
            for index, (offset, made) in enumerate(zip(self._offsets, self.made, strict=True))
            if (start <= offset <= end if not made.data else offset < end and offset + len(made.data) > start)
        ]
        return range(inside[0], inside[-1] + 1) if inside else range(0)

    def check_myopia(self, span: decoding.SpanResult, steps: range) -> Check[None]:
        """Flag a span, made token by token in these `steps`, if another text is likelier as a whole."""
        if not steps or any(self.made[index].kind == "scored" for index in steps):
            return
        bounds, so_far = [], 0.0
        for index in steps:
            bounds += [(so_far + value, text[span.start :]) for value, text in self._rivals[index]]
            so_far += self.steps[index].pick.log_prob
        # A text is no likelier than its first tokens, so most are ruled out without running the model.
        starts = [text for bound, text in sorted(bounds, reverse=True) if bound > so_far]
        is_greedy = all(self._is_greedy(self.made[index]) for index in steps)
        search = find_likelier(span, starts, self._settings, is_greedy=is_greedy)
        if detail := (yield from self._stopwatch.wait_for(search)):
            first_choice = next((index for index in steps if not self.steps[index].forced), steps[0])
            self.flag(first_choice, (Cause.MYOPIA, detail))

    def _is_greedy(self, made: decoding.Step) -> bool:
        return not (made.temperature or self._settings.sampling.changes_logits)


def position_of(made: decoding.Step, vocabulary: Vocabulary, grammar: Node) -> Position:
    """Where in the constraint a sampler made this step of an inspected run."""
    matchers = [Matcher(vocabulary, grammar)]
    for move in made.moves:
        if isinstance(move, Boundary):
            matchers[0].commit(move)
        elif isinstance(move, bytes):
            matchers[0].accept_bytes(move)
        else:
            matchers[0].accept(move)
    if made.overrun_grammar:
        node, text = made.overrun_grammar
        matchers.append(Matcher(vocabulary, node))
        matchers[1].accept_bytes(text)
    may_end = made.may_end if made.overrun_grammar else may_end_at(matchers[0], claimed=made.may_end)
    return Position(vocabulary, matchers, may_end=may_end, prefix=made.prefix, own=made.own)


def _checksum(rows: Iterable[Logits]) -> int:
    return zlib.crc32(b"".join(row.numpy().tobytes() for row in rows))
