"""Constructors that keep the readers' trees small and their alternatives in order, and walks over them."""

from collections.abc import Container, Iterable, Iterator
from functools import lru_cache

from constrain.grammar.nodes import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Chars,
    Choice,
    Difference,
    Intersection,
    Literal,
    Node,
    Repeat,
    Rule,
    Sequence,
)
from constrain.grammar.ranges import Ranges, merged

LARGEST_COUNT = 2**31 - 1

# Copying the parts of every shared sequence could double the size at each level of sharing.
_MOST_PARTS_COPIED = 32


def literal(text: str) -> Node:
    try:
        return Literal(text.encode()) if text else EMPTY
    except UnicodeEncodeError:  # a lone surrogate is in no text
        return NOTHING


@lru_cache(maxsize=2048)
def chars(ranges: Ranges) -> Node:
    """One character. Equal sets share a node, so that each is compiled once."""
    if ranges == ANY_CHAR.ranges:
        return ANY_CHAR
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return literal(chr(ranges[0][0]))
    return Chars(ranges) if ranges else NOTHING


def as_ranges(node: Node) -> Ranges | None:
    """The set of characters, if `node` is just one character."""
    if isinstance(node, Chars):
        return node.ranges
    if isinstance(node, Literal) and len(node.data) <= 4 and len(text := node.data.decode()) == 1:
        return ((ord(text), ord(text)),)
    return None


def parts_of(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Sequence):
        return node.parts
    return () if node is EMPTY else (node,)


def sequence(parts: Iterable[Node]) -> Node:
    flat: list[Node] = []
    for part in parts:
        if part is NOTHING:
            return NOTHING
        if isinstance(part, Sequence) and len(part.parts) <= _MOST_PARTS_COPIED:
            flat += part.parts
        elif part is not EMPTY and not (part is ANY_TEXT and flat and flat[-1] is ANY_TEXT):
            flat.append(part)
    if len(flat) > 1:
        return Sequence(tuple(flat))
    return flat[0] if flat else EMPTY


def choice(alternatives: Iterable[Node]) -> Node:
    distinct = [node for node in dict.fromkeys(alternatives) if node is not NOTHING]
    if len(distinct) < 2:
        return distinct[0] if distinct else NOTHING
    union: list[tuple[int, int]] = []
    for node in distinct:
        if (ranges := as_ranges(node)) is None:
            return Choice(tuple(distinct))
        union += ranges
    return chars(merged(union))


def repeat(body: Node, low: int = 0, high: int | None = None) -> Node:
    if body is EMPTY or high == 0:
        return EMPTY
    if body is NOTHING:
        return NOTHING if low else EMPTY
    if low == high == 1:
        return body
    return ANY_TEXT if body is ANY_CHAR and low == 0 and high is None else Repeat(body, low, high)


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Sequence(parts) | Choice(parts) | Intersection(parts):
            return parts
        case Repeat(body):
            return (body,)
        case Difference(base, excluded):
            return base, excluded
        case Rule() if node.body:
            return (node.body,)
    return ()


def bottom_up(root: Node, known: Container[Node] = ()) -> Iterator[Node]:
    """Each node once, after its children as far as cycles allow. Known nodes are left out, with all below."""
    seen = set()
    stack = [(root, False)]
    while stack:
        node, done = stack.pop()
        if done:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            stack += [(node, True), *((child, False) for child in children(node))]
