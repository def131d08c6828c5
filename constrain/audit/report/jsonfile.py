"""Reads and writes `report.json`. Both go a case at a time, and files appear whole or not at all."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from constrain._arguments import check_path
from constrain.audit.cases.case import first_problem
from constrain.audit.records import VERSION, CaseResult, Overview, Report
from constrain.errors import CaseError, ReportError

_Model = TypeVar("_Model", bound=BaseModel)

_RESULTS = re.compile(r'(?<!\\)"results"\s*:\s*\[\s*')
_AFTER_RESULT = re.compile(r"\s*(?:,\s*(?![\s\]])|(?=\]))")


def report_path(path: str | os.PathLike[str]) -> Path:
    """`path`, or the report in it if it is a folder."""
    given = check_path("a report", path)
    return given / "report.json" if given.is_dir() else given


class SavedReport:
    """A checked `report.json`. It keeps the file's text and parses a case when asked, since objects take
    ten times the room."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._decoder = report_path(path), json.JSONDecoder()
        self._starts: list[int] = []
        try:
            self._text = self._read()
            rest = self._skip_results()
        except OSError as error:
            raise self._error(error.strerror or "cannot be read") from None
        except json.JSONDecodeError as error:
            raise self._error(f"line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise self._error(f"line {line}: byte 0x{error.object[error.start]:02X} is not UTF-8") from None
        except (ValueError, RecursionError):
            raise self._error("damaged: a number is too long, or lists nest too deep") from None
        self.overview = self._overview(rest)
        names = {precision.name for precision in self.overview.precisions}
        if self.overview.reference not in names:
            raise self._error(
                f"damaged: the reference {self.overview.reference!r:.60} is not among its precisions"
            )
        for start, result in zip(self._starts, self, strict=True):
            for name in result.runs.keys() - names:
                raise self._error(f"{self._line(start)}damaged: a run at the unlisted precision {name!r:.60}")

    def __getitem__(self, index: int) -> CaseResult:
        start = self._starts[index]
        return self._validated(CaseResult, self._decoder.raw_decode(self._text, start)[0], start)

    def __iter__(self) -> Iterator[CaseResult]:
        return map(self.__getitem__, range(len(self._starts)))

    def _read(self) -> str:
        data = self._path.read_bytes()
        return data.decode(json.detect_encoding(data))

    def _skip_results(self) -> Any:
        """Note where each result starts, and give all else."""
        text = self._text
        if not (opening := _RESULTS.search(text)):
            return json.loads(text)
        offset = opening.end()
        while not text.startswith("]", offset):
            self._starts.append(offset)
            _, end = self._decoder.raw_decode(text, offset)
            if not (separator := _AFTER_RESULT.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' and a case, or ']'", text, end)
            offset = separator.end()
        return json.loads(
            text[: opening.end()] + "\n" * text.count("\n", opening.end(), offset) + text[offset:]
        )

    def _overview(self, data: Any) -> Overview:
        if not isinstance(data, dict) or data.get("format") != "constrain-audit":
            raise self._error("not a report of `constrain audit`")
        if isinstance(data.get("version"), int) and data["version"] > VERSION:
            raise self._error(f"a version {data['version']} report; upgrade constrain to read it")
        if data.get("results") != []:
            raise self._error("damaged: it needs one list of results")
        return self._validated(Overview, data, None)

    def _validated(self, kind: type[_Model], data: Any, start: int | None) -> _Model:
        try:
            return kind.model_validate(data)
        except (ValidationError, CaseError) as error:
            problem = first_problem(error) if isinstance(error, ValidationError) else error
            raise self._error(f"{self._line(start)}damaged: {problem}") from None

    def _line(self, offset: int | None) -> str:
        return "" if offset is None else f"line {self._text.count(chr(10), 0, offset) + 1}: "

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
        raise ReportError(f"{path}: cannot be written: {error.strerror}") from None
