"""Measures how many answers a repair gives back, on cases that it has not seen.

python -m bench.repair intents snips-intents.csv --adapter --int8 --general-text wikitext.txt
python -m bench.repair slots snips-ratings.csv --split 300,95,200 --adapter --int8 --general-text wikitext.txt
python -m bench.repair intents snips-intents.csv --model HuggingFaceTB/SmolLM2-1.7B-Instruct

The files have the columns text and intent, or text and slots (a JSON object). The intents are confirmed with
the saved checkpoint in plain transformers. A stopped run resumes.
"""

import argparse
import copy
import csv
import json
from os.path import commonprefix
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.audit_cost import few_shot_cases
from constrain._tables import as_markdown, new_table
from constrain.audit import Case, audit, read_dataset, read_report
from constrain.audit.compare.statistics import rate
from constrain.audit.records import AuditSettings, Report
from constrain.repair import RepairReport, repair
from constrain.repair.summary import sentences, share
from constrain.repair.targets import Example
from constrain.repair.weights.checkpoint import Source
from constrain.verify.wording import nats

REFERENCE, PRECISION = "fp32", "nf4"
GENERAL_TOKENS, WINDOW = 16384, 512
ROWS_AT_ONCE = 30


def slot_cases(path: Path, limit: int) -> list[Case]:
    with path.open(encoding="utf-8", newline="") as file:
        names = sorted({name for row in csv.DictReader(file) for name in json.loads(row["slots"])})
    properties = {name: {"type": "string", "maxLength": 80} for name in names}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    options = {"instruction": "Extract the slots of each request as JSON.", "shots": 6, "limit": limit}
    return read_dataset(path, "Request: {text}\nSlots:\n", answer="slots", schema=schema, **options)


def round_on_text(model: str, text: str, folder: Path) -> None:
    """The same rounding, with windows of this text in place of the task's cases."""
    ids = AutoTokenizer.from_pretrained(model).encode(text[: 10 * GENERAL_TOKENS])[:GENERAL_TOKENS]
    examples = [Example(tuple(ids[start : start + WINDOW]), []) for start in range(0, len(ids), WINDOW)]
    Source(AuditSettings(model=model), PRECISION).save_rounded(examples, folder, progress=True)


@torch.no_grad()
def plain_answers(folder: Path, cases: list[Case]) -> list[str]:
    """The top option of each case, by transformers alone. An option is known by its first token."""
    tokenizer, options = AutoTokenizer.from_pretrained(folder), cases[0].select
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    labels = [tokenizer.encode(option, add_special_tokens=False)[0] for option in options]
    prompts = [tokenizer.encode(case.prompt) for case in cases]
    prefix = commonprefix(prompts)  # noqa: RUF071
    shared = model(torch.tensor([prefix], device=model.device), logits_to_keep=1)
    # Releases of transformers differ in what they call the cache.
    [keyword] = shared.keys() - {"logits"}
    answers = []
    for start in range(0, len(cases), ROWS_AT_ONCE):
        tails = [torch.tensor(ids[len(prefix) :]) for ids in prompts[start : start + ROWS_AT_ONCE]]
        rows = copy.deepcopy(shared[keyword])
        rows.batch_repeat_interleave(len(tails))
        padded = torch.nn.utils.rnn.pad_sequence(tails, batch_first=True).to(model.device)
        logits = model(padded, **{keyword: rows}).logits[..., labels]
        answers += [options[row[len(tail) - 1].argmax()] for row, tail in zip(logits, tails, strict=True)]
    return answers


def others(args: argparse.Namespace, cases: list[Case]) -> Report | None:
    """The audit of the models to compare with, on the repair's test cases."""
    names = ["int8"] * args.int8
    if args.general_text:
        if not (general := args.out / "general").exists():
            round_on_text(args.model, args.general_text.read_text(encoding="utf-8"), general)
        names.append(f"rounded-on-general-text={general}")
    folder = args.out / f"others-{args.int8:d}{bool(args.general_text):d}"
    if names and not (folder / "report.json").exists():
        audit(cases, args.model, [REFERENCE, *names], out=folder, verify=0, progress=True)
    return read_report(folder) if names else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["intents", "slots"])
    parser.add_argument("csv", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--split", default="300,200,500", help="cases to calibrate, validate and test on")
    parser.add_argument("--adapter", action="store_true")
    parser.add_argument("--int8", action="store_true", help="compare with plain int8")
    parser.add_argument("--general-text", type=Path, help="compare with rounding on this file's text")
    parser.add_argument("--out", type=Path, help="by default, a folder in out/ that the arguments name")
    args = parser.parse_args()
    name = "-".join(["repair", args.task, Path(args.model).name, args.split, *["adapter"] * args.adapter])
    args.out = args.out or Path("out", name)
    split, folder = [int(count) for count in args.split.split(",")], args.out / "repaired"
    cases = (few_shot_cases if args.task == "intents" else slot_cases)(args.csv, sum(split))
    if folder.exists():
        report = RepairReport.model_validate_json((folder / "repair.json").read_text(encoding="utf-8"))
    else:
        options = {"reference": REFERENCE, "adapter": args.adapter, "split": split, "verify": 0}
        report = repair(cases, args.model, PRECISION, out=folder, progress=True, **options)
    print("\n".join(sentences(report, folder)), flush=True)
    for step in report.validation:
        print(f"Validation, {step.name}: {share(step.changed)} changed, {step.seconds:.0f} s", flush=True)
    if not report.helped:
        return

    final = read_report(folder / "audit")
    test, unrelated = [each.case for each in final.results], {each.name: each for each in report.test}
    compared = others(args, test)
    rows = [
        [
            each.name,
            share(against.changed),
            f"{against.changed.count / max(report.test[0].changed.count, 1):.2f}",
            nats(against.kl_valid.mean),
            share(each.figures.accuracy),
            nats(unrelated[each.name].unrelated_kl) if each.name in unrelated else "",
        ]
        for each in final.precisions[1:] + (compared.precisions[1:] if compared else [])
        for against in [each.figures.against]
    ]
    headers = ["Model", "Answers changed", "Of plain's", "KL, valid tokens", "Right", "KL, unrelated text"]
    print(as_markdown(new_table(headers, rows)))
    print(f"The reference is right on {share(final.precisions[0].figures.accuracy)}.", flush=True)
    if args.task == "intents" and report.test[1].name == "rounded":
        pairs = list(zip(plain_answers(folder, test), final.results, strict=True))
        for name in (REFERENCE, "rounded"):
            differing = rate(sum(answer != each.runs[name].answer for answer, each in pairs), len(pairs))
            print(f"Plain transformers differs from the audit's {name} on {share(differing)}.")


if __name__ == "__main__":
    main()
