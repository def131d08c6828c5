"""The table of figures by precision, as text that every format lays out in its own way."""

from collections.abc import Iterator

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
    table: dict[str, dict[str, list[str]]] = {heading: {} for heading in _headings(overview)}
    for column, precision in enumerate(overview.precisions):
        for heading, cells in zip(table, _column(precision), strict=False):
            for label, cell in cells.items():
                table[heading].setdefault(label, [""] * len(overview.precisions))[column] = cell
    filled = {heading: [row for row in rows.items() if any(row[1])] for heading, rows in table.items()}
    return {heading: rows for heading, rows in filled.items() if rows}


def describe(change: Change) -> str:
    place = change.precision if change.case is None else f"{change.case} at {change.precision}"
    return f"{change.kind}: {place}: {change.detail}"


def listed_changes(baseline: Baseline) -> list[str]:
    """The first changes, how many are left out, and the notes."""
    listed = [describe(change) for change in baseline.changes[:MOST_CHANGES]]
    if more := len(baseline.changes) - len(listed):
        listed.append(f"{more:,} more in report.html")
    return listed + baseline.notes


def _headings(overview: Overview) -> list[str]:
    batched = any(each.model and each.model.batched for each in overview.precisions)
    noise = "Noise floor, on stock" if batched else "Noise floor"
    return [
        "Answers",
        f"Against {overview.reference}",
        "By label: right, and flipped",
        "By field: right, and changed",
        "Cases by cause",
        "Steps",
        "On a server",
        "Verified on stock",
        noise,
        "Cost",
    ]


def _column(precision: Precision) -> Iterator[dict[str, str]]:
    figures = precision.figures
    if figures is None:
        yield {"Errors": "did not run"}
        return
    calibration = figures.labels.calibration_error if figures.labels else None
    yield {
        "Accuracy, constrained": _rate(figures.accuracy),
        "Accuracy, free": _rate(figures.free_accuracy),
        "Same as free, where valid": _fraction(figures.agreement)
        or "none valid" * bool(figures.free_accuracy.total or not (figures.fields or figures.served)),
        "Calibration error (ECE)": "" if calibration is None else f"{calibration:.3f}",
        "Errors": str(figures.errors or ""),
        "Run on": _engine(precision.model) if precision.model else "",
    }
    yield _against(figures.against) if figures.against else {}
    yield _labels(figures.labels) if figures.labels else {}
    yield {name: _pair(each.right, each.changed) for name, each in figures.fields.items()}
    checked = _SEEN_ON_A_SERVER if figures.served else figures.causes
    yield {str(cause): f"{count:,}" * (cause in checked) for cause, count in figures.causes.items()}
    mass, margin, noise = figures.valid_mass, figures.margin, figures.noise
    yield {
        "Valid mass: median / p10": f"{percent(mass.median)} / {percent(mass.p10)}" if mass else "",
        "Margin: median / p10": f"{nats(margin.median)} / {nats(margin.p10)}" if margin else "",
    }
    yield _served(figures.served) if figures.served else {}
    yield _verified(figures.verified) if figures.verified else {}
    yield {
        "Shift: mean / p99 / max": _tail(noise.shift) if noise else "",
        "KL: mean / p99 / max": _tail(noise.kl) if noise else "",
        "Top valid token flips": _fraction(noise.flips) if noise else "",
    }
    yield _cost(figures, precision.model)


def _against(against: Against) -> dict[str, str]:
    accuracy = against.accuracy
    return {
        "Answers changed": _fraction(against.changed),
        "To wrong / to right": f"{accuracy.lost:,} / {accuracy.gained:,}" if accuracy else "",
        "Same top token": _rate(against.top_agreement),
        "Same top valid token": _rate(against.valid_agreement),
        "KL, all: mean / p99 / max": _tail(against.kl),
        "KL, valid: mean / p99 / max": _tail(against.kl_valid),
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
    counts = [f"{each.count:,}/{each.total:,}" if each.total else "-" for each in (right, changed)]
    return ", ".join(counts).removesuffix(", -").removeprefix("-" * (not changed.total))


def _engine(model: Loaded) -> str:
    return "server" if model.device == "server" else "runtime" if model.batched else "stock"


def _served(served: Served) -> dict[str, str]:
    return {
        "Same text when asked again": _fraction(served.repeats_agree),
        "Shift when asked again: mean / p99 / max": _tail(served.noise),
        "Same top token as the reference": _rate(served.same_top),
        "Shift from the reference: mean / p99 / max": _tail(served.shift),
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
        "Whole audit over that": f"{whole / plain:.1f}x" if plain else "",
    }


def _rate(share: Rate) -> str:
    return f"{percent(share.count / share.total)} ({interval(share)})" if share.total else ""


def _fraction(share: Rate) -> str:
    return f"{share.count:,}/{share.total:,} ({interval(share)})" if share.total else ""


def _tail(spread: Spread | None) -> str:
    return " / ".join(map(nats, (spread.mean, spread.p99, spread.max))) if spread else ""
