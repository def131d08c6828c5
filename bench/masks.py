"""Mask speed on MaskBench, beside llguidance, GLRMask and xgrammar.

Each schema is seen once, with free whitespace, by each engine in turn. Every token of its valid instances is
one mask. An engine's figures cover the schemas whose valid instances it accepts.
"""

import argparse
import gc
import json
import random
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from bench.conformance import Case, read_cases
from bench.engines import Constrain, Engine, GLRMask, LLGuidance, XGrammar
from bench.timing import HEADINGS, Timings, print_table, time_grammar
from bench.vocabularies import NAMES, Tokenizer, load_tokenizer

Results = dict[str, list[Timings | None]]

ENGINES: dict[str, Callable[[Tokenizer], Engine]] = {
    "constrain": Constrain,
    "llguidance": LLGuidance,
    "glrmask": GLRMask,
    "xgrammar": XGrammar,
    "xgrammar-dynamic": partial(XGrammar, dynamic=True),
}


def run(cases: list[Case], tokenizer: Tokenizer, names: list[str], renew_every: int) -> Results:
    results: Results = {name: [] for name in names}
    engines: dict[str, Engine] = {}
    for index, case in enumerate(cases):
        if index % renew_every == 0:
            engines = set_up(names, tokenizer, report=index == 0)
        valid = [test["data"] for test in case["tests"] if test["valid"]]
        texts = [tokenizer.encode(json.dumps(data, ensure_ascii=False)) for data in valid]
        for name, engine in engines.items():
            results[name].append(time_grammar(engine, partial(engine.compile_schema, case["schema"]), texts))
    return results


def set_up(names: list[str], tokenizer: Tokenizer, report: bool) -> dict[str, Engine]:
    engines = {}
    for name in names:
        started = time.perf_counter()
        engines[name] = ENGINES[name](tokenizer)
        if report:
            print(f"{name}: vocabulary set up in {time.perf_counter() - started:.2f} s", flush=True)
    return engines


def pooled(timings: list[Timings | None], chosen: list[bool]) -> Timings:
    return Timings.pool([each for each, wanted in zip(timings, chosen, strict=True) if each and wanted])


def report(title: str, results: Results, chosen: list[bool]) -> None:
    rows = []
    for name, timings in results.items():
        total = pooled(timings, chosen)
        rows.append([name, f"{len(total.first_masks):,}", f"{len(total.masks):,}", *total.figures()])
    print_table(f"{title} (microseconds)", ["Engine", "Schemas", "Masks", *HEADINGS], rows)


def plot(results: Results, chosen: list[bool], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    shares = np.geomspace(1, 1e-4, 400)
    for name, timings in results.items():
        axes.loglog(np.quantile(pooled(timings, chosen).masks, 1 - shares), shares, label=name)
    axes.set(xlabel="Microseconds for one mask", ylabel="Share of masks that take longer")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.masks", description=__doc__)
    parser.add_argument("maskbench", type=Path, help="JSON Lines of {name, schema, tests}, or .xz")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["constrain", "llguidance"])
    parser.add_argument("--vocabulary", choices=NAMES, default="llama3")
    parser.add_argument("--sample", type=int, help="use this many schemas, drawn with a fixed seed")
    parser.add_argument(
        "--largest",
        type=int,
        help="leave out schemas of more characters; xgrammar takes minutes to compile some",
    )
    parser.add_argument("--cold", action="store_true", help="set the vocabulary up again every 100 schemas")
    parser.add_argument("--plot", type=Path, help="write the distribution of mask times to this PNG file")
    arguments = parser.parse_args()

    cases = read_cases(arguments.maskbench)
    if arguments.largest:
        cases = [case for case in cases if len(json.dumps(case["schema"])) <= arguments.largest]
    cases = random.Random(0).sample(cases, min(arguments.sample or len(cases), len(cases)))
    tokenizer = load_tokenizer(arguments.vocabulary)
    warnings.simplefilter("ignore")
    # A program does not hold thousands of schemas for the collector to go through.
    gc.freeze()
    memory = psutil.Process().memory_info
    resident = memory().rss
    results = run(cases, tokenizer, arguments.engines, 100 if arguments.cold else len(cases))
    print(f"The process grew by {(memory().rss - resident) / 1e6:.0f} MB, the timings included")

    by_all = [all(row) for row in zip(*results.values(), strict=True)]
    report("The schemas that each engine accepts", results, [True] * len(cases))
    if len(results) > 1:
        report("The schemas that all accept", results, by_all)
    if arguments.plot:
        plot(results, by_all, arguments.plot)


if __name__ == "__main__":
    main()
