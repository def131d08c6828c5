"""Feeds odd and damaged case files and reports to their readers.

Each must be read faithfully, as the standard library reads it, or be refused with a short error of ours that
names the place. A report that is read must also render.

python -m bench.fuzz_cases --seconds 60
"""

import argparse
import csv
import io
import json
import random
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from constrain.audit import read_cases
from constrain.audit.compare.baseline import compare
from constrain.audit.compare.decision import decide
from constrain.audit.report import page, plots, terminal
from constrain.audit.report.files import write_pages
from constrain.audit.report.jsonfile import SavedReport
from constrain.errors import CaseError, ReportError

_REPORT = Path(__file__).parent.parent / "tests/audit/report-1.json"
_PIECES = [*" ,;|\t\n\"'\\[]{}:ab1é🦉\ufeff\u2028\xa0\x85", "  ", "1.10", "null", "cat", "```", "prompt"]
_JUNK = [
    *(piece.encode() for piece in _PIECES),
    b"\0",
    b"\r",
    b"\xff",
    b"\\ud800",
    b"1e999",
    b"[" * 2000,
    b"9" * 5000,
]
_VALUES: list[Any] = [
    None,
    True,
    0,
    -1,
    7,
    10**30,
    10**400,
    1e308,
    -1e308,
    1e-320,
    "",
    "x" * 999,
    "\ud800",
    "a",
    [],
    [[]],
    {},
    {"a": 1},
]
_CONSTRAINTS: list[dict[str, Any]] = [
    {"regex": " [0-9]{1,3}", "expected": " 12"},
    {"schema": {"type": "object", "properties": {"a": {"maximum": 1.5}}}, "expected": '{"a": 1}'},
    {"lark": 'start: "a" | B+\nB: /b/'},
]


def _text(rng: random.Random) -> str:
    return "".join(rng.choices(_PIECES, k=rng.randrange(4))) + rng.choice("xyz")


def _rows(rng: random.Random) -> list[dict[str, Any]]:
    def constraint() -> dict[str, Any]:
        options = [_text(rng), _text(rng)]
        return rng.choice([*_CONSTRAINTS, *[{"select": options, "observed": _text(rng)}] * 3])

    return [{"id": f"n{index}", "prompt": _text(rng), **constraint()} for index in range(rng.randint(1, 3))]


def _as_csv(rows: list[dict[str, Any]], rng: random.Random) -> str:
    out, names = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
    quoting: Any = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.DictWriter(out, rng.sample(names, len(names)), delimiter=rng.choice(",;\t"), quoting=quoting)
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()}
        )
    return out.getvalue()


def _damaged(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 0, 1, 1, 5, 40, len(data)])
        data = data[:start] + rng.choice([b"", data[start:end] * 2, *rng.choices(_JUNK, k=3)]) + data[end:]
    return data


def _replaced(value: Any, rng: random.Random) -> Any:
    """`value` with one of its parts swapped for something else, or left out."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.05:
        return rng.choice(_VALUES)
    changed, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = _replaced(value[key], rng)
    if rng.random() < 0.03:
        del changed[key]
    return changed


def _refused(error: Exception, place: str, *, is_sound: bool = False) -> str:
    assert not is_sound, f"a sound file is refused: {error}"
    assert re.search(place, str(error)), f"no place is named: {error}"
    assert len(str(error)) < 600, f"a long message: {error}"
    return "refused"


def try_cases(folder: Path, rng: random.Random) -> str:
    rows, suffix = _rows(rng), rng.choice(["csv", "json", "jsonl"])
    harm = rng.choice(["none", "bytes", "bytes" if suffix == "csv" else "value"])
    if harm == "value":
        rows = [_replaced(row, rng) for row in rows]
    dumped = [json.dumps(row, ensure_ascii=harm == "value" or rng.random() < 0.5) for row in rows]
    text = {"json": f"[{', '.join(dumped)}]", "jsonl": "\n".join(dumped)}.get(suffix) or _as_csv(rows, rng)
    data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
    (path := folder / f"input.{suffix}").write_bytes(_damaged(data, rng) if harm == "bytes" else data)
    try:
        cases = read_cases(path)
    except CaseError as error:
        return _refused(error, r": line \d+|there are no cases|a workbook|not text", is_sound=harm == "none")
    found = [case.model_dump(exclude_none=True) for case in cases if case.digest()]
    assert harm != "none" or found == rows, "a sound file is misread"
    if harm != "none" and suffix == "json":
        _check_texts(found, path.read_bytes())
    return "read"


def _check_texts(found: list[dict[str, Any]], data: bytes) -> None:
    try:
        rows = json.loads(data)
    except ValueError:
        # Missing and spare commas between cases are forgiven.
        return
    for case, row in zip(found, rows if isinstance(rows, list) else [rows], strict=True):
        for name in case.keys() & row.keys() - {"id", "schema"}:
            assert case[name] == row[name] or not isinstance(row[name], str), f"{name} is misread"


def try_report(folder: Path, rng: random.Random) -> str:
    data, whole = _REPORT.read_bytes(), json.loads(_REPORT.read_bytes())
    if rng.random() < 0.3:
        data = _damaged(data, rng)
    else:
        part = rng.choice(["results", "precisions", rng.choice(list(whole))])
        data = json.dumps(whole | {part: _replaced(whole[part], rng)}, sort_keys=rng.random() < 0.5).encode()
    (folder / "input.json").write_bytes(data)
    try:
        report = SavedReport(folder / "input.json")
    except ReportError as error:
        return _refused(error, r"line \d+|damaged: \S+|not a report|upgrade")
    given = [(row["case"].get("prompt"), [*row["runs"]]) for row in json.loads(data)["results"]]
    assert [(result.case.prompt, [*result.runs]) for result in report] == given, "misread"
    report.overview.baseline = compare(report, report.overview, SavedReport(_REPORT), "old")
    decide(report.overview, report, folder)
    terminal.verdict(report.overview)
    terminal.figures(report.overview)
    # Plots take a thousand times as long as the rest.
    with patch.object(page, "plots", plots.plots if rng.random() < 0.01 else lambda overview: []):
        write_pages(folder, report.overview, report)
    return "read"


READERS: dict[str, Callable[[Path, random.Random], str]] = {"cases": try_cases, "reports": try_report}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time for each reader")
    parser.add_argument("--seed", type=int, default=0, help="of the first input; each has its own")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    faults: Counter[str] = Counter()
    for name, attempt in READERS.items():
        outcomes: Counter[str] = Counter()
        end = time.process_time() + args.seconds
        with TemporaryDirectory() as folder:
            while time.process_time() < end:
                seed = args.seed + outcomes.total()
                try:
                    outcomes[attempt(Path(folder), random.Random(seed))] += 1
                except Exception as error:
                    outcomes["faults"] += 1
                    kind = re.sub(r"\d+", "N", f"{type(error).__name__}: {error}")[:100]
                    faults[kind] += 1
                    if faults[kind] == 1:
                        print(f"{name}, seed {seed}: {error!r:.300}", flush=True)
        print(f"{name}: {outcomes.total():,} inputs: {dict(outcomes)}", flush=True)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
