"""Spans whose text is chosen as a whole and not token by token: by likelihood, or from particles."""

import math

from constrain.backends.base import Logits
from constrain.decoding.loop.sampling import Sampler
from constrain.decoding.loop.scoring import SMALL_TREE, OptionScores, OptionTree
from constrain.decoding.prompt.context import Context
from constrain.decoding.records import Path
from constrain.decoding.scheduler import Job
from constrain.decoding.search.best_first import BestFirst
from constrain.decoding.search.grammar_tree import GrammarTree
from constrain.decoding.search.particles import sample
from constrain.decoding.search.tree import Found, likeliest_first
from constrain.decoding.settings import Settings
from constrain.decoding.spans.cursor import OpenSpan
from constrain.decoding.spans.labels import Limit, Search, Select, is_chosen_whole
from constrain.decoding.spans.writer import BudgetCut, Writer
from constrain.errors import ContextOverflowError
from constrain.grammar.nodes import Marked


class WholeSpans:
    def __init__(self, context: Context, settings: Settings, writer: Writer, sampler: Sampler) -> None:
        self._context, self._settings, self._sampler = context, settings, sampler
        self._writer, self._cursor, self._output = writer, writer.cursor, writer.output
        self._given = self._cursor.offset
        self._has_any = any(is_chosen_whole(node.label) for node in self._cursor.nodes)
        self.scores: dict[tuple[Marked, int], OptionScores] = {}
        """The selects whose options have been scored, by node and start."""

        self.found: dict[tuple[Marked, int], Found] = {}
        """The same for the spans that were searched or sampled."""

    def score_first_select(self) -> Job[dict[Path, Logits]]:
        """The logits at each node of a small select that opens the grammar, from one pass.

        In a batch, a few more tokens cost less than another pass.
        """
        for span, label in self._cursor.active(Select):
            if label.options and 1 < len(label.options) <= SMALL_TREE:
                tree = OptionTree(self._context, self._context.state, label.options, self._settings)
                if len(tree.paths) > SMALL_TREE:
                    break
                rows = list((yield tree.request) or ())
                self.scores[span.node, 0] = tree.scores(rows)
                return dict(zip(tree.paths, rows, strict=True))
        return {}

    def next_due(self, last_token_start: int) -> OpenSpan | None:
        """A span that is chosen as a whole, if the last token has run into it or it must come next.

        One that the run's given text reaches into, or whose search found nothing, is decoded token by token.
        """
        if not self._has_any:
            return None
        for span in self._cursor.active_since(min(last_token_start, self._cursor.offset)):
            earlier = self.found.get((span.node, span.start))
            by_token = span.start < self._given or (earlier is not None and not earlier.log_probs)
            if is_chosen_whole(span.node.label) and not by_token and self._cursor.is_bound_to(span):
                return span
        return None

    def choose(self, span: OpenSpan) -> Job[int | None]:
        """Write the span's text. Returns the offset at which the writing began, or None if none was found."""
        label, room = span.node.label, self._room_for(span)
        if isinstance(label, Select):
            return self._writer.fill(span, (yield from self._rank_options(span, label.options or (), room)))
        assert isinstance(label, Search)
        if not (ranking := (yield from self._search(span, label, room))):
            return None
        offset, end = self._writer.fill(span, ranking), self._cursor.offset
        if self._output.count(span.start, end) >= room and not span.matcher.must_end:
            self._writer.cuts.append(BudgetCut(span.start, end, end))
        return offset

    def _room_for(self, span: OpenSpan) -> float:
        """How many tokens the budgets around a span leave it."""
        rooms = [
            outer.node.label.max_tokens - self._output.count(outer.start, span.start)
            for outer in span.inside.intersection(self._cursor.active_since(span.start))
            if isinstance(outer.node.label, Limit)
        ]
        return min(rooms, default=math.inf)

    def _rank_options(self, span: OpenSpan, options: tuple[bytes, ...], room: float) -> Job[list[bytes]]:
        key = span.node, span.start
        if span.start or key not in self.scores:
            tree = OptionTree(self._context, self._output.state_at(span.start), options, self._settings)
            # Under a tight budget the best option may not fit. A token holds at least one byte.
            if len(tree.paths) > SMALL_TREE and room >= max(map(len, options)):
                return [(yield from tree.likeliest())]
            self.scores[key] = tree.scores((yield from tree.ask()))
        log_probs = self.scores[key].log_probs
        return [options[index] for index in sorted(range(len(options)), key=lambda index: -log_probs[index])]

    def _search(self, span: OpenSpan, label: Search, room: float) -> Job[list[bytes]]:
        """The answers that were found, with the one to write first."""
        state = self._output.state_at(span.start)
        tree, proved = GrammarTree(self._context, state, span.node.body, self._settings, room), False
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
