"""Ready-made Lark grammars, by name: arithmetic, csv, json, python and sql."""

import inspect
import json
from collections.abc import Callable
from importlib.resources import files
from typing import Any, NamedTuple

from constrain._arguments import shown
from constrain.dsl.values.grammars import Grammar
from constrain.dsl.verbs.formats import lark
from constrain.errors import UsageError

from . import parameters as _parameters

__all__ = ["NAMES", "Samples", "load", "samples", "source"]

NAMES = ("arithmetic", "csv", "json", "python", "sql")

_ADDED_LINES: dict[str, Callable[..., list[str]]] = {"csv": _parameters.csv, "sql": _parameters.sql}


class Samples(NamedTuple):
    """Texts that a grammar accepts and rejects when it is loaded with `parameters`."""

    parameters: dict[str, Any]
    accept: list[str]
    reject: list[str]


def load(
    grammar: str,
    *,
    name: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    **parameters: Any,
) -> Grammar:
    """The grammar of this name, as `constrain.lark` would make it.

    `sql` takes `tables` (each table's column names) and `joins` (the groups of tables that may be joined; by
    default every pair). `csv` takes `columns` (how many) and `delimiter`.
    """
    return lark(source(grammar, **parameters), name=name, temperature=temperature, max_tokens=max_tokens)


def source(grammar: str, **parameters: Any) -> str:
    """The Lark text of a grammar, to read or to build on."""
    text = _read(f"{_checked(grammar)}.lark")
    added_lines = _ADDED_LINES.get(grammar, _parameters.none)
    known = inspect.signature(added_lines).parameters
    if unknown := [key for key in parameters if key not in known]:
        takes = " and ".join(known) or "no parameters"
        raise UsageError(f"the {grammar} grammar takes {takes}, not {unknown[0]}")
    return "\n".join([text, *added_lines(**parameters), ""])


def samples(grammar: str) -> Samples:
    return Samples(**json.loads(_read("samples.json"))[_checked(grammar)])


def _checked(grammar: str) -> str:
    if not isinstance(grammar, str) or grammar not in NAMES:
        raise UsageError(f"there is no grammar named {shown(grammar)}; choose from {', '.join(NAMES)}")
    return grammar


def _read(file: str) -> str:
    return files(__name__).joinpath(file).read_text(encoding="utf-8")
