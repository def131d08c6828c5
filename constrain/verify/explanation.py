"""`lm.explain(name)`: the audit of one capture."""

import html
from dataclasses import dataclass

from constrain import decoding
from constrain._tables import as_plain_text
from constrain.grammar.nodes import Capture, Node
from constrain.verify import tables
from constrain.verify.batching import Stopwatch, run_check
from constrain.verify.inspection import Inspection
from constrain.verify.records import Cause, Flag, ScoredStep, causes_of
from constrain.verify.wording import counted, nats, quoted

_PROBES = 2
_OTHER_TEXT = (Cause.BOUNDARY, "fault")


@dataclass(frozen=True, repr=False)
class Explanation:
    """Why a capture came out as it did. It prints as a sentence and a table."""

    sentence: str
    causes: list[Cause]
    """Gravest first."""

    flags: list[Flag]
    steps: list[ScoredStep]

    @property
    def valid_mass(self) -> float:
        """The least share of the probability that valid tokens held at any step."""
        return min((step.valid_mass for step in self.steps), default=1.0)

    def __repr__(self) -> str:
        return f"{self.sentence}\n\n{as_plain_text(tables.step_table(self.steps, self.flags))}"

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            style = "white-space: pre; text-align: left"
            return (
                "<tr>"
                + "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells)
                + "</tr>"
            )

        body = "".join(row("td", cells) for cells in tables.step_rows(self.steps, self.flags))
        head = row("th", list(tables.STEP_COLUMNS))
        return f"<p>{html.escape(self.sentence)}</p><table>{head}{body}</table>"


def explain(
    context: decoding.Context, grammar: Node, settings: decoding.Settings, *, name: str, text: str
) -> Explanation:
    """Repeat the run of `grammar`, and audit the steps that made `text`, the capture called `name`."""
    inspection = Inspection(context, grammar, settings, Stopwatch(), probes=_PROBES)
    run_check(inspection.follow(context.text, lambda scored: None), context.backend)
    result = inspection.run.result
    named = [span for span in result.spans if isinstance(span.label, Capture) and span.label.name == name]
    span = next((each for each in named if each.text == text), None)
    start, end = (span.start, span.end) if span else (0, len(result.text.encode()))
    steps = inspection.steps_of(start, end)
    if span:
        run_check(inspection.check_myopia(span, steps), context.backend)
    if named and span is None:
        detail = f"The same program now gives {quoted(named[-1].text)}: suspect a stale cache."
        inspection.flag(steps.start, (Cause.NUMERICS, detail))
    flags = [
        flag.model_copy(update={"step": max(0, flag.step - steps.start)})
        for flag in inspection.flags
        # Ids that spell another text spoil every later step.
        if flag.step in steps or (flag.step < steps.stop and (flag.cause, flag.kind) == _OTHER_TEXT)
    ]
    scored = inspection.steps[steps.start : steps.stop]
    made = inspection.made[steps.start : steps.stop]
    searches = [each for each in result.spans if each.found and start <= each.start and each.end <= end]
    return Explanation(
        f"{name} is {quoted(text)}. {_reason(scored, flags, made, searches, settings)}",
        causes_of(flags),
        flags,
        scored,
    )


def _how_found(span: decoding.SpanResult) -> str:
    assert isinstance(span.label, decoding.Search)
    if span.label.particles:
        return f"It was drawn from {counted(span.label.particles, 'weighted particle')}."
    if span.found and span.found.proves(span.text):
        return "It is the likeliest valid text as a whole."
    return "It is the likeliest text that the search found, which is not proved best."


def _reason(
    steps: list[ScoredStep],
    flags: list[Flag],
    made: list[decoding.Step],
    searches: list[decoding.SpanResult],
    settings: decoding.Settings,
) -> str:
    if any(step.kind == "scored" for step in made):
        how = _how_found(searches[0]) if searches else "It is the likeliest option as a whole."
    elif any(step.kind == "closing" for step in made):
        how = "max_tokens cut it short."
    elif any(step.temperature for step in made) or settings.sampling.changes_logits:
        how = "It was sampled or penalised, so its picks need not be the top valid tokens."
    elif any(flag.kind != "note" for flag in flags):
        how = ""
    elif margins := [step.margin for step in steps if step.margin is not None and not step.forced]:
        how = f"Every pick was the top valid token, by {nats(min(margins))} nats or more."
    else:
        how = "The constraint left no choice."
    # Of the steps flagged with one cause, the one with the least valid mass says the most.
    worst = [
        min(
            (flag for flag in flags if flag.cause is cause),
            key=lambda flag: steps[flag.step].valid_mass,
        )
        for cause in causes_of(flags)
    ]
    return " ".join([how, *(f"{flag.cause.capitalize()}: {flag.detail}" for flag in worst)]).strip()
