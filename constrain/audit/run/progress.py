"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 15


@contextmanager
def progress_bar(
    name: str, done: int, total: int, *, shown: bool, unit: str = "cases"
) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each case."""
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
    console.print(f"{name}: resuming after {done:,} of {total:,} {unit}" if done else f"{name}: loading")
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress(*columns, console=console, disable=not (shown and console.is_terminal)) as bar:
        task = bar.add_task(name, completed=done, total=total)
        logged = started = 0.0
        first = done + 1

        def advance() -> None:
            nonlocal done, logged, started
            done, now = min(done + 1, total), time.monotonic()
            bar.update(task, completed=done)
            # The clock starts at the first result, so that loading the model does not count.
            logged, started = logged or now, started or now
            if not console.is_terminal and (done == total or now - logged > _LOG_SECONDS):
                left = timedelta(seconds=round((now - started) / max(done - first, 1) * (total - done)))
                console.print(f"{name}: {done:,}/{total:,}" + f", about {left} left" * (done < total))
                logged = now

        yield advance
