"""Counts the alternatives of one compilation against `limits.schema_expansion`, and forecasts an overrun."""

import random
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import TypeVar

from constrain._limits import limits
from constrain.schema.sets.terms import MOST_COMPARED

_Case = TypeVar("_Case")
_Factor = TypeVar("_Factor")
_Result = TypeVar("_Result")

_PAIRS_PER_ALTERNATIVE = 10
_SAMPLE = 7
_RECENT = 3
# The first cases fill caches and so cost more. No forecast is made from them while this little is spent.
_SAFE_SHARE = 1 / 25


class ExpansionBudget:
    """`place` gives the pointer of the subschema that is being worked on."""

    def __init__(self) -> None:
        self.place: Callable[[], str] = lambda: "#"
        self._alternatives = 0

    def spend(self, alternatives: int) -> None:
        self._alternatives += alternatives
        self._check(self._alternatives)

    def spend_on_pairs(self, shapes: int) -> None:
        """For testing whether each two of this many shapes are disjoint."""
        self.spend(shapes**2 // 2 // _PAIRS_PER_ALTERNATIVE)

    def multiply(
        self,
        cases: Sequence[_Case],
        factors: Sequence[_Factor],
        step: Callable[[Sequence[_Case], _Factor], Sequence[_Case]],
        few: int = MOST_COMPARED,
    ) -> Sequence[_Case]:
        """Apply `step` to `cases` with each factor in turn.

        Once there are more than `few` cases, and whenever they have doubled, a sample of them is run through
        the remaining factors to forecast the cost. Up to the default of `few`, general cases still absorb
        specific ones, which a sample would not show.
        """
        for index, factor in enumerate(factors):
            if len(cases) > few:
                few = 2 * len(cases)
                self._look_ahead(cases, factors[index:], step)
            cases = step(cases, factor)
        return cases

    def map(self, work: Callable[[_Case], _Result], cases: Sequence[_Case]) -> list[_Result]:
        """The result for each case. Raises once the latest costs show that the rest will not fit."""
        results, costs = [], []
        for case in cases:
            before = self._alternatives
            results.append(work(case))
            costs.append(self._alternatives - before)
            if len(costs) >= _RECENT and self._alternatives > _SAFE_SHARE * limits.schema_expansion:
                self.expect((len(cases) - len(costs)) * min(costs[-_RECENT:]))
        return results

    def expect(self, alternatives: int) -> None:
        """Raise now if this many more would pass the limit."""
        self._check(self._alternatives + alternatives)

    def _look_ahead(
        self,
        cases: Sequence[_Case],
        factors: Sequence[_Factor],
        step: Callable[[Sequence[_Case], _Factor], Sequence[_Case]],
    ) -> None:
        chance = random.Random(0)
        count, forecast = float(len(cases)), float(self._alternatives)
        for factor in factors:
            sample = chance.sample(cases, min(_SAMPLE, len(cases)))
            results: list[_Case] = []
            costs = []
            for case in sample:
                before = self._alternatives
                results += step([case], factor)
                costs.append(self._alternatives - before)
            # The median leaves out the work that is done once for all cases.
            forecast += count * median_low(costs)
            self._check(forecast)
            cases = results
            if not cases:
                return
            count *= len(cases) / len(sample)

    def _check(self, alternatives: float) -> None:
        if alternatives > limits.schema_expansion:
            raise limits.exceeded("schema_expansion", f"near {self.place()}, the alternatives of this schema")
