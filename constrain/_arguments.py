"""Checks that arguments of many kinds need, and their values in error messages."""

import errno
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import TypeVar

import numpy as np

from constrain.errors import UsageError

_Item = TypeVar("_Item")

_TOO_LARGE = 10**4300
"""From here on Python refuses to write a number out, so it could be neither shown nor saved."""


def shown(value: object, width: int = 40) -> str:
    """The start of a value's `repr`, or its type if it has none, as an int of 5,000 digits has not."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        return f"a huge {type(value).__name__}"
    return text if len(text) <= width else text[: width - 3] + "..."


def encode(text: str) -> bytes:
    """A user's text as UTF-8."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{shown(text)} has a lone surrogate at character {error.start}") from None


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float, if it is a finite number from `low` to `high`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if math.isfinite(number := float(value)) and low <= number <= high:
                return number
    bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
    raise UsageError(f"{name} must be a finite number{bounds}, not {shown(value)}")


def check_count(name: str, value: object, low: int = 0, below: float = _TOO_LARGE) -> int:
    """`value` as an int, if it is a whole number of at least `low`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) < below:
        raise UsageError(f"{name} must be a whole number of at least {low}, not {shown(value)}")
    return int(value)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {shown(value)}")


def check_switch(name: str, value: object) -> None:
    """Raise for a value such as "no", which would count as true."""
    if value is not None and not (isinstance(value, Integral | np.bool_) and int(value) in (0, 1)):
        raise UsageError(f"{name} must be True or False, not {shown(value)}")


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
