"""Reads users' cases from JSON Lines, JSON and CSV. Whatever has two readings is refused, with its line."""

import difflib
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from constrain._arguments import check_path, shown
from constrain._text import decode
from constrain.audit.cases.case import OF_A_CHAT, Case, errors_at, is_instance
from constrain.audit.cases.spreadsheets import read_cells, read_literal, read_rows
from constrain.audit.cases.suites import SUITES, suite
from constrain.audit.cases.values import captures_as_json, folded
from constrain.errors import CaseError, ConstrainWarning
from constrain.verify.wording import counted

_FIELDS = (
    *("id", "prompt", "messages", "select", "regex", "schema", "lark"),
    *("expected", "observed", "method", "as_text"),
)
_SYNONYMS = {"options": "select", "chat_template_kwargs": "template_variables"}
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,\ufeff]*")
_FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)
_WRAPPER = re.compile(r'\s*\{\s*"cases"\s*:\s*(?=\[)', re.IGNORECASE)


class _Spelled(float):
    """A number that remembers its spelling, since the option 1.10 is not the option 1.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class FileCases(list[Case]):
    """Some or all of the cases of a file. It tells the audit whether there are more to run."""

    def __init__(self, cases: Iterable[Case], available: int) -> None:
        super().__init__(cases)
        self.available = available


def gather_cases(source: str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]) -> list[Case]:
    """The checked cases of a built-in suite, a file or a list."""
    if isinstance(source, str) and source in SUITES:
        return suite(source)
    if isinstance(source, str | os.PathLike):
        return read_cases(source)
    if not isinstance(source, Iterable):
        raise CaseError(f"cases must be a suite's name, a file or a list, not {type(source).__name__}")
    return make_cases(((f"case {number}", row) for number, row in enumerate(source, 1)), "cases")


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """The cases of a file, each checked and given an id. Needs no model."""
    path = check_path("a file of cases", path)
    with errors_at(path):
        text = read_text(path)
        rows = _json_rows(text) if _is_json(path, text) else read_rows(text)
        cases = make_cases(((f"line {line}", row) for line, row in rows), path)
    return FileCases(cases, len(cases))


def _is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(
        re.match(r'\s*(\{\s*"|\[\s*\{)', text)
    )


def read_table(
    path: str | os.PathLike[str], columns: Collection[str] = ()
) -> list[tuple[int, dict[str, Any]]]:
    """The rows of any CSV or JSON file that has these `columns`, with their lines and no empty cell."""
    path = check_path("a file of rows", path)
    with errors_at(path):
        text = read_text(path)
        rows = list(_json_rows(text) if _is_json(path, text) else read_cells(text, columns))
        for line, row in rows:
            if not isinstance(row, Mapping):
                raise CaseError(f"line {line}: a row must be an object, not {shown(row)}")
        if not rows:
            raise CaseError("there are no rows")
    return [(line, {name: cell for name, cell in row.items() if not _is_empty(cell)}) for line, row in rows]


def gather_rows(source: str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]) -> list[Case]:
    """The cases of a program. A row's `id` names it, and its `expected` holds the right captures."""
    if isinstance(source, str | os.PathLike):
        with_places = [(f"{source}: line {line}", row) for line, row in read_table(source)]
        return FileCases(_checked(with_places, _row_case), len(with_places))
    if not isinstance(source, Iterable):
        raise CaseError(f"a program's rows must be a file or a list, not {type(source).__name__}")
    return _checked(((f"row {number}", row) for number, row in enumerate(source, 1)), _row_case)


def _row_case(row: Any) -> Case:
    if isinstance(row, Case) and row.row is not None:
        return row
    if not isinstance(row, Mapping):
        raise CaseError(f"a row must be a dict, not {shown(row)}")
    cells = {name: float(cell) if isinstance(cell, _Spelled) else cell for name, cell in row.items()}
    cells = {name: cell for name, cell in cells.items() if not _is_empty(cell)}
    expected = cells.pop("expected", None)
    expected = read_literal(expected, "expected") if isinstance(expected, str) else expected
    if not isinstance(expected, Mapping | None):
        raise CaseError(f"expected must map captures to their right values, not be {shown(expected)}")
    wanted = captures_as_json(expected) if expected else None
    return Case(id=str(cells.get("id", "")), row=cells, expected=wanted)


def _is_empty(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def make_cases(rows: Iterable[tuple[str, Any]], source: object) -> list[Case]:
    """Checked cases, from rows that each come with their place. A warning names any unknown fields."""
    ignored: set[str] = set()

    def to_case(row: Any) -> Case:
        return row if isinstance(row, Case) else Case(**_normalised(_known_fields(row, ignored)))

    cases = _checked(rows, to_case)
    if ignored:
        warnings.warn(f"{source}: not used: {', '.join(sorted(ignored))}", ConstrainWarning, stacklevel=3)
    return cases


def _checked(rows: Iterable[tuple[str, Any]], to_case: Callable[[Any], Case]) -> list[Case]:
    """Each case gets a unique id. It raises for a broken constraint, and warns of likely mistakes."""
    cases: list[Case] = []
    places: dict[str, str] = {}
    misfits: list[str] = []
    for place, row in rows:
        with errors_at(place):
            case = to_case(row)
            case.check()
        if (
            case.json_schema is not None
            and case.expected is not None
            and not is_instance(case, case.expected)
        ):
            misfits.append(f"{place}: expected {shown(case.expected)} is not JSON that fits the schema")
        if not case.id:
            case = case.model_copy(update={"id": f"case-{len(cases) + 1:03}"})
        if case.id in places:
            raise CaseError(f"{place}: the id {shown(case.id)} is already used at {places[case.id]}")
        places[case.id] = place
        cases.append(case)
    if not cases:
        raise CaseError("there are no cases")
    for role in sorted({message.role for case in cases for message in case.messages or ()}):
        if role != folded(role) and folded(role) in ("system", "user", "assistant", "tool"):
            message = f"a chat template will not take the role {role!r} for {folded(role)!r}"
            warnings.warn(message, ConstrainWarning, stacklevel=5)
    if misfits:
        # This is only a warning, since the audit still shows which answers change.
        message = (
            f"{misfits[0]}, so the case may always count as wrong ({counted(len(misfits), 'such case')})"
        )
        warnings.warn(message, ConstrainWarning, stacklevel=5)
    return cases


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise CaseError(f"no such file; the built-in suites are {', '.join(SUITES)}") from None
    except OSError as error:
        raise CaseError(error.strerror or "cannot be read") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CaseError("this is a workbook or an archive; save it as CSV UTF-8")
    if (text := decode(data, path)) is None:
        raise CaseError("this is not text in UTF-8, UTF-16 or Windows-1252; save the file as UTF-8")
    fenced = _FENCE.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def _json_rows(text: str) -> Iterator[tuple[int, Any]]:
    """Objects one after another, in an array, or in an array under the key `cases`."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_Spelled)
    wrapper = _WRAPPER.match(text)
    offset = wrapper.end() if wrapper else _skip(_SPACE, text, 0)
    closing = ("]}" if wrapper else "]") if text.startswith("[", offset) else ""
    offset += bool(closing)
    line, counted = 1, 0
    while True:
        offset = _skip(_SEPARATOR, text, offset)
        line, counted = line + text.count("\n", counted, offset), offset
        if offset == len(text) or (closing and text[offset] == "]"):
            break
        try:
            row, offset = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            start = f" (in the case that starts on line {line})" if error.lineno != line else ""
            raise CaseError(
                f"line {error.lineno}, column {error.colno}: not JSON: {error.msg}{start}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise CaseError(f"line {line}: {error}") from None
        yield line, row
    if "".join(text[offset:].split()) != closing:
        raise CaseError(f"line {line}: the file must end with {closing!r} after its cases")


def _skip(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise CaseError(f"the key {shown(key)} is given twice")
        fields[key] = value
    return fields


def _known_fields(row: Any, ignored: set[str]) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise CaseError(f"a case must be an object, not {shown(row)}")
    names = [(str(key).strip().lower(), value) for key, value in row.items()]
    fields = _without_repeats([(_SYNONYMS.get(name, name), value) for name, value in names])
    known = (*_FIELDS, *OF_A_CHAT) if "messages" in fields else _FIELDS
    for name in fields.keys() - set(known) - ignored:
        for meant in difflib.get_close_matches(name, [each for each in known if each not in fields], 1, 0.8):
            raise CaseError(f"unknown field {name!r}; did you mean {meant!r}?")
        ignored.add(name)
    return {name: value for name, value in fields.items() if name in known and not _is_empty(value)}


def as_text(value: Any) -> str:
    """A cell as it is spelled in its file."""
    if isinstance(value, _Spelled):
        return value.spelling
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _normalised(fields: dict[str, Any]) -> dict[str, Any]:
    """Numbers that stand for text become text, and JSON that stands in a string becomes a value."""

    def text(value: Any) -> Any:
        return as_text(value) if isinstance(value, int | float) else value

    for name in fields.keys() & {"schema", "messages", "tools", "template_variables", "reply_format"}:
        if isinstance(fields[name], str):
            fields[name] = read_literal(fields[name], name)
        # Its numbers become plain floats again. What is not JSON is left to `Case`.
        with suppress(TypeError, ValueError, RecursionError):
            fields[name] = json.loads(json.dumps(fields[name]))
    if isinstance(fields.get("select"), list):
        fields["select"] = [text(option) for option in fields["select"]]
    for name in fields.keys() & {"id", "expected", "observed"}:
        is_value = fields.keys() & {"schema", "tools"} and isinstance(fields[name], dict | list)
        fields[name] = json.dumps(fields[name], ensure_ascii=False) if is_value else text(fields[name])
    return fields
