"""The steps of a run as a table. All text goes in as `Text`, so none of it is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from constrain.verify.records import Flag, ScoredStep, ScoredToken
from constrain.verify.wording import nats, percent, printable, quoted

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


def step_table(steps: Sequence[ScoredStep], flags: Sequence[Flag]) -> RenderableType:
    table = new_table(STEP_COLUMNS, justify_right=False)
    for row in step_rows(steps, flags):
        table.add_row(*map(Text, row))
    return table


def new_table(headers: Iterable[str], *, justify_right: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(
            Text(printable(header)), justify="right" if index and justify_right else "left", overflow="fold"
        )
    return table


def _token(token: ScoredToken) -> str:
    return f"{'end: ' if token.ends else ''}{quoted(token.text)} {percent(token.probability)}"
