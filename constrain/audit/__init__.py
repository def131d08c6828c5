"""Rescores constrained picks, names the cause of each disagreement, and compares precisions."""

from constrain.audit.casefiles import read_cases
from constrain.audit.cases import Case
from constrain.audit.explanation import Explanation, explain
from constrain.audit.records import Cause, Overview, Report
from constrain.audit.reportfile import read_report
from constrain.audit.runner import audit
from constrain.audit.suites import suite

__all__ = [
    "Case",
    "Cause",
    "Explanation",
    "Overview",
    "Report",
    "audit",
    "explain",
    "read_cases",
    "read_report",
    "suite",
]
