"""Finding a gen's stop in its text. The stop may lie inside a token or across several."""

from typing import NamedTuple

from constrain.decoding.spans.cursor import Cursor, OpenSpan
from constrain.decoding.spans.labels import Stop
from constrain.matching import text_matcher


class StopMatch(NamedTuple):
    """A stop in the output, or the beginning of one at the output's end."""

    span: OpenSpan
    stop: Stop
    start: int
    end: int | None
    """None while the stop is not complete."""


def find_stop(cursor: Cursor, span: OpenSpan, stop: Stop, text: bytearray, since: int) -> StopMatch | None:
    """The stop that ends first, and of those the longest; failing that, the longest beginning of one.

    A stop counts only where it begins at or after `since`, and the span could close.
    """
    matcher = text_matcher(stop.pattern)
    complete, begun = [], []
    for start in cursor.closings(span.node, max(since, span.start)):
        rest = bytes(text[start:])
        viable = matcher.viable_length(rest)
        taken = 0
        while taken < viable and not matcher.can_end:
            matcher.accept_bytes(rest[taken : taken + 1])
            taken += 1
        if matcher.can_end:
            complete.append((start + taken, start))
        elif rest and viable == len(rest):
            begun.append(start)
        matcher.rollback(taken)
    if complete:
        end, start = min(complete)
        return StopMatch(span, stop, start, end)
    return StopMatch(span, stop, begun[0], None) if begun else None
