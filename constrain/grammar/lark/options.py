"""llguidance's options on a rule, as in `answer[capture, stop="."]: /.*/`."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from constrain.errors import GrammarError
from constrain.grammar.build import choice, literal, sequence
from constrain.grammar.lark.terminals import Word
from constrain.grammar.lark.weave import Touching, Wrapped
from constrain.grammar.nodes import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    Capture,
    Difference,
    Literal,
    Marked,
    Node,
    Terminal,
)
from constrain.grammar.regex.lexeme import Variant
from constrain.grammar.source import brief


@dataclass(frozen=True, slots=True)
class RuleOptions:
    """The options of a rule that concern decoding. `capture` and `stop_capture` come only with `stop`."""

    max_tokens: int | None = None
    temperature: float | None = None
    stop: Node | None = None
    stop_capture: str | None = None
    capture: str | None = None


ApplyOptions = Callable[[Node, RuleOptions], Node]


class Options:
    """The options of one rule."""

    def __init__(self, rule: str, written: dict[str, str | None], apply: ApplyOptions | None) -> None:
        self._values = values = _read_values(rule, written)
        self._apply = apply
        self._decoding = RuleOptions(values.get("max_tokens"), values.get("temperature"))
        self.needs_terminal = bool(values.keys() & {"lazy", "stop", "suffix"})
        self.ending: str | None = values.get("stop") or values.get("suffix")
        """The name of the terminal that is the stop or the suffix."""

        if apply is None and values.keys() & {"max_tokens", "temperature", "stop"}:
            raise GrammarError("max_tokens, temperature and stop cannot be used here")

    def around(self, body: Node) -> Node:
        if self._decoding != RuleOptions():
            body = self._decoded(body, self._decoding)
        return _captured(body, self._values.get("capture"))

    def around_terminal(self, text: Node, ending: Node, head: Node, tail: Node) -> Node:
        """`head` and `tail` are the `words` of `text` and `ending`."""
        capture, stop_capture = self._values.get("capture"), self._values.get("stop_capture")
        if "stop" in self._values and ending is not EMPTY:
            options = replace(self._decoding, stop=ending, stop_capture=stop_capture, capture=capture)
            return self._decoded(head, options)
        return sequence([self.around(head), Touching(_captured(tail, stop_capture))])

    def trigger(self, text: Node, ending: Node) -> Node | None:
        """The texts at which the rule ends, whatever else could go on; None if the output lacks them."""
        if "stop" in self._values or (ending is EMPTY and "lazy" not in self._values):
            return None
        return Difference(_shortest(sequence([text, ending])), EMPTY)

    def words(self, text: Node, ending: Node) -> tuple[Node, Node]:
        """What stays in the output: the rule's text, and then its suffix."""
        if ending is EMPTY:
            return Word([Variant(_shortest(text) if "lazy" in self._values else text)]), EMPTY
        if "stop" in self._values:
            return Word([Variant(text)]), EMPTY
        return Word([Variant(_before_suffix(text, ending))]), Touching(Word([Variant(_shortest(ending))]))

    def _decoded(self, body: Node, options: RuleOptions) -> Node:
        def wrap(node: Node) -> Node:
            assert self._apply is not None
            return self._apply(node.body if options.stop and isinstance(node, Terminal) else node, options)

        return Wrapped(body, wrap)


def _captured(body: Node, name: str | None) -> Node:
    return body if name is None else Wrapped(body, lambda node: Marked(node, Capture(name)))


def _name(written: str) -> str:
    name = json.loads(written)
    if not isinstance(name, str) or not name:
        raise ValueError(written)
    return name


def _amount(kind: Callable[[str], float]) -> Callable[[str], float]:
    def read(written: str) -> float:
        if not 0 <= kind(written) < math.inf:
            raise ValueError(written)
        return kind(written)

    return read


_VALUES: dict[str, tuple[Callable[[str], Any], str]] = {
    "capture": (_name, "a name in quotes"),
    "stop_capture": (_name, "a name in quotes"),
    "max_tokens": (_amount(int), "a whole number from 0"),
    "temperature": (_amount(float), "a number from 0"),
    "stop": (str, "a terminal"),
    "suffix": (str, "a terminal"),
}


def _read_values(rule: str, written: dict[str, str | None]) -> dict[str, Any]:
    """The value of each option; for `stop` and `suffix`, the name of a terminal."""
    values: dict[str, Any] = {}
    for key, text in written.items():
        if text is None and key in ("capture", "lazy"):
            values[key] = rule
        elif key not in _VALUES:
            raise GrammarError("lazy takes no value" if key == "lazy" else f"unknown option {brief(key)}")
        else:
            read, expected = _VALUES[key]
            try:
                values[key] = read(text or _name(""))
            except ValueError:
                raise GrammarError(f"{key} needs {expected}") from None
    if "stop" in values and "suffix" in values:
        raise GrammarError("stop and suffix exclude each other")
    if "stop_capture" in values and not values.keys() & {"stop", "suffix"}:
        raise GrammarError("stop_capture needs stop or suffix")
    return values


def _shortest(body: Node) -> Node:
    """The texts of `body` that do not begin with a shorter one."""
    return body if isinstance(body, Literal) else Difference(body, sequence([body, ANY_CHAR, ANY_TEXT]))


def _before_suffix(body: Node, suffix: Node) -> Node:
    """The texts of `body` in which `suffix` has not yet been met, nor begun so that it would be met early."""
    endings = [sequence([suffix, ANY_TEXT])]
    if isinstance(suffix, Literal):
        text = suffix.data.decode()
        endings += [literal(text[:cut]) for cut in range(1, len(text)) if text.startswith(text[cut:])]
    return Difference(body, sequence([body, choice(endings)]))
