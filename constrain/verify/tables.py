"""The steps of a run as a table."""

from collections.abc import Sequence

from rich.table import Table

from constrain._tables import new_table
from constrain.verify.records import Flag, ScoredStep, ScoredToken
from constrain.verify.wording import nats, percent, quoted

STEP_COLUMNS = ("Step", "Pick", "Top valid", "Free top", "Margin", "Valid mass", "Cause")


def step_rows(steps: Sequence[ScoredStep], flags: Sequence[Flag]) -> list[list[str]]:
    """One row of `STEP_COLUMNS` for each step."""
    return [
        [
            str(index),
            _token(step.pick) + (" forced" if step.forced else ""),
            _token(step.top_valid),
            _token(step.free_top),
            "" if step.margin is None else nats(step.margin),
            percent(step.valid_mass),
            ", ".join(dict.fromkeys(flag.cause for flag in flags if flag.step == index)),
        ]
        for index, step in enumerate(steps)
    ]


def step_table(steps: Sequence[ScoredStep], flags: Sequence[Flag]) -> Table:
    return new_table(STEP_COLUMNS, step_rows(steps, flags))


def _token(token: ScoredToken) -> str:
    return f"{'end: ' if token.ends else ''}{quoted(token.text)} {percent(token.probability)}"
