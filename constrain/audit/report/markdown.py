"""The summary for a pull request."""

import re

from constrain.audit.records import Overview
from constrain.audit.report.table import listed_changes, sections
from constrain.audit.report.verdict import decision_lines, findings, headline, status
from constrain.verify.wording import printable


def markdown(overview: Overview) -> str:
    lines = [
        f"### {_plain(headline(overview))}",
        "",
        *(f"{_plain(line)}\n" for line in decision_lines(overview)),
        f"{_plain(overview.settings.model)} on {_plain(overview.suite)}. {status(overview)}",
        "Intervals are 95%; KL, margins and shifts are in nats.",
        "",
        *(f"- {_plain(finding)}" for finding in findings(overview)),
        "",
        _row("", [_plain(precision.name) for precision in overview.precisions]),
        _row("---", ["--:"] * len(overview.precisions)),
    ]
    for heading, rows in sections(overview).items():
        lines.append(_row(f"**{_plain(heading)}**", [""] * len(overview.precisions)))
        lines += [_row(_plain(label), cells) for label, cells in rows]
    if overview.baseline and (listed := listed_changes(overview.baseline)):
        lines += ["", "**Changes from the baseline**", "", *(f"- {_plain(item)}" for item in listed)]
    return "\n".join(lines) + "\n"


def _row(label: str, cells: list[str]) -> str:
    return f"| {' | '.join([label, *cells])} |"


def _plain(text: str) -> str:
    """Text that makes no markup or link. A forge links `@x` and `#1` even if escaped, so they are split."""
    escaped = re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", printable(text))
    return re.sub(r"[@#]|:(?=//)|www(?=\.)", r"\g<0>&#8203;", escaped)
