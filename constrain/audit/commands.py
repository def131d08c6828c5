"""`constrain audit`, `constrain report` and `constrain replay`."""

import argparse
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rich.console import Console

from constrain.audit.cases.case import Case
from constrain.audit.cases.datasets import read_dataset
from constrain.audit.cases.files import FileCases, gather_rows, read_cases, read_table, read_text
from constrain.audit.cases.spreadsheets import read_literal
from constrain.audit.cases.suites import DEFAULT_COUNT, DEFAULT_ENTRIES, SUITES, suite
from constrain.audit.compare.baseline import check_overlap, compare
from constrain.audit.compare.decision import decide, set_bar
from constrain.audit.records import AuditSettings, CaseResult, Overview
from constrain.audit.report import terminal
from constrain.audit.report.files import write_pages
from constrain.audit.report.jsonfile import SavedReport, make_folder, read_report, report_path
from constrain.audit.report.verdict import headline
from constrain.audit.run.cluster import LOCAL
from constrain.audit.run.replay import replay
from constrain.audit.run.runner import PRECISIONS, VERIFY, audit, make_bar
from constrain.audit.run.store import read_store
from constrain.audit.run.sweep import Sweep
from constrain.errors import CaseError, UsageError
from constrain.verify.tables import step_table
from constrain.verify.wording import printable, quoted

_DEFAULTS = AuditSettings(model="")
_LOG_WIDTH = 160
_OF_A_CHAT = ("tools", "tool_choice", "template_variables")
_OF_A_DATASET = ("answer", "prompt", "messages", "options", "schema", "instruction", "shots", *_OF_A_CHAT)
_PASSED_ON = (
    *("out", "baseline", "ray", "workers", "exact", "heal", "revision", "max_tokens", "probes", "verify"),
    *("shared_cache", "program", "max_changed", "max_drop", "until_decided"),
)


def audit_arguments(parser: argparse.ArgumentParser) -> None:
    task_arguments(parser)
    add = parser.add_argument
    add("--precisions", default=PRECISIONS, metavar="LIST",
        help="the first is the reference: fp32, fp16, bf16, int8, nf4, fp4, int8:threshold=0, nf4+exact, "
        "FILE.gguf, a folder, a hub name or a server's URL, the last four also as LABEL=... "
        "(default: %(default)s)")  # fmt: skip
    add(
        "--out", default="audit", type=Path, metavar="DIR", help="where the reports go (default: %(default)s)"
    )
    add("--exact", action="store_true", help="run every precision in exact mode")
    add(
        "--baseline",
        metavar="REPORT",
        help="list what changed since this report.json, and fail on a regression",
    )
    add("--verify", type=read_verify, metavar="N",
        help="cases to run again on stock transformers, the closest calls and a random few; with all, every "
        f"case runs on stock alone (default: {VERIFY})")  # fmt: skip
    add("--probes", type=int, default=_DEFAULTS.probes, metavar="N",
        help="other chunkings of a prompt on stock, for the noise floor (default: %(default)s)")  # fmt: skip
    add("--shared-cache", action="store_true",
        help="compute each prompt once: the scorer reads the run's keys, and misses stale ones")  # fmt: skip
    add(
        "--ray",
        nargs="?",
        const=LOCAL,
        metavar="ADDRESS",
        help="spread the cases over a local Ray, or this one",
    )
    add(
        "--workers", type=_positive, metavar="N", help="Ray workers (default: one to a GPU, or to four cores)"
    )
    bar_arguments(parser)
    add("--until-decided", action="store_true", help="stop once every candidate is decided")


def task_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that say which cases run on which model, for `task_cases` and for a repair too."""
    add = parser.add_argument
    add("suite", metavar="SUITE", help=f"{', '.join(SUITES)}, or a file of cases: JSON Lines, JSON or CSV")
    add("--model", required=True, metavar="NAME", help="a Hugging Face name, a folder, or mock")
    add(
        "--limit",
        type=_positive,
        metavar="N",
        help=f"the first N cases (a built-in suite's default: {DEFAULT_COUNT})",
    )
    add("--seed", type=int, help="of all that is drawn at random (default: 0)")
    add("--entries", type=int, metavar="N", help=f"codes in each list of recall (default: {DEFAULT_ENTRIES})")
    add("--max-tokens", type=_positive, default=_DEFAULTS.max_tokens, metavar="N",
        help="for each answer but a select's (default: %(default)s)")  # fmt: skip
    add(
        "--no-heal", dest="heal", action="store_false", help="give the model the very ids that generate would"
    )
    add("--revision", help="the model's branch, tag or commit")
    add(
        "--method",
        choices=("greedy", "likelihood"),
        help="how every select chooses (default: as its case says)",
    )
    add("--program", metavar="FILE.py:NAME", help="a function f(lm, row) to run on each row of the file")
    add = parser.add_argument_group(
        "a data set as published", "@FILE reads a value from a file."
    ).add_argument
    add("--prompt", metavar="TEMPLATE", help=r"{name} stands for a column, and \n for a line break")
    add("--messages", metavar="JSON", help="a list of messages, as a template in place of --prompt")
    add("--answer", metavar="COLUMN", help="holds the right answers, which by default are the options too")
    add("--options", metavar="LIST", help="a JSON list, one to a line, or an object from value to spelling")
    add("--schema", metavar="JSON", help="a JSON Schema for all answers")
    add("--tools", metavar="JSON", help="definitions of OpenAI or MCP; the answers are then calls")
    add("--tool-choice", metavar="CHOICE", help="auto, required, none or a tool's name (default: auto)")
    add("--template-variables", metavar="JSON", help='for the chat template: {"enable_thinking": false}')
    add("--instruction", metavar="TEXT", help="comes first, once; {options} lists the options")
    add("--shots", type=_positive, metavar="N", help="rows to show as examples, which are then no cases")


def bar_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-changed", type=read_share, metavar="RATE",
        help="fail unless at most this share of answers changes, as 0.05 or 5%%")  # fmt: skip
    parser.add_argument("--max-drop", type=float, metavar="POINTS",
        help="fail unless accuracy falls by at most this")  # fmt: skip


def run_audit(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in _PASSED_ON}
    options |= {"title": args.suite, "command": args.command_line, "progress": True, "isolate": True}
    return _print_report(audit(task_cases(args), args.model, args.precisions, **options), args.out)


def task_cases(args: argparse.Namespace) -> list[Case]:
    if args.program:
        _refuse(args, [*_OF_A_DATASET[1:], "seed", "entries", "method"], "does not apply to a program")
        rows = _rows(args)
        return FileCases(rows[: args.limit], len(rows))
    if args.prompt is not None or args.messages is not None:
        _refuse(args, ["entries"], "applies to a built-in suite, not to a file")
        return _dataset(args)
    _refuse(args, _OF_A_DATASET, "needs a template: give --prompt or --messages")
    if args.suite in SUITES:
        cases = suite(args.suite, args.limit or DEFAULT_COUNT, seed=args.seed or 0, entries=args.entries)
        return _with_method(cases, args.method)
    _refuse(args, ["seed", "entries"], "applies to a built-in suite, not to a file of cases")
    cases = read_cases(args.suite)
    return FileCases(_with_method(cases[: args.limit], args.method), len(cases))


def _with_method(cases: list[Case], method: str | None) -> list[Case]:
    if method is None:
        return cases
    if not any(case.select for case in cases):
        raise UsageError("--method applies to a select, and no case has one")
    return [Case(**case.model_dump() | {"method": method}) if case.select else case for case in cases]


def _refuse(args: argparse.Namespace, names: Iterable[str], why: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} {why}")


def _rows(args: argparse.Namespace) -> list[Case]:
    """With --answer, that column holds the right value of the capture of the same name."""
    if (name := args.answer) is None:
        return gather_rows(args.suite)
    rows = [row for _, row in read_table(args.suite, [name.lower()])]
    if not any(name in row for row in rows):
        raise UsageError(f"{args.suite} has no column {name!r}")
    return gather_rows({"expected": {name: row.pop(name)}, **row} if name in row else row for row in rows)


def _dataset(args: argparse.Namespace) -> list[Case]:
    if args.prompt is not None and args.messages is not None:
        raise UsageError("give --prompt or --messages, not both")
    options: Any = None if args.options is None else _text_argument(args.options).strip()
    if options is not None:
        lines = [line.strip() for line in options.split("\n") if line.strip()]
        options = read_literal(options, "--options") if options.startswith(("[", "{")) else lines
    return read_dataset(
        args.suite,
        _text_argument(args.prompt) if args.messages is None else _json_argument(args.messages, "--messages"),
        answer=args.answer,
        options=options,
        schema=_json_argument(args.schema, "--schema"),
        method=args.method,
        instruction=_text_argument(args.instruction or ""),
        shots=args.shots or 0,
        limit=args.limit,
        seed=args.seed or 0,
        tools=_json_argument(args.tools, "--tools"),
        tool_choice=args.tool_choice,
        template_variables=_json_argument(args.template_variables, "--template-variables"),
    )


def _text_argument(value: str) -> str:
    """The text of `@FILE`, less the line break that editors add; or `value`, with `\\n` for a line break."""
    if not value.startswith("@"):
        return value.replace("\\n", "\n")
    if not Path(value[1:]).is_file():
        raise UsageError(f"{value[1:]}: no such file")
    try:
        return read_text(Path(value[1:])).removesuffix("\n")
    except CaseError as error:
        raise UsageError(f"{value[1:]}: {error}") from None


def _json_argument(value: str | None, name: str) -> Any:
    if value is None:
        return None
    return read_literal(
        _text_argument(value) if value.startswith("@") else value, f"{name} (a file is @FILE)"
    )


def report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "report", metavar="REPORT", help="a report.json, or the folder of an audit, finished or not"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the pages go (default: beside it)")
    parser.add_argument("--baseline", metavar="REPORT", help="compare it with this earlier report")
    bar_arguments(parser)


def run_report(args: argparse.Namespace) -> int:
    with read_store(Path(args.report)) as unfinished:
        if unfinished:
            sweep = Sweep(*unfinished)
            sweep.read_progress()
            return _render(args, sweep.overview(), sweep.results)
    report = SavedReport(args.report)
    return _render(args, report.overview, report.__iter__)


def _render(args: argparse.Namespace, overview: Overview, results: Callable[[], Iterable[CaseResult]]) -> int:
    if args.baseline is not None:
        old = SavedReport(args.baseline)
        check_overlap(old, (result.case for result in results()), [each.name for each in overview.precisions])
        overview.baseline = compare(old, overview, results(), args.baseline)
    if args.max_changed is not None or args.max_drop is not None:
        has_labels = any(each.figures and each.figures.accuracy.total for each in overview.precisions)
        names = [each.name for each in overview.precisions]
        set_bar(
            overview, make_bar(args.max_changed, args.max_drop, overview.bar.until_decided, names, has_labels)
        )
    decide(overview, results(), report_path(args.report).parent)
    folder = args.out or report_path(args.report).parent
    make_folder(folder)
    write_pages(folder, overview, results())
    return _print_report(overview, folder)


def replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT", help="a report.json, or its folder")
    parser.add_argument(
        "case", nargs="?", metavar="CASE", help="its id (default: the one with the gravest flag)"
    )
    parser.add_argument("--precision", help="(default: the one with the gravest flag)")
    parser.add_argument("--model", metavar="NAME", help="where the report's model is on this machine")


def run_replay(args: argparse.Namespace) -> int:
    again = replay(read_report(args.report), args.case, args.precision, args.model)
    run, recorded, console = again.run, again.recorded, new_console()
    console.print(
        printable(f"{again.case} at {again.precision}: {run.error or quoted(run.answer)}"), soft_wrap=True
    )
    console.print(step_table(run.steps, run.flags))
    lines = [f"Step {flag.step}, {flag.cause} ({flag.kind}): {flag.detail}" for flag in run.flags]
    lines += [run.observed.detail] if run.observed else []
    had = f"{recorded.error or quoted(recorded.answer)} with {', '.join(recorded.causes) or 'no flag'}"
    lines.append(
        "Reproduced: the same picks and flags."
        if again.reproduced
        else f"Not reproduced: the report has {had}."
    )
    console.print("\n".join(map(printable, lines)), soft_wrap=True)
    return int(run.error is not None or bool(run.faults))


def _print_report(overview: Overview, folder: Path) -> int:
    console = new_console()
    console.print(terminal.verdict(overview), soft_wrap=True)
    console.print(terminal.figures(overview))
    # The table may have pushed the first line off the screen.
    console.print(
        f"\n{printable(headline(overview))} See {shlex.quote(str(folder / 'report.html'))}", soft_wrap=True
    )
    return 0 if overview.passed else 1


def new_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def read_verify(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number or all, not {text!r}")
    return text if text == "all" else int(text)


def read_share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    # A bare 1 more likely means 1% than "every answer may change".
    if not 0 <= share < 1:
        raise argparse.ArgumentTypeError(f"must be a share below 1, such as 0.05 or 5%, not {text!r}")
    return share
