"""What a run made. Its text and spans are known at once, and its last tokens may take more passes."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import Protocol

from constrain.decoding.loop.decoder import Decoder
from constrain.decoding.loop.scoring import OptionScores, score_options
from constrain.decoding.prompt.context import Context, PendingRun
from constrain.decoding.prompt.encoding import Append, Piece
from constrain.decoding.records import Step, Token
from constrain.decoding.search.tree import Found
from constrain.decoding.spans.labels import Limit, Select
from constrain.decoding.spans.writer import BudgetCut
from constrain.errors import UsageError
from constrain.grammar.nodes import Marked
from constrain.matching import Span


class _Run(PendingRun, Protocol):
    decoder: Decoder
    steps: list[Step]

    def finish(self) -> Decoder: ...


class Result:
    """The output of a run.

    Once only one text is left, how the model splits it changes only the tokens, the steps and the
    log-probabilities. Those passes wait until a method needs them; no attribute runs the model.
    """

    def __init__(self, run: _Run, tail: bytes) -> None:
        """`tail` is the text that the run has yet to write."""
        self._run, decoder = run, run.decoder
        matcher = decoder.cursor.matcher.fork()
        if tail:
            matcher.accept_bytes(tail)
        data = matcher.text
        pieces = _pieces(decoder, data, len(data))
        self.text = "".join(piece.text for piece in pieces)
        self.context = decoder.context.with_output(pieces, run)
        self.spans = tuple(_span_result(run, data, span) for span in matcher.spans())
        """Every `Marked` span, inner ones first."""

        self.cut_short = any(span.cut_short for span in self.spans)
        """Whether a budget ended a span."""

    def steps(self) -> tuple[Step, ...]:
        """Every pick, those that were taken back included."""
        self._run.finish()
        return tuple(self._run.steps)

    def tokens(self) -> tuple[Token, ...]:
        """The tokens that spell `text`."""
        return tuple(self._run.finish().output.tokens)


@dataclass(frozen=True, eq=False, slots=True)
class SpanResult:
    """A `Marked` span of the output. `start` and `end` count bytes."""

    node: Marked
    start: int
    end: int
    text: str
    cut_short: bool
    stop_text: str
    """For a gen, the stop that ended it, if one did."""

    _decoder: Decoder = field(repr=False)
    _run: _Run = field(repr=False)

    @property
    def label(self) -> object:
        return self.node.label

    def before(self) -> Context:
        """The context at the start of the span."""
        if not self.start:
            return self._decoder.context
        decoder = self._run.finish()
        pieces = _pieces(decoder, bytes(decoder.output.data), self.start)
        return decoder.context.with_output(pieces, decoder.output.state_at(self.start))

    def option_scores(self) -> OptionScores:
        """The scores of a select's options, worked out once."""
        label, scores, key = self.label, self._decoder.whole_spans.scores, (self.node, self.start)
        if not isinstance(label, Select) or label.options is None:
            raise UsageError("only a select over plain texts has probabilities for its options")
        if key not in scores:
            scores[key] = score_options(self.before(), label.options, self._decoder.settings)
        return scores[key]

    @property
    def found(self) -> Found | None:
        """What the search or the particles of this span found, if it had any."""
        return self._decoder.whole_spans.found.get((self.node, self.start))

    def log_prob(self) -> float:
        """The sum of the raw log-probabilities of the tokens that overlap the span."""
        if self.start == self.end:
            return 0.0
        decoder = self._run.finish()
        ends, tokens = decoder.output.ends, decoder.output.tokens
        places = range(bisect_right(ends, self.start), bisect_left(ends, self.end) + 1)
        total = sum(tokens[place].log_prob or 0.0 for place in places)
        return total + _score_tokens(decoder, [place for place in places if tokens[place].log_prob is None])


def _score_tokens(decoder: Decoder, places: list[int]) -> float:
    """The log-probability of tokens that were written without asking the model."""
    if not places:
        return 0.0
    buffer, ids = decoder.output.buffer, [token.id for token in decoder.output.tokens]
    paths = [ids[places[0] : place] for place in places]
    feed = buffer.truncated(len(buffer) - len(ids) + places[0]).feed
    rows = decoder.context.backend.branches(decoder.window.fit(feed, spare=len(paths[-1])), paths)
    return sum(float(row.log_probs([ids[place]])[0]) for place, row in zip(places, rows, strict=True))


def _pieces(decoder: Decoder, data: bytes, end: int) -> Append:
    """The output up to `end`, in which only special tokens are special."""
    special_ids, output = decoder.context.backend.vocabulary.special_ids, decoder.output
    pieces, start = [], 0
    for token, token_end in zip(output.tokens, output.ends, strict=True):
        if token.id in special_ids and token_end <= end:
            before = data[start : token_end - len(token.data)]
            pieces += [Piece(_decoded(before)), Piece(_decoded(token.data), True)]
            start = token_end
    return (*pieces, Piece(_decoded(data[start:end])))


def _span_result(run: _Run, data: bytes, span: Span) -> SpanResult:
    decoder, (node, start, end) = run.decoder, span
    no_budget = isinstance(node.label, Limit) and not node.label.max_tokens
    cut_short = no_budget or any(_touches(cut, span) for cut in decoder.writer.cuts)
    stop_text = _decoded(decoder.writer.stop_texts.get((node, end), b""))
    return SpanResult(node, start, end, _decoded(data[start:end]), cut_short, stop_text, decoder, run)


def _touches(cut: BudgetCut, span: Span) -> bool:
    """Whether the span holds all that was cut short, or lies in it and was not over before the cut."""
    holds = span.start <= cut.start and cut.end <= span.end
    return holds or (cut.start <= span.start and cut.at <= span.end <= cut.end)


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace")
