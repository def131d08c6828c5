"""The settings of a run, checked when they are made."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from hashlib import blake2b
from typing import Any, Literal

from constrain._arguments import check_choice, check_count, check_number, shown
from constrain.errors import UsageError


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a token is picked. The order is mask, bias, penalties, temperature, top-k, top-p and min-p."""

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

    @property
    def changes_logits(self) -> bool:
        """Whether a stage can put another token on top, so that a pick needs all the logits on the host."""
        return self.penalises or bool(self.logit_bias)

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
