"""How a grammar travels inside an f-string.

`str(grammar)` is a marker: a secret of this process and a random number, so no outside text can pass for one.
A string cannot keep an object alive, so we hold the grammar for it. What we hold is bounded for each place in
the program that makes markers. A loop thus drops its own old grammars, and never a template made elsewhere.
A string that has been used also keeps its grammars for as long as the program holds that very string.
"""

import re
import secrets
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from types import FrameType

from constrain.errors import UsageError

KEPT_UNUSED = 100_000
KEPT_USED = 2_048

_OPENING = f"[[grammar:{secrets.token_hex(8)}:"
_MARKER = re.compile(re.escape(_OPENING) + r"(?:([0-9a-f]{32})\]\])?")


@dataclass(eq=False, slots=True)
class _CallSite:
    """The values whose markers one expression made, oldest first."""

    unused: OrderedDict["Embeddable", None] = field(default_factory=OrderedDict)
    used: OrderedDict["Embeddable", None] = field(default_factory=OrderedDict)


@dataclass(slots=True)
class _Tag:
    """The key in a value's marker, and the call sites that hold the value."""

    key: str
    call_sites: set[_CallSite]


class _UsedStrings:
    """Strings that have been used, with their values.

    A string has no weak references, so its reference count tells when only we still hold it.
    """

    def __init__(self) -> None:
        self._held: dict[int, tuple[str, list[Embeddable]]] = {}
        self._sweep_at = 0

    def add(self, string: str, values: "list[Embeddable]") -> None:
        self._held[id(string)] = string, values
        if len(self._held) > self._sweep_at:
            # The count of a string that only we hold differs between interpreters, so a new one is counted.
            self._held[0] = secrets.token_hex(8), []
            counts = {key: sys.getrefcount(entry[0]) for key, entry in self._held.items()}
            self._held = {key: entry for key, entry in self._held.items() if counts[key] > counts[0]}
            self._sweep_at = 2 * len(self._held) + 8


_used_strings = _UsedStrings()
_lock = threading.RLock()
_tags: weakref.WeakKeyDictionary["Embeddable", _Tag] = weakref.WeakKeyDictionary()
_alive: weakref.WeakValueDictionary[str, "Embeddable"] = weakref.WeakValueDictionary()
_call_sites: defaultdict[tuple[str, int, int], _CallSite] = defaultdict(_CallSite)


class Embeddable:
    """A value that can be written into an f-string."""

    __slots__ = ("__weakref__",)

    def __str__(self) -> str:
        return _marker(self, sys._getframe())

    def __format__(self, specification: str) -> str:
        if specification:
            raise UsageError(f"a grammar in an f-string takes no format, but has ':{specification}'")
        return _marker(self, sys._getframe())


def _marker(value: Embeddable, frame: FrameType) -> str:
    caller = frame.f_back or frame
    with _lock:
        if (tag := _tags.get(value)) is None:
            tag = _tags[value] = _Tag(secrets.token_hex(16), set())
            _alive[tag.key] = value
        site = _call_sites[caller.f_code.co_filename, caller.f_lineno, caller.f_lasti]
        tag.call_sites.add(site)
        _hold(site.unused, value, KEPT_UNUSED)
    return f"{_OPENING}{tag.key}]]"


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
    with _lock:
        _used_strings.add(string, [piece for piece in pieces if isinstance(piece, Embeddable)])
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
        for site in _tags[value].call_sites:
            site.unused.pop(value, None)
            _hold(site.used, value, KEPT_USED)
    return value


def _hold(held: OrderedDict[Embeddable, None], value: Embeddable, at_most: int) -> None:
    held[value] = None
    held.move_to_end(value)
    if len(held) > at_most:
        held.popitem(last=False)
