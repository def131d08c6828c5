"""Whole programs beside guidance, on one model object in one process: time, forward passes and tokens.

    pip install --target build/guidance guidance==0.3.1
    PYTHONPATH=build/guidance python -m bench.end_to_end

The sides take turns. Each of our runs gets a new exact backend, warmed up on other grammars, so it finds no
keys, masks or tokenised text of an earlier one. guidance runs with its display and monitoring off, which is
its fastest, and gives no probabilities.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import guidance
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import constrain
from bench.workloads import EXTRACTION, LABELS, PEOPLE, PERSON, ROUTING, TICKETS
from constrain.backends.transformers import paged


class Run(NamedTuple):
    seconds: float
    passes: int
    tokens: int
    outside: float
    """The share of the time that lay outside forward passes."""

    answers: list[str]


def ask(library, lm, question, grammar):
    with library.user():
        lm += question
    with library.assistant():
        lm += grammar
    return lm


def instructed(library, lm, instruction):
    with library.system():
        lm += instruction
    return lm


def one_by_one(library, lm, instruction, questions, grammar):
    lm = instructed(library, lm, instruction)
    return (ask(library, lm, question, grammar) for question in questions)


def mapped(library, lm, instruction, questions, grammar):
    prompts = [[{"role": "user", "content": question}] for question in questions]
    return instructed(library, lm, instruction).map(prompts, grammar, progress=False)


def route(drive, library, lm):
    answers = []
    for row in drive(library, lm, ROUTING, TICKETS, library.select(LABELS, name="label")):
        answers.append(row["label"])
        if library is constrain:
            row.probabilities("label")
    return answers


def extract(drive, library, lm):
    grammar = library.json("person", schema=PERSON, temperature=0.0)
    return [row["person"] for row in drive(library, lm, EXTRACTION, PEOPLE, grammar)]


def warm_up(library, lm) -> None:
    ask(library, lm, "Warm up.", library.select(["one two", "three"]))
    ask(library, lm, "Warm up.", library.json(schema={"type": "boolean"}))


def time_ours(model, tokenizer, program, clock) -> Run:
    lm = constrain.models.Transformers(model, tokenizer, exact=True)
    warm_up(constrain, lm)
    lm.map(["Warm", "up"], constrain.gen(max_tokens=2), progress=False)
    # What the last run and the loading have left is not this run's to collect.
    gc.collect()
    lm.engine.clear_cache()
    counters = lm.engine.counters
    counters.passes, counters.tokens, counters.seconds = 0, 0, 0.0
    with patch.object(paged, "perf_counter", clock):
        started = clock()
        answers = program(constrain, lm)
        seconds = clock() - started
    return Run(seconds, counters.passes, counters.tokens, 1 - counters.seconds / seconds, answers)


def time_guidance(lm, program, clock) -> Run:
    engine = lm.engine
    engine._past_key_values, engine._cached_token_ids, engine._cached_logits = None, [], None
    sizes, stamps = [], []

    def before(_module, _args, keywords):
        sizes.append(keywords["input_ids"].shape[1])
        stamps.append(-clock())

    with (
        engine.model_obj.register_forward_pre_hook(before, with_kwargs=True),
        engine.model_obj.register_forward_hook(lambda *_: stamps.append(clock())),
    ):
        started = clock()
        answers = program(guidance, lm)
        seconds = clock() - started
    return Run(seconds, len(sizes), sum(sizes), 1 - sum(stamps) / seconds, answers)


def adapt_crop() -> None:
    """guidance 0.3.1 passes the length to keep; transformers now wants the number to remove, negated."""
    crop = DynamicCache.crop
    DynamicCache.crop = lambda cache, length: crop(cache, length - cache.get_seq_length())


def compare(title: str, sides: dict[str, Callable[[], Run]], repeats: int) -> None:
    rounds = [[side() for side in sides.values()] for _ in range(repeats)]
    for name, runs in zip(sides, zip(*rounds, strict=True), strict=True):
        ratios = sorted(others[0].seconds / run.seconds for others, run in zip(rounds, runs, strict=True))
        same = sum(a == b for a, b in zip(runs[0].answers, rounds[0][0].answers, strict=True))
        print(
            f"| {title} | {name} | {statistics.median(run.seconds for run in runs):.2f} "
            f"| {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) "
            f"| {runs[0].passes} | {runs[0].tokens} | {statistics.median(run.outside for run in runs):.1%} "
            f"| {same} of {len(runs[0].answers)} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="with one thread the times are CPU time")
    parser.add_argument("--only", choices=["tickets", "json"])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    clock = time.process_time if arguments.threads == 1 else time.perf_counter

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    theirs = guidance.models.Transformers(model, tokenizer, echo=False, enable_monitoring=False)
    adapt_crop()
    warm_up(guidance, theirs)

    print(
        "| Work | Engine | Seconds | Times faster (range) | Passes | Tokens | Outside passes | As guidance |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    work = {"tickets": (f"{len(TICKETS)} tickets", route), "json": (f"{len(PEOPLE)} extractions", extract)}
    for key, (title, program) in work.items():
        if arguments.only in (None, key):
            sides = {
                "guidance": partial(time_guidance, theirs, partial(program, one_by_one), clock),
                "one call each": partial(time_ours, model, tokenizer, partial(program, one_by_one), clock),
                "`lm.map`": partial(time_ours, model, tokenizer, partial(program, mapped), clock),
            }
            compare(title, sides, arguments.repeats)


if __name__ == "__main__":
    main()
