"""Tests the GPU path on this machine's card, measures it beside transformers, and writes one Markdown file.

    python -m bench.gpu

It downloads nothing: the model has a 7B's shape and seeded weights. With no GPU it runs a tiny model on the
CPU. Each part is a process with a time limit, so that one which crashes or hangs costs only its own figures.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from transformers.utils import logging

import constrain
from bench.synthetic import SHAPES, save_model
from bench.timing import print_table
from bench.workloads import EXTRACTION, PERSON
from constrain.audit import suite
from constrain.audit.run.environment import environment
from constrain.backends.base import Backend, Feed
from constrain.decoding import Context, Run, Settings

# No model can finish this within a measurement.
ENDLESS = {"type": "array", "items": PERSON, "minItems": 100}
CHANCE = random.Random(0)


def median_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The first round only warms up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def random_ids(backend: Backend, count: int) -> list[int]:
    """New at each call, so that no cache has them."""
    return CHANCE.choices(range(256, backend.vocabulary.size - 1), k=count)


def generate(backend: Backend, prompt_length: int, steps: int) -> None:
    ids = torch.tensor([random_ids(backend, prompt_length)], device=backend.model.device)
    lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
    backend.model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
    )


def decode(backend: Backend, grammar: constrain.Grammar, steps: int) -> None:
    """One pass a token, as in `generate`."""
    context = Context(backend).append(f"{CHANCE.random()} {EXTRACTION}\n")
    made = list(islice(Run(context, grammar.node, Settings(heal=False, jump_forward=False)), steps))
    assert len(made) == steps


def step_seconds(run: Callable[[int], None], steps: int) -> float:
    """Without the prompt's pass."""
    return (median_seconds(partial(run, 1 + steps)) - median_seconds(partial(run, 1))) / steps


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second. It is a little below a card's nominal bandwidth."""
    source = torch.ones(1 << (31 if device.type == "cuda" else 26), dtype=torch.uint8, device=device)
    return 2 * source.nbytes / median_seconds(partial(torch.empty_like(source).copy_, source))


def report_speed(stock: Backend, exact: Backend, args: argparse.Namespace) -> None:
    theirs = step_seconds(partial(generate, stock, 32), args.steps)
    ours = step_seconds(partial(decode, exact, constrain.json(schema=ENDLESS)), args.steps)
    their_prefill = median_seconds(partial(generate, stock, args.prefill, 1))
    our_prefill = median_seconds(lambda: exact.logits(Feed(random_ids(exact, args.prefill))).best())
    rows = [
        ["Decoding one stream, ours under a JSON Schema", 1 / theirs, 1 / ours, f"{theirs / ours:.2f}"],
        [
            f"Prefill of {args.prefill:,} tokens",
            args.prefill / their_prefill,
            args.prefill / our_prefill,
            f"{their_prefill / our_prefill:.2f}",
        ],
    ]
    print_table("Tokens a second:", ["", "`generate`", "constrain", "Ratio"], rows)
    read = stock.identity.memory_bytes - stock.model.get_input_embeddings().weight.nbytes
    bandwidth = copy_bandwidth(stock.model.device)
    share = read / ours / bandwidth
    print(f"\nDecoding reads the weights at {share:.0%} of a copy's {bandwidth / 1e9:,.0f} GB/s.")


def identical_trials(backend: Backend, trials: int) -> int:
    """A prompt in one pass, against the same in random chunks beside 0 to 63 other rows."""
    identical = 0
    for rows in np.linspace(1, 64, trials).round().astype(int).tolist():
        ids = random_ids(backend, CHANCE.randint(8, 200))
        expected = backend.stream().feed(ids).numpy()
        batch, place = backend.batch(), CHANCE.randrange(rows)
        feeds = [Feed(random_ids(backend, CHANCE.randint(1, 8))) for _ in range(rows)]
        feeds[place] = Feed()
        for start, end in pairwise(
            [0, *sorted(CHANCE.sample(range(1, len(ids) - 1), 2)), len(ids) - 1, len(ids)]
        ):
            feeds = [feed.then(ids[start:end] if row == place else ids[:1]) for row, feed in enumerate(feeds)]
            found = batch.logits(feeds)[place]
        identical += np.array_equal(found.numpy(), expected)
    return identical


def select_agreement(backend: Backend, cases: int) -> tuple[int, int]:
    """In how many cases `select` among fifty codes writes what free greedy does: alone, and in a batch."""
    lm, recalls = constrain.models.from_backend(backend, heal=False), suite("recall", cases)
    prompts = [case.prompt for case in recalls]
    free = [(lm + prompt + constrain.gen("code", max_tokens=2))["code"] for prompt in prompts]
    # Random weights recall nothing, so the codes that they write are put among the fifty.
    codes = list(dict.fromkeys([*free, *map(str.strip, recalls[0].select)]))[: max(50, cases)]
    select = constrain.select(sorted(codes), name="code")
    alone = [(lm + prompt + select)["code"] for prompt in prompts]
    batched = [row["code"] for row in lm.map(prompts, select, batch_size=8, progress=False)]
    return sum(map(str.__eq__, free, alone)), sum(map(str.__eq__, free, batched))


def measure(args: argparse.Namespace) -> bool:
    """One precision. Returns whether the runtime ran it, with the bits and the picks that it promises."""
    stock = constrain.models.Transformers(args.folder, precision=args.part, cache_bytes=1 << 30).engine
    started = time.perf_counter()
    exact = constrain.models.Transformers(stock.model, stock.hf_tokenizer, exact=True).engine
    way = "the runtime" if exact.uses_runtime else "**the hooks**"
    print(
        f"On {exact.identity.device}. Exact mode runs on {way}, after {time.perf_counter() - started:.1f} s."
    )
    counts = {
        name: (identical_trials(backend, args.trials), *select_agreement(backend, args.trials))
        for name, backend in {"Stock": stock, "Exact": exact}.items()
    }
    headings = [
        "",
        "Identical bits, chunked in batches of 1 to 64",
        "`select` is free greedy",
        "In `lm.map` too",
    ]
    print_table(
        f"Of {args.trials} trials:", headings, [[name, *map(str, row)] for name, row in counts.items()]
    )
    report_speed(stock, exact, args)
    return exact.uses_runtime and set(counts["Exact"]) == {args.trials}


def run_part(command: Sequence[str], seconds: float, *, is_markdown: bool) -> tuple[str, bool]:
    """What a process printed, and whether it passed."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        try:
            status = subprocess.run(
                [sys.executable, "-u", *command], stdout=out, stderr=errors, timeout=seconds
            )
            verdict = f"FAILED with status {status.returncode}" if status.returncode else "Passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED at its time limit"
        out.seek(0), errors.seek(0)
        markdown, log = (out.read(), errors.read()) if is_markdown else ("", out.read() + errors.read())
    parts = [f"**{verdict}**, after {time.perf_counter() - started:.0f} s.", markdown.strip()]
    parts += [f"```text\n{log.strip()[-6000:]}\n```"] if log.strip() else []
    return "\n\n".join(filter(None, parts)), verdict == "Passed"


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    on_gpu, add = torch.cuda.is_available(), parser.add_argument
    add("--out", type=Path, default=Path("out/gpu-check.md"))
    add("--size", choices=SHAPES, default="7b" if on_gpu else "tiny")
    add("--precisions", default="fp16,int8,nf4")
    add("--steps", type=int, default=32, help="tokens to decode")
    add("--prefill", type=int, default=2048 if on_gpu else 128, help="tokens in the long prompt")
    add("--trials", type=int, default=12 if on_gpu else 3)
    add("--tests", default="tests", help="where to look for the device tests, or nothing to leave them out")
    add("--minutes", type=float, default=9.5, help="for all parts together")
    add("--part", help=argparse.SUPPRESS)
    add("--folder", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def describe_machine() -> str:
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [f"{card.name}, {card.total_memory / 1e9:.0f} GB, sm_{card.major}{card.minor}" for card in cards]
    found = environment()
    facts = {"gpu": "; ".join(names) or "none", **found.hardware, **found.libraries}
    return "| | |\n|---|---|\n" + "\n".join(f"| {name} | {value} |" for name, value in facts.items())


def main(arguments: Sequence[str]) -> int:
    args = parse_arguments(arguments)
    logging.disable_progress_bar()
    if args.part == "model":
        save_model(SHAPES[args.size], Path(args.folder))
        return 0
    if args.part:
        return int(not measure(args))

    sections, passed = [f"# GPU check, size {args.size}\n\n{describe_machine()}"], True
    deadline = time.monotonic() + 60 * args.minutes
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out.parent) as folder:
        own = ["-m", "bench.gpu", *arguments, "--folder", folder, "--part"]
        tests = ["-m", "pytest", args.tests, "-q", "--tb=line", "--disable-warnings", "-m", "gpu or triton"]
        # Compiling takes most of their time, on the CPU.
        tests += ["-n", str(min((os.cpu_count() or 1) // 4 * 2, 8))]
        parts = {"Device tests": tests} if args.tests else {}
        parts |= {name: [*own, name] for name in ("model", *args.precisions.split(","))}
        for index, (title, command) in enumerate(parts.items()):
            # A part may take half as much again as its even share of the time that is left.
            seconds = (deadline - time.monotonic()) * min(1.5 / (len(parts) - index), 1)
            print(f"{title}...", flush=True)
            text, has_passed = run_part(command, seconds, is_markdown=command is not tests)
            sections.append(f"## {title}\n\n{text}")
            passed &= has_passed
            args.out.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"{'Passed' if passed else 'FAILED'}: see {args.out}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
