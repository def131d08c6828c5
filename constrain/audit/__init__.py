"""Rescores constrained picks, names the cause of each disagreement, and compares precisions."""

from constrain.audit.cases.case import Case
from constrain.audit.cases.datasets import read_dataset
from constrain.audit.cases.files import read_cases
from constrain.audit.cases.suites import suite
from constrain.audit.records import Overview, Report
from constrain.audit.report.jsonfile import read_report
from constrain.audit.run.runner import audit
from constrain.verify.explanation import Explanation, explain
from constrain.verify.records import Cause

__all__ = [
    "Case",
    "Cause",
    "Explanation",
    "Overview",
    "Report",
    "audit",
    "explain",
    "read_cases",
    "read_dataset",
    "read_report",
    "suite",
]
