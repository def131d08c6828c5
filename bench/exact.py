"""Exact mode beside the stock model: how far logits move, what it costs, and how close it stays to fp32.

python -m bench.exact shifts
python -m bench.exact cost
python -m bench.exact cost --length 512
python -m bench.exact quality
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers.utils import logging

from bench.timing import print_table
from constrain.backends.exact import exact
from constrain.backends.exact.feeding import CachedRun, feed_batch, feed_chunks, same_bits
from constrain.backends.transformers import TransformersBackend

Row = list[str]


def load(name: str, precision: str) -> tuple[Any, Any]:
    """As constrain loads it, which on some CPUs gives stock int8 a faster kernel than it has by itself."""
    backend = TransformersBackend(name, precision=precision)
    return backend.model, backend.hf_tokenizer


def windows(tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Stretches of the Python language reference, which ships with Python."""
    text = " ".join(" ".join(topics[name] for name in ("objects", "naming", "types", "import")).split())
    ids = tokenizer.encode(text, verbose=False)
    starts = random.Random(0).sample(range(len(ids) - length), count)
    return [ids[start : start + length] for start in starts]


def trials(model: Any, prompts: list[list[int]], count: int) -> Iterator[list[tuple[bool, float]]]:
    """For a random chunking and a random batching: whether the bits are kept, and the top-10 shift."""
    rng = random.Random(1)
    wholes = [feed_chunks(model, ids, [len(ids)]) for ids in prompts[:count]]
    for trial in range(count):
        ids, whole = prompts[trial % len(prompts)], wholes[trial % len(prompts)]
        cuts = [*sorted(rng.sample(range(1, len(ids)), rng.randint(1, 2))), len(ids)]
        mates = [rng.choice(prompts) + rng.choice(prompts) for _ in range(rng.choice([1, 1, 2]))]
        rows = [mate[: rng.randint(1, len(ids) * 5 // 4)] for mate in mates]
        rows.insert(place := rng.randint(0, len(rows)), ids)
        others = feed_chunks(model, ids, cuts), feed_batch(model, rows, pad_left=rng.random() < 0.5)[place]
        leading, top = whole.float().log_softmax(-1).topk(10)
        yield [
            (
                same_bits(whole, other),
                float((other.float().log_softmax(-1).gather(1, top) - leading).abs().max()),
            )
            for other in others
        ]


def shifts(model: Any, tokenizer: Any, args: argparse.Namespace) -> Row:
    prompts, row = windows(tokenizer, 5, args.length), []
    for mode, count in ((nullcontext(), args.stock_trials), (exact(model), args.trials)):
        with mode:
            for results in zip(*trials(model, prompts, count), strict=True):
                same, moved = zip(*results, strict=True)
                row.append(f"{sum(same)} of {count}, {max(moved):.2g}")
    return row


def cost(model: Any, tokenizer: Any, args: argparse.Namespace) -> Row:
    clock = (
        time.process_time
        if model.device.type == "cpu" and torch.get_num_threads() == 1
        else time.perf_counter
    )
    ids, modes = windows(tokenizer, 1, args.length + 25)[0], (nullcontext(), exact(model))

    def seconds(side: int, run: CachedRun, tokens: list[int]) -> float:
        with modes[side]:
            started = clock()
            run.feed(tokens)[-1, 0].item()
            return clock() - started

    def summary(pairs: list[list[float]]) -> Row:
        stock, ours = (statistics.median(side) * 1000 for side in zip(*pairs, strict=True))
        return [f"{stock:,.0f}", f"{ours:,.0f}", f"{statistics.median(b / a for a, b in pairs):.2f}"]

    # The first pass of each side reads the weights from the disk, or moves them.
    for side in range(len(modes)):
        seconds(side, CachedRun(model, logits_to_keep=1), ids[:8])
    prefills = []
    for _ in range(args.repeats):
        runs = [CachedRun(model, logits_to_keep=1) for _ in modes]
        prefills.append([seconds(side, run, ids[: args.length]) for side, run in enumerate(runs)])
    decodes = [[seconds(side, run, [token]) for side, run in enumerate(runs)] for token in ids[args.length :]]
    return summary(prefills) + summary(decodes)


def log_probs(model: Any, prompts: list[list[int]]) -> torch.Tensor:
    return torch.cat([feed_chunks(model, ids, [len(ids)]).float().log_softmax(-1).cpu() for ids in prompts])


def quality(reference: torch.Tensor, model: Any, tokenizer: Any, args: argparse.Namespace) -> Row:
    divergences = []
    for mode in (nullcontext(), exact(model)):
        with mode:
            found = log_probs(model, windows(tokenizer, args.prompts, args.length))
        divergences.append(float((reference.exp() * (reference - found)).sum(-1).mean()))
    return [f"{divergences[0]:.3g}", f"{divergences[1]:.3g}", f"{divergences[1] / divergences[0]:.2f}"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("measure", choices=["shifts", "cost", "quality"])
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--precisions", default="fp32,fp16,bf16,int8,nf4")
    add("--length", type=int, help="tokens in a prompt (default: 16 for shifts, else 128)")
    add("--trials", type=int, default=100, help="shifts: chunkings and batchings in exact mode")
    add("--stock-trials", type=int, default=5, help="shifts: the same for the stock model")
    add("--repeats", type=int, default=3, help="cost: prefills timed on each side")
    add("--prompts", type=int, default=8, help="quality: prompts to average over")
    args = parser.parse_args()
    args.length = args.length or (16 if args.measure == "shifts" else 128)
    return args


def main() -> None:
    args = parse_arguments()
    logging.disable_progress_bar()
    precisions = args.precisions.split(",")
    measure: Callable[[Any, Any, argparse.Namespace], Row]
    if args.measure == "shifts":
        measure, title = (
            shifts,
            "Trials with identical bits, and the largest shift of a top-10 log-probability",
        )
        headings = [f"{mode}, {way}" for mode in ("Stock", "Exact") for way in ("chunked", "batched")]
    elif args.measure == "cost":
        measure, title = cost, "Milliseconds, median"
        headings = ["Prefill, stock", "Exact", "Ratio", "Decode, stock", "Exact", "Ratio"]
    else:
        model, tokenizer = load(args.model, "fp32")
        measure = partial(quality, log_probs(model, windows(tokenizer, args.prompts, args.length)))
        title, headings = "Mean KL from stock fp32", ["Stock", "Exact", "Ratio"]
        precisions = [precision for precision in precisions if precision != "fp32"]
    rows = ([name, *measure(*load(args.model, name), args)] for name in precisions)
    print_table(f"{title}; {args.model}, {args.length} tokens", ["Precision", *headings], rows)


if __name__ == "__main__":
    main()
