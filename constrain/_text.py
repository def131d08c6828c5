"""The one place where the bytes of a user's file become text."""

import math
import warnings

from charset_normalizer import from_bytes

from constrain.errors import ConstrainWarning

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of preference. UTF-16 needs its byte order mark."""


def decode(data: bytes, name: object) -> str | None:
    """The text, with no byte order mark and with `\\n` for line ends, or None if it is not text."""
    # With no threshold, odd content never rules an encoding out.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        return None
    if match.encoding == "cp1252":
        warnings.warn(f"{name} is not UTF-8, so it is read as Windows-1252", ConstrainWarning, stacklevel=2)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
