"""Times masks: each is a fill, a test of the next token's bit, and an accept, called from Python."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np

from bench.engines import Engine, LLGuidance, Refused


@dataclass
class Timings:
    """Microseconds, for one grammar or for many."""

    masks: "array[float]" = field(default_factory=partial(array, "f"))
    first_masks: "array[float]" = field(default_factory=partial(array, "f"))

    @classmethod
    def pool(cls, parts: Sequence["Timings"]) -> "Timings":
        total = cls()
        for part in parts:
            total.masks += part.masks
            total.first_masks += part.first_masks
        return total

    def figures(self) -> list[float]:
        """The `HEADINGS`: of a mask, and then of compiling plus the first mask."""
        masks, first_masks = np.array(self.masks or [np.nan]), np.array(self.first_masks or [np.nan])
        return [
            masks.mean(),
            *np.percentile(masks, [50, 99, 99.9, 100]),
            *np.percentile(first_masks, [50, 99, 99.9]),
        ]


HEADINGS = ["Mask mean", "p50", "p99", "p99.9", "Worst", "First mask p50", "p99", "p99.9"]


def time_grammar(engine: Engine, build: Callable[[], Any], texts: Sequence[list[int]]) -> Timings | None:
    """Compile once and follow each valid text. None if the engine refuses the grammar or a text."""
    if isinstance(engine, LLGuidance):
        engine.forget()
    timings, words = Timings(), engine.mask.data
    started = perf_counter_ns()
    try:
        grammar = build()
        cursor = engine.start(grammar)
    except Refused:
        return None
    cursor.fill_mask()
    timings.first_masks.append((perf_counter_ns() - started) / 1000)
    for index, tokens in enumerate(texts):
        fill_mask, accept = engine.start(grammar) if index else cursor
        for token in tokens:
            started = perf_counter_ns()
            fill_mask()
            taken = words[token >> 5] >> (token & 31) & 1 and accept(token)
            timings.masks.append((perf_counter_ns() - started) / 1000)
            if not taken:
                return None
    return timings


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str | float]]) -> None:
    """As Markdown, ready for the docs."""

    def cell(value: str | float) -> str:
        return value if isinstance(value, str) else f"{value:,.1f}" if value < 100 else f"{value:,.0f}"

    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(cell, row))} |", flush=True)
