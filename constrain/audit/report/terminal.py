"""A report in the terminal. All text goes in as `Text`, so none of it is read as markup."""

from rich.console import Group, RenderableType
from rich.text import Text

from constrain._tables import new_table
from constrain.audit.records import Overview
from constrain.audit.report.table import listed_changes, sections
from constrain.audit.report.verdict import decision_lines, findings, headline, status, tone
from constrain.verify.wording import printable


def figures(overview: Overview) -> RenderableType:
    table = new_table(["", *(printable(each.name) for each in overview.precisions)], justify_right=True)
    for heading, rows in sections(overview).items():
        table.add_row(Text(printable(heading), "bold"))
        for label, cells in rows:
            table.add_row(*map(Text, [f"  {printable(label)}", *cells]))
    return table


def verdict(overview: Overview) -> RenderableType:
    lines = findings(overview)
    if overview.baseline:
        lines += [f"  {item}" for item in listed_changes(overview.baseline)]
    first = Text(printable(headline(overview)), f"bold {tone(overview)}")
    if decisions := decision_lines(overview):
        lines = [*decisions, "", *[status(overview)] * overview.is_sound, *lines]
    return Group(first, *(Text(printable(line)) for line in lines), Text())
