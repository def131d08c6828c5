"""`constrain repair`."""

import argparse
from copy import copy
from pathlib import Path

from constrain.audit import commands
from constrain.audit.cases.suites import SUITES
from constrain.audit.run.runner import VERIFY
from constrain.repair import summary
from constrain.repair.runner import MARGIN_RATE, repair
from constrain.verify.wording import printable

_PASSED_ON = (
    *("out", "reference", "adapter", "adapter_steps", "split", "margin_rate", "program"),
    *("max_changed", "max_drop", "heal", "revision", "max_tokens", "verify"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands.task_arguments(parser)
    add = parser.add_argument
    add("--precision", default="nf4", help="nf4, fp4 or int8 (default: %(default)s)")
    add("--out", required=True, type=Path, metavar="DIR", help="the checkpoint's folder, which must be new")
    add("--reference", default="fp16", help="fp32, fp16 or bf16 (default: %(default)s)")
    add("--adapter", action="store_true", help="also distil the reference into a LoRA; needs peft")
    add("--adapter-steps", type=int, metavar="N", help="of 32 cases each (default: three times all cases)")
    add("--split", type=_split, default="2,1,1", metavar="A,B,C",
        help="the proportions of calibration, validation and test cases (default: %(default)s)")  # fmt: skip
    add("--margin-rate", type=commands.read_share, default=MARGIN_RATE, metavar="RATE",
        help="the share of changed answers to fit the margin for (default: %(default)s)")  # fmt: skip
    add("--verify", type=commands.read_verify, default=VERIFY, metavar="N",
        help="test cases to run again on stock transformers, or all (default: %(default)s)")  # fmt: skip
    commands.bar_arguments(parser)


def run(args: argparse.Namespace) -> int:
    task = copy(args)
    # Here the seed also draws the split, so it applies to cases that are not sampled too.
    if args.program or (args.prompt is None and args.messages is None and args.suite not in SUITES):
        task.seed = None
    options = {name: getattr(args, name) for name in _PASSED_ON}
    cases = commands.task_cases(task)
    report = repair(cases, args.model, args.precision, seed=args.seed or 0, progress=True, **options)
    console = commands.new_console()
    for table in summary.tables(report):
        console.print(table, "")
    console.print("\n".join(map(printable, summary.sentences(report, args.out))), soft_wrap=True)
    return 0 if report.passed else 1


def _split(text: str) -> list[float]:
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be three numbers, such as 2,1,1, not {text!r}") from None
