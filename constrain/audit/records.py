"""What `report.json` holds. Version 1 stays readable for ever: add fields with defaults, never change one.

Log-probabilities, margins, shifts and KL are in nats. Readers ignore fields that they do not know.
"""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from constrain.audit.cases.case import Case
from constrain.verify.records import Cause as Cause
from constrain.verify.records import Count, Number, Record, ScoredStep, ScoredToken, causes_of
from constrain.verify.records import Flag as Flag
from constrain.verify.records import Kind as Kind
from constrain.verify.records import Probe as Probe

VERSION = 1


class Comparison(Record):
    """One step of the reference's run, scored by another precision on the reference's own ids."""

    free_top: ScoredToken
    top_valid: ScoredToken
    margin: Number | None
    kl: Number
    kl_valid: Number


class Observation(Record):
    """How another engine's output relates to this run."""

    agrees: bool
    step: int | None = None
    """Where it left the top valid token."""

    margin: Number | None = None
    """How far its token lies below the top valid one."""

    cause: Cause | None = None
    detail: str


class StockRun(Record):
    """A case, run again on stock transformers. Its flags and noise are added to the run's."""

    answer: str
    shift: Number
    """How far it puts the two top valid tokens from where the runtime does, until their picks part."""

    seconds: Number


class CaseRun(Record):
    """One case at one precision. If `error` is set, nothing else is."""

    error: str | None = None
    answer: str = ""
    right: bool | None = None
    free_text: str = ""
    free_answer: str | None = None
    """The start of the free text, if that satisfies the constraint."""

    free_right: bool | None = None
    prompt_tokens: Count = 0
    steps: list[ScoredStep] = []
    on_reference: list[Comparison] = []
    """One for each step of the reference's run. Empty for the reference itself."""

    flags: list[Flag] = []
    observed: Observation | None = None
    stock: StockRun | None = None
    generation_seconds: Number = 0
    """The constrained run and the free run."""

    constrained_seconds: Number = 0
    """The constrained run alone. The first reports do not have it."""

    audit_seconds: Number = 0
    """All else but the noise probes and `observed`."""

    probe_seconds: Number = 0

    @property
    def least_margin(self) -> float | None:
        """The margin of its closest call."""
        margins = [step.margin for step in self.steps if step.margin is not None and not step.forced]
        return min(margins, default=None)

    @property
    def causes(self) -> list[Cause]:
        """The causes of its flags, gravest first."""
        return causes_of(self.flags)


class CaseResult(Record):
    case: Case
    runs: dict[str, CaseRun]
    """By precision. One that failed before it reached this case is missing."""


class Rate(Record):
    """`count` of `total`, with a 95% confidence interval for the share."""

    count: Count
    total: Count
    low: Number
    high: Number

    @model_validator(mode="after")
    def _check_share(self) -> Self:
        if self.count > self.total:
            raise ValueError(f"a count of {self.count} is more than its total")
        return self


class Difference(Record):
    """Accuracy less the reference's over the same cases, with a 95% confidence interval."""

    gained: Count
    lost: Count
    total: Count
    low: Number
    high: Number
    p_value: Number


class Spread(Record):
    count: Count
    mean: Number
    min: Number
    p10: Number
    median: Number
    p90: Number
    p99: Number
    max: Number


class NoiseFloor(Record):
    """A precision against itself under other chunkings."""

    shift: Spread
    kl: Spread
    flips: Rate


class Against(Record):
    """A precision against the reference. Figures by step leave out forced text."""

    changed: Rate
    accuracy: Difference | None
    top_agreement: Rate
    valid_agreement: Rate
    kl: Spread | None
    kl_valid: Spread | None
    flips_by_margin: list[Rate]
    """Steps whose top valid token changed, by the reference's margin, in the bins of `MARGIN_EDGES`."""


MARGIN_EDGES = (0.03, 0.1, 0.3, 1.0, 3.0)


class Observations(Record):
    """The cases with another engine's output."""

    total: Count = 0
    differing: Count = 0
    causes: dict[Cause, Count] = {}
    example: str = ""
    """The first that differs: its id and its explanation."""


class Verified(Record):
    """The cases that were run again on stock transformers."""

    changed: Rate
    """Those whose answer there is not the runtime's."""

    shift: Spread
    noise: Number
    """The largest shift that stock showed, from the runtime or from itself under other chunkings."""

    within_noise: Rate
    """Of all cases, those with a margin of at most twice that, which stock might answer otherwise."""


class Figures(Record):
    """What one precision did over all cases."""

    cases: Count
    errors: Count
    first_error: str | None
    faults: Count
    """Cases with a fault."""

    accuracy: Rate
    free_accuracy: Rate
    agreement: Rate
    """Of the cases whose free text satisfies the constraint, those with the same constrained answer."""

    causes: dict[Cause, Count]
    """Cases flagged with each cause."""

    valid_mass: Spread | None
    margin: Spread | None
    noise: NoiseFloor | None
    against: Against | None
    observed: Observations | None = None
    verified: Verified | None = None
    fault_causes: dict[Cause, Count] | None = None
    """Cases with a fault of each cause. The first reports do not have it."""

    generation_seconds: Number
    constrained_seconds: Number = 0
    audit_seconds: Number
    probe_seconds: Number


class Environment(Record):
    libraries: dict[str, str]
    hardware: dict[str, str]


class Loaded(Record):
    """The model that a precision turned out to be."""

    name: str
    revision: str
    precision: str
    weights_hash: str
    device: str
    memory_bytes: Count
    exact: bool
    batched: bool = False
    """Whether its cases ran in batches on the runtime, and only the verified ones on stock."""

    notes: list[str] = []
    environment: Environment | None = None
    """That of a worker on another machine, if it is not the report's."""


class Precision(Record):
    name: str
    model: Loaded | None = None
    error: str | None = None
    """Why it did not load or did not finish."""

    figures: Figures | None = None


class AuditSettings(Record):
    """All that decides a run, besides the case and the precision."""

    model: str
    revision: str | None = None
    exact: bool = False
    heal: bool = True
    max_tokens: PositiveInt = 256
    probes: NonNegativeInt = 1
    verify: Annotated[int, Field(ge=0, strict=True)] | Literal["all"] = "all"
    """How many cases run again on stock. With "all", as in the first reports, only stock runs."""


class Change(Record):
    """One difference from a baseline."""

    kind: Literal["regression", "improvement", "changed", "noise"]
    precision: str
    case: str | None
    detail: str


class Baseline(Record):
    path: str
    created: str
    compared: Count
    """Runs found in both reports, but for those that ended in an error in the baseline."""

    too_few: bool = False
    """Whether those are at most half of the smaller report's, which fails the check."""

    changes: list[Change]
    notes: list[str]
    """Libraries, hardware, models and settings that differ, and what could not be compared."""


class Overview(Record):
    """A report without its cases."""

    format: Literal["constrain-audit"] = "constrain-audit"
    version: int = VERSION
    created: str
    suite: str
    cases: Count
    settings: AuditSettings
    environment: Environment
    reference: str
    precisions: list[Precision]
    baseline: Baseline | None = None

    @property
    def regressions(self) -> list[Change]:
        return (
            [change for change in self.baseline.changes if change.kind == "regression"]
            if self.baseline
            else []
        )

    @property
    def passed(self) -> bool:
        """No fault, no regression, and nothing left unchecked by an error or an unfit baseline."""
        if self.regressions or (self.baseline and self.baseline.too_few):
            return False
        return all(
            each.figures and not (each.error or each.figures.faults or each.figures.errors)
            for each in self.precisions
        )


class Report(Overview):
    results: list[CaseResult]


# The names of release 0.1.0, which `decoding` uses for other things.
Run, Result, Settings, Step, Token = CaseRun, CaseResult, AuditSettings, ScoredStep, ScoredToken
