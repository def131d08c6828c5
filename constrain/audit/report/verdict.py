"""The findings of a report in plain words."""

from constrain.audit.compare.statistics import SIGNIFICANT, interval
from constrain.audit.records import (
    Against,
    Baseline,
    Decision,
    Difference,
    Figures,
    Observations,
    Overview,
    Precision,
    Served,
)
from constrain.audit.run.precisions import is_gguf
from constrain.verify.records import Cause
from constrain.verify.wording import counted, nats, percent, quoted

_NEGLIGIBLE = 0.05
"""An accuracy interval within this much either way counts as "the same", and a wider one as unknown."""


def headline(overview: Overview) -> str:
    """The decision on each candidate, unless there is none or the audit itself found something wrong."""
    decided = [f"{each.name}: {advice(each.decision)}." for each in overview.precisions if each.decision]
    return " ".join(decided if decided and overview.is_sound else [status(overview)])


def tone(overview: Overview) -> str:
    """The colour of the headline."""
    verdicts = {each.decision.verdict for each in overview.precisions if each.decision}
    if not overview.passed or "do not ship" in verdicts:
        return "red"
    return "yellow" if "undecided" in verdicts else "green"


def advice(decision: Decision) -> str:
    return f"run about {decision.more_cases:,} more cases" if decision.more_cases else decision.verdict


def decision_lines(overview: Overview) -> list[str]:
    return [
        f"{each.name}: {advice(each.decision)}. {each.decision.reason} Next: {each.decision.next}"
        for each in overview.precisions
        if each.decision
    ]


def status(overview: Overview) -> str:
    """Whether the engine and the audit itself are sound."""
    faults = sum(each.figures.faults for each in overview.precisions if each.figures)
    problems = [f"{counted(faults, 'run')} with a fault"] if faults else []
    if overview.regressions:
        problems.append(f"{counted(len(overview.regressions), 'regression')} against the baseline")
    if problems:
        return f"Failed: {' and '.join(problems)}."
    if overview.baseline and overview.baseline.too_few:
        return "Incomplete: no fault was found, but too few runs could be compared with the baseline."
    if not overview.is_sound:
        return "Incomplete: no fault was found, but errors left some runs unchecked."
    return (
        f"No fault in {counted(overview.cases, 'case')} at {counted(len(overview.precisions), 'precision')}."
    )


def findings(overview: Overview) -> list[str]:
    """One short paragraph for each precision, then one for the baseline."""
    paragraphs = [" ".join(_sentences(each, overview.reference)) for each in overview.precisions]
    return [*paragraphs, _baseline(overview.baseline)] if overview.baseline else paragraphs


def _sentences(precision: Precision, reference: str) -> list[str]:
    name, figures = precision.name, precision.figures
    sentences = [f"{name} did not finish: {precision.error}"] if precision.error else []
    if figures is None:
        return sentences
    if figures.against and figures.against.changed.total:
        sentences += _against(name, figures.against, reference) + _most_changed(figures)
        if others := figures.against.other_tokens:
            sentences.append(
                f"Its vocabulary is not {reference}'s, "
                f"so in {counted(others, 'case')} only answers were compared."
            )
    elif name == reference:
        right = figures.accuracy
        score = f", with {right.count:,} of {right.total:,} answers right" if right.total else ""
        sentences.append(f"{name} is the reference{score}.")
    if figures.errors:
        sentences.append(
            f"{counted(figures.errors, 'case')} at {name} ended in an error, such as: {figures.first_error}."
        )
    sentences += _checks(name, figures, exact=bool(precision.model and precision.model.exact))
    sentences += precision.model.notes if precision.model else []
    return [*sentences, _observed(figures.observed)] if figures.observed else sentences


def _most_changed(figures: Figures) -> list[str]:
    moves = figures.labels.moves if figures.labels else {}
    found = [
        (count, f"{quoted(old)} became {quoted(new)}")
        for old, row in moves.items()
        for new, count in row.items()
        if new != old
    ]
    found += [(each.changed.count, f"{quoted(name)} changed") for name, each in figures.fields.items()]
    count, what = max(found, default=(0, ""))
    return [f"Most often, {what} ({counted(count, 'case')})."] if count > 1 else []


def _observed(seen: Observations) -> str:
    if not seen.differing:
        return f"It gives the observed output in {'all ' * (seen.total > 1)}{counted(seen.total, 'case')}."
    named = [f"{count:,} {cause}" for cause, count in seen.causes.items()]
    if unexplained := seen.differing - sum(seen.causes.values()):
        named.append(f"{unexplained:,} unexplained")
    return (
        f"The observed output differs in {seen.differing:,} of {counted(seen.total, 'case')} "
        f"({', '.join(named)}). {seen.example}"
    )


def _against(name: str, against: Against, reference: str) -> list[str]:
    changed = against.changed
    first = (
        f"{name} changes {changed.count:,} of {reference}'s {counted(changed.total, 'answer')} "
        f"({percent(changed.count / changed.total)}, 95% interval {interval(changed)})"
    )
    if against.accuracy is None:
        vague = changed.high - changed.low > 2 * _NEGLIGIBLE
        return [f"{first}.", *["There are too few cases to tell that rate to within 5 points."] * vague]
    each_way = (
        f": {against.accuracy.lost:,} to wrong, {against.accuracy.gained:,} to right" if changed.count else ""
    )
    return [f"{first}{each_way}.", _accuracy(against.accuracy)]


def _accuracy(change: Difference) -> str:
    points = f"({100 * change.low:+.1f} to {100 * change.high:+.1f} points)"
    if change.p_value < SIGNIFICANT:
        return f"It is {'more' if change.gained > change.lost else 'less'} accurate {points}."
    if max(-change.low, change.high) <= _NEGLIGIBLE:
        return f"Its accuracy is the same to within {100 * _NEGLIGIBLE:.0f} points {points}."
    return f"There are too few cases to tell whether its accuracy differs {points}."


def _checks(name: str, figures: Figures, *, exact: bool) -> list[str]:
    faults = figures.fault_causes
    if faults is None:
        faults = {
            cause: count for cause, count in figures.causes.items() if cause.kind(exact=exact) == "fault"
        }
    sentences = [f"Fault: {cause} in {counted(count, 'case')}." for cause, count in faults.items() if count]
    if differing := figures.agreement.total - figures.agreement.count:
        sentences.append(
            f"In {counted(differing, 'case')} the free answer was valid, yet the constrained one differs."
        )
    if figures.served:
        return sentences + _served(figures.served)
    if noisy := figures.causes.get(Cause.NUMERICS, 0) - faults.get(Cause.NUMERICS, 0):
        shift = (
            f" (log-probabilities moved by up to {nats(figures.noise.shift.max)})" if figures.noise else ""
        )
        cure = "" if is_gguf(name) else "; exact mode rules that out"
        sentences.append(
            f"In {counted(noisy, 'case')} its pick depends on how the same tokens are fed{shift}{cure}."
        )
    if (verified := figures.verified) and not exact:
        close = verified.within_noise
        sentences.append(
            "These are the runtime's answers. Stock transformers gave another in "
            f"{verified.changed.count:,} of {counted(verified.changed.total, 'verified case')}, "
            f"and {close.count:,} of all {close.total:,} lie within its noise."
        )
    if figures.valid_mass and figures.valid_mass.p10 < 0.05:
        sentences.append("At one step in ten or more, under 5% of the probability was on valid tokens.")
    return sentences


def _served(served: Served) -> list[str]:
    again, noise, shift = served.repeats_agree, served.noise, served.shift
    unchecked = "Not checked, since a server does not show them: its masks, picks, token ids and free answers"
    sentences = [f"{unchecked}{'' if shift else ', and its log-probabilities against the reference'}."]
    if shift:
        sentences.append(f"Its top log-probabilities lie up to {nats(shift.max)} nats from the reference's.")
    if not again.total:
        return [*sentences, "No request was repeated."]
    moved = f", and log-probabilities moved by up to {nats(noise.max)} nats" if noise else ""
    return [
        *sentences,
        f"Asked again, it gave the same text in {again.count:,} of {counted(again.total, 'case')}{moved}.",
    ]


def _baseline(baseline: Baseline) -> str:
    kinds = [change.kind for change in baseline.changes]
    start = f"Against the baseline, over {counted(baseline.compared, 'run')}:"
    gap = (
        " Half of the runs or more have no pair in it: see that it fits, or record it again."
        * baseline.too_few
    )
    if not kinds:
        return f"{start} nothing changed.{gap}"
    return (
        f"{start} {counted(kinds.count('regression'), 'regression')}, "
        f"{counted(kinds.count('improvement'), 'improvement')}, "
        f"{counted(kinds.count('changed'), 'other change')}, "
        f"and {kinds.count('noise'):,} within the noise floor.{gap}"
    )
