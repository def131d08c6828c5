"""Finds the keywords that make a schema impossible, by leaving out all that it is impossible without."""

import json
from collections.abc import Callable
from typing import Any

# Each trial compiles the schema again, so they are bounded by the characters that they read in all.
_MOST_CHARACTERS = 300_000
_LONGEST_MESSAGE = 300


def conflicting_part(document: Any, is_impossible: Callable[[Any], bool]) -> str:
    """A small part of an impossible schema that is still impossible, as JSON."""
    try:
        text = json.dumps(document, default=float)
    except (TypeError, ValueError):
        return "?"
    core = json.loads(text)
    trials = _MOST_CHARACTERS // len(text)
    waiting = [core]
    for part in waiting:
        for key in list(part) if isinstance(part, dict) else ():
            if (trials := trials - 1) < 0:
                break
            whole = dict(part)
            del part[key]
            if not is_impossible(core):
                part.clear()
                part.update(whole)
        children = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        waiting += [child for child in children if isinstance(child, dict | list)]
    text = json.dumps(core)
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
