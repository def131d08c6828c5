"""Masks a second from one thread and from two, on MaskBench's schemas and one vocabulary.

Each thread has a batch of matchers of its own, one for each of its schemas. One thread takes the two batches
in turn, so both runs do the same work.
"""

import argparse
import json
import random
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from bench.conformance import read_cases
from bench.timing import print_table
from bench.vocabularies import Tokenizer, load_tokenizer
from constrain import Matcher, Vocabulary
from constrain.errors import ConstrainError
from constrain.grammar.nodes import Node
from constrain.schema import compile_schema

_ROWS, _STEPS, _RUNS = 64, 64, 5

Texts = list[tuple[Node, list[int]]]
Batch = list[tuple[Matcher, list[int]]]


def fill_batches(batch: Batch, masks: np.ndarray) -> None:
    matchers = [matcher for matcher, _ in batch]
    for _ in range(_STEPS):
        Matcher.fill_masks(matchers, masks)


def follow_in_batches(batch: Batch, masks: np.ndarray) -> None:
    matchers = [matcher.fork() for matcher, _ in batch]
    for tokens in zip(*(tokens for _, tokens in batch), strict=True):
        Matcher.fill_masks(matchers, masks)
        for matcher, token in zip(matchers, tokens, strict=True):
            matcher.accept(token)


def follow_singly(batch: Batch, masks: np.ndarray) -> None:
    mask = masks[0]
    for start, tokens in batch:
        matcher = start.fork()
        for token in tokens:
            matcher.fill_mask(mask)
            matcher.accept(token)


def masks_a_second(
    work: Callable[[Batch, np.ndarray], None], texts: Texts, tokenizer: Tokenizer, threads: int, known: bool
) -> float:
    vocabulary = Vocabulary(tokenizer.tokens, [tokenizer.eos_id], tokenizer.special_ids)
    rows = [(Matcher(vocabulary, grammar), tokens) for grammar, tokens in texts]
    batches = [rows[:_ROWS], rows[_ROWS:]]
    buffers = [np.stack([vocabulary.new_mask()] * _ROWS) for _ in batches]
    rounds = 10 if known else 1

    def run(batch: Batch, masks: np.ndarray) -> None:
        for _ in range(rounds):
            work(batch, masks)

    if known:
        list(map(work, batches, buffers))
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(run, batches, buffers))
        return rounds * len(rows) * _STEPS / (time.perf_counter() - started)


def read_texts(path: Path, tokenizer: Tokenizer) -> Texts:
    """Grammars, each with the first tokens of a valid instance."""
    cases, texts = read_cases(path), Texts()
    for case in random.Random(0).sample(cases, len(cases)):
        valid = [json.dumps(test["data"], ensure_ascii=False) for test in case["tests"] if test["valid"]]
        if valid and len(tokens := tokenizer.encode(valid[0])) >= _STEPS:
            with suppress(ConstrainError):
                grammar = compile_schema(case["schema"], whitespace_flexible=True, key_order="any")
                texts.append((grammar, tokens[:_STEPS]))
        if len(texts) == 2 * _ROWS:
            return texts
    raise SystemExit(f"{path} has too few schemas with a valid instance of {_STEPS} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.mask_threads", description=__doc__)
    parser.add_argument("maskbench", type=Path, help="JSON Lines of {name, schema, tests}, or .xz")
    path, tokenizer = parser.parse_args().maskbench, load_tokenizer()
    warnings.simplefilter("ignore")
    texts, table = read_texts(path, tokenizer), []
    for title, work, known in [
        ("`fill_masks`, known masks", fill_batches, True),
        ("`fill_masks` and `accept`, known masks", follow_in_batches, True),
        ("`fill_masks` and `accept`, new schemas", follow_in_batches, False),
        ("`fill_mask` and `accept`, known masks", follow_singly, True),
        ("`fill_mask` and `accept`, new schemas", follow_singly, False),
    ]:
        runs = [
            [masks_a_second(work, texts, tokenizer, count, known) for count in (1, 2)] for _ in range(_RUNS)
        ]
        one, two = np.median(runs, axis=0)
        table.append([title, one, two, f"{two / one:.2f}"])
    print_table("Masks a second", ["Calls", "One thread", "Two threads", "Ratio"], table)


if __name__ == "__main__":
    main()
