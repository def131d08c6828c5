"""The report's plots, as SVG. A precision has the same colour in each."""

import io
from collections.abc import Callable, Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter

from constrain.audit.records import MARGIN_EDGES, Figures, Overview, Spread
from constrain.verify.wording import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#555f6b", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_SMALLEST = 1e-7
"""Where a logarithmic axis puts zero."""

_Series = Sequence[tuple[str, str, Figures]]


def plots(overview: Overview) -> list[tuple[str, str, str]]:
    """The title, caption and SVG of each plot that has something to show."""
    series = [
        (each.name, _COLOURS[index % len(_COLOURS)], each.figures)
        for index, each in enumerate(overview.precisions)
        if each.figures
    ]
    reference = overview.reference
    whiskers = "Bar: p10 to p90. Dot: median. Line: up to the maximum."
    wanted: list[tuple[str, str, Callable[[Axes, _Series], None]]] = []
    if any(figures.against and figures.against.kl for _, _, figures in series):
        wanted += [
            (
                "Flips against margin",
                f"Steps whose top valid token is not {reference}'s, with 95% intervals.",
                _flips,
            ),
            ("KL by precision", f"From {reference}, on its own token ids. {whiskers}", _divergence),
        ]
    if any(figures.noise for _, _, figures in series):
        wanted.append(
            ("Noise floor", f"Each precision against itself, chunked another way. {whiskers}", _noise)
        )
    return [(title, caption, _svg(draw, series)) for title, caption, draw in wanted]


def _svg(draw: Callable[[Axes, _Series], None], series: _Series) -> str:
    with rc_context({"font.size": 9, "text.parse_math": False, "svg.hashsalt": "constrain"}):
        figure = Figure(figsize=(4.2, 2.6), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, series)
        out = io.StringIO()
        figure.savefig(out, format="svg", metadata={"Date": None})
    return out.getvalue()


def _flips(axes: Axes, series: _Series) -> None:
    compared = [(name, colour, figures.against) for name, colour, figures in series if figures.against]
    for place, (name, colour, against) in enumerate(compared):
        offset = 0.14 * (place - (len(compared) - 1) / 2)
        bins = [(index + offset, rate) for index, rate in enumerate(against.flips_by_margin) if rate.total]
        places = [position for position, _ in bins]
        shares = [rate.count / rate.total for _, rate in bins]
        axes.plot(
            places, shares, "o-", color=colour, label=short(name), markersize=4, linewidth=1.2, clip_on=False
        )
        axes.vlines(
            places, [rate.low for _, rate in bins], [rate.high for _, rate in bins], colour, alpha=0.35
        )
    labels = [f"<{edge:g}" for edge in MARGIN_EDGES] + [f"{MARGIN_EDGES[-1]:g}+"]
    axes.set_xticks(range(len(labels)), labels)
    axes.set(xlabel="The reference's margin (nats)", ylabel="Flipped", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)


def _divergence(axes: Axes, series: _Series) -> None:
    rows = [
        (f"{short(name)}, {over}", colour, spread)
        for name, colour, figures in series
        if figures.against
        for over, spread in (("all", figures.against.kl), ("valid", figures.against.kl_valid))
        if spread
    ]
    _spreads(axes, rows, "KL (nats)")


def _noise(axes: Axes, series: _Series) -> None:
    rows = [(short(name), colour, figures.noise.shift) for name, colour, figures in series if figures.noise]
    _spreads(axes, rows, "Largest shift of a top-10 log-probability")


def _spreads(axes: Axes, rows: list[tuple[str, str, Spread]], label: str) -> None:
    for place, (_, colour, spread) in enumerate(rows):
        low, median, high, most = (
            max(_SMALLEST, x) for x in (spread.p10, spread.median, spread.p90, spread.max)
        )
        axes.plot([low, most], [place, place], color=colour, linewidth=1)
        axes.plot([low, high], [place, place], color=colour, linewidth=8, solid_capstyle="butt")
        axes.plot(median, place, "o", color="white", markeredgecolor=colour, markersize=6)
        if spread.max == 0:
            axes.annotate("always 0", (median, place), (8, -3), textcoords="offset points")
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows])
    axes.set(xscale="log", xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, high / 100), high)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="x", color="#e4e7eb")


def short(name: str) -> str:
    """A precision's name for a tight place. The paths of GGUF files differ at their ends."""
    name = printable(name)
    return name if len(name) <= 20 else f"...{name[-17:]}"
