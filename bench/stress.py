"""Extreme grammars and texts with the Llama 3 vocabulary, each in a process of its own under a cap.

A case compiles its grammar, then fills a mask and accepts a token all the way through a valid text. It runs
at a tenth of its size and at ten times too, to show how time and memory grow. The exit status is 1 if any
case fails; at ten times, a refusal that names a limit is no failure.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import psutil

import constrain
from bench.timing import print_table
from bench.vocabularies import Tokenizer, load_tokenizer
from constrain import Grammar, LimitError, Matcher, Vocabulary
from constrain.matching import text_matcher

MEMORY_CAP = 4 << 30
SECONDS_CAP = 60

Job = tuple[Callable[[], Grammar], str]


def prose(size: int) -> str:
    rng = random.Random(0)
    words = ["the", "river", "ran", "under", "a", "stone", "bridge", "and", "nobody", "watched", "it", "go"]
    return " ".join(rng.choices(words, k=size // 2))[:size]


def many_options(size: int) -> Job:
    options = [f"item {number * 7919 % 10**8:08d}" for number in range(size)]
    return lambda: constrain.select(options), options[size // 2]


def long_substring(size: int) -> Job:
    source = prose(size)
    return lambda: constrain.substring(source, chunk="character"), source[size // 2 :]


def counted_word(size: int) -> Job:
    return lambda: constrain.regex(rf"\w{{1,{size}}}"), prose(2 * size).replace(" ", "")[:size]


def nested_plus(size: int) -> Job:
    return lambda: constrain.regex("(x+x+)+y"), "x" * size + "y"


def exponential_dfa(size: int) -> Job:
    text = "".join(random.Random(0).choices("ab", k=size))
    return lambda: constrain.regex("(a|b)*a(a|b){30}"), text + "a" + "b" * 30


def under_schema(schema: object, text: str) -> Job:
    return lambda: constrain.json(schema=schema), text


def long_string(size: int) -> Job:
    return under_schema({"type": "string", "maxLength": size}, json.dumps(prose(size)))


def optional_properties(size: int) -> Job:
    names = [f"field_{number}" for number in range(size)]
    schema = {"type": "object", "properties": {name: {"type": "integer"} for name in names}}
    return under_schema(schema, json.dumps(dict.fromkeys([*names, "extra", "another"], 1)))


def deep_schema(size: int) -> Job:
    schema: dict[str, object] = {"type": "integer"}
    for _ in range(size):
        schema = {"type": "object", "properties": {"inner": schema}, "required": ["inner"]}
    return under_schema(schema, '{"inner": ' * size + "1" + "}" * size)


def deep_data(size: int) -> Job:
    return under_schema(True, '[{"a": ' * (size // 2) + "1" + "}]" * (size // 2))


def right_recursion(size: int) -> Job:
    grammar = 'start: items\nitems: ITEM "," items | ITEM\nITEM: /[a-z]+/'
    return lambda: constrain.lark(grammar), ",".join(["river"] * (size // 2))


CASES: dict[str, tuple[Callable[[int], Job], int]] = {
    "`select` over {:,} options": (many_options, 1_000_000),
    "`substring` of {:,} bytes, by character": (long_substring, 100_000),
    r"`\w{{1,{}}}`": (counted_word, 2000),
    "`(x+x+)+y`, {:,} bytes": (nested_plus, 20_000),
    r"`(a\|b)*a(a\|b){{30}}`, {:,} bytes": (exponential_dfa, 20_000),
    "`maxLength` {:,}, to the end": (long_string, 100_000),
    "{} optional properties, extra keys allowed": (optional_properties, 500),
    "A schema {} deep": (deep_schema, 200),
    "Data {:,} deep": (deep_data, 1000),
    "{:,} tokens of a right-recursive list": (right_recursion, 20_000),
}


def megabytes() -> float:
    return float(psutil.Process().memory_info().rss) / 1e6


def follow(vocabulary: Vocabulary, grammar: Grammar, tokens: list[int]) -> Matcher:
    matcher, mask = Matcher(vocabulary, grammar), vocabulary.new_mask()
    for index, token in enumerate([*tokens, vocabulary.eos_ids[0]]):
        matcher.fill_mask(mask)
        if not (mask[token >> 5] >> (token & 31) & 1 and matcher.accept(token)):
            raise AssertionError(f"token {index} was rejected")
    return matcher


def measure(job: Job, tokenizer: Tokenizer, vocabulary: Vocabulary, results: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    build, text = job
    tokens = tokenizer.encode(text)
    before, started = megabytes(), time.process_time()
    try:
        matcher = follow(vocabulary, build(), tokens)
    except LimitError:
        results.send("refused")
        return
    results.send(f"{time.process_time() - started:.2f} s, {megabytes() - before:.0f} MB")
    del matcher


def capped(job: Job, tokenizer: Tokenizer, vocabulary: Vocabulary) -> str:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=measure, args=(job, tokenizer, vocabulary, sender)
    )
    process.start()
    process.join(SECONDS_CAP)
    process.kill()
    return str(receiver.recv()) if receiver.poll() else "failed"


def object_times(count: int) -> list[str | float]:
    """For an object that owes `count` keys in any order: its shortest ending, and the mock's writing it."""
    names = [f"key{number}" for number in range(count)]
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    schema = {"type": "object", "properties": dict.fromkeys(names, digit), "required": names}
    grammar = constrain.json("x", schema=schema | {"additionalProperties": False}, key_order="any")
    matcher, lm = text_matcher(grammar), constrain.models.Mock()
    started = time.process_time()
    (ending,) = matcher.completion()
    completed = time.process_time()
    (lm + grammar).value("x")
    return [f"{count:,}", len(ending), 1000 * (completed - started), 1000 * (time.process_time() - completed)]


def soak(tokenizer: Tokenizer, count: int) -> None:
    # A small budget, so that the caches fill and are dropped several times.
    vocabulary = Vocabulary(tokenizer.tokens, [tokenizer.eos_id], tokenizer.special_ids, cache_bytes=32 << 20)

    def one(number: int) -> None:
        name, code = f"name_{number}", {"type": "string", "pattern": f"^{number}[a-z]{{2,9}}$"}
        grammar = constrain.json(schema={"properties": {name: code, "note": {"maxLength": number + 4}}})
        follow(vocabulary, grammar, tokenizer.encode(json.dumps({name: f"{number}abc", "note": "fine"})))

    rows: list[list[str | float]] = []
    with ThreadPoolExecutor(8) as threads:
        for tenth in range(10):
            for _ in threads.map(one, range(tenth * count // 10, (tenth + 1) * count // 10)):
                pass
            rows.append([f"{(tenth + 1) * count // 10:,}", megabytes()])
    print_table("Distinct grammars from eight threads", ["Grammars", "Resident MB"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.stress", description=__doc__)
    parser.add_argument("--soak", type=int, default=20_000, help="grammars in the soak run; 0 skips it")
    arguments = parser.parse_args()
    tokenizer = load_tokenizer()
    vocabulary = Vocabulary(tokenizer.tokens, [tokenizer.eos_id], tokenizer.special_ids)
    rows = []
    for title, (job, size) in CASES.items():
        # Imports and Unicode tables are paid once, and would hide how the rest grows.
        job(10)[0]()
        scaled = [capped(job(each), tokenizer, vocabulary) for each in (size // 10, size, size * 10)]
        rows.append([title.format(size), *scaled])
    print_table("CPU time, and growth of the process", ["Case", "A tenth", "This size", "Ten times"], rows)
    object_times(5)
    headings = ["Properties", "Bytes", "`completion()`", "Generating with the mock"]
    print_table("Milliseconds of CPU time", headings, [object_times(count) for count in (50, 500)])
    if arguments.soak:
        soak(tokenizer, arguments.soak)
    return any("failed" in row or "refused" in row[:-1] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
