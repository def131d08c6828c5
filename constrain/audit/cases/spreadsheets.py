"""Rows of cases from CSV as spreadsheets save it. Spaces inside cells are data: ` cat` is not `cat`."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from constrain.audit.cases.case import CONSTRAINTS
from constrain.errors import CaseError

_OPTION_COLUMN = re.compile(r"option[ _-]?(\d+|[a-z])(?<!options)")
_AS_ARRAY = 'write the options as a JSON array, such as [" cat", " dog"]'


def read_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row under the header, with the line on which it starts. Empty cells are left out."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _find_header(lines)
    names = [_name(cell) for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise CaseError(f"line {start + 1}: the column {name!r} is given twice")
    # Where the header is typed as "prompt, select", one space after a delimiter is layout.
    padded = all(cell.startswith(" ") for cell in header[1:])
    one_space = padded and not any(cell.startswith("  ") for cell in header)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        line = start + reader.line_num + 2
        try:
            cells = next(reader, None)
            if cells is None:
                return
            if any(map(str.strip, cells)) and [_name(cell) for cell in cells] != names:
                if one_space:
                    _check_padding("".join(lines[line - 1 : start + reader.line_num + 1]), delimiter)
                yield line, _row(names, cells, delimiter)
        except csv.Error as error:
            raise CaseError(f"line {line}: a quotation mark is out of place ({error})") from None
        except CaseError as error:
            raise CaseError(f"line {line}: {error}") from None


def _check_padding(row: str, delimiter: str) -> None:
    unquoted = re.sub(r'"[^"]*"', '""', row)
    if spaced := re.search(rf'{re.escape(delimiter)} ( +[^\s"{delimiter}][^\n{delimiter}]*)', unquoted):
        raise CaseError(
            f"cannot tell whether the spaces in {spaced[1][:40]!r} belong to it; put it in quotes"
        )


def _name(cell: str) -> str:
    return cell.strip().strip('"').strip().lower()


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names a prompt and a constraint. Titles and notes may stand above it."""
    for index, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            cells = line.rstrip("\n").split(delimiter)
            names = {_name(cell) for cell in cells}
            constrained = names & {*CONSTRAINTS, "options"} or any(map(_OPTION_COLUMN.fullmatch, names))
            if names & {"prompt", "messages"} and constrained:
                return index, delimiter, next(csv.reader([line], delimiter=delimiter))
    raise CaseError(
        f"line 1: no header names a prompt (or messages) column and one of {', '.join(CONSTRAINTS)}"
    )


def _row(names: list[str], cells: list[str], delimiter: str) -> dict[str, Any]:
    nameless = [cell for name, cell in zip(names, cells, strict=False) if not name][names[0] == "" :]
    if any(map(str.strip, cells[len(names) :] + nameless)):
        raise CaseError(
            f"a cell lies outside the named columns; put quotes around text that holds {delimiter!r}"
        )
    row: dict[str, Any] = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
    for name in row.keys() & {"select", "options"}:
        row[name] = _options(row[name])
    columns = [name for name in row if _OPTION_COLUMN.fullmatch(name)]
    if columns:
        if row.keys() & {"select", "options"}:
            raise CaseError("options are given both in one cell and in columns")
        row["select"] = [row.pop(name) for name in columns]
    if "id" in row:
        row["id"] = row["id"].strip()
    return row


def _options(cell: str) -> Any:
    if cell.lstrip().startswith("["):
        try:
            return json.loads(cell, parse_float=str)
        except (ValueError, RecursionError):
            raise CaseError(f"the options {cell[:40]!r} are not valid JSON; {_AS_ARRAY}") from None
    options = cell.split("|")
    if len(options) == 1 or not all(options):
        raise CaseError(f"cannot tell the options in {cell[:40]!r} apart; put | between them, or {_AS_ARRAY}")
    if len({option.startswith(" ") for option in options}) > 1 or any(
        map(re.compile(r" \Z").search, options)
    ):
        raise CaseError(f"cannot tell whether the spaces in {cell[:40]!r} belong to the options; {_AS_ARRAY}")
    return options
