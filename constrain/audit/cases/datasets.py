"""Cases from a data set as it was published: a template over its columns, and one constraint for all rows."""

import json
import os
import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from constrain._arguments import check_count, check_path, shown
from constrain.audit.cases.case import OF_A_CHAT, Case, errors_at
from constrain.audit.cases.files import FileCases, as_text, make_cases, read_table
from constrain.audit.cases.values import folded
from constrain.chat import read_messages
from constrain.errors import CaseError, UsageError

_PLACEHOLDER = re.compile(r"\{([^\W\d][\w .-]*)\}")


class _Row(NamedTuple):
    line: int
    turns: list[dict[str, Any]]
    """The template, filled in. A prompt is one turn."""

    answer: str | None


def read_dataset(
    path: str | os.PathLike[str],
    template: str | Sequence[Mapping[str, Any]],
    *,
    answer: str | None = None,
    options: Sequence[str] | Mapping[str, str] | None = None,
    schema: dict[str, Any] | None = None,
    method: str | None = None,
    instruction: str = "",
    shots: int = 0,
    limit: int | None = None,
    seed: int = 0,
    **chat: Any,
) -> list[Case]:
    """A seeded sample of a CSV or JSON file's rows, stratified by label. A larger `limit` extends a smaller.

    `template` is a prompt or a list of messages, in which `{name}` stands for a column. The column `answer`
    holds the expected answers. The constraint is the `schema`, or a select over the `options`, which by
    default are that column's values; a mapping gives each value another spelling. `shots` rows become
    examples and are not among the cases. The `instruction` comes first, with `{options}` filled in.

    With messages, the other keywords are a case's own, such as `tools` and `template_variables`. Without
    `options` or a `schema`, tools are the constraint, and the answers are calls or the names of tools.
    """
    for unknown in chat.keys() - set(OF_A_CHAT):
        raise UsageError(f"read_dataset() has no argument {unknown!r}")
    chat = {name: value for name, value in chat.items() if value is not None}
    if chat and isinstance(template, str):
        raise UsageError(f"{min(chat)} needs messages as the template, not a prompt")
    calls_tools = "tools" in chat and options is None and schema is None
    if calls_tools and shots:
        raise UsageError("shots do not apply to tools: write solved examples into the messages")
    path = check_path("path", path)
    turns = _turns(template)
    _check_arguments(answer, options, schema, instruction)
    check_count("shots", shots)
    if answer is None and (shots or not (calls_tools or options is not None or schema is not None)):
        raise UsageError(
            "name the column that holds the answer; only options, a schema or tools, with no shots, need none"
        )
    rows = _read(path, turns, answer, options)
    labels = None if schema is not None or calls_tools else _labels(rows, options)
    if check_count("seed", seed) >= 2**64 or shots >= len(rows):
        raise UsageError(f"seed must be below 2**64, and shots below the file's {len(rows):,} rows")
    examples, sample = _draw(rows, shots, random.Random(seed), stratified=labels is not None)
    instruction = instruction.replace("{options}", ", ".join(labels or ()))
    # After "Intent:" a model writes a space and the label as one token.
    space = " " if isinstance(template, str) and labels and not template[-1].isspace() else ""
    constraint = {"schema": schema} if labels is None else {"select": [space + each for each in labels]}

    def fields(row: _Row) -> dict[str, Any]:
        expected = None if row.answer is None else space + row.answer
        common = {"id": f"line-{row.line}", "expected": expected, "method": method, **constraint, **chat}
        if not isinstance(template, str):
            return common | {"messages": _conversation(instruction, examples, row)}
        solved = [f"{each.turns[0]['content']}{space}{each.answer}" for each in examples]
        prompt = "\n\n".join(filter(None, [instruction, *solved, row.turns[0]["content"]]))
        return common | {"prompt": prompt, "as_text": True}

    taken = sample[: None if limit is None else check_count("limit", limit, 1)]
    with errors_at(path):
        return FileCases(make_cases(((f"line {row.line}", fields(row)) for row in taken), path), len(sample))


def _turns(template: Any) -> list[dict[str, Any]]:
    try:
        turns = read_messages(
            [{"role": "user", "content": template}] if isinstance(template, str) else template
        )
    except UsageError as error:
        raise UsageError(f"the template is neither a prompt nor messages: {error}") from None
    if not any(_PLACEHOLDER.search(turn["content"]) for turn in turns):
        raise UsageError("the template names no column; write one in braces, as in {text}")
    return turns


def _check_arguments(answer: object, options: Any, schema: object, instruction: object) -> None:
    if not isinstance(answer, str | None) or not isinstance(instruction, str):
        raise UsageError("answer and instruction must be strings")
    if options is not None:
        is_many = isinstance(options, Mapping | list | tuple) and len(options) > 0
        texts = [*options, *(options.values() if isinstance(options, Mapping) else ())] if is_many else [None]
        if not all(isinstance(each, str) for each in texts):
            raise UsageError(f"options must be a list or a mapping of strings, not {shown(options)}")
        if schema is not None:
            raise UsageError("give options or a schema, not both")


def _read(
    path: os.PathLike[str], turns: list[dict[str, Any]], answer: str | None, options: object
) -> list[_Row]:
    named = {name.lower() for turn in turns for name in _PLACEHOLDER.findall(turn["content"])}
    columns = named | ({answer.lower()} if answer else set())
    rows = []
    for line, row in read_table(path, columns):
        cells = {name.lower(): as_text(value) for name, value in row.items()}
        for name in sorted(named - cells.keys()):
            raise CaseError(f"{path}: line {line}: there is nothing in the column {name!r}")
        filled = [turn | {"content": _fill(turn["content"], cells)} for turn in turns]
        label = cells[answer.lower()].strip() if answer and answer.lower() in cells else None
        rows.append(_Row(line, filled, options.get(label, label) if isinstance(options, Mapping) else label))
    return rows


def _fill(template: str, cells: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: cells[match[1].lower()], template)


def _labels(rows: list[_Row], options: Sequence[str] | Mapping[str, str] | None) -> list[str]:
    if options is not None:
        return list(dict.fromkeys(options.values() if isinstance(options, Mapping) else options))
    labels = sorted({row.answer for row in rows if row.answer})
    if labels and all(label.startswith("{") for label in labels):
        raise UsageError(
            f"the answers look like JSON, as {json.dumps(labels[0][:40])} does; give their schema"
        )
    first_rows: dict[str, _Row] = {}
    for row in rows:
        if row.answer and (first := first_rows.setdefault(folded(row.answer), row)).answer != row.answer:
            raise UsageError(
                f"line {row.line}: the label {row.answer!a:.60} looks like {first.answer!a:.60} of line "
                f"{first.line}; spell them alike, or give the options if they are two"
            )
    return labels


def _draw(
    rows: list[_Row], shots: int, chance: random.Random, *, stratified: bool
) -> tuple[list[_Row], list[_Row]]:
    """The few-shot examples, taken from each label in turn, and the other rows.

    Those are ordered so that the first N hold the labels in the file's proportions, for any N.
    """
    strata: defaultdict[object, list[_Row]] = defaultdict(list)
    for row in chance.sample(rows, len(rows)):
        strata[row.answer if stratified else None].append(row)
    ranked = [(rank, len(group), row) for group in strata.values() for rank, row in enumerate(group)]
    examples = [row for _, _, row in sorted(ranked, key=lambda each: each[0]) if row.answer][:shots]
    chance.shuffle(examples)
    ranked.sort(key=lambda each: (each[0] + chance.random()) / each[1])
    shown_before = [each.turns for each in examples]
    return examples, [row for _, _, row in ranked if row.turns not in shown_before]


def _conversation(instruction: str, examples: list[_Row], row: _Row) -> list[dict[str, Any]]:
    """An example repeats the template's last message, and has its answer as the assistant's."""
    system = [{"role": "system", "content": instruction}] if instruction else []
    solved = [
        turn
        for each in examples
        for turn in (each.turns[-1], {"role": "assistant", "content": each.answer or ""})
    ]
    return [*system, *row.turns[:-1], *solved, row.turns[-1]]
