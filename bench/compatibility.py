"""Run the same programs on guidance and on constrain, changing only the import, and print what differs.

It needs `pip install guidance==0.3.1`. It also times appending text, on each library's mock model.
"""

import argparse
import json
import linecache
import time
from collections import Counter
from pathlib import Path

from bench.end_to_end import adapt_crop

PROGRAMS = Path(__file__).with_name("compatibility_programs.py")
LIBRARIES = ("guidance", "constrain")


def load_programs(library: str) -> dict:
    source = PROGRAMS.read_text(encoding="utf-8")
    source = source.replace("\nimport guidance\n", f"\nimport {library} as guidance\n")
    source = source.replace("\nfrom guidance import", f"\nfrom {library} import")
    # `@guidance` reads a function's source, to dedent it.
    name = f"<programs on {library}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {"__name__": __name__}
    exec(compile(source, name, "exec"), namespace)
    return namespace


def outcome(program, lm) -> str:
    try:
        return json.dumps(program(lm), ensure_ascii=False)
    except Exception as error:
        return f"raises {type(error).__name__}: {error!s:.100}"


def compare(name: str, sides: dict[str, dict]) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    adapt_crop()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    lms = {library: side["load"](model, tokenizer) for library, side in sides.items()}
    # guidance puts a BOS before every text, even where the tokenizer adds none. This side does the same.
    with_bos = sides["constrain"]["load"](model, AutoTokenizer.from_pretrained(name, add_bos_token=True))
    verdicts = Counter()
    for their_program, program in zip(*(sides[library]["PROGRAMS"] for library in LIBRARIES), strict=True):
        theirs, ours = outcome(their_program, lms["guidance"]), outcome(program, lms["constrain"])
        if ours.startswith("raises"):
            verdict = "fails"
        elif ours == theirs:
            verdict = "same"
        else:
            verdict = "same with a BOS" if outcome(program, with_bos) == theirs else "differs"
        verdicts[verdict] += 1
        print(f"{program.__name__}: {verdict}\n    constrain: {ours}", flush=True)
        if ours != theirs:
            print(f"    guidance:  {theirs}")
    print(", ".join(f"{verdict}: {count}" for verdict, count in verdicts.most_common()))


def time_appends(library: str, side: dict, count: int) -> None:
    lm = side["models"].Mock()
    start = time.process_time()
    for _ in range(count):
        lm += "word "
    assert len(str(lm)) == 5 * count
    print(f"{library}: {count:,} appends take {time.process_time() - start:.3f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--appends", type=int, default=500, help="for both; constrain also does 20,000")
    arguments = parser.parse_args()
    sides = {library: load_programs(library) for library in LIBRARIES}
    for library, side in sides.items():
        time_appends(library, side, arguments.appends)
    time_appends("constrain", sides["constrain"], 20_000)
    compare(arguments.model, sides)


if __name__ == "__main__":
    main()
