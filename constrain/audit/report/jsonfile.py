"""Reads and writes `report.json`. Files appear whole or not at all."""

import errno
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from constrain._arguments import check_path
from constrain._text import decode
from constrain.audit.cases.case import first_problem
from constrain.audit.records import VERSION, CaseResult, Overview, Report
from constrain.errors import CaseError, ReportError

_Model = TypeVar("_Model", bound=BaseModel)


def report_path(path: str | os.PathLike[str]) -> Path:
    """`path`, or the report in it if it is a folder."""
    given = check_path("a report", path)
    return given / "report.json" if given.is_dir() else given


class SavedReport:
    """A checked `report.json`. It keeps each case as text and parses it when asked, since objects take
    ten times the room."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = report_path(path)
        data = self._read()
        self.overview = self._overview(data)
        self._results = [json.dumps(result, separators=(",", ":")) for result in data.pop("results")]
        listed = {each.name: each.figures.cases if each.figures else 0 for each in self.overview.precisions}
        if self.overview.reference not in listed:
            raise self._error(
                f"damaged: the reference {self.overview.reference!r:.60} is not among its precisions"
            )
        found = Counter(name for result in self for name in result.runs)
        for name in found.keys() - listed.keys():
            raise self._error(f"damaged: a run at the unlisted precision {name!r:.60}")
        if len(self._results) != self.overview.cases or found != Counter(listed):
            raise self._error(
                f"damaged: its figures count {sum(listed.values()):,} runs of {self.overview.cases:,} cases, "
                f"but it holds {found.total():,} runs of {len(self._results):,}"
            )

    def __getitem__(self, index: int) -> CaseResult:
        return self._validated(CaseResult, json.loads(self._results[index]), f"result {index + 1}: ")

    def __iter__(self) -> Iterator[CaseResult]:
        return map(self.__getitem__, range(len(self._results)))

    def _read(self) -> Any:
        try:
            return json.loads(decode(self._path.read_bytes(), self._path) or "")
        except OSError as error:
            raise self._error(error.strerror or "cannot be read") from None
        except json.JSONDecodeError as error:
            raise self._error(f"line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            raise self._error("damaged: a number is too long, or lists nest too deep") from None

    def _overview(self, data: Any) -> Overview:
        if not isinstance(data, dict) or data.get("format") != "constrain-audit":
            raise self._error("not a report of `constrain audit`")
        if isinstance(data.get("version"), int) and data["version"] > VERSION:
            raise self._error(f"a version {data['version']} report; upgrade constrain to read it")
        if not isinstance(data.get("results"), list):
            raise self._error("damaged: it needs a list of results")
        return self._validated(Overview, data, "")

    def _validated(self, kind: type[_Model], data: Any, place: str) -> _Model:
        try:
            return kind.model_validate(data)
        except (ValidationError, CaseError) as error:
            problem = first_problem(error) if isinstance(error, ValidationError) else error
            raise self._error(f"{place}damaged: {problem}") from None

    def _error(self, message: str) -> ReportError:
        return ReportError(f"{self._path}: {message}")


def read_report(path: str | os.PathLike[str]) -> Report:
    """Open a `report.json`, or the folder that holds one."""
    saved = SavedReport(path)
    return Report(**dict(saved.overview), results=list(saved))


def json_pieces(overview: Overview, results: Iterable[CaseResult]) -> Iterator[str]:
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
        with suppress(OSError):
            partial.unlink()
        advice = "; free some space, and the same command goes on" * (error.errno == errno.ENOSPC)
        raise ReportError(f"{path}: cannot be written: {error.strerror}{advice}") from None
