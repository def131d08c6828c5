"""Writes the pages that go with `report.json`."""

from collections.abc import Iterable
from pathlib import Path

from constrain.audit.records import Overview, Result
from constrain.audit.render.markdown import markdown
from constrain.audit.reportfile import write_whole


def write_pages(folder: Path, overview: Overview, results: Iterable[Result]) -> None:
    # matplotlib takes a second to import, which `lm.explain` and workers should not pay.
    from constrain.audit.render.page import html_pieces

    write_whole(folder / "report.html", html_pieces(overview, results))
    write_whole(folder / "summary.md", [markdown(overview)])
