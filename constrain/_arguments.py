"""Checks that arguments of many kinds need, and their values in error messages."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from constrain.errors import UsageError

_Item = TypeVar("_Item")


def shown(value: object, width: int = 40) -> str:
    """The start of a value's `repr`, or its type if it has none, as an int of 5,000 digits has not."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        return f"a huge {type(value).__name__}"
    return text if len(text) <= width else text[: width - 3] + "..."


def check_list(name: str, values: Iterable[_Item]) -> list[_Item]:
    """The items of any iterable."""
    try:
        items = iter(values)
    except TypeError:
        raise UsageError(f"{name} must be a list, not {shown(values)}") from None
    return list(items)


def check_path(name: str, value: object) -> Path:
    """A path that the system can be asked about. The file need not exist."""
    try:
        path = Path(value)  # type: ignore[arg-type]
        os.stat(path)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a path, not {shown(value)}") from None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise UsageError(f"{name} is too long for a path: {shown(value)}") from None
    return path
