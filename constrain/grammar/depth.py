"""Lets the recursive passes of a reader, and lark's, go as deep as `limits.nesting`, and no deeper."""

import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from constrain._limits import limits

_Result = TypeVar("_Result")

_FRAMES_PER_LEVEL = 12
_recursion_limit_lock = threading.RLock()


def deeply(work: Callable[[], _Result], what: str) -> _Result:
    """The result of `work`, which is run again with more room if Python's recursion limit stops it."""
    try:
        return work()
    except RecursionError:
        pass
    with _recursion_limit_lock:
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(usual + _FRAMES_PER_LEVEL * limits.nesting)
        try:
            return work()
        except RecursionError:
            raise limits.exceeded("nesting", f"the depth of {what}") from None
        finally:
            sys.setrecursionlimit(usual)
