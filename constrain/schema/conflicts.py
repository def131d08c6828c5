"""Finds the keywords that make a schema impossible, by deleting all those that it stays so without."""

import json
from collections.abc import Callable
from typing import Any

# Each trial compiles the schema again, so they are bounded by the characters that they read in all.
_MOST_CHARACTERS = 300_000
_LONGEST_MESSAGE = 300

# A deletion must only loosen the schema, or the conflict that remains could be a new one. It would tighten
# the schema inside a negation, and where a keyword for "all the rest" takes over from a listing.
_NEGATING = frozenset(["not", "if", "oneOf"])
_FOR_THE_REST = frozenset(["additionalProperties", "unevaluatedProperties", "items", "unevaluatedItems"])
_LISTINGS = frozenset(["properties", "patternProperties", "prefixItems"])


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
        if not isinstance(part, dict):
            waiting += part if isinstance(part, list) else ()
            continue
        for key in sorted(part, key=lambda key: key not in _FOR_THE_REST):
            child = part[key]
            if key in _LISTINGS and not _FOR_THE_REST.isdisjoint(part):
                waiting.append(list(child.values()) if isinstance(child, dict) else child)
            elif (trials := trials - 1) >= 0:
                whole = dict(part)
                del part[key]
                if not is_impossible(core):
                    part.clear()
                    part.update(whole)
                    waiting += [] if key in _NEGATING else [child]
    text = json.dumps(core)
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
