"""Counts a reader's work on one regex or grammar against `limits.search_states`."""

from constrain._limits import limits


class Budget:
    def __init__(self, what: str) -> None:
        self._what = what
        self._left = limits.search_states

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise limits.exceeded("search_states", f"the work on {self._what}")
