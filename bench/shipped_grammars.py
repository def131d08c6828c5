"""Random walks through the shipped grammars, each checked by lark and by the tool that would consume it.

python -m bench.shipped_grammars --walks 300
"""

import argparse
import random
import sys

import lark

from constrain import grammars
from tests.grammar.checkers import CHECKERS, FAVOURITES
from tests.grammar.oracle import lark_accepts
from tests.grammar.walks import walk


def count_failures(name: str, walks: int, seed: int) -> tuple[int, int]:
    """How many texts lark refuses, and how many the consumer does. A dead end raises."""
    parameters = grammars.samples(name).parameters
    grammar = grammars.load(name, **parameters)
    parser = lark.Lark(grammars.source(name, **parameters), lexer="dynamic_complete", ambiguity="forest")
    rng = random.Random(seed)
    by_lark = by_consumer = 0
    for _ in range(walks):
        text = walk(grammar, rng, rng.choice([5, 20, 80]), FAVOURITES[name])
        if not lark_accepts(parser, text):
            by_lark += 1
            print(f"lark refuses {text!r}")
        try:
            CHECKERS[name](text, **parameters)
        except Exception as error:
            by_consumer += 1
            print(f"{error}: {text!r}")
    return by_lark, by_consumer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--walks", type=int, default=300, help="for each grammar")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    failed = False
    print(f"{'grammar':12}{'walks':>8}{'refused by lark':>18}{'by its consumer':>18}")
    for name in grammars.NAMES:
        by_lark, by_consumer = count_failures(name, arguments.walks, arguments.seed)
        print(f"{name:12}{arguments.walks:8}{by_lark:18}{by_consumer:18}", flush=True)
        failed |= bool(by_lark or by_consumer)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
