"""The findings as Markdown that also reads well in a terminal, ready to paste into a bug report."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from constrain._tables import as_markdown, new_table
from constrain.audit.doctor.checks import CHECKS, Finding
from constrain.audit.run.environment import environment
from constrain.backends.base import Identity
from constrain.verify.wording import printable

_LEGEND = """\
A bare ok means identical bits. A number is the largest shift of a top-10 log-probability, and KL is that of
a shifted cache from a fresh evaluation. WARN: picks can change. FAIL: results are not repeatable or not
exact, or text is altered."""


class Column(NamedTuple):
    label: str
    identity: Identity
    findings: dict[str, Finding]


def render(columns: Sequence[Column], tokens: int) -> str:
    notes = dict.fromkeys(
        f"- {column.label}: {_code(finding.note)}"
        for column in columns
        for finding in column.findings.values()
        if finding.note
    )
    parts = (_table(columns), "\n".join(notes), _LEGEND, _setting(columns, tokens))
    return "\n\n".join(part for part in parts if part)


def _table(columns: Sequence[Column]) -> str:
    rows = []
    for name in CHECKS:
        findings = (column.findings[name] for column in columns)
        rows.append([name, *(f"{finding.verdict.value} {finding.figure}".strip() for finding in findings)])
    return as_markdown(new_table(["Check", *(column.label for column in columns)], rows))


def _setting(columns: Sequence[Column], tokens: int) -> str:
    found = environment()
    models = dict.fromkeys(
        f"- Model: {_code(f'{model.name} {model.revision}'.strip())} on {model.device}, {tokens} tokens"
        for model in (column.identity for column in columns)
    )
    hardware = [f"{name} {value}" for name, value in found.hardware.items()]
    if (torch := sys.modules.get("torch")) is not None:
        hardware.append(f"torch threads {torch.get_num_threads()}")
        hardware += [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    versions = [f"{name} {version}" for name, version in found.libraries.items()]
    return "\n".join([*models, f"- Hardware: {', '.join(hardware)}", f"- Versions: {', '.join(versions)}"])


def _code(text: str) -> str:
    """Names and messages come from outside, and must not turn into markup."""
    return "`" + printable(text).replace("`", "'") + "`"
