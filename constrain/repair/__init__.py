"""Gives a quantized model its reference's answers back, for one task."""

from constrain.repair.records import RepairReport
from constrain.repair.runner import repair

__all__ = ["RepairReport", "repair"]
