"""How the audit spells text and numbers in its sentences."""

import json

_LONGEST = 60


def quoted(text: str) -> str:
    """`text` in quotes, cut short, with nothing in it that is invisible or that a terminal would act on."""
    shown = json.dumps(text[:_LONGEST], ensure_ascii=False)
    return printable(shown) + ("..." if len(text) > _LONGEST else "")


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def percent(share: float) -> str:
    """A share in percent that never rounds to 0% or 100% unless it is."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def nats(value: float) -> str:
    return f"{value:.2g}" if abs(value) < 10 else f"{value:.0f}"
