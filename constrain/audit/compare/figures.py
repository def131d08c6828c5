"""Adds runs up into a precision's figures. It keeps a few numbers for each step, and no run."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable

from constrain.audit.cases.case import Case
from constrain.audit.compare.breakdown import Breakdown
from constrain.audit.compare.statistics import difference, rate, spread
from constrain.audit.records import (
    MARGIN_EDGES,
    Against,
    CaseResult,
    CaseRun,
    Figures,
    NoiseFloor,
    Observation,
    Observations,
    Rate,
    Served,
    ServedRun,
    Spread,
    Verified,
)
from constrain.verify.records import Cause


def add_up(results: Iterable[CaseResult], reference: str) -> dict[str, Figures]:
    """The figures of each precision that has runs."""
    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    for result in results:
        base = result.runs.get(reference)
        for name, run in result.runs.items():
            tallies[name].add(run)
            if run.observed:
                tallies[name].observe(result.case.id, run.observed)
            paired = base if name != reference and base and not base.error else None
            if not run.error:
                tallies[name].breakdown.add(result.case, run, paired)
                if paired:
                    tallies[name].compare(result.case, run, paired)
    return {name: tally.figures() for name, tally in tallies.items()}


class _Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._values: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._first_error: str | None = None
        self._observed = Observations()
        self.breakdown = Breakdown()
        self._fault_causes: Counter[Cause] = Counter()

    def _count(self, name: str, happened: bool | None) -> None:
        if happened is not None:
            self._counts[name] += happened
            self._totals[name] += 1

    def _keep(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self._values[name].append(value)

    def _rate(self, name: str) -> Rate:
        return rate(self._counts[name], self._totals[name])

    def _spread(self, name: str) -> Spread | None:
        return spread(self._values[name])

    def add(self, run: CaseRun) -> None:
        self._count("error", run.error is not None)
        self._first_error = self._first_error or run.error
        self._count("fault", bool(run.faults))
        self._count("right", run.right)
        self._count("free right", run.free_right)
        self._count("agrees", None if run.free_answer is None else run.free_answer == run.answer)
        self._counts.update(run.causes)
        self._fault_causes.update(run.faults)
        self._keep(least_margin=run.least_margin)
        if run.stock:
            self._count("stock differs", run.stock.answer != run.answer)
            self._keep(stock_shift=run.stock.shift)
        if run.served:
            self._add_served(run.served)
        self._count("untimed", bool(run.generation_seconds) and not run.constrained_seconds)
        self._keep(
            generation=run.generation_seconds,
            constrained=run.constrained_seconds,
            audit=run.audit_seconds,
            probes=run.probe_seconds,
        )
        for step in run.steps:
            if not step.forced:
                self._keep(margin=step.margin, valid_mass=step.valid_mass)
            if step.noise and not step.forced:
                self._keep(shift=step.noise.shift, noise_kl=step.noise.kl)
                self._count("noise flip", step.noise.flipped)

    def _add_served(self, run: ServedRun) -> None:
        self._count("served", True)
        self._count("repeats agree", run.repeats_agree)
        self._keep(served_noise=run.noise)
        self._values["served_shift"].extend(run.shifts)
        for is_same in run.same_top:
            self._count("served same top", is_same)

    def observe(self, case: str, observation: Observation) -> None:
        seen = self._observed
        seen.total += 1
        if not observation.agrees:
            seen.differing += 1
            seen.example = seen.example or f"{case}: {observation.detail}"
        if observation.cause:
            seen.causes[observation.cause] = seen.causes.get(observation.cause, 0) + 1

    def compare(self, case: Case, run: CaseRun, base: CaseRun) -> None:
        self._count("changed", not case.same_answer(run.answer, base.answer))
        self._count(
            "other tokens", case.row is None and bool(base.steps) and not (run.on_reference or run.served)
        )
        if run.right is not None:
            self._count("gained", run.right and not base.right)
            self._count("lost", bool(base.right) and not run.right)
        for theirs, ours in zip(base.steps, run.on_reference, strict=False):
            if theirs.forced:
                continue
            flipped = ours.top_valid.choice != theirs.top_valid.choice
            self._count("same top", ours.free_top.id == theirs.free_top.id)
            self._count("same top valid", not flipped)
            self._keep(kl=ours.kl, kl_valid=ours.kl_valid)
            if theirs.margin is not None:
                self._count(f"flip {bisect_right(MARGIN_EDGES, theirs.margin)}", flipped)

    def figures(self) -> Figures:
        shift, kl = self._spread("shift"), self._spread("noise_kl")
        return Figures(
            cases=self._totals["error"],
            errors=self._counts["error"],
            first_error=self._first_error,
            faults=self._counts["fault"],
            accuracy=self._rate("right"),
            free_accuracy=self._rate("free right"),
            agreement=self._rate("agrees"),
            causes={cause: self._counts[cause] for cause in Cause},
            valid_mass=self._spread("valid_mass"),
            margin=self._spread("margin"),
            noise=NoiseFloor(shift=shift, kl=kl, flips=self._rate("noise flip")) if shift and kl else None,
            against=self._against() if self._totals["changed"] else None,
            observed=self._observed if self._observed.total else None,
            labels=self.breakdown.labels(),
            fields=self.breakdown.fields(),
            verified=self._verified(),
            served=self._served() if self._totals["served"] else None,
            fault_causes=dict(sorted(self._fault_causes.items())),
            generation_seconds=sum(self._values["generation"]),
            # A resumed audit may hold runs that were saved without this time.
            constrained_seconds=0 if self._counts["untimed"] else sum(self._values["constrained"]),
            audit_seconds=sum(self._values["audit"]),
            probe_seconds=sum(self._values["probes"]),
        )

    def _verified(self) -> Verified | None:
        if (shift := self._spread("stock_shift")) is None:
            return None
        noise = max([shift.max, *self._values["shift"]])
        close = sum(margin <= 2 * noise for margin in self._values["least_margin"])
        ran = self._totals["error"] - self._counts["error"]
        return Verified(
            changed=self._rate("stock differs"), shift=shift, noise=noise, within_noise=rate(close, ran)
        )

    def _served(self) -> Served:
        return Served(
            repeats_agree=self._rate("repeats agree"),
            noise=self._spread("served_noise"),
            shift=self._spread("served_shift"),
            same_top=self._rate("served same top"),
        )

    def _against(self) -> Against:
        paired = self._totals["gained"]
        return Against(
            changed=self._rate("changed"),
            accuracy=difference(self._counts["gained"], self._counts["lost"], paired) if paired else None,
            top_agreement=self._rate("same top"),
            valid_agreement=self._rate("same top valid"),
            kl=self._spread("kl"),
            kl_valid=self._spread("kl_valid"),
            other_tokens=self._counts["other tokens"],
            flips_by_margin=[self._rate(f"flip {index}") for index in range(len(MARGIN_EDGES) + 1)],
        )
