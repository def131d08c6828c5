"""`lm.map`: one grammar or program after many prompts."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from constrain._arguments import check_count, check_switch
from constrain.decoding.functions import function_job
from constrain.decoding.running import Run
from constrain.decoding.scheduler import Job, Scheduler
from constrain.dsl.lm import running
from constrain.dsl.lm.blocks import entered_blocks
from constrain.dsl.lm.captures import RunRecord
from constrain.dsl.lm.protocol import AnyLm, Messages
from constrain.dsl.values.grammars import Addable, Grammar, Program, as_grammar, read_string
from constrain.errors import ConstrainError, ConstrainWarning, UsageError


def map_prompts(
    lm: AnyLm,
    prompts: Iterable[Addable | Messages],
    grammar: Addable,
    batch_size: int,
    progress: bool | None,
) -> list[AnyLm | ConstrainError]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise UsageError(f"map takes a list of prompts, not one {type(prompts).__name__}")
    check_count("batch_size", batch_size, 1)
    check_switch("progress", progress)
    value = read_string(grammar) if isinstance(grammar, str) else grammar
    if not isinstance(value, Program):
        value = as_grammar(value, "the grammar of map")
    quiet = lm.copy()
    quiet.echo = False
    listed = list(prompts)
    finished = _rows(quiet, listed, value, batch_size)
    if sys.stderr.isatty() if progress is None else progress:
        from rich.console import Console
        from rich.progress import track

        finished = iter(track(finished, "map", total=len(listed), console=Console(stderr=True)))
    by_index = dict(finished)
    rows = [by_index[index] for index in range(len(listed))]
    for row in rows:
        if not isinstance(row, ConstrainError):
            row.echo = lm.echo
    if failed := [index for index, row in enumerate(rows) if isinstance(row, ConstrainError)]:
        message = f"{len(failed)} of {len(rows)} rows hold an error; row {failed[0]}: {rows[failed[0]]}"
        warnings.warn(message, ConstrainWarning, stacklevel=3)
    return rows


def _rows(
    lm: AnyLm, prompts: Sequence[Addable | Messages], value: Grammar | Program, batch_size: int
) -> Iterator[tuple[int, AnyLm | ConstrainError]]:
    """Each row with its index, as it finishes."""
    between_turns = cache(lambda: lm._with(running.end_turn(lm._state, entered_blocks.get(), None)))

    def begin(prompt: Any) -> AnyLm:
        row: AnyLm = between_turns().chat(prompt) if isinstance(prompt, list | tuple) else lm + prompt
        return row + value if isinstance(value, Program) or row._state.steps is not None else row

    def job(prompt: Addable | Messages) -> Job[AnyLm]:
        row = yield from function_job(lm.engine, partial(begin, prompt))
        if isinstance(value, Program) or row._state.steps is not None:
            return row
        state, node = running.add_prompt(row._state, value, None)
        if node is None:
            return row._with(state)
        result = yield from Run(state.context, node, state.settings, batched=True).until_text_is_known()
        return row._with(running.add_run(state, RunRecord(state.context, node, state.settings, result)))

    for index, task in Scheduler(lm.engine, batch_size).run(map(job, prompts)):
        yield index, _row_error(task.error) if task.error else task.result()


def _row_error(error: Exception) -> ConstrainError:
    """What a row that failed holds: an error of ours, with any other as its cause."""
    if isinstance(error, ConstrainError):
        return error
    ours = ConstrainError(f"{type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours
