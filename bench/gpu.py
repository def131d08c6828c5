"""The figures that depend on the device, from a seeded model and a made-up vocabulary, with no download.

    python -m bench.gpu

It runs on the GPU if there is one, and else on the CPU with a small model. The model writes nonsense, so only
times mean anything. xgrammar and llguidance are timed too, if they can be imported.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers.utils import logging

import constrain
from bench import exact
from bench.synthetic import SHAPES, save_model
from bench.timing import print_table
from bench.workloads import EXTRACTION, PEOPLE, PERSON
from constrain.backends import device
from constrain.decoding import Context, Run, Sampling, Settings
from constrain.decoding.loop.decoder import Decoder
from constrain.errors import ExactnessError
from constrain.integrations.transformers import ConstrainLogitsProcessor

# No model can finish this within a measurement.
ENDLESS = {"type": "array", "items": PERSON, "minItems": 100}
PROMPT = f"{EXTRACTION}\n{PEOPLE[0]}\n"

Steps = Callable[[], int]
"""Runs some steps, and says how many."""


def wait() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def median_times(sides: dict[str, Steps], repeats: int) -> dict[str, float]:
    """Milliseconds a step. The sides take turns, and the first round only warms up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats + 1):
        for name, side in sides.items():
            wait()
            started = time.perf_counter()
            count = side()
            wait()
            times[name].append(1000 * (time.perf_counter() - started) / count)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def our_steps(backend: Any, grammar: constrain.Grammar, count: int, **sampling: float) -> int:
    """One pass a token, as in `generate`."""
    backend.clear_cache()
    settings = Settings(heal=False, jump_forward=False, sampling=Sampling().updated(sampling))
    return len(list(islice(Run(Context(backend).append(PROMPT), grammar.node, settings), count)))


def generated_steps(backend: Any, count: int, make_processor: Callable[[], Any] | None = None) -> int:
    ids = torch.tensor([backend.hf_tokenizer.encode(PROMPT)], device=backend.model.device)
    output = backend.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=count,
        logits_processor=[make_processor()] if make_processor else [],
        pad_token_id=backend.hf_tokenizer.eos_token_id,
    )
    return output.shape[1] - ids.shape[1]


def xgrammar_processor(backend: Any) -> Callable[[], Any]:
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    vocabulary = xgrammar.TokenizerInfo.from_huggingface(
        backend.hf_tokenizer, vocab_size=backend.vocabulary.size
    )
    compiler = xgrammar.GrammarCompiler(vocabulary)
    return partial(LogitsProcessor, compiler.compile_json_schema(json.dumps(ENDLESS), any_whitespace=False))


def llguidance_processor(backend: Any) -> Callable[[], Any]:
    """llguidance has no processor of its own, so its masks are applied as ours are."""
    from llguidance import LLMatcher, hf

    tokenizer = hf.from_tokenizer(backend.hf_tokenizer)
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar = LLMatcher.grammar_from_json_schema(ENDLESS, defaults=spacing)

    def make() -> Any:
        matcher, mask = LLMatcher(tokenizer, grammar), backend.vocabulary.new_mask()[None]

        def process(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # Every mask allows something, so an empty one means the first step.
            if mask.any() and not matcher.consume_token(int(ids[0, -1])):
                raise RuntimeError(matcher.get_error())
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            return device.masked(scores, device.upload(mask, scores.device))

        return process

    return make


def report_steps(backend: Any, args: argparse.Namespace) -> None:
    grammar, generate = constrain.json(schema=ENDLESS), partial(generated_steps, backend, args.steps)
    sides: dict[str, Steps] = {
        "`generate`, free": generate,
        "constrain, free": partial(our_steps, backend, constrain.gen(), args.steps),
        "constrain, JSON": partial(our_steps, backend, grammar, args.steps),
        "constrain, JSON, top-p": partial(our_steps, backend, grammar, args.steps, temperature=1, top_p=0.9),
        "`generate` with our processor, JSON": partial(
            generate, partial(ConstrainLogitsProcessor, grammar, backend.vocabulary)
        ),
    }
    for name, processor in {"xgrammar": xgrammar_processor, "llguidance": llguidance_processor}.items():
        if name in args.peers.split(",") and find_spec(name):
            sides[f"`generate` with {name}, JSON"] = partial(generate, processor(backend))
    times = median_times(sides, args.repeats)
    rows = [[name, f"{each:.2f}", f"{each / times['`generate`, free']:.2f}"] for name, each in times.items()]
    print_table(
        f"One row, {args.steps} steps after a short prompt", ["Loop", "ms a step", "Against free"], rows
    )


def report_overlap(backend: Any, args: argparse.Namespace) -> None:
    fill, seconds = Decoder._candidates, []

    def after_the_pass(decoder: Decoder) -> Any:
        wait()
        started = time.perf_counter()
        mask = fill(decoder)
        seconds.append(time.perf_counter() - started)
        return mask

    overlapped = partial(our_steps, backend, constrain.json(schema=ENDLESS), args.steps)
    sides = {"during": overlapped, "after": patch.object(Decoder, "_candidates", after_the_pass)(overlapped)}
    times = median_times(sides, args.repeats)
    rows = [[name, f"{each:.2f}", f"{1000 * statistics.mean(seconds):.3f}"] for name, each in times.items()]
    title = "The mask filled during the pass, or after waiting for it (the same thing on a CPU)"
    print_table(title, ["Filled", "ms a step", "ms a mask"], rows)


def report_batches(lm: constrain.models.Model, args: argparse.Namespace) -> None:
    grammar = constrain.json("person", schema=PERSON, max_tokens=100)

    def mapped(size: int) -> int:
        prompts = [f"{EXTRACTION}\n{row}. {PEOPLE[row % len(PEOPLE)]}\n" for row in range(size)]
        rows = lm.map(prompts, grammar, batch_size=size, progress=False)
        return len([row.value("person") for row in rows])

    sides: dict[str, Steps] = {size: partial(mapped, int(size)) for size in args.batches.split(",")}
    rows = [[size, each, 1000 / each] for size, each in median_times(sides, args.repeats).items()]
    print_table("`lm.map` of one JSON object a row", ["Rows", "ms a row", "Rows a second"], rows)


def exact_rows(folder: str, args: argparse.Namespace) -> Iterator[list[str]]:
    for precision in args.precisions.split(","):
        try:
            yield [precision, *exact.cost(*exact.load(folder, precision), args)]
        except ExactnessError as error:
            yield [precision, str(error)]


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    on_gpu, add = torch.accelerator.is_available(), parser.add_argument
    add("--size", choices=SHAPES, default="1b" if on_gpu else "small")
    add("--precision", default="bf16" if on_gpu else "fp32", help="for all tables but that of exact mode")
    add("--precisions", default="fp32,fp16,bf16,int8,nf4", help="for exact mode")
    add("--steps", type=int, default=128 if on_gpu else 32)
    add("--batches", default="1,16,64" if on_gpu else "1,8")
    add("--length", type=int, default=512 if on_gpu else 32, help="tokens in exact mode's prompt")
    add("--repeats", type=int, default=5 if on_gpu else 2)
    add("--peers", default="xgrammar,llguidance")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    args = parse_arguments(arguments)
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        save_model(SHAPES[args.size], Path(folder))
        lm = constrain.models.Transformers(folder, precision=args.precision)
        threads = torch.get_num_threads()
        millions, size = lm.engine.model.num_parameters() / 1e6, lm.engine.vocabulary.size
        print(f"Device: {lm.engine.identity.device}; torch {torch.__version__}, {threads} threads")
        print(f"Model: {millions:,.1f} million seeded weights in {args.precision}, {size:,} tokens")
        report_steps(lm.engine, args)
        report_overlap(lm.engine, args)
        report_batches(lm, args)
        lm.engine.close()
        headings = ["Precision", "Prefill, stock", "Exact", "Ratio", "Decode, stock", "Exact", "Ratio"]
        print_table(f"Exact mode, ms, {args.length} tokens", headings, list(exact_rows(folder, args)))


if __name__ == "__main__":
    main()
