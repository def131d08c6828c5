"""Reads and writes `report.json`. Files are written a case at a time, and appear whole or not at all."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

from constrain.audit.cases import first_problem
from constrain.audit.records import VERSION, Overview, Report, Result
from constrain.errors import ReportError


def report_path(path: str | os.PathLike[str]) -> Path:
    """`path`, or the report in it if it is a folder."""
    return Path(path) / "report.json" if Path(path).is_dir() else Path(path)


def read_report(path: str | os.PathLike[str]) -> Report:
    """Open a `report.json`, or the folder that holds one."""
    path = report_path(path)
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise ReportError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path}: not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != "constrain-audit":
        raise ReportError(f"{path}: not a report of `constrain audit`")
    if isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise ReportError(f"{path}: a version {data['version']} report; upgrade constrain to read it")
    try:
        report = Report.model_validate(data)
    except ValidationError as error:
        raise ReportError(f"{path}: damaged: {first_problem(error)}") from None
    if report.reference not in (precision.name for precision in report.precisions):
        raise ReportError(f"{path}: damaged: the reference {report.reference!r} is not among its precisions")
    return report


def json_pieces(overview: Overview, results: Iterable[Result]) -> Iterator[str]:
    """The report as JSON with one case to a line, so that a baseline under version control diffs well."""
    yield overview.model_dump_json(indent=1, exclude={"results"}).removesuffix("\n}") + ',\n "results": ['
    for index, result in enumerate(results):
        yield ("," if index else "") + "\n  " + result.model_dump_json(exclude_defaults=True)
    yield "\n ]\n}\n"


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ReportError(f"{folder}: cannot be made a folder: {error.strerror}") from None


def write_whole(path: Path, pieces: Iterable[str]) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(pieces)
        partial.replace(path)
    except OSError as error:
        raise ReportError(f"{path}: cannot be written: {error.strerror}") from None
