"""Counts a reader's work on one regex or grammar against `limits.search_states`."""

from constrain._limits import limits


class Budget:
    def __init__(self, what: str) -> None:
        self._what = what
        self._left = limits.search_states

    def foresee(self, factor: float) -> None:
        """Raise now if a tenth is spent, and to multiply the work by `factor` would pass the limit."""
        spent = limits.search_states - self._left
        if 10 * spent > limits.search_states and factor * spent > limits.search_states:
            self.spend(self._left + 1)

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise limits.exceeded("search_states", f"the work on {self._what}")
