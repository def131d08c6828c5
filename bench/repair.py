"""Measures how many answers a repair gives back, on cases that it has not seen.

python -m bench.repair intents snips-intents.csv --adapter --int8 --general-text news.txt --confirm
python -m bench.repair slots snips-ratings.csv --split 120,30,10 --unseen 100 --adapter --int8

The files have the columns text and intent, or text and slots (a JSON object). The repair is not given the
first `--unseen` cases. They run once on each model, at half the cost of an audit. A stopped run resumes.
"""

import argparse
import copy
import csv
import json
import time
from os.path import commonprefix
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.audit_cost import few_shot_cases
from constrain._tables import as_markdown, new_table
from constrain.audit import Case, read_dataset
from constrain.audit.compare.statistics import rate
from constrain.audit.records import AuditSettings
from constrain.audit.run.store import open_store
from constrain.repair import RepairReport, repair
from constrain.repair.evaluation import Evaluator, Pair, validate
from constrain.repair.margin import check_threshold
from constrain.repair.records import ADAPTED, ROUNDED
from constrain.repair.summary import share
from constrain.repair.targets import Example
from constrain.repair.unrelated import unrelated_kl
from constrain.repair.weights.checkpoint import Source
from constrain.verify.wording import nats

REFERENCE, PRECISION, GENERAL = "fp16", "nf4", "rounded-on-general-text"
GENERAL_TOKENS, WINDOW = 4096, 512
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
    model = AutoModelForCausalLM.from_pretrained(folder)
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


def repaired(args: argparse.Namespace, cases: list[Case], folder: Path) -> RepairReport:
    if folder.exists():
        return RepairReport.model_validate_json((folder / "repair.json").read_bytes())
    started, options = time.perf_counter(), {"adapter": args.adapter, "split": args.split, "verify": 0}
    report = repair(cases, args.model, PRECISION, out=folder, reference=REFERENCE, progress=True, **options)
    print(f"The whole repair took {time.perf_counter() - started:.0f} s.")
    return report


def print_results(pairs: dict[str, list[Pair]], unrelated: dict[str, float]) -> None:
    rows, plain = [], validate(PRECISION, pairs[PRECISION]).changed.count
    for name, each in pairs.items():
        found, right = validate(name, each), rate(sum(bool(pair.run.right) for pair in each), len(each))
        divergences = ["" if kl is None else nats(kl) for kl in (found.kl, unrelated.get(name))]
        ratio = f"{found.changed.count / max(plain, 1):.2f}"
        rows.append([name, share(found.changed), ratio, share(right), *divergences])
    headers = ["Model", "Answers changed", "Of plain's", "Right", "KL, valid tokens", "KL, unrelated text"]
    print(as_markdown(new_table(headers, rows)), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("task", choices=["intents", "slots"])
    add("csv", type=Path)
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--split", type=lambda text: [*map(int, text.split(","))], default="200,100,10",
        help="how many cases the repair calibrates, validates and tests on")  # fmt: skip
    add("--unseen", type=int, default=400)
    add("--adapter", action="store_true")
    add("--int8", action="store_true", help="compare with plain int8")
    add("--general-text", type=Path, help="compare with rounding on this file's text")
    add("--confirm", action="store_true", help="run the rounded intents model in plain transformers too")
    add("--out", type=Path, default=Path("out"))
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    models = args.out / f"repair-{Path(args.model).name}"
    work = models / "-".join(map(str, [args.task, *args.split, args.unseen, *["adapter"] * args.adapter]))
    cases = (few_shot_cases if args.task == "intents" else slot_cases)(
        args.csv, args.unseen + sum(args.split)
    )
    given, folder = cases[args.unseen :], work / "repaired"
    prompts = {case.prompt for case in given}
    unseen = [case for case in cases[: args.unseen] if case.prompt not in prompts]
    report = repaired(args, given, folder)
    for step in report.validation:
        changed = f"{share(step.changed)} changed, KL {nats(step.kl)}"
        print(f"Validation, {step.name}: {changed}, {step.seconds:.0f} s", flush=True)

    paths = {ROUNDED: folder, ADAPTED: folder / "adapter"}
    kept = {each.name: str(paths[each.name]) for each in report.test[1:]}
    settings = AuditSettings(model=args.model, candidates=kept, verify=0)
    unrelated = {each.name: each.unrelated_kl for each in report.test}
    if args.general_text:
        if not (general := models / "general").exists():
            round_on_text(args.model, args.general_text.read_text(encoding="utf-8"), general)
        settings.candidates[GENERAL] = str(general)
        [unrelated[GENERAL]] = unrelated_kl(settings, REFERENCE, [GENERAL])
    with open_store(work) as database:
        evaluator = Evaluator(database, settings, None, REFERENCE, progress=True)
        names = [REFERENCE, PRECISION, *settings.candidates, *["int8"] * args.int8]
        pairs = {name: evaluator.pairs(name, unseen) for name in names}
    print_results(pairs, unrelated)
    if report.margin:
        margin = check_threshold([pair.call for pair in pairs[report.test[-1].name]], report.margin.threshold)
        print(f"A margin of {margin.threshold} defers {share(margin.deferred)}.")
        print(f"That leaves {share(margin.changed)} changed.", flush=True)
    if args.confirm and ROUNDED in pairs:
        answers = plain_answers(folder, [pair.case for pair in pairs[ROUNDED]])
        for name in (REFERENCE, ROUNDED):
            differing = sum(ours != pair.run.answer for ours, pair in zip(answers, pairs[name], strict=True))
            print(f"Plain transformers differs from {name} on {share(rate(differing, len(answers)))}.")


if __name__ == "__main__":
    main()
