"""Times an audit of few-shot intent cases, loading included, in plain fp32 forward passes over one prompt.

python -m bench.audit_cost snips-intents.csv

The file has the columns text and intent. Two requests of each intent are the examples, and the cases are
taken from the others. The audit runs as `constrain audit` runs it, and its report stays in --out.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from rich.console import Console

from constrain.audit import Case, audit, read_dataset
from constrain.audit.report.terminal import figures, verdict
from constrain.audit.run.runner import PRECISIONS

LABELS = Path(__file__).parent.parent / "examples" / "intent-labels.json"


def few_shot_cases(path: Path, limit: int) -> list[Case]:
    return read_dataset(
        path,
        "Request: {text}\nIntent:",
        answer="intent",
        options=json.loads(LABELS.read_text()),
        instruction="Classify each request by its intent: {options}.",
        shots=14,
        limit=limit,
    )


def plain_pass(name: str, prompt: str) -> tuple[float, int]:
    """The median seconds of a stock forward pass in fp32, with the last logits only, and its tokens."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").input_ids
    seconds = []
    with torch.inference_mode():
        for _ in range(4):
            start = time.perf_counter()
            model(ids, logits_to_keep=1)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), ids.shape[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", default=PRECISIONS)
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--verify", type=int)
    parser.add_argument("--probes", type=int, default=1)
    parser.add_argument("--out", default="out/audit-cost")
    args = parser.parse_args()
    cases = few_shot_cases(args.csv, args.limit)
    start = time.perf_counter()
    options = {"out": args.out, "verify": args.verify, "probes": args.probes, "title": args.csv.name}
    overview = audit(cases, args.model, args.precisions, progress=True, isolate=True, **options)
    seconds = time.perf_counter() - start
    Console(width=160).print(verdict(overview), figures(overview))
    print(f"\n{len(cases):,} cases took {seconds:,.0f} s.", flush=True)
    typical = sorted(cases, key=lambda case: len(case.prompt))[len(cases) // 2]
    unit, tokens = plain_pass(args.model, typical.prompt)
    print(f"That is {seconds / unit:,.0f} plain fp32 passes over {tokens} tokens, at {unit:.3f} s each.")


if __name__ == "__main__":
    main()
