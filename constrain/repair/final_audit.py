"""Reads the final audit, whose cases had no part in any choice."""

from collections.abc import Sequence
from pathlib import Path

from constrain.audit.compare.decision import decide
from constrain.audit.compare.statistics import difference, rate
from constrain.audit.records import Overview
from constrain.audit.report.files import write_pages
from constrain.audit.report.jsonfile import SavedReport, json_pieces, write_whole
from constrain.errors import ModelError
from constrain.repair.evaluation import Pair
from constrain.repair.margin import Call
from constrain.repair.records import Result


def calls(audit: SavedReport, name: str) -> list[Call]:
    reference = audit.overview.reference
    pairs = (Pair(each.case, each.runs[reference], each.runs[name]) for each in audit)
    return [pair.call for pair in pairs if not pair.reference.error]


def results(audit: SavedReport, reference: str, unrelated: Sequence[float]) -> list[Result]:
    """One for each candidate, of which the first is the plain model."""
    overview = audit.overview
    for each in overview.precisions:
        if each.error or (each.name == reference != overview.reference):
            raise ModelError(f"cannot audit {each.name}: {each.error or 'every test case ended in an error'}")
    candidates = overview.precisions[1:]
    changed = [[is_changed for _, is_changed in calls(audit, each.name)] for each in candidates]
    found = []
    for each, ours, kl in zip(candidates, changed, unrelated, strict=True):
        assert each.figures is not None
        assert each.decision is not None
        moves = [plain - own for plain, own in zip(changed[0], ours, strict=True)]
        result = Result(
            name=each.name,
            changed=rate(sum(ours), len(ours)),
            accuracy=each.figures.accuracy,
            against_plain=difference(moves.count(1), moves.count(-1), len(moves)),
            unrelated_kl=kl,
            verdict=each.decision.verdict,
        )
        found.append(result)
    return found


def passed(overview: Overview) -> bool:
    """As the audit's own, but the bar is only for the last candidate."""
    last = overview.precisions[-1].decision
    return overview.is_sound and (not overview.bar.given or (last is not None and last.verdict == "ship"))


def relocate(audit: SavedReport, checkpoint: Path, out: Path) -> None:
    """Write the audit again with the paths that its models will have, so that its cases can be replayed."""
    overview, candidates = audit.overview, audit.overview.settings.candidates
    for each in overview.precisions:
        if each.name in candidates and each.model:
            each.model.name = str(out / Path(candidates[each.name]).relative_to(checkpoint))
            candidates[each.name] = each.model.name
    decide(overview, audit, out / "audit")
    # The audit's own advice would name commands that were never run, or a repair of this repair.
    for each in overview.precisions:
        if each.decision and each.name not in candidates:
            each.decision.next = f"use {out} in its place"
        elif each.decision and each.decision.more_cases:
            each.decision.next = f"audit {candidates[each.name]} on cases that the repair was not given"
    write_whole(checkpoint / "audit" / "report.json", json_pieces(overview, audit))
    write_pages(checkpoint / "audit", overview, audit)
