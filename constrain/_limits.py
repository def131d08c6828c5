"""The resource limits. They turn a hang or a crash on extreme input into a `LimitError`."""

from dataclasses import dataclass

from constrain._arguments import shown
from constrain.errors import LimitError, UsageError


@dataclass(slots=True)
class Limits:
    """Assign to a field of `constrain.limits` to change it for the grammars built from then on."""

    nesting: int = 1_000
    """Depth of a regex, a grammar's brackets or a schema."""

    schema_expansion: int = 200_000
    """Alternatives that the `allOf`, `oneOf`, `not` and `if` of one schema may multiply out to."""

    ambiguity: int = 200_000
    """Partial parses alive at one byte."""

    search_states: int = 1_000_000
    """Steps to decide whether patterns can be met together; in mid-text, 16 times as many."""

    grammar_bytes: int = 2 << 30
    """Memory that the automata and parser states of one grammar may grow to."""

    def __setattr__(self, name: str, value: float) -> None:
        if not isinstance(value, int | float) or not 1 <= value < 2**60:
            raise UsageError(f"constrain.limits.{name} must be a number from 1 to 2**60, not {shown(value)}")
        object.__setattr__(self, name, int(value))

    def exceeded(self, name: str, what: str) -> LimitError:
        """The error for `what` being past the limit called `name`."""
        return LimitError(f"{what}: past the limit of {getattr(self, name):,}; raise constrain.limits.{name}")


limits = Limits()
