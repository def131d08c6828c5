"""What can be added to an `lm`: a `Grammar`, which is known in full, and a `Program`, which holds Python."""

from collections.abc import Callable, Iterator
from itertools import groupby
from numbers import Number
from typing import Any, Literal, NamedTuple, NoReturn, overload

from constrain._arguments import encode, shown
from constrain.dsl.values.markers import Embeddable, has_markers, split_markers
from constrain.dsl.values.matches import Match, match_text
from constrain.errors import GrammarError, UsageError
from constrain.grammar import nodes
from constrain.grammar.nodes import Node
from constrain.matching import text_matcher

Convert = Callable[[str], object]


class Text(NamedTuple):
    """Fixed text. The spelling of a special token stands for that token in `markup`, in a `bare` string
    outside a role, and never in `data`."""

    text: str
    kind: Literal["data", "bare", "markup"] = "data"


class Markup(nodes.Rule):
    """The node of a `markup` text. It is ordinary characters until a model says which are special tokens."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        super().__init__("markup", nodes.Literal(encode(text)))
        self.text = text


class Call(NamedTuple):
    """A stateful function, waiting for its `lm`."""

    name: str
    run: Callable[[Any], Any]


Part = Text | Node | Call


class _Chain(Embeddable):
    """Parts in a row. Joining two takes constant time; the row is laid out when it is first read."""

    __slots__ = ("_content", "_joined")

    def __init__(self, *parts: Part) -> None:
        self._content = parts
        self._joined: tuple[_Chain, _Chain] | None = None

    @property
    def parts(self) -> tuple[Part, ...]:
        if self._joined is not None:
            self._content = tuple(_merged(self._leaves()))
            self._joined = None
        return self._content

    def _leaves(self) -> Iterator[Part]:
        waiting = [self]
        while waiting:
            chain = waiting.pop()
            if (joined := chain._joined) is None:
                yield from chain._content
            else:
                waiting += reversed(joined)

    def __getitem__(self, key: object) -> NoReturn:
        raise UsageError(
            "a grammar has no captures: add it to an lm first, and read them in a stateful function"
        )

    # Without this, Python would iterate with `__getitem__`.
    __iter__ = None


class Program(_Chain):
    """Grammars and stateful functions, which run one after another when added to an `lm`."""

    __slots__ = ()

    def __add__(self, other: "Addable") -> "Program":
        return _join(self, other)  # type: ignore[no-any-return]

    def __radd__(self, other: str) -> "Program":
        return _join(other, self)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<Program of {', '.join(part.name for part in self.parts if isinstance(part, Call))}>"

    def stages(self) -> "Iterator[Call | Grammar]":
        for is_call, parts in groupby(self.parts, lambda part: isinstance(part, Call)):
            if is_call:
                yield from (part for part in parts if isinstance(part, Call))
            else:
                yield Grammar(*parts)


class Grammar(_Chain):
    """A set of texts. Join it to strings and other grammars with `+`, or write it into an f-string."""

    __slots__ = ("_node", "_split", "convert")

    def __init__(self, *parts: Part, convert: Convert | None = None) -> None:
        super().__init__(*parts)
        self.convert = convert
        self._node: Node | None = None
        self._split: tuple[tuple[Text, ...], Grammar | None] | None = None

    @property
    def node(self) -> Node:
        """The grammar tree, as `Matcher` runs it. All fixed text in it is ordinary characters."""
        if self._node is None:
            self._node = sequence_of([_as_node(part) for part in self.parts])
        return self._node

    def split(self) -> "tuple[tuple[Text, ...], Grammar | None]":
        """The fixed text at the start, which is only more prompt, and the grammar after it."""
        parts = self.parts
        if parts and not isinstance(parts[0], Text):
            return (), self
        if self._split is None:
            count = next((at for at, part in enumerate(parts) if not isinstance(part, Text)), len(parts))
            texts = tuple(part for part in parts[:count] if isinstance(part, Text))
            self._split = texts, Grammar(*parts[count:]) if count < len(parts) else None
        return self._split

    @overload
    def __add__(self, other: "Grammar") -> "Grammar": ...
    @overload
    def __add__(self, other: Program) -> Program: ...
    @overload
    def __add__(self, other: str) -> "Grammar": ...
    def __add__(self, other: "Addable") -> Any:
        return _join(self, other)

    def __radd__(self, other: str) -> "Grammar":
        return _join(other, self)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<Grammar {' + '.join(map(_describe, self.parts[:8])) or repr('')}>"

    def match(
        self,
        byte_string: str | bytes,
        allow_partial: bool = False,
        raise_exceptions: bool = False,
        enforce_max_tokens: bool = False,
    ) -> Match | None:
        """The captures of a text that satisfies this grammar, or None. It needs no model.

        Args:
            allow_partial: Also take the beginning of such a text.
            raise_exceptions: Raise `MatchError`, with the place, instead of returning None.
            enforce_max_tokens: Count each byte as a token against `max_tokens`.
        """
        return match_text(self.node, byte_string, allow_partial, raise_exceptions, enforce_max_tokens)

    def forced_prefix(self) -> str:
        """The text that every match begins with."""
        return text_matcher(self.node).forced_bytes().decode(errors="ignore")


Addable = str | Grammar | Program


def read_string(string: str) -> Grammar | Program:
    """A bare string, with the grammars that an f-string put in it."""
    if not has_markers(string):
        return Grammar(Text(string, "bare")) if string else Grammar()
    pieces = split_markers(string)
    chains = [piece if isinstance(piece, Grammar | Program) else read_string(str(piece)) for piece in pieces]
    result = chains[0]
    for chain in chains[1:]:
        result = _join(result, chain)
    return result


def as_grammar(value: object, where: str) -> Grammar:
    """The argument of a verb: a grammar, a string or a number. `where` names it in errors."""
    if isinstance(value, str):
        value = read_string(value)
    elif isinstance(value, Number):
        try:
            value = Grammar(Text(str(value)))
        except ValueError:
            raise UsageError(
                f"{where} has too many digits for Python to write: give it as a string"
            ) from None
    if isinstance(value, Grammar):
        return value
    if isinstance(value, Program):
        raise GrammarError(
            f"{where} is stateful ({shown(value, 60)}); it must be a grammar: use stateless=True"
        )
    raise UsageError(f"{where} must be a string, a number or a grammar, not {describe_type(value)}")


def describe_type(value: object) -> str:
    if callable(value) and hasattr(value, "__name__"):
        return f"the function {value.__name__}: call it first"
    return type(value).__name__


def sequence_of(parts: list[Node]) -> Node:
    return nodes.Sequence(tuple(parts)) if len(parts) > 1 else parts[0] if parts else nodes.EMPTY


def _as_node(part: Part) -> Node:
    if isinstance(part, Text):
        return Markup(part.text) if part.kind == "markup" else nodes.Literal(encode(part.text))
    assert isinstance(part, Node), "a grammar holds no call"
    return part


def _join(first: object, second: object) -> Any:
    left, right = (read_string(side) if isinstance(side, str) else side for side in (first, second))
    if not isinstance(left, _Chain) or not isinstance(right, _Chain):
        return NotImplemented
    for side, other in ((left, right), (right, left)):
        if side._joined is None and not side._content:
            return other
    result = Grammar() if isinstance(left, Grammar) and isinstance(right, Grammar) else Program()
    result._joined = left, right
    return result


def _merged(parts: Iterator[Part]) -> Iterator[Part]:
    for kind, run in groupby(parts, lambda part: part.kind if isinstance(part, Text) else None):
        if kind is None:
            yield from run
        else:
            yield Text("".join(part.text for part in run if isinstance(part, Text)), kind)


def _describe(part: Part) -> str:
    if isinstance(part, Text):
        return repr(part.text if len(part.text) <= 30 else part.text[:30] + "...")
    if isinstance(part, nodes.Marked) and isinstance(part.label, nodes.Capture):
        return f"capture({part.label.name!r})"
    return "..."
