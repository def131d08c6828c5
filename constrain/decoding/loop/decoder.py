"""The decode loop. It is a generator that asks for logits and is sent them, so single runs, streams and
batches share it. Read `run`, and then `_decode_one`."""

from dataclasses import replace
from typing import cast

from constrain.backends.base import Logits, PickRequest, RemoteLogits
from constrain.backends.common import holds
from constrain.decoding.loop.drafts import Drafter
from constrain.decoding.loop.fetching import LogitsFetcher
from constrain.decoding.loop.masks import candidates, everything, holds_several
from constrain.decoding.loop.sampling import Pick, Sampler
from constrain.decoding.loop.whole_spans import WholeSpans
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.healing import HealingPoint, find_healing_points, heals_in_one_pass
from constrain.decoding.prompt.overflow import Window
from constrain.decoding.prompt.token_buffer import TokenState
from constrain.decoding.records import Kind, Mask, Step
from constrain.decoding.scheduler import Job
from constrain.decoding.settings import Settings
from constrain.decoding.spans.budget import check_budgets
from constrain.decoding.spans.cursor import Cursor, RewindableMatcher
from constrain.decoding.spans.labels import Gen, Limit, SamplingOverride, is_chosen_whole, steering_nodes
from constrain.decoding.spans.output import Output
from constrain.decoding.spans.writer import Writer
from constrain.errors import MatchError
from constrain.grammar.nodes import Node


class Decoder:
    """The loop, and its state for one grammar after one context. The output begins with `given`."""

    def __init__(
        self, context: Context, grammar: Node, settings: Settings, given: bytes, *, inspect: bool
    ) -> None:
        self.context, self.settings, self._inspect = context, settings, inspect
        backend, state = context.backend, context.state
        self._vocabulary = vocabulary = backend.vocabulary

        nodes = steering_nodes(grammar)
        temperatures = [node.label.temperature for node in nodes if isinstance(node.label, SamplingOverride)]
        self._sampling_varies = bool(temperatures) and any([settings.sampling.temperature, *temperatures])
        if len(temperatures) == len(nodes) and not self._sampling_varies:
            # Spans that only repeat a temperature of 0 steer nothing, and need not be followed.
            nodes = []
        self.cursor = Cursor(vocabulary, grammar, nodes)
        check_budgets(backend, nodes)
        self.window = Window(backend, settings)
        self.window.check(len(state.buffer))

        healing_points = find_healing_points(vocabulary, state) if settings.heal else []
        self._heals_in_one_pass = heals_in_one_pass(context, healing_points)
        self.output = Output(backend, state, healing_points)
        self.writer = Writer(backend, self.cursor, self.output)
        self.writer.begin_with(given)
        self._sampler = Sampler(vocabulary, settings.sampling, state.rng_position)
        self._drafter = Drafter(context, settings, self.cursor, self.output, self._heals_in_one_pass)
        self._fetcher = LogitsFetcher(self.output, self.window)
        self.whole_spans = WholeSpans(context, settings, self.writer, self._sampler)
        self._last_token_start = 0

    def run(self, *, batched: bool) -> Job[None]:
        if batched:
            self._fetcher.learn((yield from self.whole_spans.score_first_select()))
        while not self.writer.stuck:
            if span := self.whole_spans.next_due(self._last_token_start):
                if (offset := (yield from self.whole_spans.choose(span))) is not None:
                    yield from self._report_written("scored", offset)
            elif self.writer.done:
                break
            elif spent := self.writer.spent_budget():
                yield from self._report_written("closing", self.writer.close_at_limit(*spent))
            elif point := self.output.healing_point:
                yield from self._heal(point)
            else:
                yield from self._decode_one()
        # An audit wants the steps of a faulty run, to name the cause.
        if self.writer.stuck and not self._inspect:
            raise MatchError("the mask allowed a token that the grammar rejects; please report this as a bug")
        self.output.finish_healing()
        self._fetcher.forget()

    def _decode_one(self, mask: Mask | None = None) -> Job[None]:
        """One token: get the logits, fill the mask, pick, write."""
        ending = self.cursor.ending()
        forced = self._drafter.forced_token(may_end=ending is not None)
        # A GPU is running the pass from here on, and nothing waits for it before the mask is filled.
        logits, ahead = yield from self._fetcher.read(self._drafter.draft)
        if forced is None:
            mask = self._mask() if mask is None else mask
            temperature, top_p = self._sampling_here()
            pick, _ = yield from self._sample(logits, mask, temperature, top_p)
            kind: Kind = "chosen"
        else:
            mask, temperature = self._mask() if self._inspect else None, 0.0
            pick, kind = yield from self._top_if_valid(logits, forced)
        step = self._step(pick.token, kind, mask, logits)
        kind, data = self._write(pick, kind, ending, forced=forced is not None)
        yield replace(
            step,
            kind=kind,
            data=data,
            log_prob=pick.log_prob,
            trace=pick.trace,
            ahead=ahead,
            temperature=temperature,
        )

    def _mask(self) -> Mask:
        """The tokens that may be picked. At a healing point, the prompt's own is one."""
        point = self.output.healing_point
        mask = candidates(self.cursor, point, self.writer.overrun_grammar())
        if point:
            mask.view("uint32")[point.own[0] >> 5] |= 1 << (point.own[0] & 31)
        return mask

    def _sampling_here(self) -> tuple[float, float]:
        """The temperature and top-p of the next real choice, which lies after any forced bytes."""
        cursor = self.cursor
        temperature, top_p = self.settings.sampling.temperature, self.settings.sampling.top_p
        if self._sampling_varies:
            offset = cursor.offset
            if not cursor.ending():
                cursor.feed(cursor.matcher.forced_bytes()[: self._vocabulary.longest])
            for _, override in reversed(cursor.active(SamplingOverride)):
                temperature = temperature if override.temperature is None else override.temperature
                top_p = top_p if override.top_p is None else override.top_p
            cursor.rewind(offset)
        return temperature, top_p

    def _sample(
        self, logits: Logits, mask: Mask, temperature: float, top_p: float, also: int = 0
    ) -> Job[tuple[Pick, Logits]]:
        """The pick, and logits that have the log-probability of the token `also` on the host."""
        sampler, buffer = self._sampler, self.output.buffer
        if hasattr(logits, "bring_to_host"):
            # The logits are on a GPU. The scheduler makes one transfer for the picks of all its rows.
            draw = sampler.next_draw(len(buffer), temperature, top_p)
            on_device = draw or not sampler.needs_all_logits(temperature)
            request = PickRequest(cast(RemoteLogits, logits), mask if on_device else None, also, draw)
            [logits] = (yield request) or ()
        return sampler.pick(logits, mask, buffer, temperature, top_p), logits

    def _top_if_valid(self, logits: Logits, forced: int) -> Job[tuple[Pick, Kind]]:
        """The model's free top token if that is valid, and else the forced one."""
        pick, logits = yield from self._sample(logits, everything(self._vocabulary), 0.0, 1.0, also=forced)
        # The model mostly agrees with forced text, and then no mask is needed.
        if pick.token == forced or holds(self._mask(), pick.token):
            return pick, "chosen"
        return Pick(forced, float(logits.log_probs([forced])[0])), "forced"

    def _write(
        self, pick: Pick, kind: Kind, ending: RewindableMatcher | None, *, forced: bool
    ) -> tuple[Kind, bytes]:
        """Returns the kind of step that it turned out to be, and the bytes that it added."""
        output, point = self.output, self.output.healing_point
        if point and pick.token == point.own[0]:
            output.keep_own(point)
            return "kept", b""
        self._last_token_start = start = len(output.data)
        goes_on = self.writer.take(pick.token, pick.log_prob, ending, forced=forced)
        self._drafter.advance(pick.token if goes_on else None)
        return kind if goes_on else "end", bytes(output.data[start:])

    def _heal(self, point: HealingPoint) -> Job[None]:
        mask = None if self._heals_in_one_pass else self._mask()
        if mask is None or holds_several(mask):
            yield from self._decode_one(mask)
        else:
            # Only one token is legal, so skip the model. Still end the pass here, so that rounding
            # matches unconstrained generation.
            self.output.buffer = self.output.buffer.cut()
            yield self._step(point.own[0], "kept", mask, None)
            self.output.keep_own(point)

    def _step(self, token: int, kind: Kind, mask: Mask | None, logits: Logits | None) -> Step:
        """The record of a pick, as far as it has to be read before the token is written."""
        feed = self.window.fit(self.output.buffer.feed)
        step = Step(feed, token, kind, b"", may_end=self.cursor.takes_any_token())
        if point := self.output.healing_point:
            step = replace(step, prefix=point.prefix, own=point.own[0])
        if self._inspect:
            moves, overrun_grammar = self.cursor.moves, self.writer.overrun_grammar()
            step = replace(step, logits=logits, mask=mask, moves=moves, overrun_grammar=overrun_grammar)
        return step

    def _report_written(self, kind: Kind, offset: int) -> Job[None]:
        """The steps of the tokens after `offset`, which were written with no pick."""
        output, self._last_token_start = self.output, self.cursor.offset
        self._drafter.advance(None)
        for left in range(output.count(offset, len(output.data)), 0, -1):
            feed = self.window.fit(output.buffer.truncated(len(output.buffer) - left).feed)
            yield Step(feed, output.tokens[-left].id, kind, output.tokens[-left].data)

    def decided_tail(self) -> bytes | None:
        """The rest of the text, if only its split into tokens is left to the model."""
        cursor, matcher = self.cursor, self.cursor.matcher
        tail = matcher.forced_bytes()
        if not tail or self.writer.has_unmatched_bytes:
            return None
        matcher.accept_bytes(tail)
        decided = matcher.must_end
        matcher.rollback(1)
        if not decided:
            return None
        # A budget that the split could pass, a stop that is captured, or a search needs the model now.
        used = {span.node: self.output.count(span.start, cursor.offset) for span, _ in cursor.active(Limit)}
        for node in cursor.nodes:
            label = node.label
            if isinstance(label, Limit) and used.get(node, 0) + len(tail) > label.max_tokens > 0:
                return None
            if (isinstance(label, Gen) and label.stop_name) or is_chosen_whole(label):
                return None
        return tail

    @property
    def state(self) -> TokenState:
        """The context's state after the run."""
        output = self.output
        ended_freely = self.writer.ended_freely and output.ends_in_a_pick
        sealed = len(output.buffer) if ended_freely else self.context.state.sealed
        return TokenState(output.buffer, sealed, output.retokenize_count, self._sampler.rng_position)
