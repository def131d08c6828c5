"""When whole-answer search pays: accuracy and cost of greedy, likelihood and particles, and of `lm.map`.

    python -m bench.search TASKS banking77 --rows 48 --progress search.jsonl

TASKS is a folder with banking77.csv, snips-intents.csv, snips-ratings.csv and bfcl.jsonl.xz. A measurement is
one of those names, or `program`. Each method takes the first rows one at a time, with a cache of its own that
already holds the instruction. Seconds are CPU time on one thread, and wall time with more `--threads`. With
`--progress`, a run that was stopped goes on where it was.
"""

import argparse
import csv
import json
import re
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import constrain
from bench.chat_formats import read_lines
from bench.timing import print_table
from constrain.audit.compare.statistics import difference, interval, rate
from constrain.backends.base import Feed
from examples.audit_tools import json_schema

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
    grammar: partial[Any]
    is_right: Callable[[str], bool]


def read_csv(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def one_of(labels: list[str], **method: Any) -> Any:
    if "particles" in method:
        return constrain.regex("|".join(map(re.escape, labels)), name="answer", **method)
    return constrain.select(labels, name="answer", **method)


def intents(path: Path) -> Iterator[Row]:
    """The labels are listed, and the last 14 rows are solved examples."""
    rows = read_csv(path)
    labels = sorted({f" {label}" for _, label in rows})
    examples = "".join(f"Request: {text}\nIntent: {label}\n\n" for text, label in rows[-14:])
    instruction = f"Give the intent of each request. The intents are:{','.join(labels)}.\n\n{examples}"
    for text, label in rows[:-14]:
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
        "Give the arguments that answer each question.\n\n"
        "Function: get_weather(city: The city. days: How many days ahead.)\n"
        'Question: Will it rain in Oslo in 2 days?\n{"city": "Oslo", "days": 2}\n\n'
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


class Bench:
    """Measures each piece of work once, and keeps the figures in the progress file if there is one."""

    def __init__(self, model: str, precision: str, progress: Path | None) -> None:
        self._name, self._precision, self._progress = model, precision, progress
        self._known = dict(read_lines(str(progress))) if progress and progress.exists() else {}
        self._lms: dict[tuple[str, str], Any] = {}

    @cached_property
    def _model(self) -> Any:
        return constrain.models.Transformers(self._name, precision=self._precision, exact=True)

    def measure(self, method: str, row: str, instruction: str, work: Callable[[Any], Any]) -> list[Any]:
        """What `work` returns for an `lm` after the instruction, and its passes, tokens and seconds."""
        if (key := f"{self._name} {self._precision} {method} {row}") not in self._known:
            lm = self._after(instruction, method)
            before, value = self._work_done(), work(lm)
            self._known[key] = [value, (self._work_done() - before).tolist()]
            if self._progress:
                with self._progress.open("a", encoding="utf-8") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]

    def _work_done(self) -> Any:
        counters = self._model.engine.counters
        clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
        return np.array([counters.passes, counters.tokens, clock()])

    def _after(self, instruction: str, method: str) -> Any:
        if (instruction, method) not in self._lms:
            engine, feed = self._model.engine, Feed((self._model + instruction).token_ids)
            replica = engine.replica()
            replica.import_cache(feed, engine.export_cache(feed))
            self._lms = {key: lm for key, lm in self._lms.items() if key[0] == instruction}
            self._lms[instruction, method] = constrain.models.from_backend(replica) + instruction
        return self._lms[instruction, method]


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


def answer(row: Row, method: dict[str, Any], seed: int, lm: Any) -> dict[str, Any]:
    out = lm.with_sampling_params({"seed": seed}) + row.prompt + row.grammar(**method)
    text = out["answer"]
    if not method or (row.grammar.func is one_of and "particles" not in method):
        return {"text": text}
    answers = out.answers("answer")
    return {"text": text, "heaviest": next(iter(answers), text), "proved": answers.proved}


def compare_methods(bench: Bench, task: str, rows: list[Row]) -> None:
    right: dict[str, list[bool]] = {name: [] for name in (*METHODS, "their heaviest answer")}
    costs: dict[str, list[list[float]]] = {name: [] for name in METHODS}
    proved = []
    for index, row in enumerate(rows):
        for name, method in METHODS.items():
            work = partial(answer, row, method, index)
            found, cost = bench.measure(name, f"{task} {index}", row.instruction, work)
            right[name].append(row.is_right(found["text"]))
            costs[name].append(cost)
            if "particles" in method:
                right["their heaviest answer"].append(row.is_right(found["heaviest"]))
            elif "proved" in found:
                proved.append(found["proved"])
    means = {name: np.mean(each, axis=0) for name, each in costs.items()}
    table = []
    for name, marks in right.items():
        passes, tokens, seconds = means.get(name, means["particles=8"])
        cost = [f"{passes:.1f}", f"{tokens:.0f}", f"{seconds:.2f}", f"{seconds / means['greedy'][2]:.1f}"]
        table.append([name, *accuracy(marks, right["greedy"]), *cost])
    headings = ["Method", "Right", "Against greedy", "Passes", "Tokens", "Seconds", "Times greedy"]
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


def compare_batching(bench: Bench, requests: list[str]) -> None:
    instruction = (
        "Request: Play Abbey Road\nSummary: The user wants to listen to the album Abbey Road.\nKind: media\n"
        "Subject: Abbey Road\n\nRequest: a table for two in Rome\nSummary: The user wants to reserve a table "
        "for two people in Rome.\nKind: booking\nPlace: Rome\n\n"
    )
    programs = [triage(request) for request in requests]
    alone = [
        bench.measure("alone", f"program {index}", instruction, lambda lm, each=each: str(lm + each))
        for index, each in enumerate(programs)
    ]
    rows, fast = bench.measure(
        "map",
        f"program {len(programs)}",
        instruction,
        lambda lm: [*map(str, lm.map(programs, batch_size=32))],
    )
    slow = np.sum([cost for _, cost in alone], axis=0)
    same = sum(row == text for row, (text, _) in zip(rows, alone, strict=True))
    table = [
        [name, f"{passes:.0f}", f"{tokens:.0f}", f"{seconds:.1f}", f"{slow[2] / seconds:.1f}"]
        for name, (passes, tokens, seconds) in (("row by row", slow), ("`lm.map`", fast))
    ]
    title = f"A three-step program over {len(rows)} rows, of which {same} came out the same"
    print_table(title, ["Run", "Passes", "Tokens", "Seconds", "Times as fast"], table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", type=Path)
    parser.add_argument("measurements", nargs="+", choices=[*TASKS, "program"])
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--progress", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    bench = Bench(arguments.model, arguments.precision, arguments.progress)
    for name in arguments.measurements:
        if name == "program":
            rows = read_csv(arguments.tasks / "snips-intents.csv")[: arguments.rows]
            compare_batching(bench, [text for text, _ in rows])
        else:
            read, file = TASKS[name]
            compare_methods(bench, name, list(islice(read(arguments.tasks / file), arguments.rows)))


if __name__ == "__main__":
    main()
