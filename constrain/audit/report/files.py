"""Writes the pages that go with `report.json`."""

from collections.abc import Iterable
from pathlib import Path

from constrain.audit.records import CaseResult, Overview
from constrain.audit.report.jsonfile import write_whole
from constrain.audit.report.markdown import markdown


def write_pages(folder: Path, overview: Overview, results: Iterable[CaseResult]) -> None:
    # matplotlib takes a second to import, which `lm.explain` and workers should not pay.
    from constrain.audit.report.page import html_pieces

    write_whole(folder / "report.html", html_pieces(overview, results))
    write_whole(folder / "summary.md", [markdown(overview)])
