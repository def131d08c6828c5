"""Counts the recall cases in which free `gen` writes an option, and those in which `select` then differs.

Each result is appended to the log as it comes, so the same command goes on after a kill.
"""

import argparse
import gc
import json
import sys
from pathlib import Path

from constrain import gen, models, select
from constrain.audit import Case, suite

LONGEST_OPTION = 4
"""In tokens: a space, two characters and the newline."""


def answers(lm: models.Model, case: Case) -> dict[str, str | bool]:
    prompted = lm + case.prompt
    free = (prompted + gen("code", stop="\n", max_tokens=LONGEST_OPTION))["code"] + "\n"
    chosen = (prompted + select(case.select, name="code"))["code"]
    return {
        "free": free,
        "select": chosen,
        "is_option": free in case.select,
        "right": chosen == case.expected,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a JSON Lines file for the results")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", default="fp16,int8,nf4")
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--entries", type=int, default=3, help="codes in each list")
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.log.read_text().splitlines()] if args.log.exists() else []
    results = {tuple(row["key"]): row for row in rows}
    cases, differing = suite("recall", args.cases, entries=args.entries), 0
    for precision in args.precisions.split(","):
        keys = {(args.model, precision, args.entries, case.id): case for case in cases}
        missing = [key for key in keys if key not in results]
        lm = models.Transformers(args.model, precision=precision, echo=False) if missing else None
        for key in missing:
            results[key] = {"key": key, **answers(lm, keys[key])}
            with args.log.open("a") as log:
                print(json.dumps(results[key]), file=log)
        del lm
        gc.collect()
        options = [results[key] for key in keys if results[key]["is_option"]]
        same = sum(row["free"] == row["select"] for row in options)
        right = sum(results[key]["right"] for key in keys)
        print(
            f"{precision}: {len(keys)} cases, free text an option in {len(options)}, "
            f"select the same in {same}, right in {right}",
            flush=True,
        )
        differing += len(options) - same
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
