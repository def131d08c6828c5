"""What `report.json` holds. Version 1 stays readable for ever: add fields with defaults, never change one.

Log-probabilities, margins, shifts and KL are in nats. Readers ignore fields that they do not know.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StrictBool, model_validator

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
    """How far its top two valid log-probabilities lie from the runtime's at most, until a pick differs."""

    seconds: Number


class ServedRun(Record):
    """What is known of a case that a server answered. It has no steps and no free run."""

    repeats_agree: bool | None
    """Whether the same request got the same text again. None if it was not repeated."""

    noise: Number | None
    """The largest move of a top log-probability between those requests."""

    shifts: list[Number]
    """The largest such move from the reference, at each step where both had written the same text."""

    same_top: list[bool]
    """Whether the two had the same top token there."""


class CaseRun(Record):
    """One case at one precision. If `error` is set, nothing else is."""

    error: str | None = None
    answer: str = ""
    reply: str | None = None
    """With tools, the turn as the model wrote it. The answer is then its calls, as a JSON list."""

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
    served: ServedRun | None = None
    confidence: Annotated[Number, Field(ge=0, le=1)] | None = None
    """For a select, the probability of its answer, given that the model writes one of the options."""

    option_margin: Number | None = None
    """For a select by likelihood, how far its answer leads the next option; of several, the least."""

    generation_seconds: Number = 0
    """The constrained run and the free run."""

    constrained_seconds: Number = 0
    """The constrained run alone. The first reports do not have it."""

    audit_seconds: Number = 0
    """Scoring and checking the runs, without the noise probes and the work on `observed`."""

    probe_seconds: Number = 0

    @property
    def least_margin(self) -> float | None:
        """The margin of its closest call."""
        margins = [step.margin for step in self.steps if step.margin is not None and not step.forced]
        return min(margins if self.option_margin is None else [*margins, self.option_margin], default=None)

    @property
    def causes(self) -> list[Cause]:
        """The causes of its flags, gravest first."""
        return causes_of(self.flags)

    @property
    def faults(self) -> set[Cause]:
        """The causes of those flags that are faults."""
        return {flag.cause for flag in self.flags if flag.kind == "fault"}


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

    other_tokens: Count = 0
    """Cases whose steps were not compared, because this model's vocabulary spells the ids otherwise."""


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


class Served(Record):
    """The cases that a server answered. The fields add up those of `ServedRun`."""

    repeats_agree: Rate
    noise: Spread | None
    shift: Spread | None
    same_top: Rate


class Labels(Record):
    """The cases with a select. Labels stand without their outer whitespace."""

    confusion: dict[str, dict[str, Count]]
    """How often each expected label got each answer."""

    moves: dict[str, dict[str, Count]]
    """How often each answer of the reference became each answer here."""

    calibration_error: Number | None
    """The expected calibration error of `CaseRun.confidence`, over ten bins of equal width."""


class FieldFigures(Record):
    """One field of the JSON answers, or one capture of a program."""

    right: Rate
    changed: Rate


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
    served: Served | None = None
    labels: Labels | None = None
    fields: dict[str, FieldFigures] = {}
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

    quantized_share: Number | None = None
    """Of its weights, those with fewer than 16 bits. It is read from the stock model, if one was loaded."""

    notes: list[str] = []
    environment: Environment | None = None
    """That of a worker on another machine, if it is not the report's."""


Verdict = Literal["ship", "do not ship", "undecided"]


class Bar(Record):
    """What a candidate must meet. With neither limit, defaults make the headline and fail nothing."""

    max_changed: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None
    """The share of the reference's answers that may change."""

    max_drop: Annotated[float, Field(ge=0, le=100, strict=True)] | None = None
    """The points of accuracy that may be lost."""

    until_decided: StrictBool = False
    """Whether the audit stops once it has decided, which calls for wider intervals."""

    @property
    def given(self) -> bool:
        return self.max_changed is not None or self.max_drop is not None


class Decision(Record):
    verdict: Verdict
    reason: str
    more_cases: Count | None = None
    """About how many more would decide."""

    next: str
    """What to run next."""


class Precision(Record):
    name: str
    model: Loaded | None = None
    error: str | None = None
    """Why it did not load or did not finish."""

    figures: Figures | None = None
    decision: Decision | None = None
    """None for the reference."""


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

    shared_cache: Annotated[bool, Field(strict=True)] = False
    """The scorer reads the run's own keys, so a prompt is computed once, and a stale cache goes unseen."""

    candidates: dict[str, str] = {}
    """The folder, hub name or GGUF file that each labelled entry of the precisions stands for."""

    by_function: bool = False
    """Whether `model` is only the name of a function that made the backends."""

    program: str | None = None
    program_hash: str | None = None


class Change(Record):
    """One difference from a baseline."""

    kind: Literal["regression", "improvement", "changed", "noise"]
    precision: str
    case: str | None
    detail: str
    before: str | None = None
    """The whole answer in the baseline, if that is what changed."""

    after: str | None = None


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
    bar: Bar = Bar()
    command: str = ""
    """The command line that made it, if one did."""

    available: Count | None = None
    """How many cases their file holds, if they came from one."""

    @property
    def regressions(self) -> list[Change]:
        changes = self.baseline.changes if self.baseline else []
        return [change for change in changes if change.kind == "regression"]

    @property
    def passed(self) -> bool:
        """No fault, no regression, and nothing left unchecked by an error or an unfit baseline.

        If a bar was given, every candidate must also be shown to meet it.
        """
        decisions = [each.decision for each in self.precisions if each.decision]
        if self.bar.given and any(decision.verdict != "ship" for decision in decisions):
            return False
        return self.is_sound

    @property
    def is_sound(self) -> bool:
        """`passed`, but for the bar."""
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
