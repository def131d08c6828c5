"""Tables for a terminal or a string. All text goes in as `Text`, so none of it is read as markup."""

import io
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNWRAPPED = 10_000


def new_table(
    headers: Iterable[str], rows: Iterable[Iterable[str]] = (), *, justify_right: bool = False
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(
            Text(header), justify="right" if index and justify_right else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def as_plain_text(table: Table) -> str:
    file = io.StringIO()
    Console(file=file, width=_UNWRAPPED, force_jupyter=False, color_system=None).print(table)
    return "\n".join(map(str.rstrip, file.getvalue().splitlines())).strip("\n")


def as_markdown(table: Table) -> str:
    table.box, table.show_edge, table.pad_edge = box.MARKDOWN, True, True
    return as_plain_text(table)
