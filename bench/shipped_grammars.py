"""Random walks through the shipped grammars, each checked by lark and by the tool that would consume it.

python -m bench.shipped_grammars --walks 300
"""

import argparse
import random
import sys
from pathlib import Path

import lark

import constrain
from constrain import grammars
from tests.grammar.checkers import CHECKERS, FAVOURITES
from tests.grammar.oracle import lark_accepts
from tests.grammar.walks import accepts, walk


def count_failures(name: str, walks: int, seed: int) -> tuple[int, int, int]:
    """How many walks meet a dead end, how many texts lark refuses, and how many the consumer does."""
    parameters = grammars.samples(name).parameters
    grammar = grammars.load(name, **parameters)
    parser = lark.Lark(grammars.source(name, **parameters), lexer="dynamic_complete", ambiguity="forest")
    rng = random.Random(seed)
    dead_ends = by_lark = by_consumer = 0
    for _ in range(walks):
        try:
            text = walk(grammar, rng, rng.choice([5, 20, 80]), FAVOURITES[name])
        except AssertionError as error:
            dead_ends += 1
            print(f"  {name}: {error}", file=sys.stderr)
            continue
        if not lark_accepts(parser, text):
            by_lark += 1
            print(f"  {name}: lark refuses {text!r}", file=sys.stderr)
        try:
            CHECKERS[name](text, **parameters)
        except Exception as error:
            by_consumer += 1
            print(f"  {name}: {error}: {text!r}", file=sys.stderr)
    return dead_ends, by_lark, by_consumer


def report_grammars(walks: int, seed: int) -> int:
    """Prints a row for each grammar, and gives the number of faults."""
    lark_files = constrain.lark(Path(lark.__file__).with_name("grammars") / "lark.lark")
    print("| Grammar | Walks | Dead ends | Refused by lark | By its consumer | Its file matches lark.lark |")
    print("|---|--:|--:|--:|--:|---|")
    faults = 0
    for name in grammars.NAMES:
        failures = count_failures(name, walks, seed)
        matches = accepts(lark_files, grammars.source(name))
        cells = [name, walks, *failures, "yes" if matches else "no"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        faults += sum(failures) + (not matches)
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--walks", type=int, default=300, help="for each grammar")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    return int(report_grammars(arguments.walks, arguments.seed) > 0)


if __name__ == "__main__":
    sys.exit(main())
