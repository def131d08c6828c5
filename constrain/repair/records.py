"""What `repair.json` holds. Version 1 stays readable for ever: add fields with defaults, never change one."""

from typing import Literal

from constrain.audit.records import Difference, Rate, Verdict
from constrain.verify.records import Count, Number, Record

ROUNDED, ADAPTED = "rounded", "adapted"
"""The names of the two steps, here and in the audit. The plain model goes by its precision."""


class Split(Record):
    """The ids of the cases in each part."""

    calibration: list[str]
    validation: list[str]
    test: list[str]
    repeated: Count
    """How many were left out, since they ask what an earlier case does."""


class Validation(Record):
    """One model on the cases that decide what is kept."""

    name: str
    changed: Rate
    """A case that ends in an error counts as changed."""

    kl: Number | None
    """Over the valid tokens, added up along the reference's answer, for the mean case. A program has none."""

    kept: bool = False
    fitted_on: Count = 0
    """How many cases the step learnt from."""

    seconds: Number = 0
    """What the step took since it was last resumed."""


class Result(Record):
    """One model in the final audit."""

    name: str
    changed: Rate
    accuracy: Rate
    against_plain: Difference
    """The reference's answers that it has and the plain model lacks (gained), and the other way round."""

    unrelated_kl: Number
    """From the reference, for the mean token of a text that has nothing to do with the task."""

    verdict: Verdict


class Margin(Record):
    """A call whose margin is below `threshold` should go to the reference."""

    threshold: Number
    deferred: Rate
    """The test cases that this sends there."""

    changed: Rate
    """The test cases whose answer is still changed."""


class RepairReport(Record):
    format: Literal["constrain-repair"] = "constrain-repair"
    version: Literal[1] = 1
    model: str
    reference: str
    precision: str
    seed: int
    split: Split
    validation: list[Validation]
    test: list[Result]
    """The plain model, and then each step that was kept."""

    margin_rate: Number
    margin: Margin | None
    """For the last of them. None if the validation cases cannot vouch for `margin_rate`."""

    passed: bool
    """A step was kept, the audit found no fault or error, and the last step met the bar if one was given."""

    @property
    def helped(self) -> bool:
        """Whether a step was kept. If not, no folder was written."""
        return len(self.test) > 1
