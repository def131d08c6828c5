"""The names of the precisions, checked without importing torch."""

from constrain.errors import UsageError

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "nf4", "fp4")


def check_precision(precision: object) -> None:
    if precision not in PRECISIONS:
        raise UsageError(f"unknown precision {precision!r}: use one of {', '.join(PRECISIONS)}")
