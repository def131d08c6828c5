"""What settings of the decode loop cost or save: seconds, forward passes, and the time outside them.

    python -m bench.decoding

Each row runs its prompts one at a time on one thread, in CPU time. The settings take turns.
"""

import argparse
import time
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import constrain
from bench.timing import print_table
from bench.workloads import EXTRACTION, PASSAGES, PEOPLE, PERSON, TICKETS
from constrain.backends.transformers import paged
from constrain.backends.transformers.stock import runner


def answer(lm: constrain.models.Model, system: str, prompt: str, grammar: object) -> tuple[list[float], str]:
    """Seconds, seconds inside passes, passes and tokens; and the text."""
    counters = lm.engine.counters
    lm.engine.clear_cache()
    counters.seconds, counters.passes, counters.tokens = 0.0, 0, 0
    started = time.process_time()
    messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    text = str((lm.chat(messages) if system else lm + prompt) + grammar)
    return [time.process_time() - started, counters.seconds, counters.passes, counters.tokens], text


def compare(
    title: str, lms: dict[str, Any], system: str, prompts: list[str], grammar: object
) -> list[list[str]]:
    rounds = [[answer(lm, system, prompt, grammar) for lm in lms.values()] for prompt in prompts]
    rows = []
    for name, runs in zip(lms, zip(*rounds, strict=True), strict=True):
        seconds, inside, passes, tokens = np.mean([counts for counts, _ in runs], axis=0)
        same = sum(run[1] == others[0][1] for run, others in zip(runs, rounds, strict=True))
        figures = f"{seconds:.2f}", f"{passes:.1f}", f"{tokens:.0f}", f"{1 - inside / seconds:.1%}"
        rows.append([title, name, *figures, f"{same} of {len(runs)}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--prompts", type=int, default=2, help="how many prompts a row times")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    stock = constrain.models.Transformers(arguments.model, precision=arguments.precision)
    exact = constrain.models.Transformers(arguments.model, precision=arguments.precision, exact=True)
    person, count = constrain.json(schema=PERSON), arguments.prompts
    for lm in (stock, exact):
        answer(lm, "Warm up.", "Now.", constrain.json(schema={"type": "boolean"}))

    def with_options(lm: Any, **options: Any) -> Any:
        return constrain.models.from_backend(lm.engine, **options)

    drafts = {
        "default": stock,
        "`draft=True`": with_options(stock, draft=True),
        "`exact=True, draft=False`": with_options(exact, draft=False),
        "`exact=True`": exact,
    }
    stepwise = {"`jump_forward=False`": with_options(stock, jump_forward=False)}
    sampled = {"default": stock, "top-p": stock.with_sampling_params({"temperature": 0.8, "top_p": 0.95})}
    with (
        patch.object(runner, "perf_counter", time.process_time),
        patch.object(paged, "perf_counter", time.process_time),
    ):
        rows = compare("Quoting", drafts, "", PASSAGES[:count], constrain.gen(max_tokens=36))
        rows += compare("Extraction", drafts | stepwise, EXTRACTION, PEOPLE[:count], person)
        rows += compare("Free text", sampled, "Reply.", TICKETS[:count], constrain.gen(max_tokens=16))
    headings = ["Work", "Settings", "Seconds", "Passes", "Tokens", "Outside passes", "As the default"]
    print_table("The mean of one call, with no keys cached", headings, rows)


if __name__ == "__main__":
    main()
