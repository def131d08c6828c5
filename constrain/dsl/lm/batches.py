"""`lm.map`: one grammar after many prompts."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from constrain.decoding.running import generate_many, row_error
from constrain.decoding.settings import check_count, check_switch
from constrain.dsl.lm import running
from constrain.dsl.lm.blocks import entered_blocks
from constrain.dsl.lm.captures import Output
from constrain.dsl.values.grammars import Addable, Grammar, Program, as_grammar, read_string
from constrain.errors import ConstrainError, ConstrainWarning, UsageError

if TYPE_CHECKING:
    from constrain.dsl.lm.model import Model

Messages = Sequence[Mapping[str, Any]]
_Model = TypeVar("_Model", bound="Model")


def map_prompts(
    lm: _Model,
    prompts: Iterable[Addable | Messages],
    grammar: Addable,
    batch_size: int,
    progress: bool | None,
) -> list[_Model | ConstrainError]:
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
    lm: _Model, prompts: Sequence[Addable | Messages], value: Grammar | Program, batch_size: int
) -> Iterator[tuple[int, _Model | ConstrainError]]:
    """Each row with its index, as it finishes. Programs and step callbacks are Python, so run row by row."""
    waiting = []
    between_turns = cache(lambda: lm._with(running.end_turn(lm._state, entered_blocks.get(), None)))
    for index, prompt in enumerate(prompts):
        try:
            row = between_turns().chat(prompt) if isinstance(prompt, list | tuple) else lm + prompt  # type: ignore[operator]
            if isinstance(value, Program) or row._state.steps is not None:
                yield index, row + value
                continue
            state, node = running.add_prompt(row._state, value, None)
        except Exception as error:  # A user's function can fail in any way, and must not lose the other rows.
            yield index, row_error(error)
            continue
        if node is None:
            yield index, lm._with(state)
        else:
            waiting.append((index, state, node))
    jobs = ((state.context, node, state.settings) for _, state, node in waiting)
    for position, result in generate_many(jobs, batch_size=batch_size):
        index, state, node = waiting[position]
        if isinstance(result, ConstrainError):
            yield index, result
        else:
            yield (
                index,
                lm._with(running.add_output(state, Output(state.context, node, state.settings, result))),
            )
