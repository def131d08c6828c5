"""When whole-answer search pays: accuracy and cost of greedy, likelihood and particles, and of `lm.map`.

    python -m bench.search TASKS banking77 --rows 48

TASKS is a folder with banking77.csv, snips-intents.csv, snips-ratings.csv and bfcl.jsonl.xz. The measurement is
one of those names, or `program`. Each method takes the first rows one at a time, with a cache of its own that
already holds the instruction. Seconds are CPU time on one thread.
"""

import argparse
import csv
import json
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import constrain
from bench.chat_formats import json_schema, read_lines
from bench.timing import print_table
from constrain.audit.compare.statistics import difference, interval, rate

METHODS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "likelihood": {"method": "likelihood"},
    "particles=8": {"particles": 8},
}
SLOTS = (
    "object_name",
    "object_select",
    "object_type",
    "object_part_of_series_type",
    "rating_value",
    "rating_unit",
    "best_rating",
)


class Row(NamedTuple):
    instruction: str
    prompt: str
    grammar: Callable[..., Any]
    is_right: Callable[[str], bool]


def read_csv(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def one_of(labels: list[str], **method: Any) -> Any:
    if "particles" in method:
        return constrain.regex("|".join(map(re.escape, labels)), name="answer", **method)
    return constrain.select(labels, name="answer", **method)


def intents(path: Path) -> Iterator[Row]:
    """The labels are listed, and the last three rows are solved examples."""
    rows = read_csv(path)
    labels = sorted({f" {label}" for _, label in rows})
    examples = "".join(f"Request: {text}\nIntent: {label}\n\n" for text, label in rows[-3:])
    instruction = f"Give the intent of each request. The intents are:{','.join(labels)}.\n\n{examples}"
    for text, label in rows[:-3]:
        yield Row(instruction, f"Request: {text}\nIntent:", partial(one_of, labels), f" {label}".__eq__)


def ratings(path: Path) -> Iterator[Row]:
    """The last five rows are solved examples. Every slot must be right, in any case of letters."""

    def slots(text: str) -> dict[str, str]:
        given = json.loads(text)
        return {slot: given[slot] for slot in SLOTS if slot in given}

    def is_right(expected: str, answer: str) -> bool:
        return slots(answer.lower()) == slots(expected.lower())

    rows = read_csv(path)
    strings = {slot: {"type": "string"} for slot in SLOTS}
    schema = {"type": "object", "properties": strings, "additionalProperties": False}
    grammar = partial(constrain.json, "answer", schema=schema, max_tokens=80)
    examples = "".join(f"Request: {text}\n{json.dumps(slots(answer))}\n\n" for text, answer in rows[-5:])
    for text, answer in rows[:-5]:
        yield Row(
            f"Give each request's slots.\n\n{examples}",
            f"Request: {text}\n",
            grammar,
            partial(is_right, answer),
        )


def calls(path: Path) -> Iterator[Row]:
    """The questions with one function and one call. Every argument must have a value that BFCL accepts."""

    def is_right(accepted: dict[str, list[Any]], answer: str) -> bool:
        given = json.loads(answer)
        return given.keys() <= accepted.keys() and all(
            given.get(key, "") in accepted[key] for key in accepted
        )

    instruction = (
        "Give the arguments that answer each question.\n\nFunction: get_weather(city: The city. days: How many "
        'days ahead.)\nQuestion: Will it rain in Oslo in 2 days?\n{"city": "Oslo", "days": 2}\n\n'
    )
    for row in read_lines(str(path)):
        if row["id"].startswith("simple"):
            [function], [call] = row["function"], row["ground_truth"]
            schema = json_schema(function["parameters"]) | {"additionalProperties": False}
            listed = " ".join(f"{key}: {each['description']}" for key, each in schema["properties"].items())
            prompt = f"Function: {function['name']}({listed})\nQuestion: {row['question'][0][0]['content']}\n"
            grammar = partial(constrain.json, "answer", schema=schema, max_tokens=80)
            yield Row(instruction, prompt, grammar, partial(is_right, call[function["name"]]))


TASKS = {
    "banking77": (intents, "banking77.csv"),
    "snips-intents": (intents, "snips-intents.csv"),
    "snips-ratings": (ratings, "snips-ratings.csv"),
    "bfcl": (calls, "bfcl.jsonl.xz"),
}


def measured(lm: Any, work: Callable[[], Any]) -> tuple[Any, list[float]]:
    """What `work` returns, and its passes, tokens and seconds."""
    counters = lm.engine.counters
    before = np.array([counters.passes, counters.tokens, time.process_time()])
    value = work()
    return value, (np.array([counters.passes, counters.tokens, time.process_time()]) - before).tolist()


def after_instruction(model: Any, instruction: str) -> Any:
    """An `lm` whose cache holds the instruction and nothing else."""
    lm = constrain.models.from_backend(model.engine.replica()) + instruction
    _ = lm + constrain.gen(max_tokens=1)
    return lm


def accuracy(right: list[bool], greedy: list[bool]) -> list[str]:
    gained, lost = (
        sum(a > b for a, b in zip(*pair, strict=True)) for pair in ((right, greedy), (greedy, right))
    )
    change = difference(gained, lost, len(right))
    paired = f"+{gained} -{lost} ({100 * change.low:+.0f} to {100 * change.high:+.0f})"
    return [
        f"{sum(right)} of {len(right)} ({interval(rate(sum(right), len(right)))})",
        paired * (right is not greedy),
    ]


def compare_methods(model: Any, task: str, rows: list[Row]) -> None:
    lms = {name: after_instruction(model, rows[0].instruction) for name in METHODS}
    right: dict[str, list[bool]] = {name: [] for name in (*METHODS, "the heaviest particle")}
    costs: dict[str, list[list[float]]] = {name: [] for name in METHODS}
    proved = []
    for seed, row in enumerate(rows):
        for name, method in METHODS.items():
            lm, grammar = lms[name].with_sampling_params({"seed": seed}) + row.prompt, row.grammar(**method)
            out, cost = measured(lm, partial(lm.__add__, grammar))
            right[name].append(row.is_right(out["answer"]))
            costs[name].append(cost)
            if "particles" in method:
                right["the heaviest particle"].append(
                    row.is_right(next(iter(out.answers("answer")), out["answer"]))
                )
            elif method and TASKS[task][0] is not intents:
                proved.append(out.answers("answer").proved)
    means = {name: np.mean(each, axis=0) for name, each in costs.items()}
    table = []
    for name, marks in right.items():
        passes, tokens, seconds = means.get(name, means["particles=8"])
        cost = [f"{passes:.1f}", f"{tokens:.0f}", f"{seconds:.2f}", f"{seconds / means['greedy'][2]:.1f}"]
        table.append([name, *accuracy(marks, right["greedy"]), *cost])
    headings = ["Method", "Right", "Against greedy", "Passes", "Tokens", "CPU seconds", "Times greedy"]
    print_table(f"{task}, the mean cost of a row", headings, table)
    if proved:
        print(f"\nThe search proved {sum(proved)} of {len(proved)} answers best.")


@constrain.guidance
def triage(lm: Any, request: str) -> Any:
    lm += f"Request: {request}\nSummary: The user wants to" + constrain.gen(
        "summary", stop="\n", max_tokens=16
    )
    lm += "\nKind:" + constrain.select([" media", " booking", " information"], name="kind")
    question = "Place" if lm["kind"] == " booking" else "Subject"
    return lm + f"\n{question}:" + constrain.gen("detail", stop="\n", max_tokens=8)


def compare_batching(model: Any, requests: list[str]) -> None:
    instruction = (
        "Request: Play Abbey Road\nSummary: The user wants to listen to the album Abbey Road.\nKind: media\n"
        "Subject: Abbey Road\n\nRequest: a table for two in Rome\nSummary: The user wants to reserve a table "
        "for two people in Rome.\nKind: booking\nPlace: Rome\n\n"
    )
    programs = [triage(request) for request in requests]
    alone, batched = after_instruction(model, instruction), after_instruction(model, instruction)
    expected, slow = measured(alone, lambda: [alone + program for program in programs])
    rows, fast = measured(batched, lambda: batched.map(programs, batch_size=len(programs)))
    same = sum(str(row) == str(other) for row, other in zip(rows, expected, strict=True))
    table = [
        [name, f"{passes:.0f}", f"{tokens:.0f}", f"{seconds:.1f}", f"{slow[2] / seconds:.1f}"]
        for name, (passes, tokens, seconds) in (("row by row", slow), ("`lm.map`", fast))
    ]
    title = f"A three-step program over {len(rows)} rows, of which {same} came out the same"
    print_table(title, ["Run", "Passes", "Tokens", "CPU seconds", "Times as fast"], table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", type=Path)
    parser.add_argument("measurements", nargs="+", choices=[*TASKS, "program"])
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model = constrain.models.Transformers(arguments.model, exact=True)
    for name in arguments.measurements:
        if name == "program":
            rows = read_csv(arguments.tasks / "snips-intents.csv")[: arguments.rows]
            compare_batching(model, [text for text, _ in rows])
        else:
            read, file = TASKS[name]
            compare_methods(model, name, list(islice(read(arguments.tasks / file), arguments.rows)))


if __name__ == "__main__":
    main()
