"""The decode loop, as a state machine that asks for logits and is given them.

One loop thus serves single runs, streams and batches. Each turn does one thing: choose a span's text
as a whole, close a span that has used up its budget, or pick a token.
"""

import math
from functools import cached_property
from typing import Any, cast

from constrain.backends.base import Logits, PickRequest, RemoteLogits
from constrain.backends.common import holds
from constrain.decoding.loop.masks import candidates, everything, holds_several
from constrain.decoding.loop.passes import Forecast, LogitsFetcher, copied, forecast
from constrain.decoding.loop.sampling import Pick, Sampler
from constrain.decoding.loop.scoring import SMALL_TREE, OptionScores, OptionTree
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.healing import find_healing_points, heals_in_one_pass
from constrain.decoding.prompt.overflow import Window, started
from constrain.decoding.prompt.token_buffer import State
from constrain.decoding.records import DecodeGenerator, Kind, Mask, Step
from constrain.decoding.search.best_first import BestFirst
from constrain.decoding.search.grammar_tree import GrammarTree
from constrain.decoding.search.particles import sample
from constrain.decoding.search.tree import Found, likeliest_first
from constrain.decoding.settings import Settings
from constrain.decoding.spans import budget
from constrain.decoding.spans.cursor import Cursor, OpenSpan
from constrain.decoding.spans.labels import (
    Gen,
    Limit,
    SamplingOverride,
    Search,
    Select,
    is_chosen_whole,
    steering_nodes,
)
from constrain.decoding.spans.output import Output
from constrain.decoding.spans.writer import Cut, Writer
from constrain.errors import ContextOverflowError, MatchError
from constrain.grammar.nodes import Marked, Node


class Decoder:
    """One run of a grammar after a context."""

    def __init__(self, context: Context, grammar: Node, settings: Settings, *, inspect: bool = False) -> None:
        self.context, self.settings, self._inspect = context, settings, inspect
        self._backend = backend = context.backend
        self._vocabulary = vocabulary = backend.vocabulary
        nodes = steering_nodes(grammar)
        temperatures = [node.label.temperature for node in nodes if isinstance(node.label, SamplingOverride)]
        self._sampling_varies = bool(temperatures) and any([settings.sampling.temperature, *temperatures])
        if len(temperatures) == len(nodes) and not self._sampling_varies:
            # Spans that only repeat a temperature of 0 steer nothing.
            nodes = []
        self.cursor = Cursor(vocabulary, grammar, nodes)
        budget.check_budgets(backend, self.cursor.nodes)
        self._start = state = context.state
        self.window = Window(backend, settings)
        self.window.check(len(state.buffer))
        healing_points = find_healing_points(vocabulary, state) if settings.heal else []
        self._heals_in_one_pass = heals_in_one_pass(context, healing_points)
        self.output = Output(backend, started(backend, state.buffer), healing_points)
        self.writer = Writer(backend, self.cursor, self.output)
        self._fetcher = LogitsFetcher(self.output, self.window)
        self._sampler = Sampler(vocabulary, settings.sampling, state.drawn)
        self._forecast = Forecast()
        self._token_start = 0
        self._searches = any(is_chosen_whole(node.label) for node in nodes)
        self.scores: dict[tuple[Marked, int], OptionScores] = {}
        """The selects whose options have been scored, by node and start."""

        self.found: dict[tuple[Marked, int], Found] = {}
        """The same for the spans that were searched or sampled."""

    def run(self, *, batched: bool = False) -> DecodeGenerator[None]:
        given = self.cursor.offset
        if batched:
            yield from self._score_ahead()
        while not self.writer.stuck:
            if due := self._due_for_search(given):
                yield from self._choose_whole(due)
            elif self.writer.done:
                break
            elif spent := self.writer.spent_budget():
                yield from self._written("closing", self.writer.close_at_limit(*spent))
            elif self.output.healing_point:
                yield from self._heal()
            else:
                yield from self._pick()
        # An audit wants the steps of a faulty run, to name the cause.
        if self.writer.stuck and not self._inspect:
            raise MatchError("the mask allowed a token that the grammar rejects; please report this as a bug")
        self.output.finish_healing()
        self._fetcher.forget()

    @property
    def state(self) -> State:
        """The context's state after the run."""
        output = self.output
        free = self.writer.ended_freely and output.ends_in_a_pick
        sealed = len(output.buffer) if free else self._start.sealed
        return State(output.buffer, sealed, output.retokenize_count, self._sampler.drawn)

    def state_at(self, offset: int) -> State:
        """The context's state at a byte of the output."""
        return (
            self._start._replace(buffer=self.output.rewritten(offset).buffer, retokenize_count=0)
            if offset
            else self._start
        )

    def decided_tail(self) -> bytes | None:
        """The rest of the text, if only its split into tokens is left to the model."""
        cursor, matcher = self.cursor, self.cursor.matcher
        tail = matcher.forced_bytes()
        if not tail or self.writer.overhanging:
            return None
        matcher.accept_bytes(tail)
        decided = matcher.must_end
        matcher.rollback(1)
        if not decided:
            return None
        used = {span.node: self.output.count(span.start, cursor.offset) for span, _ in cursor.active(Limit)}
        for node in cursor.nodes:
            label = node.label
            if isinstance(label, Limit) and used.get(node, 0) + len(tail) > label.max_tokens > 0:
                return None
            if (isinstance(label, Gen) and label.stop_name) or is_chosen_whole(label):
                return None
        return tail

    def _candidates(self) -> Mask:
        """The tokens that may be picked. At a healing point, the prompt's own is one."""
        point = self.output.healing_point
        mask = candidates(self.cursor, point, self.writer.overrun_grammar())
        if point:
            mask.view("uint32")[point.own[0] >> 5] |= 1 << (point.own[0] & 31)
        return mask

    def _heal(self) -> DecodeGenerator[None]:
        point = self.output.healing_point
        assert point is not None
        mask = None if self._heals_in_one_pass else self._candidates()
        if mask is None or holds_several(mask):
            yield from self._pick(mask)
        else:
            # Only one token is legal, so skip the model. Still end the pass here, so that rounding
            # matches unconstrained generation.
            self.output.buffer = self.output.buffer.cut()
            yield Step(token=point.own[0], kind="kept", data=b"", **self._circumstances(mask, None))
            self.output.keep_own(point)

    def _pick(self, mask: Mask | None = None) -> DecodeGenerator[None]:
        output, point, ending = self.output, self.output.healing_point, self.cursor.ending()
        if point or ending:
            self._forecast = Forecast()
        elif not self._forecast.forced:
            self._forecast = forecast(self._backend, self.cursor.matcher)
        forced = self._forecast.forced
        # A GPU is running the pass from here on, and nothing waits for it before the mask is filled.
        logits, ahead = yield from self._fetcher.read(self._draft)
        if mask is None and (self._inspect or not forced):
            mask = self._candidates()
        temperature, top_p = (0.0, 1.0) if forced else self._sampling_here()
        among = everything(self._vocabulary) if forced or mask is None else mask
        near = logits
        if hasattr(logits, "bring_to_host"):
            draw = self._sampler.next_draw(len(output.buffer), temperature, top_p)
            asked = among if draw or not self._sampler.needs_all_logits(temperature) else None
            [near] = (yield PickRequest(cast(RemoteLogits, logits), asked, (*forced, 0)[0], draw)) or ()
        pick = self._sampler.pick(near, among, output.buffer, temperature, top_p)
        kind: Kind = "chosen"
        # The model mostly agrees with forced text, and then no mask is needed.
        if forced and pick.token != forced[0] and not holds(self._candidates(), pick.token):
            kind, pick = "forced", Pick(forced[0], float(near.log_probs(forced[:1])[0]))
        fields, start = self._circumstances(mask, logits), len(output.data)
        if point and pick.token == point.own[0]:
            output.keep_own(point)
            kind = "kept"
        else:
            self._token_start = start
            goes_on = self.writer.take(pick.token, pick.log_prob, ending, forced=bool(forced))
            self._forecast = self._forecast.after(pick.token) if goes_on else Forecast()
            kind = kind if goes_on else "end"
        fields.update(log_prob=pick.log_prob, trace=pick.trace, ahead=ahead, temperature=temperature)
        yield Step(token=pick.token, kind=kind, data=bytes(output.data[start:]), **fields)

    def _circumstances(self, mask: Mask | None, logits: Logits | None) -> dict[str, Any]:
        """The fields of a step that are read before its token is written."""
        fields: dict[str, Any] = {
            "feed": self.window.fit(self.output.buffer.feed),
            "may_end": self.cursor.takes_any_token(),
        }
        if point := self.output.healing_point:
            fields.update(prefix=point.prefix, own=point.own[0])
        if self._inspect:
            fields.update(
                moves=self.cursor.moves,
                overrun_grammar=self.writer.overrun_grammar(),
                mask=mask,
                logits=logits,
            )
        return fields

    def _draft(self) -> tuple[int, ...]:
        """The ids that are expected next, and may go into the pass that is about to be made."""
        if point := self.output.healing_point:
            return point.own if self._heals_in_one_pass else ()
        # The prompt is a pass of its own, and a select makes the passes of a free run.
        in_select = any(label.options for _, label in self.cursor.active(Select))
        if not self.output.tokens or (in_select and not self._backend.exact):
            return ()
        if decided := self._forecast.forced + self._forecast.likely:
            return decided if self.settings.jump_forward else ()
        # After a draft that failed, a plain pass takes in the ids that wait.
        if self._copies and self.output.ends_in_a_pick and len(self.output.buffer.pending) == 1:
            return copied(self._backend, self.cursor.matcher, self._prompt, self.output.data)
        return ()

    @cached_property
    def _copies(self) -> bool:
        if self.settings.draft is None:
            return self._backend.exact and self.settings.jump_forward and self.settings.on_overflow == "error"
        return self.settings.draft

    @cached_property
    def _prompt(self) -> bytes:
        return self.context.text.encode()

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

    def _due_for_search(self, given: int) -> OpenSpan | None:
        """A span to choose as a whole that the last token has run into, or that must come next.

        It is left to the loop if `given` bytes reach into it, or if its search found nothing.
        """
        if not self._searches:
            return None
        for span in self.cursor.active_since(min(self._token_start, self.cursor.offset)):
            earlier = self.found.get((span.node, span.start))
            is_left = span.start < given or (earlier is not None and not earlier.log_probs)
            if is_chosen_whole(span.node.label) and not is_left and self.cursor.is_bound_to(span):
                return span
        return None

    def _choose_whole(self, span: OpenSpan) -> DecodeGenerator[None]:
        label, room = span.node.label, self._room_for(span)
        if isinstance(label, Search):
            ranking = yield from self._search(span, label, room)
        else:
            assert isinstance(label, Select)
            ranking = yield from self._rank_options(span, label.options or (), room)
        if not ranking:
            return
        offset, end = self.writer.fill(span, ranking), self.cursor.offset
        if (
            isinstance(label, Search)
            and self.output.count(span.start, end) >= room
            and not span.matcher.must_end
        ):
            self.writer.cuts.append(Cut(span.start, end, end))
        yield from self._written("scored", offset)

    def _room_for(self, span: OpenSpan) -> float:
        """How many tokens the budgets around a span leave it."""
        rooms = [
            outer.node.label.max_tokens - self.output.count(outer.start, span.start)
            for outer in span.inside.intersection(self.cursor.active_since(span.start))
            if isinstance(outer.node.label, Limit)
        ]
        return min(rooms, default=math.inf)

    def _rank_options(
        self, span: OpenSpan, options: tuple[bytes, ...], room: float
    ) -> DecodeGenerator[list[bytes]]:
        key = span.node, span.start
        if span.start or key not in self.scores:
            tree = OptionTree(self.context, self.state_at(span.start), options, self.settings)
            # Under a tight budget the best option may not fit. A token holds at least one byte.
            if len(tree.paths) > SMALL_TREE and room >= max(map(len, options)):
                return [(yield from tree.likeliest())]
            self.scores[key] = tree.scores((yield from tree.ask()))
        log_probs = self.scores[key].log_probs
        return [options[index] for index in sorted(range(len(options)), key=lambda index: -log_probs[index])]

    def _search(self, span: OpenSpan, label: Search, room: float) -> DecodeGenerator[list[bytes]]:
        """The answers that were found, with the one to write first."""
        state = self.state_at(span.start)
        tree, proved = GrammarTree(self.context, state, span.node.body, self.settings, room), False
        drawn: list[bytes] = []
        if label.particles is None:
            search = BestFirst(tree)
            try:
                proved = yield from search.run(label.max_nodes)
            except ContextOverflowError:
                # A rival that runs to the end of the context must not cost the answers that fit.
                if not search.found:
                    raise
            totals = search.found
        else:
            number = self._sampler.next_number(len(state.buffer))
            totals, drawn = yield from sample(tree, label.particles, number)
        log_probs = {text: value - tree.tail_log_prob for text, value in likeliest_first(totals).items()}
        self.found[span.node, span.start] = Found(log_probs, proved)
        return [*drawn, *log_probs]

    def _score_ahead(self) -> DecodeGenerator[None]:
        """In a batch, a few more tokens cost less than another pass: evaluate a first select's whole tree."""
        for span, label in self.cursor.active(Select):
            if label.options and 1 < len(label.options) <= SMALL_TREE:
                tree = OptionTree(self.context, self._start, label.options, self.settings)
                if len(tree.paths) <= SMALL_TREE:
                    rows = list((yield tree.request) or ())
                    self.scores[span.node, 0] = tree.scores(rows)
                    self._fetcher.learn(dict(zip(tree.paths, rows, strict=True)))
                return

    def _written(self, kind: Kind, offset: int) -> DecodeGenerator[None]:
        """The steps of the tokens after `offset`, which were written with no pick."""
        output, self._forecast, self._token_start = self.output, Forecast(), self.cursor.offset
        for left in range(output.count(offset, len(output.data)), 0, -1):
            feed = self.window.fit(output.buffer.truncated(len(output.buffer) - left).feed)
            yield Step(feed, output.tokens[-left].id, kind, output.tokens[-left].data)
