"""`constrain doctor`: whether a model's next token depends on anything but the text, on this machine."""

import argparse
from contextlib import closing

from constrain.audit.doctor.checks import Finding, Verdict, examine, unavailable
from constrain.audit.doctor.table import Column, render
from constrain.audit.records import AuditSettings
from constrain.audit.run import precisions
from constrain.backends.base import Backend
from constrain.backends.exact import exact
from constrain.errors import ExactnessError, UsageError

__all__ = ["add_arguments", "run"]

_FEWEST_TOKENS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="", metavar="NAME", help="a Hugging Face name or a folder; GGUF files need none")
    add(
        "--precisions",
        default="fp32,int8",
        metavar="LIST",
        help="fp32, fp16, bf16, int8, nf4, fp4, int8:threshold=0, FILE.gguf (default: %(default)s)",
    )
    add("--revision", help="the model's branch, tag or commit")
    add(
        "--tokens", type=int, default=64, metavar="N", help="length of the test prompt (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    """Print the table. Returns 1 if a check failed, else 0."""
    settings = AuditSettings(model=args.model, revision=args.revision)
    names = precisions.split_precisions(args.precisions)
    for name in names:
        precisions.check_name(name, settings)
        if name.endswith("+exact"):
            raise UsageError(f"{name}: doctor tests each precision both stock and exact; leave out +exact")
        if not args.model and not precisions.is_gguf(name):
            raise UsageError(f"the precision {name} needs --model")
    if args.tokens < _FEWEST_TOKENS:
        raise UsageError(f"--tokens must be at least {_FEWEST_TOKENS}")

    columns = []
    for name in names:
        with closing(precisions.load(settings, name)) as backend:
            label = backend.identity.precision if precisions.is_gguf(name) else name
            columns.append(Column(label, backend.identity, examine(backend, args.tokens)))
            if hasattr(backend, "model"):
                columns.append(
                    Column(f"{label} exact", backend.identity, _examine_exact(backend, args.tokens))
                )
    print(render(columns, args.tokens))
    return int(any(found.verdict is Verdict.FAIL for column in columns for found in column.findings.values()))


def _examine_exact(backend: Backend, tokens: int) -> dict[str, Finding]:
    try:
        with exact(backend.model):  # type: ignore[attr-defined]
            return examine(backend, tokens)
    except ExactnessError as error:
        return unavailable(str(error))
