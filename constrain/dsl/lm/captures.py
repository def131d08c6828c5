"""What an `lm` keeps under a name. Whatever would run the model is worked out when it is asked for."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from constrain._arguments import shown
from constrain._sequences import common_length
from constrain.decoding import (
    Context,
    OptionScores,
    Result,
    Search,
    Select,
    Settings,
    SpanResult,
    score_options,
)
from constrain.decoding.search.tree import Found, log_sum
from constrain.errors import UsageError
from constrain.grammar.nodes import Capture, Marked, Node

_TOKENS_PER_PASS = 64


class RunRecord(NamedTuple):
    """One run of a grammar, with all that is needed to repeat it."""

    context: Context
    node: Node
    settings: Settings
    result: Result
    given: bytes = b""
    """The beginning that a step callback fixed."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class History:
    """The runs that made an `lm`, latest first."""

    run: RunRecord
    earlier: "History | None"

    def __iter__(self) -> Iterator[RunRecord]:
        history: History | None = self
        while history is not None:
            yield history.run
            history = history.earlier


class Probabilities(dict[Any, float]):
    """The probability of each option, given that the model writes one of them."""

    outside: float
    """The probability that the model, left free, would write none of them."""


def probabilities_by_key(keys: Iterable[Any], scores: OptionScores) -> Probabilities:
    """Options that are spelled differently may be one key, as 1 and 1.0 are."""
    result = Probabilities()
    for key, probability in zip(keys, scores.probabilities, strict=True):
        result[key] = result.get(key, 0.0) + probability
    result.outside = float(scores.outside)
    return result


class Answers(dict[str, float]):
    """The texts that a search or its particles found, likeliest first. Their weights add up to 1."""

    def __init__(self, weights: Mapping[str, float], valid_mass: float, proved: bool) -> None:
        super().__init__(weights)
        self.valid_mass = valid_mass
        """The probability that the model, left free, writes a valid text. A search gives a lower bound."""

        self.proved = proved
        """Whether the capture is the likeliest of all valid texts."""


def _answers(found: Found, chosen: str) -> Answers:
    total = log_sum(list(found.log_probs.values()))
    weights: dict[str, float] = {}
    for data, log_prob in found.log_probs.items():
        text = data.decode(errors="replace")
        weights[text] = weights.get(text, 0.0) + math.exp(log_prob - total)
    return Answers(weights, math.exp(min(total, 0.0)), found.proves(chosen))


@dataclass(frozen=True, eq=False, slots=True)
class Stored:
    """A value that was set by hand or loaded from a file."""

    text: Any
    log_prob: float | None = None
    cut_short: bool = False
    parsed: tuple[Any, ...] | None = None
    """Holds the Python value where it differs from the text, or nothing if it could not be saved."""

    answers: Answers | None = None
    choice: "Choice | None" = None
    """Set for a loaded capture of a select."""

    @property
    def value(self) -> Any:
        if self.parsed == ():
            raise UsageError(
                "this value is a Python object, which a saved state does not hold: parse its text"
            )
        return self.text if self.parsed is None else self.parsed[0]


class Options(NamedTuple):
    texts: tuple[bytes, ...]
    keys: tuple[Any, ...]
    """What `probabilities` calls each option."""


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """All that the probabilities of a select depend on."""

    before: Context
    options: Options
    settings: Settings

    @cached_property
    def _scores(self) -> OptionScores:
        return score_options(self.before, self.options.texts, self.settings)

    def probabilities(self) -> Probabilities:
        return probabilities_by_key(self.options.keys, self._scores)


@dataclass(frozen=True, eq=False, repr=False)
class Generated:
    """A span of a run."""

    run: RunRecord
    span: SpanResult
    label: Capture

    @property
    def text(self) -> str:
        return self.span.text

    @property
    def cut_short(self) -> bool:
        return self.span.cut_short

    @property
    def value(self) -> Any:
        return self.text if self.label.convert is None else self.label.convert(self.text)

    @cached_property
    def log_prob(self) -> float:
        return self.span.log_prob()

    @property
    def answers(self) -> Answers | None:
        found = self._inner(Search).found
        return found and _answers(found, self.text)

    @property
    def options(self) -> tuple[bytes, ...] | None:
        """If this span is a select whose options are all plain text, those."""
        label = self._inner(Select).label
        return label.options if isinstance(label, Select) else None

    def probabilities(self) -> Probabilities:
        if self.options is None:
            raise UsageError(f"{self.label.name!r} is not a select over strings or numbers")
        keys = map(self.label.convert or str, map(bytes.decode, self.options))
        return probabilities_by_key(keys, self._inner(Select).option_scores())

    def _inner(self, kind: type) -> SpanResult:
        """The span with this kind of label that the capture directly wraps, or else the capture's own."""
        node = self.span.node
        while not isinstance(node.label, kind) and isinstance(node.body, Marked):
            node = node.body
        spans = self.run.result.spans if isinstance(node.label, kind) else ()
        return next((each for each in spans if (each.node, each.start) == (node, self.span.start)), self.span)


@dataclass(frozen=True, eq=False, repr=False)
class TextRange:
    """All the text between two contexts, whoever wrote it."""

    start: Context
    end: Context
    history: History | None

    @cached_property
    def text(self) -> str:
        return self.end.text[len(self.start) :]

    @property
    def value(self) -> str:
        return self.text

    @property
    def cut_short(self) -> bool:
        runs = self.history or ()
        return any(each.result.cut_short for each in runs if len(each.context) >= len(self.start))

    @cached_property
    def log_prob(self) -> float:
        """Of the tokens that hold any of the text. The very first token of a context has no probability."""
        ids = self.end.finished().ids
        first = max(common_length(self.start.finished().ids, ids), 1)
        if first >= len(ids):
            return 0.0
        stream = self.end.backend.stream()
        total = float(stream.feed(ids[:first]).log_probs(ids[first : first + 1])[0])
        for start in range(first, len(ids) - 1, _TOKENS_PER_PASS):
            end = min(start + _TOKENS_PER_PASS, len(ids) - 1)
            for logits, token in zip(stream.feed_each(ids[start:end]), ids[start + 1 : end + 1], strict=True):
                total += float(logits.log_probs([token])[0])
        return total


Captured = Stored | Generated | TextRange
Captures = Mapping[str, Captured | tuple[Captured, ...]]


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"the name of a capture must be a string that is not empty, not {shown(name)}")
    return name
