"""Reports and single runs as terminal tables. All text goes in as `Text`, so none of it is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from constrain.audit.records import Flag, Overview, Step, Token
from constrain.audit.render.table import listed_changes, sections
from constrain.audit.render.verdict import findings, headline
from constrain.audit.wording import nats, percent, printable, quoted

STEP_COLUMNS = ("Step", "Pick", "Top valid", "Free top", "Margin", "Valid mass", "Cause")


def summary(overview: Overview) -> RenderableType:
    table = _table(["", *(precision.name for precision in overview.precisions)], justify_right=True)
    for heading, rows in sections(overview).items():
        table.add_row(Text(printable(heading), "bold"))
        for label, cells in rows:
            table.add_row(*map(Text, [f"  {label}", *cells]))
    lines = findings(overview)
    if overview.baseline:
        lines += [f"  {item}" for item in listed_changes(overview.baseline)]
    verdict = Text(headline(overview), "bold green" if overview.passed else "bold red")
    return Group(table, Text(), verdict, *(Text(printable(line)) for line in lines))


def step_rows(steps: Sequence[Step], flags: Sequence[Flag]) -> list[list[str]]:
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


def step_table(steps: Sequence[Step], flags: Sequence[Flag]) -> RenderableType:
    table = _table(STEP_COLUMNS, justify_right=False)
    for row in step_rows(steps, flags):
        table.add_row(*map(Text, row))
    return table


def _table(headers: Iterable[str], *, justify_right: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(
            Text(printable(header)), justify="right" if index and justify_right else "left", overflow="fold"
        )
    return table


def _token(token: Token) -> str:
    return f"{'end: ' if token.ends else ''}{quoted(token.text)} {percent(token.probability)}"
