"""The settings of a run, checked when they are made."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from hashlib import blake2b
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from constrain._arguments import shown
from constrain.backends.common import check_size
from constrain.errors import UsageError

_TOO_LARGE = 10**4300
"""From here on Python refuses to write a number out, so it could be neither shown nor saved."""


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float, if it is a finite number from `low` to `high`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if math.isfinite(number := float(value)) and low <= number <= high:
                return number
    bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
    raise UsageError(f"{name} must be a finite number{bounds}, not {shown(value)}")


def check_count(name: str, value: object, low: int = 0) -> int:
    """`value` as an int, if it is a whole number of at least `low`."""
    return check_size(name, value, low, below=_TOO_LARGE)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {shown(value)}")


def check_switch(name: str, value: object) -> None:
    """Raise for a value such as "no", which would count as true."""
    if value is not None and not (isinstance(value, Integral | np.bool_) and int(value) in (0, 1)):
        raise UsageError(f"{name} must be True or False, not {shown(value)}")


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a token is picked. The stages run in this order: mask, bias, penalties, temperature, top-k, top-p,
    min-p."""

    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""

    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repetition_window: int | None = None
    """How many of the latest tokens, the prompt's included, the three penalties look at. None is all."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Pairs of a token id and what is added to its logit. A mapping is taken too."""

    seed: int = 0
    trace: int = 0
    """How many leading tokens each step records after each stage."""

    def __post_init__(self) -> None:
        window = self.repetition_window
        checked = {
            "temperature": check_number("temperature", self.temperature, 0),
            "top_k": check_count("top_k", self.top_k),
            "top_p": check_number("top_p", self.top_p, 0, 1),
            "min_p": check_number("min_p", self.min_p, 0, 1),
            "repetition_penalty": check_number("repetition_penalty", self.repetition_penalty, 0.001),
            "repetition_window": None if window is None else check_count("repetition_window", window),
            "presence_penalty": check_number("presence_penalty", self.presence_penalty),
            "frequency_penalty": check_number("frequency_penalty", self.frequency_penalty),
            "logit_bias": _checked_bias(self.logit_bias),
            "seed": check_count("seed", self.seed),
            "trace": check_count("trace", self.trace),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    def for_sample(self, index: int) -> "Sampling":
        """The first of several samples is the usual one. The others get seeds that no nearby seed shares."""
        seed = blake2b(f"{self.seed} {index}".encode(), digest_size=7).digest()
        return replace(self, seed=int.from_bytes(seed)) if index else self

    def updated(self, changes: Mapping[str, Any]) -> "Sampling":
        """These settings with some changed. A value of None puts back the default."""
        if not isinstance(changes, Mapping):
            raise UsageError(f"sampling parameters must be a dict, not {type(changes).__name__}")
        defaults: dict[str, Any] = {each.name: each.default for each in fields(self)}
        for name in changes:
            if name not in defaults:
                raise UsageError(f"unknown sampling parameter {shown(name)}; there are {', '.join(defaults)}")
        return replace(
            self, **{name: defaults[name] if new is None else new for name, new in changes.items()}
        )

    def to_json(self) -> dict[str, Any]:
        """What `updated` takes to give these settings again."""
        return asdict(self)


def _checked_bias(bias: Any) -> tuple[tuple[int, float], ...]:
    try:
        pairs = dict(bias).items()
    except (TypeError, ValueError):
        raise UsageError(f"logit_bias must map token ids to numbers, not {shown(bias)}") from None
    checked = (
        (check_count("a key of logit_bias", token), check_number("a value of logit_bias", amount))
        for token, amount in pairs
    )
    return tuple(sorted(checked))


@dataclass(frozen=True, slots=True)
class Settings:
    """All that a run depends on, besides its context and its grammar."""

    heal: bool = True
    jump_forward: bool = True
    """Whether forced text is fed several tokens to a pass."""

    sampling: Sampling = field(default_factory=Sampling)
    on_overflow: Literal["error", "recompute", "shift"] = "error"
    keep_head: int = 1
    """How many tokens at the start outlive an overflow."""

    draft: bool | None = None
    """Whether text that the output seems to copy is fed ahead and verified. None: if the model is exact."""

    def __post_init__(self) -> None:
        for name in ("heal", "jump_forward"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False, not {shown(getattr(self, name))}")
        if not isinstance(self.draft, bool | None):
            raise UsageError(f"draft must be True, False or None, not {shown(self.draft)}")
        check_choice("on_overflow", self.on_overflow, ("error", "recompute", "shift"))
        if self.draft and self.on_overflow != "error":
            raise UsageError('draft=True needs on_overflow="error": a draft would move the window early')
        object.__setattr__(self, "keep_head", check_count("keep_head", self.keep_head))
