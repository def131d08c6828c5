"""The immutable grammar tree that every front end builds and the mask engine runs.

A node stands for a set of byte strings. Nodes compare by identity, and a node used in several places is
compiled once, so share them.

A subtree is *regular* if it holds no `Rule`, `Members`, `Marked`, `Trigger`, `Special` or `Tokens`.
`Terminal` runs a regular subtree as one automaton, whose masks are cached across all grammars of a
vocabulary. Outside a `Terminal`, the parser runs `Sequence`, `Choice` and `Repeat`, and every other regular
node is a terminal of its own. Every way to split a text into terminals counts: there is no maximal munch.
Branches that match nothing are pruned when the grammar is compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

from constrain.grammar.pickling import Table, flattened, rebuilt

_Class = TypeVar("_Class")


@dataclass_transform(frozen_default=True, eq_default=False)
def _immutable(cls: type[_Class]) -> type[_Class]:
    return dataclass(frozen=True, eq=False, slots=True, repr=False)(cls)


class Node:
    """A set of byte strings."""

    __slots__ = ("__weakref__",)

    def __reduce__(self) -> str | tuple[object, ...]:
        if self in _CONSTANTS:
            return _CONSTANTS[self]
        return _unpickled, (flattened(self, (Node, NamedMember, OtherMember), tuple(_CONSTANTS)),)


def _unpickled(table: Table) -> object:
    return rebuilt(table, tuple(_CONSTANTS))


@_immutable
class Literal(Node):
    """Exactly these bytes."""

    data: bytes


@_immutable
class Chars(Node):
    """One character from the inclusive code point ranges, as UTF-8. Surrogates never match."""

    ranges: tuple[tuple[int, int], ...]


@_immutable
class ByteRange(Node):
    """One raw byte from `low` to `high`, inclusive."""

    low: int
    high: int


@_immutable
class Options(Node):
    """One of these literals. It scales to millions."""

    options: tuple[bytes, ...]


@_immutable
class Escapes(Node):
    """One of these literals, each of which counts as one character in a `Length`."""

    options: tuple[bytes, ...]


@_immutable
class Substring(Node):
    """Any run of consecutive chunks, the empty run included."""

    chunks: tuple[bytes, ...]


@_immutable
class DigitMultiple(Node):
    """Any bytes whose decimal digits, read as one number with all other bytes skipped, are a multiple of
    `modulus` (below 2**32). Intersect it with the shape of a number."""

    modulus: int


@_immutable
class Sequence(Node):
    """The parts, one after another."""

    parts: tuple[Node, ...]


@_immutable
class Choice(Node):
    """Any of the alternatives."""

    alternatives: tuple[Node, ...]


@_immutable
class Repeat(Node):
    """`body`, from `low` to `high` times; `None` is no bound. Counts are never unrolled."""

    body: Node
    low: int = 0
    high: int | None = None


@_immutable
class Intersection(Node):
    """What all the parts match. They must be regular."""

    parts: tuple[Node, ...]


@_immutable
class Difference(Node):
    """What `base` matches and `excluded` does not. Both must be regular."""

    base: Node
    excluded: Node


@_immutable
class Length(Node):
    """The matches of `body` that have from `low` to `high` characters. It must be regular, and made of what
    `character` matches: UTF-8, or `Escapes`. Unlike in an `Intersection`, the count is never searched."""

    body: Node
    low: int
    high: int | None
    character: Node


@_immutable
class Terminal(Node):
    """A regular subtree that runs as one automaton."""

    body: Node


@_immutable
class Special(Node):
    """The special token with this spelling. Its characters, as ordinary text, do not match."""

    spelling: bytes


@_immutable
class Tokens(Node):
    """One of the tokens with these spellings or ids. An ordinary token stands for its text.

    With `outside`, it is instead any text of at least that many characters that holds none of them.
    """

    listed: tuple[bytes | range, ...]
    outside: int | None
    written: str


@_immutable
class Trigger(Node):
    """No text. It says that a lazy terminal with this regular `pattern` may begin here, and no other terminal
    that begins here runs into a match of it."""

    pattern: Node


@dataclass(eq=False, slots=True, repr=False)
class Rule(Node):
    """A node that can be used before it is defined, for recursion of any kind. Set `body` once."""

    name: str
    body: Node | None = None


@_immutable
class NamedMember:
    """A key that may appear once. `needs` holds the indexes of the named members that must appear with it."""

    key: bytes
    value: Node
    required: bool = False
    needs: tuple[int, ...] = ()


@_immutable
class OtherMember:
    """Any number of members whose keys match the regular, non-empty `key`; at least one if `required`."""

    key: Node
    value: Node
    required: bool = False


@_immutable
class Members(Node):
    """From `low` to `high` members, each `opener key value`, between separators, with no key twice.

    This is the inside of a JSON object, and of an array of unique items (whose values are `EMPTY`). Keys are
    compared as bytes. The keys of `others` exclude every named key, even one whose value matches nothing.
    If `ordered`, named members keep their order, and others may come only where no named member is owed.

    To be free of dead ends, `needs` must not be combined with `low` above 1, the separator must match
    something, and the keys of `others` must not run out before `low` or their `required` is met.
    """

    named: tuple[NamedMember, ...]
    others: tuple[OtherMember, ...]
    opener: Node
    separator: Node
    ordered: bool
    low: int = 0
    high: int | None = None


@_immutable
class Marked(Node):
    """`body`, with its start and end reported by the matcher. The label says what the span is for."""

    body: Node
    label: object


@_immutable
class Capture:
    """The label of a span whose text is kept under `name`. `convert` makes its Python value from the text."""

    name: str
    list_append: bool = False
    convert: Callable[[str], object] | None = None


EMPTY = Literal(b"")
NOTHING = Choice(())
ANY_CHAR = Chars(((0, 0x10FFFF),))
ANY_TEXT = Repeat(ANY_CHAR)

_CONSTANTS: dict[Node, str] = {EMPTY: "EMPTY", NOTHING: "NOTHING", ANY_CHAR: "ANY_CHAR", ANY_TEXT: "ANY_TEXT"}
