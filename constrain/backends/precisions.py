"""The names of the precisions, checked without importing torch."""

from constrain._arguments import shown
from constrain.errors import UsageError

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "nf4", "fp4")


def check_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise UsageError(f"unknown precision {shown(precision)}: use one of {', '.join(PRECISIONS)}")
