"""Rows of cases from CSV as spreadsheets save it. Spaces inside cells are data: ` cat` is not `cat`."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

from constrain.audit.cases.case import CONSTRAINTS, errors_at
from constrain.errors import CaseError

_OPTION_COLUMN = re.compile(r"option[ _-]?(\d+|[a-z])(?<!options)")
_AS_ARRAY = 'write the options as a JSON array, such as [" cat", " dog"]'


_RULE = re.compile(r"\s*(:?-+:?)?\s*")
"""A cell of the row under a Markdown table's header."""


def read_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The fields of each case, with the line on which it starts."""

    def is_header(names: set[str]) -> bool:
        constrained = names & {*CONSTRAINTS, "options"} or any(map(_OPTION_COLUMN.fullmatch, names))
        return bool(names & {"prompt", "messages"} and constrained)

    wanted = (
        f"a prompt (or messages) column and one of {', '.join(CONSTRAINTS)}; for a data set, give a template"
    )
    for line, cells in _cells(text, is_header, wanted):
        with errors_at(f"line {line}"):
            yield line, _case_fields({name.lower(): cell for name, cell in cells.items()})


def read_cells(text: str, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows of any table that has these columns. With none named, its first line is the header."""
    return _cells(text, lambda names: names >= set(columns), f"the columns {', '.join(sorted(columns))}")


def _cells(
    text: str, is_header: Callable[[set[str]], bool], wanted: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the line on which it starts. Empty cells are left out."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _find_header(lines, is_header, wanted)
    names = [_name(cell) for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise CaseError(f"line {start + 1}: the column {name!r} is given twice")
    is_markdown = delimiter == "|" and not names[0]
    # Where the header is typed as "prompt, select", one space after a delimiter is layout.
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    one_space = padded and not is_markdown and not any(cell.startswith("  ") for cell in header)
    index = start + 1
    while index < len(lines):
        with errors_at(f"line {index + 1}"):
            cells, count = (
                _markdown_cells(lines[index]) if is_markdown else _split(lines, index, delimiter, padded)
            )
            is_rule = delimiter == "|" and all(map(_RULE.fullmatch, cells))
            if any(map(str.strip, cells)) and not is_rule and [_name(cell) for cell in cells] != names:
                if one_space:
                    _check_padding("".join(lines[index : index + count]), delimiter)
                yield index + 1, _named(header, cells, delimiter)
        index += count


def _split(lines: list[str], index: int, delimiter: str, padded: bool) -> tuple[list[str], int]:
    """The cells of the row that starts at this line, and how many lines it takes."""
    rest = (lines[each] for each in range(index, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=padded, strict=True)
    try:
        cells = next(reader)
    except csv.Error as error:
        if delimiter != "\t":
            raise CaseError(f"a quotation mark is out of place ({error})") from None
        cells = None
    # Most TSV files do not quote, so there a quotation mark that is no proper quoting is text.
    if cells is None or (delimiter == "\t" and reader.line_num > 1 and any("\t" in cell for cell in cells)):
        return lines[index].removesuffix("\n").split("\t"), 1
    return cells, reader.line_num


def _markdown_cells(line: str) -> tuple[list[str], int]:
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)], 1


def _check_padding(row: str, delimiter: str) -> None:
    unquoted = re.sub(r'"[^"]*"', '""', row)
    if spaced := re.search(rf'{re.escape(delimiter)} ( +[^\s"{delimiter}][^\n{delimiter}]*)', unquoted):
        raise CaseError(
            f"cannot tell whether the spaces in {spaced[1][:40]!r} belong to it; put it in quotes"
        )


def _title(cell: str) -> str:
    # Files that were joined have a byte order mark before each header.
    return cell.strip().lstrip("\ufeff").strip('"').strip()


def _name(cell: str) -> str:
    return _title(cell).lower()


def _find_header(
    lines: list[str], is_header: Callable[[set[str]], bool], wanted: str
) -> tuple[int, str, list[str]]:
    """The first line that names the wanted columns. Titles and notes may stand above it."""
    for index, line in enumerate(lines[:50]):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True) if line.strip() else ():
            if is_header({_name(cell) for cell in line.split(delimiter)}):
                return index, delimiter, next(csv.reader([line], delimiter=delimiter))
    first = next((line.strip() for line in lines if line.strip()), "")
    raise CaseError(f"line 1: no header names {wanted}. The file begins with {first[:80]!r}")


def _named(header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    names = [_title(cell) for cell in header]
    nameless = [cell for name, cell in zip(names, cells, strict=False) if not name][names[0] == "" :]
    if any(map(str.strip, cells[len(names) :] + nameless)):
        raise CaseError(
            f"a cell lies outside the named columns; put quotes around text that holds {delimiter!r}"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}


def _case_fields(cells: dict[str, str]) -> dict[str, Any]:
    # pandas can write a missing value as NaN. It is an answer only where the constraint spells it too.
    constraint = "".join(
        cell for name, cell in cells.items() if name in (*CONSTRAINTS, "options") and len(cell) > 3
    )
    row: dict[str, Any] = {
        name: cell
        for name, cell in cells.items()
        if cell not in ("NaN", "nan")
        or (name in ("expected", "observed") and cell in re.findall(r"\w+", constraint))
    }
    for name in row.keys() & {"select", "options"}:
        row[name] = _options(row[name])
    columns = [name for name in row if _OPTION_COLUMN.fullmatch(name)]
    if columns:
        if row.keys() & {"select", "options"}:
            raise CaseError("options are given both in one cell and in columns")
        row["select"] = [row.pop(name) for name in columns]
    for name in row.keys() & {"id", "method"}:
        row[name] = row[name].strip()
    return row


def read_literal(cell: str, name: str, parse_float: Callable[[str], Any] = float) -> Any:
    """The value of JSON, or of a list or dict as Python prints it, which is how pandas saves one."""
    try:
        return json.loads(cell, parse_float=parse_float)
    except (ValueError, RecursionError) as error:
        problem = f"{name} is not JSON: {error}"
    try:
        # numpy prints ['a' 'b'], which Python would read as ['ab'].
        if not re.search(r"""['"]\s+['"](?![,\]}:])""", cell):
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise CaseError(problem)


def _options(cell: str) -> Any:
    if cell.lstrip().startswith("["):
        try:
            return read_literal(cell, "select", str)
        except CaseError:
            raise CaseError(f"the options {cell[:40]!r} are not valid JSON; {_AS_ARRAY}") from None
    options = cell.split("|")
    if len(options) == 1 or not all(options):
        raise CaseError(f"cannot tell the options in {cell[:40]!r} apart; put | between them, or {_AS_ARRAY}")
    if len({option.startswith(" ") for option in options}) > 1 or any(
        map(re.compile(r" \Z").search, options)
    ):
        raise CaseError(f"cannot tell whether the spaces in {cell[:40]!r} belong to the options; {_AS_ARRAY}")
    return options
