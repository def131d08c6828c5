"""Reads users' cases from JSON Lines, JSON and CSV. Whatever has two readings is refused, with its line."""

import codecs
import difflib
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from constrain._arguments import check_path, shown
from constrain.audit.cases.case import CONSTRAINTS, Case, is_instance
from constrain.audit.cases.spreadsheets import read_rows
from constrain.audit.cases.suites import SUITES, suite
from constrain.errors import CaseError, ConstrainWarning
from constrain.verify.wording import counted

_FIELDS = ("id", "prompt", "messages", *CONSTRAINTS, "expected", "observed")
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,]*")
_FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)
_WRAPPER = re.compile(r'\s*\{\s*"cases"\s*:\s*(?=\[)', re.IGNORECASE)


class _Spelled(float):
    """A number that remembers its spelling, since the option 1.10 is not the option 1.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def gather_cases(source: str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]) -> list[Case]:
    """The checked cases of a built-in suite, a file or a list."""
    if isinstance(source, str) and source in SUITES:
        return suite(source)
    if isinstance(source, str | os.PathLike):
        return read_cases(source)
    if not isinstance(source, Iterable):
        raise CaseError(f"cases must be a suite's name, a file or a list, not {type(source).__name__}")
    ignored: set[str] = set()
    cases = _checked(((f"case {number}", row) for number, row in enumerate(source, 1)), ignored)
    _warn_of(ignored, "cases")
    return cases


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """The cases of a file, each checked and given an id. Needs no model."""
    path = check_path("a file of cases", path)
    try:
        text = _read_text(path)
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(
            r'\s*(\{\s*"|\[\s*\{)', text
        )
        ignored: set[str] = set()
        rows = _json_rows(text) if is_json else read_rows(text)
        cases = _checked(((f"line {line}", row) for line, row in rows), ignored)
    except CaseError as error:
        raise CaseError(f"{path}: {error}") from None
    _warn_of(ignored, str(path))
    return cases


def _warn_of(ignored: set[str], source: str) -> None:
    if ignored:
        warnings.warn(f"{source}: not used: {', '.join(sorted(ignored))}", ConstrainWarning, stacklevel=3)


def _checked(rows: Iterable[tuple[str, Any]], ignored: set[str]) -> list[Case]:
    """Cases with sound constraints and unique ids, from rows that each come with their place."""
    cases: list[Case] = []
    places: dict[str, str] = {}
    hopeless: list[str] = []
    for place, row in rows:
        try:
            case = row if isinstance(row, Case) else Case(**_as_text(_known_fields(row, ignored)))
            case.check()
        except CaseError as error:
            raise CaseError(f"{place}: {error}") from None
        if (
            case.json_schema is not None
            and case.expected is not None
            and not is_instance(case, case.expected)
        ):
            hopeless.append(f"{place}: expected {shown(case.expected)} is not JSON that fits the schema")
        if not case.id:
            case = case.model_copy(update={"id": f"case-{len(cases) + 1:03}"})
        if case.id in places:
            raise CaseError(f"{place}: the id {shown(case.id)} is already used at {places[case.id]}")
        places[case.id] = place
        cases.append(case)
    if not cases:
        raise CaseError("there are no cases")
    if hopeless:
        # The rest of the audit is still of use.
        message = (
            f"{hopeless[0]}, so the case may always count as wrong ({counted(len(hopeless), 'such case')})"
        )
        warnings.warn(message, ConstrainWarning, stacklevel=4)
    return cases


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise CaseError(f"no such file; the built-in suites are {', '.join(SUITES)}") from None
    except OSError as error:
        raise CaseError(error.strerror or "cannot be read") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CaseError("this is a workbook or an archive; save it as CSV UTF-8")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Which code page it is cannot be told from the bytes, and a wrong guess would change the prompts.
        line = error.object[: error.start].decode(encoding).count("\n") + 1
        byte, name = error.object[error.start], encoding.removesuffix("-sig").upper()
        raise CaseError(f"line {line}: byte 0x{byte:02X} is not {name}; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise CaseError(f"line {line}: a zero byte, so this is not UTF-8 text; save the file as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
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
    fields = _without_repeats([("select" if name == "options" else name, value) for name, value in names])
    for name in fields.keys() - set(_FIELDS) - ignored:
        for meant in difflib.get_close_matches(
            name, [known for known in _FIELDS if known not in fields], 1, 0.8
        ):
            raise CaseError(f"unknown field {name!r}; did you mean {meant!r}?")
        ignored.add(name)
    return {name: value for name, value in fields.items() if name in _FIELDS and value is not None}


def _as_text(fields: dict[str, Any]) -> dict[str, Any]:
    """Numbers that stand for text become text, and JSON that stands in a string becomes a value."""

    def text(value: Any) -> Any:
        if isinstance(value, _Spelled):
            return value.spelling
        return json.dumps(value) if isinstance(value, int | float) else value

    for name in ("schema", "messages"):
        if isinstance(fields.get(name), str):
            try:
                fields[name] = json.loads(fields[name])
            except (ValueError, RecursionError) as error:
                raise CaseError(f"{name} is not JSON: {error}") from None
    if isinstance(fields.get("schema"), dict):
        # Its numbers become plain floats again. What is not JSON is left for `Case` to refuse.
        with suppress(TypeError, ValueError, RecursionError):
            fields["schema"] = json.loads(json.dumps(fields["schema"]))
    if isinstance(fields.get("select"), list):
        fields["select"] = [text(option) for option in fields["select"]]
    for name in fields.keys() & {"id", "expected", "observed"}:
        is_value = "schema" in fields and isinstance(fields[name], dict | list)
        fields[name] = json.dumps(fields[name], ensure_ascii=False) if is_value else text(fields[name])
    return fields
