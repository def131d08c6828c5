"""The decode loop, as a state machine that asks for logits and is given them.

One loop thus serves single runs, streams and batches. Each turn does one thing: score a select by
likelihood, close a span that has used up its budget, or pick a token.
"""

from dataclasses import replace
from typing import Any, TypeGuard

from constrain.decoding import budget
from constrain.decoding.context import Context
from constrain.decoding.cursor import Cursor, OpenSpan
from constrain.decoding.healing import find_openings, heals_in_one_pass
from constrain.decoding.labels import Gen, Heat, Limit, Select
from constrain.decoding.masks import candidates, everything, holds
from constrain.decoding.output import Output
from constrain.decoding.overflow import Window, started
from constrain.decoding.passes import Forecast, Reader, forecast
from constrain.decoding.records import Kind, Machine, Mask, Step
from constrain.decoding.sampling import Pick, Sampler
from constrain.decoding.scoring import OptionScores, OptionTree
from constrain.decoding.settings import Settings
from constrain.decoding.tape import State
from constrain.decoding.writer import Writer
from constrain.errors import MatchError
from constrain.grammar.nodes import Marked, Node

_SMALL_TREE = 32
"""The nodes up to which a batch evaluates all options of a select at once."""


class Decoder:
    """One run of a grammar after a context."""

    def __init__(self, context: Context, grammar: Node, settings: Settings, *, inspect: bool = False) -> None:
        self.context, self.settings, self._inspect = context, settings, inspect
        self._backend = backend = context.backend
        self._vocabulary = vocabulary = backend.vocabulary
        self.cursor = Cursor(vocabulary, grammar)
        budget.check_budgets(backend, self.cursor.nodes)
        self._start = state = context.state
        self.window = Window(backend, settings)
        self.window.check(len(state.tape))
        openings = find_openings(vocabulary, state) if settings.heal else []
        self._heals_in_one_pass = heals_in_one_pass(context, openings)
        self.output = Output(backend, started(backend, state.tape), openings)
        self.writer = Writer(backend, self.cursor, self.output)
        self._reader = Reader(self.output, self.window)
        self._sampler = Sampler(vocabulary, settings.sampling, state.drawn)
        self._forecast = Forecast()
        self._token_start = 0
        self.scores: dict[tuple[Marked, int], OptionScores] = {}
        """The selects whose options have been scored, by node and start."""

    def run(self, *, batched: bool = False) -> Machine[None]:
        if batched:
            yield from self._score_ahead()
        while not self.writer.stuck:
            if due := self._due_for_scoring():
                yield from self._choose_by_score(*due)
            elif self.writer.done:
                break
            elif spent := self.writer.spent_budget():
                yield from self._written("closing", self.writer.close_at_limit(*spent))
            elif self.output.opening:
                yield from self._heal()
            else:
                yield from self._pick(self._candidates())
        # An audit wants the steps of a faulty run, to name the cause.
        if self.writer.stuck and not self._inspect:
            raise MatchError("the mask allowed a token that the grammar rejects; please report this as a bug")
        self.output.finish_healing()
        self._reader.forget()

    @property
    def state(self) -> State:
        """The context's state after the run."""
        output = self.output
        free = self.writer.ended_freely and output.ends_in_a_pick
        sealed = len(output.tape) if free else self._start.sealed
        return State(output.tape, sealed, output.loose, self._sampler.drawn)

    def state_at(self, offset: int) -> State:
        """The context's state at a byte of the output."""
        return (
            self._start._replace(tape=self.output.rewritten(offset).tape, loose=0) if offset else self._start
        )

    def decided_tail(self) -> bytes | None:
        """The rest of the text, if only its split into tokens is left to the model."""
        cursor, matcher = self.cursor, self.cursor.matcher
        tail = matcher.forced_bytes()
        if not tail or self.writer.overhanging:
            return None
        used = {span.node: self.output.count(span.start, cursor.offset) for span, _ in cursor.active(Limit)}
        for node in cursor.nodes:
            label = node.label
            if isinstance(label, Limit) and used.get(node, 0) + len(tail) > label.max_tokens > 0:
                return None
            if (isinstance(label, Gen) and label.stop_name) or _by_likelihood(label):
                return None
        matcher.accept_bytes(tail)
        decided = matcher.must_end
        matcher.rollback(1)
        return tail if decided else None

    def _candidates(self) -> Mask:
        return candidates(self.cursor, self.output.opening, self.writer.runway())

    def _heal(self) -> Machine[None]:
        mask, opening = self._candidates(), self.output.opening
        assert opening is not None
        has_rivals = mask.any()
        mask.view("uint32")[opening.own[0] >> 5] |= 1 << (opening.own[0] & 31)
        if has_rivals or self._heals_in_one_pass:
            yield from self._pick(mask)
        else:
            # There is nothing to ask, but the cut is made all the same: a free run makes it too.
            self.output.tape = self.output.tape.cut()
            yield self._step(Pick(opening.own[0], None), "kept", mask=mask)
            self.output.keep_own(opening)

    def _pick(self, mask: Mask) -> Machine[None]:
        output, opening, ending = self.output, self.output.opening, self.cursor.ending()
        if opening or ending:
            self._forecast = Forecast()
        elif not self._forecast.forced:
            self._forecast = forecast(self._backend, self.cursor.matcher)
        forced = self._forecast.forced
        logits, ahead = yield from self._reader.read(self._draft)
        temperature, top_p = (0.0, 1.0) if forced else self._heat()
        among = everything(self._vocabulary) if forced else mask
        pick = self._sampler.pick(logits, among, output.tape, temperature, top_p)
        kind: Kind = "chosen"
        if not holds(mask, pick.token):
            kind, pick = "forced", Pick(forced[0], float(logits.log_probs(forced[:1])[0]))
        step = self._step(pick, kind, ahead=ahead, temperature=temperature, mask=mask, logits=logits)
        if opening and pick.token == opening.own[0]:
            output.keep_own(opening)
            yield replace(step, kind="kept")
            return
        start = self._token_start = len(output.data)
        goes_on = self.writer.take(pick.token, pick.log_prob, ending, forced=bool(forced))
        self._forecast = self._forecast.after(pick.token) if goes_on else Forecast()
        yield replace(step, kind=kind if goes_on else "end", data=bytes(output.data[start:]))

    def _step(self, pick: Pick, kind: Kind, **fields: Any) -> Step:
        """The record of a pick that is about to be written."""
        if opening := self.output.opening:
            fields |= {"prefix": opening.prefix, "own": opening.own[0]}
        if self._inspect:
            fields |= {"moves": self.cursor.moves, "runway": self.writer.runway()}
        else:
            fields |= {"logits": None, "mask": None}
        feed = self.window.fit(self.output.tape.feed)
        may_end = self.cursor.takes_any_token()
        return Step(feed, pick.token, kind, b"", pick.log_prob, may_end=may_end, trace=pick.trace, **fields)

    def _draft(self) -> tuple[int, ...]:
        """The ids that are expected next, and may go into the pass that is about to be made."""
        if opening := self.output.opening:
            return opening.own if self._heals_in_one_pass else ()
        # The prompt is a pass of its own, and a select makes the passes of a free run.
        in_select = not self._backend.exact and any(label.options for _, label in self.cursor.active(Select))
        if self.settings.jump_forward and self.output.tokens and not in_select:
            return self._forecast.forced + self._forecast.likely
        return ()

    def _heat(self) -> tuple[float, float]:
        """The temperature and top-p of the next real choice, which lies after any forced bytes."""
        cursor = self.cursor
        temperature, top_p = self.settings.sampling.temperature, self.settings.sampling.top_p
        if any(isinstance(node.label, Heat) for node in cursor.nodes):
            offset = cursor.offset
            if not cursor.ending():
                cursor.feed(cursor.matcher.forced_bytes()[: self._vocabulary.longest])
            for _, heat in reversed(cursor.active(Heat)):
                temperature = temperature if heat.temperature is None else heat.temperature
                top_p = top_p if heat.top_p is None else heat.top_p
            cursor.rewind(offset)
        return temperature, top_p

    def _due_for_scoring(self) -> tuple[OpenSpan, tuple[bytes, ...]] | None:
        """A select by likelihood that the last token has run into, or that must come next."""
        for span in self.cursor.active_since(min(self._token_start, self.cursor.offset)):
            label = span.node.label
            if _by_likelihood(label) and label.options and self.cursor.is_bound_to(span):
                return span, label.options
        return None

    def _choose_by_score(self, span: OpenSpan, options: tuple[bytes, ...]) -> Machine[None]:
        key = span.node, span.start
        if span.start or key not in self.scores:
            tree = OptionTree(self.context, self.state_at(span.start), options, self.settings)
            self.scores[key] = tree.scores((yield from tree.ask()))
        log_probs = self.scores[key].log_probs
        ranking = sorted(range(len(options)), key=lambda index: -log_probs[index])
        yield from self._written("scored", self.writer.fill(span, (options[index] for index in ranking)))

    def _score_ahead(self) -> Machine[None]:
        """In a batch, a few more tokens cost less than another pass: evaluate a first select's whole tree."""
        for span, label in self.cursor.active(Select):
            if label.options and 1 < len(label.options) <= _SMALL_TREE:
                tree = OptionTree(self.context, self._start, label.options, self.settings)
                if len(tree.paths) <= _SMALL_TREE:
                    rows = list((yield tree.request) or ())
                    self.scores[span.node, 0] = tree.scores(rows)
                    self._reader.learn(dict(zip(tree.paths, rows, strict=True)))
                return

    def _written(self, kind: Kind, offset: int) -> Machine[None]:
        """The steps of the tokens after `offset`, which were written with no pick."""
        output, self._forecast, self._token_start = self.output, Forecast(), self.cursor.offset
        for left in range(output.count(offset, len(output.data)), 0, -1):
            feed = self.window.fit(output.tape.truncated(len(output.tape) - left).feed)
            yield Step(feed, output.tokens[-left].id, kind, output.tokens[-left].data)


def _by_likelihood(label: object) -> TypeGuard[Select]:
    return isinstance(label, Select) and label.method == "likelihood"
