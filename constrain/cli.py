"""The `constrain` command. Exit status: 0 no fault, 1 a fault, a regression or a missed bar, 2 bad input."""

import argparse
import shlex
import sys
import warnings
from collections.abc import Sequence

from constrain.audit import commands, doctor
from constrain.errors import ConstrainError, ConstrainWarning
from constrain.repair import commands as repair
from constrain.server import command as serve
from constrain.verify.wording import printable

_BAD_INPUT = 2
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    args.command_line = shlex.join(["constrain", *(sys.argv[1:] if arguments is None else arguments)])
    with warnings.catch_warnings():
        warnings.simplefilter("always", ConstrainWarning)
        warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
        try:
            status: int = args.run(args)
        except ConstrainError as error:
            _complain(f"error: {error}")
            return _BAD_INPUT
        except KeyboardInterrupt:
            resumes = args.command in ("audit", "repair")
            _complain("stopped" + f"; the same command resumes the {args.command}" * resumes)
            return _INTERRUPTED
    return status


def _complain(message: str) -> None:
    print("constrain:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="constrain", description="Constrained generation that you can audit.", epilog=__doc__
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments, run in (
        (
            "audit",
            "rescore constrained picks, and compare precisions",
            commands.audit_arguments,
            commands.run_audit,
        ),
        ("report", "render a report.json again", commands.report_arguments, commands.run_report),
        ("replay", "run one case of a report again", commands.replay_arguments, commands.run_replay),
        ("repair", "give a quantized model its answers back", repair.add_arguments, repair.run),
        ("doctor", "test a model's numerics on this machine", doctor.add_arguments, doctor.run),
        ("serve", "answer OpenAI's API with a model", serve.add_arguments, serve.run),
    ):
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        add_arguments(subparser)
        subparser.set_defaults(run=run)
    return parser


if __name__ == "__main__":
    sys.exit(main())
