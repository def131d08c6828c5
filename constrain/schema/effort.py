"""Holds one compilation within `limits.schema_expansion`."""

from collections.abc import Callable

from constrain._limits import limits


class Effort:
    """`place` gives the pointer of the subschema that is being worked on."""

    def __init__(self) -> None:
        self.place: Callable[[], str] = lambda: "#"
        self._alternatives = 0

    def spend(self, alternatives: int) -> None:
        self._alternatives += alternatives
        if self._alternatives > limits.schema_expansion:
            raise limits.exceeded("schema_expansion", f"near {self.place()}, the alternatives of this schema")
