"""Schemas as Boolean formulas over shapes.

A shape is a conjunction of constraints on values of one kind. A `Leaf` lists the shapes that it allows, and
the other terms combine leaves. The terms inside a shape are always conjunctions of terms that the reader
made, or of their negations. There are finitely many of those, which is why recursive schemas come to an end.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self


class Term:
    """A set of JSON values."""

    __slots__ = ("inverse",)

    inverse: "Term | None"


IsEmpty = Callable[[Term], bool]
"""True only of terms that surely allow no value. It may fail to notice some."""


class Shape:
    """Values of one kind that satisfy several constraints. Shapes are never changed, and compare by identity.

    Validators disagree about the values of an `unsure` shape, such as a leap second. They belong to both a
    term and its negation, so that neither looks empty, and they are never written.
    """

    __slots__ = ()

    kind: ClassVar[str]
    unsure: bool = False

    def intersect(self, other: Self, is_empty: IsEmpty) -> Sequence[Self]:
        """Shapes for the values that are in both."""
        raise NotImplementedError

    def weight(self) -> int:
        """How many alternatives it counts as, for the time and memory that it takes."""
        return 1

    def complement(self) -> Sequence[Self]:
        """Shapes for the other values of this kind. It is only called on the shapes of a `Leaf`."""
        raise NotImplementedError

    @classmethod
    def merge(cls, shapes: list[Self]) -> list[Self]:
        """The same union in fewer shapes, where that is cheap to find."""
        raise NotImplementedError


class Leaf(Term):
    """The values of these shapes, listed by kind. If they are just some strings, `tags` has them."""

    __slots__ = ("shapes", "tags")

    def __init__(self, shapes: dict[str, tuple[Shape, ...]], tags: frozenset[str] | None = None) -> None:
        self.shapes = shapes
        self.tags = tags
        self.inverse = None


class Not(Term):
    """The values outside `inverse`. Use `negate`, which makes one per term."""

    __slots__ = ()

    def __init__(self, inverse: Term) -> None:
        self.inverse = inverse


class AllOf(Term):
    """The values in every part. Equal parts make equal terms."""

    __slots__ = ("members", "parts")

    def __init__(self, parts: Iterable[Term]) -> None:
        self.parts = tuple(parts)
        self.members = frozenset(self.parts)
        self.inverse = None

    def __hash__(self) -> int:
        return hash(self.members)

    def __eq__(self, other: object) -> bool:
        return type(other) is AllOf and self.members == other.members


class AnyOf(Term):
    """The values in at least one part."""

    __slots__ = ("parts",)

    def __init__(self, parts: Iterable[Term]) -> None:
        self.parts = tuple(parts)
        self.inverse = None


class OneOf(Term):
    """The values in exactly one part. `source` holds the keyword."""

    __slots__ = ("parts", "source")

    def __init__(self, parts: Iterable[Term], source: "Subschema") -> None:
        self.parts = tuple(parts)
        self.source = source
        self.inverse = None


class PropertyNames(Term):
    """Objects whose keys are all in `names`, and all other values."""

    __slots__ = ("names",)

    def __init__(self, names: Term) -> None:
        self.names = names
        self.inverse = None


@dataclass(slots=True, eq=False)
class Scope:
    """Where references start from: the enclosing schema with an `$id`, its draft, and the dynamic anchors."""

    resource: Any
    draft: int
    dynamic: tuple[tuple[str, Any], ...] = ()


class Subschema(Term):
    """A subschema, read into `body` when it is first needed. It lies at `path` below `parent`."""

    __slots__ = ("body", "depth", "has_subschemas", "parent", "path", "raw", "scope")

    def __init__(
        self, raw: dict[str, Any], scope: Scope, parent: "Subschema | None", path: tuple[object, ...]
    ) -> None:
        self.raw = raw
        self.scope = scope
        self.parent = parent
        self.path = path
        self.depth: int = parent.depth + 1 if parent else 0
        self.has_subschemas = False
        self.body: Term | None = None
        self.inverse = None

    def place(self, *path: object) -> str:
        return pointer(self, path)


def pointer(parent: Subschema | None, path: tuple[object, ...]) -> str:
    """The JSON pointer of `path` below `parent`, shortened if long. A root's path starts with a URI."""
    paths = [path]
    while parent is not None:
        paths.append(parent.path)
        parent = parent.parent
    start, *steps = (str(step) for path in reversed(paths) for step in path)
    text = "/".join([start, *(step.replace("~", "~0").replace("/", "~1") for step in steps)])
    return text if len(text) <= 160 else f"{text[:60]}...{text[-90:]}"


TRUE = AllOf(())
FALSE = Leaf({})
TRUE.inverse, FALSE.inverse = FALSE, TRUE

# Stands in for what `lenient` drops. It allows everything, and so does its negation.
IGNORED = AllOf((TRUE,))
IGNORED.inverse = IGNORED


def negate(term: Term) -> Term:
    if term.inverse is None:
        term.inverse = Not(term)
    return term.inverse


def conjuncts(term: Term) -> tuple[Term, ...]:
    return term.parts if type(term) is AllOf and term is not IGNORED else (term,)


def conjoin(first: Term, second: Term) -> Term:
    """The conjunction. It is `first` itself where `second` plainly adds nothing."""
    if second is TRUE or first is second or first is FALSE:
        return first
    if first is TRUE or second is FALSE:
        return second
    if type(first) is Leaf and type(second) is Leaf:
        if first.shapes.keys().isdisjoint(second.shapes):
            return FALSE
        if first.tags and second.tags:
            if first.tags.isdisjoint(second.tags):
                return FALSE
            if first.tags <= second.tags or second.tags <= first.tags:
                return first if first.tags <= second.tags else second
    parts = conjuncts(first)
    added = tuple(part for part in conjuncts(second) if part not in parts)
    if any(part.inverse in parts for part in added):
        return FALSE
    return AllOf(parts + added) if added else first


def min_bound(first: int | None, second: int | None) -> int | None:
    """The tighter of two upper bounds, where None is no bound."""
    return second if first is None else first if second is None else min(first, second)


MOST_COMPARED = 400


def most_general(facts: Sequence[frozenset[Hashable]]) -> list[int]:
    """The indexes of the shapes that a union needs: those whose facts are not a superset of another's."""
    firsts: dict[frozenset[Hashable], int] = {}
    for index, conjunction in enumerate(facts):
        firsts.setdefault(conjunction, index)
    if len(firsts) > MOST_COMPARED:
        return list(firsts.values())
    return [index for conjunction, index in firsts.items() if not any(map(conjunction.__gt__, firsts))]
