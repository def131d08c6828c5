"""Mask speed on regexes, `select`, `substring` and Lark grammars, beside llguidance.

Each grammar is compiled once, in a vocabulary that has seen none of the others, and then followed through its
texts, so the first mask and the mean between them include every cold walk of the token trie.
"""

import argparse
import gc
import json
import random
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import constrain
from bench.engines import Constrain, LLGuidance
from bench.plain_lark import plain_lark
from bench.timing import print_table, time_grammar
from bench.vocabularies import NAMES, Tokenizer, load_tokenizer
from constrain import grammars

_READ_BY_PEER = ("arithmetic", "json")


class Workload(NamedTuple):
    title: str
    build: Callable[[], constrain.Grammar]
    lark_for_peer: str
    texts: list[str]


def regexes(rng: random.Random, words: list[str]) -> Iterator[Workload]:
    def phrase(count: int, joiner: str = " ") -> str:
        return joiner.join(rng.choices(words, k=count))

    writers: dict[str, tuple[str, Callable[[], str]]] = {
        "date": (
            r"[0-9]{4}-(0[1-9]|1[0-2])-[0-2][0-9]",
            lambda: f"{rng.randint(1900, 2099)}-07-{rng.randint(10, 28)}",
        ),
        "email": (r"[a-z0-9._]+@[a-z0-9]+\.[a-z]{2,6}", lambda: f"{phrase(2, '.')}@{phrase(1)}.org"),
        "sentences": (r"([A-Z][^.\n]{10,300}\. ?){1,3}", lambda: f"The {phrase(12)}. A {phrase(9)}."),
        "Unicode words": (r"\w+( \w+)*", lambda: f"größer {phrase(10)} 東京"),
    }
    for title, (pattern, write) in writers.items():
        texts = [write() for _ in range(50)]
        yield Workload(
            f"regex: {title}", lambda pattern=pattern: constrain.regex(pattern), f"start: /{pattern}/", texts
        )


def selections(rng: random.Random, words: list[str]) -> Iterator[Workload]:
    for count in (50, 10_000):
        options = [" ".join(rng.choices(words, k=3)) for _ in range(count)]
        source = "start: OPTION\nOPTION: " + " | ".join(map(json.dumps, options))
        texts = rng.choices(options, k=200)
        yield Workload(
            f"`select`: {count:,} options", lambda options=options: constrain.select(options), source, texts
        )


def substrings(rng: random.Random, words: list[str]) -> Iterator[Workload]:
    passage = rng.choices(words, k=2000)
    text = " ".join(passage)
    quotes = [" ".join(passage[start : start + 20]) for start in rng.choices(range(len(passage) - 20), k=50)]
    source = "start: %regex " + json.dumps({"substring_chunks": re.findall(r"\w+|\s", text)})
    yield Workload("`substring`: 2,000 words", lambda: constrain.substring(text), source, quotes)


def wander(vocabulary: constrain.Vocabulary, grammar: constrain.Grammar, rng: random.Random) -> str:
    """A valid text: up to 60 steps among the commonest tokens, and then the shortest ending."""
    matcher = constrain.Matcher(vocabulary, grammar)
    for _ in range(60):
        any(map(matcher.accept, rng.sample(range(vocabulary.size), vocabulary.size)))
    return (matcher.text + b"".join(matcher.completion())).decode()


def wanderings(source: str, tokens: list[bytes]) -> list[str]:
    vocabulary, grammar, rng = constrain.Vocabulary(tokens), constrain.lark(source), random.Random(0)
    return [wander(vocabulary, grammar, rng) for _ in range(40)]


def shipped_grammars(tokenizer: Tokenizer) -> Iterator[Workload]:
    common = [token for token in tokenizer.tokens[:1000] if token.isascii()]
    constrain.lark('start: "imports are not timed"')
    for name in grammars.NAMES:
        samples = grammars.samples(name)
        source = grammars.source(name, **samples.parameters)
        # In another process, so that this one has not read the grammar's terminals when it is timed. After
        # a fork, this one would pay for a page fault at its first write to each page.
        with ProcessPoolExecutor(1, get_context("spawn")) as elsewhere:
            texts = samples.accept + elsewhere.submit(wanderings, source, common).result()
        for_peer = source if name in _READ_BY_PEER else plain_lark(source)
        yield Workload(f"Lark: {name}", lambda source=source: constrain.lark(source), for_peer, texts)


def compare(workload: Workload, tokenizer: Tokenizer, peer: LLGuidance) -> list[str | float]:
    build_for_peer = partial(peer.compile_lark, workload.lark_for_peer)
    # llguidance's masks leave out a token of a few valid texts.
    texts = list(filter(partial(peer.allows, build_for_peer()), map(tokenizer.encode, workload.texts)))
    ours = time_grammar(Constrain(tokenizer), workload.build, texts)
    theirs = time_grammar(peer, build_for_peer, texts)
    if ours is None or theirs is None or not texts:
        raise AssertionError(f"an engine rejects the texts of {workload.title}")
    row: list[str | float] = [
        workload.title,
        f"{len(texts)} of {len(workload.texts)}",
        f"{len(ours.masks):,}",
    ]
    for column in (0, 1, 5):
        row += [ours.figures()[column], theirs.figures()[column]]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.grammar_masks", description=__doc__)
    parser.add_argument("--vocabulary", choices=NAMES, default="llama3")
    tokenizer = load_tokenizer(parser.parse_args().vocabulary)
    rng, peer = random.Random(0), LLGuidance(tokenizer)
    words = [token[1:].decode() for token in tokenizer.tokens[:30_000] if re.fullmatch(rb" [a-z]{3,}", token)]
    workloads = [
        *regexes(rng, words),
        *selections(rng, words),
        *substrings(rng, words),
        *shipped_grammars(tokenizer),
    ]
    gc.freeze()  # or a collection would go through the texts of all workloads
    headings = [
        "Grammar",
        "Texts",
        "Masks",
        "Mean",
        "llguidance",
        "p50",
        "llguidance",
        "First mask",
        "llguidance",
    ]
    print_table("Microseconds", headings, [compare(workload, tokenizer, peer) for workload in workloads])


if __name__ == "__main__":
    main()
