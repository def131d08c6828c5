"""`constrain audit`, `constrain report` and `constrain replay`."""

import argparse
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from rich.console import Console

from constrain.audit.cases.case import Case
from constrain.audit.cases.files import read_cases
from constrain.audit.cases.suites import DEFAULT_COUNT, DEFAULT_ENTRIES, SUITES, suite
from constrain.audit.compare.baseline import check_overlap, compare
from constrain.audit.records import AuditSettings, CaseResult, Overview
from constrain.audit.report import terminal
from constrain.audit.report.files import write_pages
from constrain.audit.report.jsonfile import SavedReport, make_folder, read_report, report_path
from constrain.audit.run.cluster import LOCAL
from constrain.audit.run.replay import replay
from constrain.audit.run.runner import PRECISIONS, VERIFY, audit
from constrain.audit.run.store import read_store
from constrain.audit.run.sweep import Sweep
from constrain.errors import UsageError
from constrain.verify.tables import step_table
from constrain.verify.wording import printable, quoted

_DEFAULTS = AuditSettings(model="")
_LOG_WIDTH = 160


def audit_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", metavar="SUITE", help=f"{', '.join(SUITES)}, or a file of cases: JSON Lines, JSON or CSV")
    add("--model", required=True, metavar="NAME", help="a Hugging Face name, a folder, or mock")
    add("--precisions", default=PRECISIONS, metavar="LIST",
        help="the first is the reference: fp32, fp16, bf16, int8, nf4, fp4, int8:threshold=0, nf4+exact, "
        "FILE.gguf (default: %(default)s)")  # fmt: skip
    add(
        "--out", default="audit", type=Path, metavar="DIR", help="where the reports go (default: %(default)s)"
    )
    add("--exact", action="store_true", help="run every precision in exact mode")
    add(
        "--limit",
        type=_positive,
        metavar="N",
        help=f"the first N cases (a built-in suite's default: {DEFAULT_COUNT})",
    )
    add("--seed", type=int, help="of a built-in suite (default: 0)")
    add("--entries", type=int, metavar="N", help=f"codes in each list of recall (default: {DEFAULT_ENTRIES})")
    add(
        "--baseline",
        metavar="REPORT",
        help="list what changed since this report.json, and fail on a regression",
    )
    add("--verify", type=_verify, metavar="N",
        help="cases to run again on stock transformers, the closest calls and a random few; with all, every "
        f"case runs on stock alone (default: {VERIFY})")  # fmt: skip
    add("--probes", type=int, default=_DEFAULTS.probes, metavar="N",
        help="other chunkings of a prompt on stock, for the noise floor (default: %(default)s)")  # fmt: skip
    add("--max-tokens", type=_positive, default=_DEFAULTS.max_tokens, metavar="N",
        help="for each answer but a select's (default: %(default)s)")  # fmt: skip
    add(
        "--no-heal", dest="heal", action="store_false", help="give the model the very ids that generate would"
    )
    add("--revision", help="the model's branch, tag or commit")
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


def run_audit(args: argparse.Namespace) -> int:
    passed_on = (
        "out",
        "baseline",
        "ray",
        "workers",
        "exact",
        "heal",
        "revision",
        "max_tokens",
        "probes",
        "verify",
    )
    options = {name: getattr(args, name) for name in passed_on}
    overview = audit(
        _cases(args), args.model, args.precisions, title=args.suite, progress=True, isolate=True, **options
    )
    return _conclude(overview, args.out)


def _cases(args: argparse.Namespace) -> list[Case]:
    if args.suite in SUITES:
        return suite(args.suite, args.limit or DEFAULT_COUNT, seed=args.seed or 0, entries=args.entries)
    if args.seed is not None or args.entries is not None:
        raise UsageError("--seed and --entries apply to a built-in suite, not to a file")
    return read_cases(args.suite)[: args.limit]


def report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "report", metavar="REPORT", help="a report.json, or the folder of an audit, finished or not"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the pages go (default: beside it)")
    parser.add_argument("--baseline", metavar="REPORT", help="compare it with this earlier report")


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
    folder = args.out or report_path(args.report).parent
    make_folder(folder)
    write_pages(folder, overview, results())
    return _conclude(overview, folder)


def replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT", help="a report.json, or its folder")
    parser.add_argument(
        "case", nargs="?", metavar="CASE", help="its id (default: the one with the gravest flag)"
    )
    parser.add_argument("--precision", help="(default: the one with the gravest flag)")
    parser.add_argument("--model", metavar="NAME", help="where the report's model is on this machine")


def run_replay(args: argparse.Namespace) -> int:
    again = replay(read_report(args.report), args.case, args.precision, args.model)
    run, recorded, console = again.run, again.recorded, _console()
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
    return int(run.error is not None or any(flag.kind == "fault" for flag in run.flags))


def _conclude(overview: Overview, folder: Path) -> int:
    console = _console()
    console.print(terminal.summary(overview))
    console.print(f"\nSee {shlex.quote(str(folder / 'report.html'))}", soft_wrap=True)
    return 0 if overview.passed else 1


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _verify(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number or all, not {text!r}")
    return text if text == "all" else int(text)
