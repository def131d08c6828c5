"""The table of figures by precision, as text that every format lays out in its own way."""

from itertools import chain

from constrain.audit.compare.statistics import interval, rate
from constrain.audit.records import (
    Against,
    Baseline,
    Change,
    Figures,
    Labels,
    Loaded,
    Overview,
    Precision,
    Rate,
    Served,
    Spread,
    Verified,
)
from constrain.verify.records import Cause
from constrain.verify.wording import nats, percent

MOST_CHANGES = 20
"""How many changes from a baseline the terminal and Markdown list."""

MOST_LABELS = 20
"""More labels than this get no row each."""

_SEEN_ON_A_SERVER = (Cause.MASK, Cause.NUMERICS, Cause.PRECISION)

Rows = list[tuple[str, list[str]]]


def sections(overview: Overview) -> dict[str, Rows]:
    """Rows of a label and one cell for each precision, under headings. Empty rows are left out."""
    columns = [_column(precision, overview) for precision in overview.precisions]
    table: dict[str, Rows] = {}
    # A precision that did not run has only the first heading.
    for heading in max(columns, key=len):
        cells = [column.get(heading, {}) for column in columns]
        rows = [(label, [each.get(label, "") for each in cells]) for label in dict.fromkeys(chain(*cells))]
        table[heading] = [row for row in rows if any(row[1])]
    return {heading: rows for heading, rows in table.items() if rows}


def describe(change: Change) -> str:
    place = change.precision if change.case is None else f"{change.case} at {change.precision}"
    return f"{change.kind}: {place}: {change.detail}"


def listed_changes(baseline: Baseline) -> list[str]:
    """The first changes, how many are left out, and the notes."""
    listed = [describe(change) for change in baseline.changes[:MOST_CHANGES]]
    if more := len(baseline.changes) - len(listed):
        listed.append(f"{more:,} more in report.html")
    return listed + baseline.notes


def _column(precision: Precision, overview: Overview) -> dict[str, dict[str, str]]:
    """Each heading, with this precision's cells under it by their labels."""
    if (figures := precision.figures) is None:
        return {"Answers": {"Errors": "did not run"}}
    checked = _SEEN_ON_A_SERVER if figures.served else figures.causes
    mass, margin, noise = figures.valid_mass, figures.margin, figures.noise
    batched = any(each.model and each.model.batched for each in overview.precisions)
    return {
        "Answers": _answers(figures, precision.model),
        f"Against {overview.reference}": _against(figures.against) if figures.against else {},
        "By label: right, and flipped": _labels(figures.labels) if figures.labels else {},
        "By field: right, and changed": {
            name: _pair(each.right, each.changed) for name, each in figures.fields.items()
        },
        "Cases by cause": {
            str(cause): f"{count:,}" * (cause in checked) for cause, count in figures.causes.items()
        },
        "Steps": {
            "Valid mass: median / p10": f"{percent(mass.median)} / {percent(mass.p10)}" if mass else "",
            "Margin: median / p10": f"{nats(margin.median)} / {nats(margin.p10)}" if margin else "",
        },
        "On a server": _served(figures.served) if figures.served else {},
        "Verified on stock": _verified(figures.verified) if figures.verified else {},
        "Noise floor, on stock" if batched else "Noise floor": {
            "Shift: mean / p99 / max": _mean_p99_max(noise.shift) if noise else "",
            "KL: mean / p99 / max": _mean_p99_max(noise.kl) if noise else "",
            "Top valid token flips": _fraction(noise.flips) if noise else "",
        },
        "Cost": _cost(figures, precision.model),
    }


def _answers(figures: Figures, model: Loaded | None) -> dict[str, str]:
    calibration = figures.labels.calibration_error if figures.labels else None
    has_free_runs = figures.free_accuracy.total or not (figures.fields or figures.served)
    return {
        "Accuracy, constrained": _rate(figures.accuracy),
        "Accuracy, free": _rate(figures.free_accuracy),
        "Same as free, where valid": _fraction(figures.agreement) or ("none valid" if has_free_runs else ""),
        "Calibration error (ECE)": "" if calibration is None else f"{calibration:.3f}",
        "Errors": str(figures.errors or ""),
        "Run on": _engine(model) if model else "",
    }


def _against(against: Against) -> dict[str, str]:
    accuracy = against.accuracy
    return {
        "Answers changed": _fraction(against.changed),
        "To wrong / to right": f"{accuracy.lost:,} / {accuracy.gained:,}" if accuracy else "",
        "Same top token": _rate(against.top_agreement),
        "Same top valid token": _rate(against.valid_agreement),
        "KL, all: mean / p99 / max": _mean_p99_max(against.kl),
        "KL, valid: mean / p99 / max": _mean_p99_max(against.kl_valid),
    }


def _labels(labels: Labels) -> dict[str, str]:
    """Of each label's cases, those that are right; of the reference's answers with it, those that flipped."""

    def kept(table: dict[str, dict[str, int]], label: str) -> tuple[int, int]:
        return table.get(label, {}).get(label, 0), sum(table.get(label, {}).values())

    names = sorted(labels.confusion | labels.moves)
    counts = {name: (kept(labels.confusion, name), kept(labels.moves, name)) for name in names}
    return {
        name: _pair(rate(*right), rate(total - same, total))
        for name, (right, (same, total)) in counts.items()
        if len(names) <= MOST_LABELS
    }


def _pair(right: Rate, changed: Rate) -> str:
    first, second = (f"{each.count:,}/{each.total:,}" if each.total else "" for each in (right, changed))
    return f"{first or '-'}, {second}" if second else first


def _engine(model: Loaded) -> str:
    return "server" if model.device == "server" else "runtime" if model.batched else "stock"


def _served(served: Served) -> dict[str, str]:
    return {
        "Same text when asked again": _fraction(served.repeats_agree),
        "Shift when asked again: mean / p99 / max": _mean_p99_max(served.noise),
        "Same top token as the reference": _rate(served.same_top),
        "Shift from the reference: mean / p99 / max": _mean_p99_max(served.shift),
    }


def _verified(verified: Verified) -> dict[str, str]:
    return {
        "Another answer there": f"{verified.changed.count:,}/{verified.changed.total:,}",
        "Shift from the runtime: mean / max": f"{nats(verified.shift.mean)} / {nats(verified.shift.max)}",
        "Of all cases, within stock's noise": _fraction(verified.within_noise),
    }


def _cost(figures: Figures, model: Loaded | None) -> dict[str, str]:
    # The first reports timed the two runs as one.
    plain = figures.constrained_seconds or figures.generation_seconds
    what = "Constrained run" if figures.constrained_seconds else "Constrained and free run"
    whole, ran = figures.generation_seconds + figures.audit_seconds, figures.cases - figures.errors
    return {
        "Weights": f"{model.memory_bytes / 1e6:,.0f} MB" if model and model.memory_bytes else "",
        "Share of them quantized": percent(model.quantized_share) if model and model.quantized_share else "",
        f"{what}, a case": f"{plain / ran:.3g} s" if plain and ran else "",
        "Audit time / constrained run time": f"{whole / plain:.1f}x" if plain else "",
    }


def _rate(share: Rate) -> str:
    return f"{percent(share.count / share.total)} ({interval(share)})" if share.total else ""


def _fraction(share: Rate) -> str:
    return f"{share.count:,}/{share.total:,} ({interval(share)})" if share.total else ""


def _mean_p99_max(spread: Spread | None) -> str:
    return " / ".join(map(nats, (spread.mean, spread.p99, spread.max))) if spread else ""
