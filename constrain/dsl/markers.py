"""How a grammar travels inside an f-string.

`str(grammar)` is a marker: a secret of this process and a random number, so no outside text can pass for one.
A string cannot keep an object alive, so we hold the grammar for it. What we hold is bounded for each place in
the program that makes markers. A loop thus drops its own old grammars, and never a template made elsewhere.
"""

import re
import secrets
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from constrain.errors import UsageError

KEPT_UNUSED = 100_000
KEPT_USED = 2_048

_OPENING = f"[[grammar:{secrets.token_hex(8)}:"
_MARKER = re.compile(re.escape(_OPENING) + r"(?:([0-9a-f]{32})\]\])?")


@dataclass(slots=True)
class _Place:
    """The values whose markers one expression made, oldest first."""

    unused: OrderedDict[str, "Embeddable"] = field(default_factory=OrderedDict)
    used: OrderedDict[str, "Embeddable"] = field(default_factory=OrderedDict)


_lock = threading.RLock()
_alive: weakref.WeakValueDictionary[str, "Embeddable"] = weakref.WeakValueDictionary()
_places: defaultdict[tuple[str, int, int], _Place] = defaultdict(_Place)


class Embeddable:
    """A value that can be written into an f-string."""

    __slots__ = ("__weakref__", "_key", "_made_at")

    def __init__(self) -> None:
        self._key = ""
        self._made_at: tuple[_Place, ...] = ()

    def __str__(self) -> str:
        return self._marker()

    def __format__(self, specification: str) -> str:
        if specification:
            raise UsageError(f"a grammar in an f-string takes no format, but has ':{specification}'")
        return self._marker()

    def _marker(self) -> str:
        caller = sys._getframe(1)
        caller = caller.f_back or caller
        with _lock:
            if not self._key:
                self._key = secrets.token_hex(16)
                _alive[self._key] = self
            place = _places[caller.f_code.co_filename, caller.f_lineno, caller.f_lasti]
            if not any(place is known for known in self._made_at):
                self._made_at += (place,)
            _hold(place.unused, self, KEPT_UNUSED)
        return f"{_OPENING}{self._key}]]"


def has_markers(string: str) -> bool:
    return _OPENING in string


def split_markers(string: str) -> list[str | Embeddable]:
    """The texts and embedded values of `string`, in order, without empty texts."""
    pieces: list[str | Embeddable] = []
    for index, piece in enumerate(_MARKER.split(string)):
        if index % 2:
            pieces.append(_claim(piece))
        elif piece:
            pieces.append(piece)
    return pieces


def _claim(key: str | None) -> Embeddable:
    if key is None:
        raise UsageError("a string holds part of an embedded grammar; it was cut or edited after formatting")
    with _lock:
        value = _alive.get(key)
        if value is None:
            raise UsageError(
                "a grammar in this f-string was dropped, as its line has since made thousands of others; "
                "keep the grammar in a variable, or join with + instead"
            )
        for place in value._made_at:
            place.unused.pop(key, None)
            _hold(place.used, value, KEPT_USED)
    return value


def _hold(held: OrderedDict[str, Embeddable], value: Embeddable, at_most: int) -> None:
    held[value._key] = value
    held.move_to_end(value._key)
    if len(held) > at_most:
        held.popitem(last=False)
