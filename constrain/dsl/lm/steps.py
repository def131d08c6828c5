"""`lm.with_step_config`: a callback that looks at a generation now and then, and may put text into it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from constrain._arguments import check_count
from constrain.errors import UsageError

_KEYS = ("step_every_k", "step_stop_tokens", "callback")


@dataclass(frozen=True, slots=True)
class StepConfig:
    callback: Callable[[dict[str, Any]], Mapping[str, Any] | None]
    every: int | None
    stops: tuple[str, ...]


def read_step_config(config: Mapping[str, Any]) -> StepConfig | None:
    """None, for an empty dict, turns the callback off."""
    if not isinstance(config, Mapping) or set(config) - set(_KEYS):
        raise UsageError(f"a step config is a dict with the keys {', '.join(_KEYS)}")
    if not config:
        return None
    every, given, callback = map(config.get, _KEYS)
    stops = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if given is not None and not all(isinstance(stop, str) and stop for stop in stops):
        raise UsageError("step_stop_tokens must be strings that are not empty")
    if not callable(callback) or (every is None and not given):
        raise UsageError("a step config needs a callback, and step_every_k or step_stop_tokens")
    every = None if every is None else check_count("step_every_k", every, 1)
    return StepConfig(callback, every, tuple(sorted(map(str, filter(None, stops)))))


class Stepper:
    """The callback's view of one grammar's run."""

    def __init__(self, config: StepConfig, captures: dict[str, Any]) -> None:
        self._config, self._captures = config, captures
        self._tokens: list[int] = []
        self._first_token = self._first_character = self._count = 0

    def take(self, token: int, text: str) -> bytes | None:
        """Note a token and all the text so far. After an injection, give the output's new beginning."""
        self._tokens.append(token)
        found = [
            (at, stop) for stop in self._config.stops if (at := text.find(stop, self._first_character)) >= 0
        ]
        due = self._config.every is not None and len(self._tokens) - self._first_token >= self._config.every
        if not found and not due:
            return None
        view = {
            "last_step_text": text[self._first_character :],
            "last_step_tokens": self._tokens[self._first_token :],
            "all_text": text,
            "all_tokens": list(self._tokens),
            "captures": dict(self._captures),
            "step_counter": self._count,
        }
        injected = _injection(self._config.callback(view))
        # As in guidance, the counter is the callback's to keep.
        self._count = view["step_counter"]  # type: ignore[assignment]
        self._first_token, self._first_character = len(self._tokens), len(text)
        if not injected:
            return None
        beginning = (text[: min(found)[0]] if found else text).encode() + injected
        self._first_character = len(beginning.decode(errors="ignore"))
        return beginning


def _injection(feedback: object) -> bytes:
    if not feedback:
        return b""
    if isinstance(feedback, Mapping) and set(feedback) <= {"injected_text", "injected_bytes"}:
        injected = feedback.get("injected_bytes") or feedback.get("injected_text") or b""
        if isinstance(injected, str | bytes):
            return injected.encode(errors="replace") if isinstance(injected, str) else injected
    raise UsageError("a step callback returns None, or a dict with injected_text or injected_bytes")
