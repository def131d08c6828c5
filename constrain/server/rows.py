"""One answer as a job for the scheduler. What it reports is final: no stop or budget takes it back."""

import codecs
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from time import thread_time
from typing import Any, NamedTuple

import numpy as np

from constrain.backends.base import Feed, Logits
from constrain.decoding import Context, Result, Run, Select, Settings, Step
from constrain.decoding.loop.sampling import leading
from constrain.decoding.loop.scoring import OptionTree
from constrain.decoding.records import Question, Request, Token
from constrain.decoding.scheduler import Job
from constrain.errors import LimitError
from constrain.server.compiling import ANSWER, Turn
from constrain.verify.explanation import explain

_SECONDS_A_TOKEN = 1.0
"""Of the engine's own processor time, for which all the other rows wait."""

_SCORED_AT_A_TIME = 64
_LEAST_LOG_PROB = -9999.0
"""What OpenAI writes for a probability of zero, since JSON has no infinity."""


class TokenLogProbs(NamedTuple):
    data: bytes
    offset: int
    """The characters before it."""

    log_prob: float
    top: list[tuple[bytes, float]]


@dataclass
class Delta:
    """What an answer has gained. Its last delta has a `finish_reason` and all the fields after that."""

    index: int
    content: str = ""
    reasoning: str = ""
    logprobs: list[TokenLogProbs] | None = None
    finish_reason: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    tokens: int = 0
    extras: dict[str, Any] = field(default_factory=dict)
    """The fields of a choice that OpenAI's lack."""


class Wanted(NamedTuple):
    """What a request wants to be told of each of its answers."""

    top_logprobs: int | None
    probabilities: bool
    is_choice: bool
    content_is_parsed: bool
    """Whether the turn's parser reads the content rightly. If not, it is cut from the finished text."""


class Row:
    def __init__(self, index: int, context: Context, turn: Turn, settings: Settings, wanted: Wanted) -> None:
        self._index, self._context, self._settings, self._wanted = index, context, settings, wanted
        self._grammar, self._parser = turn.grammar, turn.parser and turn.parser.for_another_reply()
        # A batched run scores a small choice first, and then picks from the logits of that one pass.
        self._run = Run(context, turn.grammar, settings, batched=wanted.probabilities)
        self._decoder = self._run.decoder
        self._output = self._decoder.output
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._reported = self._characters = 0
        self._calls: list[dict[str, Any]] = []

    def job(self, stream: Callable[[Delta], None] | None) -> Job[Delta]:
        """Gives `stream` a delta before each pass, and returns the last one."""
        steps, logits = self._run.job(), None
        while event := self._advance(steps, logits):
            if stream and isinstance(event, Request):
                settled = bisect_right(self._output.ends, self._decoder.writer.settled)
                if settled > self._reported:
                    stream((yield from self._delta(settled, is_last=False)))
            logits = yield event
        delta, result = (yield from self._delta(len(self._output.tokens), is_last=True)), self._run.result
        answer = next((span.text for span in result.spans if span.label == ANSWER), None)
        if answer is None:
            delta.tool_calls = self._calls
        elif not self._wanted.content_is_parsed:
            delta.content = answer
        delta.finish_reason = "length" if result.cut_short else "tool_calls" if delta.tool_calls else "stop"
        delta.tokens = len(self._output.tokens)
        if self._wanted.probabilities:
            delta.extras = yield from self._probabilities(result)
        return delta

    def _advance(self, steps: Job[None], logits: Iterable[Logits] | None) -> Question | None:
        """The run's next question. A step is not passed on, since the scheduler would skip a pass for it."""
        try:
            while True:
                started = thread_time()
                event, logits = steps.send(logits), None
                # A choice may run the model in here, and its size is limited instead.
                if thread_time() - started > _SECONDS_A_TOKEN and not self._wanted.is_choice:
                    raise LimitError(f"the constraint takes more than {_SECONDS_A_TOKEN:g} s for one token")
                if not isinstance(event, Step):
                    return event
        except StopIteration:
            return None

    def _delta(self, count: int, *, is_last: bool) -> Job[Delta]:
        """What the first `count` tokens hold that has not been reported."""
        first, self._reported = self._reported, count
        text = self._utf8.decode(b"".join(token.data for token in self._output.tokens[first:count]), is_last)
        delta = Delta(self._index, "" if self._parser else text)
        if self._parser:
            for new in (self._parser.feed(text), *([self._parser.finish()] if is_last else [])):
                delta.content += new["content"] if self._wanted.content_is_parsed else ""
                delta.reasoning += new["reasoning"]
                self._calls += new["tool_calls"]
        if self._wanted.top_logprobs is not None:
            delta.logprobs = yield from self._logprobs(first, count)
        return delta

    def _logprobs(self, first: int, last: int) -> Job[list[TokenLogProbs]]:
        """Tokens are scored once they are final, which also covers those that the model had no say in."""
        ids, tokens, scored = self._output.buffer.feed.ids, self._output.tokens, []
        cuts = {*range(first, last, _SCORED_AT_A_TIME), last}
        if len(ids) == len(tokens) and first == 0 < last:
            # Healing has replaced the whole prompt, so the first token follows a start token of its own.
            cuts.add(1)
        for start, end in pairwise(sorted(cuts)):
            some = tokens[start:end]
            before_last = ids[: len(ids) - len(tokens) + end - 1]
            rows = yield Request(self._decoder.window.fit(Feed(before_last)), len(some))
            scored += [self._scored(*pair) for pair in zip(some, rows or (), strict=True)]
        return scored

    def _scored(self, token: Token, logits: Logits) -> TokenLogProbs:
        spellings, count = self._context.backend.vocabulary.tokens, self._wanted.top_logprobs
        top = leading(logits.numpy()[: len(spellings)].astype(np.float64), count).tolist() if count else []
        own, *others = np.maximum(logits.log_probs([token.id, *top]), _LEAST_LOG_PROB).tolist()
        offset = self._characters
        self._characters += sum(byte & 0xC0 != 0x80 for byte in token.data)
        return TokenLogProbs(
            token.data, offset, own, [*zip(map(spellings.__getitem__, top), others, strict=True)]
        )

    def _probabilities(self, result: Result) -> Job[dict[str, Any]]:
        """Nothing, if the model has called a tool instead of choosing."""
        for span in result.spans:
            if isinstance(span.label, Select) and (options := span.label.options):
                # `span.option_scores` would run the model outside the batch.
                if (scores := self._decoder.whole_spans.scores.get((span.node, span.start))) is None:
                    before = span.before()
                    tree = OptionTree(before, before.state, options, self._settings)
                    scores = tree.scores((yield from tree.ask()))
                texts = [option.decode() for option in options]
                others = dict(zip(texts, scores.log_probs, strict=True))
                margin = others.pop(span.text) - max(others.values(), default=-math.inf)
                return {
                    "probabilities": dict(zip(texts, scores.probabilities, strict=True)),
                    "outside": scores.outside,
                    "margin": margin if math.isfinite(margin) else None,
                }
        return {}

    def explanation(self) -> dict[str, Any]:
        """The audit of the finished run. It calls the model itself, so it is not for the engine's thread."""
        found = explain(
            self._context, self._grammar, self._settings, name="The answer", text=self._run.result.text
        )
        return {
            "sentence": found.sentence,
            "causes": found.causes,
            "valid_mass": found.valid_mass,
            "flags": [flag.model_dump(mode="json") for flag in found.flags],
            "steps": [step.model_dump(mode="json") for step in found.steps],
        }
