"""Whether a candidate may be shipped. It is judged on confidence intervals, never on the bare rates."""

import argparse
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from constrain.audit.compare.statistics import anytime_bounds, paired_interval, rate
from constrain.audit.records import Against, Bar, CaseResult, Decision, Overview, Precision, Verdict
from constrain.verify.wording import counted

DEFAULT_CHANGED = 0.05
DEFAULT_DROP = 2.0

_MOST_CASES = 100_000
_CASES_FOR_A_REPAIR = 800


class _Interval(NamedTuple):
    """What is measured, its bounds, and the most that it may be, all in percent or points."""

    name: Literal["changed", "drop"]
    low: float
    high: float
    limit: float


def _intervals(against: Against, bar: Bar, scale: float = 1) -> Iterator[_Interval]:
    """With a `scale`, what they would be on that many times the cases, at the same rates."""
    max_changed, max_drop = (bar.max_changed, bar.max_drop) if bar.given else (DEFAULT_CHANGED, DEFAULT_DROP)
    if max_changed is not None:
        count, total = (round(scale * each) for each in (against.changed.count, against.changed.total))
        if bar.until_decided:
            low, high = anytime_bounds({0: total - count, 1: count})
        else:
            low, high = (share := rate(count, total)).low, share.high
        yield _Interval("changed", 100 * low, 100 * high, 100 * max_changed)
    if max_drop is not None and (accuracy := against.accuracy):
        gained, lost, total = (
            round(scale * each) for each in (accuracy.gained, accuracy.lost, accuracy.total)
        )
        if bar.until_decided:
            low, high = anytime_bounds({-1: gained, 0: total - gained - lost, 1: lost})
        else:
            low, high = paired_interval(lost, gained, total)
        yield _Interval("drop", 100 * low, 100 * high, max_drop)


def judge(against: Against, bar: Bar, scale: float = 1) -> Verdict:
    intervals = list(_intervals(against, bar, scale))
    if any(each.low > each.limit for each in intervals):
        return "do not ship"
    return "ship" if intervals and all(each.high <= each.limit for each in intervals) else "undecided"


def _more_cases(against: Against, bar: Bar) -> int | None:
    """About how many more would decide, if the rates stayed as they are."""
    total, scale = against.changed.total, 1.0
    while (scale := scale * 1.1) * total <= _MOST_CASES:
        if judge(against, bar, scale) != "undecided":
            return max(10, int(float(f"{(scale - 1) * total:.2g}")) // 10 * 10)
    return None


def _reason(against: Against, bar: Bar, reference: str) -> str:
    parts = [
        f"It changes {low:.1f} to {high:.1f}% of {reference}'s answers; the limit is {most:g}%."
        if name == "changed"
        else f"Its accuracy moves by {-high:+.1f} to {-low:+.1f} points; the limit is -{most:g}."
        for name, low, high, most in _intervals(against, bar)
    ]
    if not bar.given:
        parts.append("That is the default bar, which --max-changed and --max-drop replace.")
    return " ".join(parts) or "No case has an expected answer, so its accuracy cannot be judged."


def set_bar(overview: Overview, bar: Bar) -> None:
    """Replace a report's bar, also in the command that its advice quotes."""
    overview.bar = bar
    if overview.command:
        limits = {"--max-changed": bar.max_changed, "--max-drop": bar.max_drop}
        overview.command = _with_flags(overview.command, limits)


def decide(overview: Overview, results: Iterable[CaseResult], folder: Path) -> None:
    """Give each precision but the reference its decision."""
    examples = _examples(results, overview.reference)
    for each in overview.precisions:
        if each.name != overview.reference:
            replay = ["constrain", "replay", str(folder), *examples.get(each.name, [])]
            each.decision = _decision(overview, each, folder, shlex.join([*replay, "--precision", each.name]))


def _decision(overview: Overview, precision: Precision, folder: Path, replay: str) -> Decision:
    figures, again = precision.figures, overview.command or "the same audit"
    base = next(each.figures for each in overview.precisions if each.name == overview.reference)
    if figures and (figures.faults or figures.errors):
        reason = f"{counted(figures.faults + figures.errors, 'case')} had a fault or an error."
        return Decision(verdict="do not ship", reason=reason, next=replay)
    if precision.error or not (figures and figures.against and base) or base.faults or base.errors:
        reason = "It did not finish." if precision.error else "The reference has faults or errors."
        return Decision(verdict="undecided", reason=reason, next=again)
    verdict = judge(figures.against, overview.bar)
    reason = _reason(figures.against, overview.bar, overview.reference)
    if verdict == "do not ship":
        return Decision(
            verdict=verdict, reason=reason, next=_repair(overview, precision.name, folder) or replay
        )
    if verdict == "ship":
        check = _with_flags(again, {"--out": f"{folder}-next", "--baseline": folder})
        return Decision(verdict=verdict, reason=reason, next=f"after each upgrade, {check}")
    if (more := _more_cases(figures.against, overview.bar)) is None:
        reason += f" It lies too close to the bar for {_MOST_CASES:,} cases to decide."
        return Decision(verdict=verdict, reason=reason, next=replay)
    needed = figures.cases + more
    larger = _with_flags(again, {"--limit": needed})
    if overview.available is not None and needed > overview.available:
        reason += (
            f" The file has only {counted(overview.available, 'case')}, and deciding takes about {needed:,}."
        )
        larger = f"add {counted(needed - overview.available, 'case')} to the file, then {larger}"
    return Decision(verdict=verdict, reason=reason, more_cases=more, next=larger)


def _without_flags(command: str, flags: Iterable[str], switches: Iterable[str] = ()) -> list[str] | None:
    """The other words of a command, or None if it cannot be read: in Python, any text can be given as one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in flags:
        parser.add_argument(flag, nargs="?")
    for switch in switches:
        parser.add_argument(switch, action="store_true")
    try:
        return parser.parse_known_args(shlex.split(command))[1]
    except (ValueError, argparse.ArgumentError):
        return None


def _with_flags(command: str, values: Mapping[str, object]) -> str:
    """The command with these flags set. One whose value is None is taken out."""
    rest = _without_flags(command, values)
    added = shlex.join(str(word) for pair in values.items() if pair[1] is not None for word in pair)
    return f"{command if rest is None else shlex.join(rest)} {added}"


def _repair(overview: Overview, name: str, folder: Path) -> str | None:
    """How to repair a candidate, if it is the audit's own model under bitsandbytes."""
    settings, precision = overview.settings, name.removesuffix("+exact").partition(":")[0]
    if settings.by_function or name in settings.candidates or precision not in ("int8", "nf4", "fp4"):
        return None
    out = f"{folder}-repaired-{precision}"
    reference = overview.reference if overview.reference in ("fp32", "bf16") else None
    if not overview.command.startswith("constrain audit "):
        options = {"out": out, "reference": reference, **overview.bar.model_dump(exclude={"until_decided"})}
        options |= settings.model_dump(include={"revision", "heal", "max_tokens"}, exclude_defaults=True)
        keywords = [f"{key}={value!r}" for key, value in options.items() if value is not None]
        keywords += ["program=program"] if settings.program else []
        return f"constrain.repair.repair(cases, {settings.model!r}, {precision!r}, {', '.join(keywords)})"
    # What is left without the audit's own flags names the cases, the model, the task and the bar.
    own = ("--precisions", "--out", "--baseline", "--verify", "--probes", "--workers", "--ray")
    switches = ("--exact", "--until-decided", "--shared-cache")
    if (words := _without_flags(overview.command, own, switches)) is None:
        return None
    flags: dict[str, object] = {"--reference": reference, "--precision": precision, "--out": out}
    # A repair splits its cases in three, so it needs more than an audit does.
    if overview.cases < (limit := min(_CASES_FOR_A_REPAIR, overview.available or _CASES_FOR_A_REPAIR)):
        flags["--limit"] = limit
    return _with_flags(shlex.join(["constrain", "repair", *words[2:]]), flags)


def _examples(results: Iterable[CaseResult], reference: str) -> dict[str, list[str]]:
    """For each precision, the id of the case that best shows what is wrong with it."""
    worst: dict[str, tuple[tuple[bool, ...], str]] = {}
    for result in results:
        if (base := result.runs.get(reference)) is None:
            continue
        for name, run in result.runs.items():
            failed, lost = run.error is not None or bool(run.faults), bool(base.right and not run.right)
            severity = failed, lost, not result.case.same_answer(run.answer, base.answer)
            if name not in worst or severity > worst[name][0]:
                worst[name] = severity, result.case.id
    return {name: [case] for name, (_, case) in worst.items()}
