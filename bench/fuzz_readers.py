"""Feeds damaged regexes, grammars and schemas to the readers. Each must load, or give a short error of ours.

python -m bench.fuzz_readers --seconds 120
"""

import argparse
import random
import sys
import time
from functools import partial

from tests.grammar import fuzzing as grammars
from tests.schema import fuzzing as schemas

READERS = {
    **{name: (partial(grammars.mutant, name), partial(grammars.fault_in, name)) for name in grammars.READERS},
    "schema": (schemas.mutant, schemas.fault_in),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="of CPU time for each reader")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    arguments = parser.parse_args()
    faults = 0
    for reader in arguments.readers:
        rng, (mutant, fault_in) = random.Random(arguments.seed), READERS[reader]
        inputs, slowest, end = 0, (0.0, ""), time.process_time() + arguments.seconds
        while (start := time.process_time()) < end:
            text = mutant(rng)
            if fault := fault_in(text, rng):
                faults += 1
                print(f"{reader}: {fault}: {text!r}", flush=True)
            inputs += 1
            slowest = max(slowest, (time.process_time() - start, repr(text)))
        print(f"{reader}: {inputs:,} inputs; the slowest took {slowest[0]:.2f} s: {slowest[1]}", flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
