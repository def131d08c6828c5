"""The fixed text of a format as grammar nodes, with the special tokens that it spells for one model."""

import re
from collections.abc import Iterable

from constrain.grammar import nodes
from constrain.grammar.build import literal, sequence
from constrain.grammar.nodes import Node

_BLANK = nodes.Chars(((0x09, 0x0A), (0x0D, 0x0D), (0x20, 0x20)))
_LAYOUT = re.compile(r"([ \t\r]*\n[ \t\r\n]*|(?<=[,:]) +|^ +| +$)")
"""Whitespace that only lays text out. A space between two words is not such."""

_EXTRA_BLANKS = 2


def blanks(at_most: int = 4) -> Node:
    """Some whitespace or none. Without a bound, a model could loop."""
    return nodes.Repeat(_BLANK, 0, at_most)


def markup(text: str, specials: re.Pattern[str], *, flexible: bool = False) -> Node:
    """`text`, in which the model may vary the whitespace if `flexible`."""
    parts: list[Node] = []
    for index, stretch in enumerate(re.split(f"({specials.pattern})", text)):
        if index % 2:
            parts.append(nodes.Special(stretch.encode()))
        elif flexible and len(pieces := _LAYOUT.split(stretch)) > 1:
            spaced = (
                blanks(len(piece) + _EXTRA_BLANKS) if at % 2 else literal(piece)
                for at, piece in enumerate(pieces)
            )
            parts.append(nodes.Terminal(sequence(spaced)))
        else:
            parts.append(literal(stretch))
    return sequence(parts)


def any_of(texts: Iterable[str]) -> Node:
    options = tuple(text.encode() for text in dict.fromkeys(texts))
    return nodes.Options(options) if options else nodes.NOTHING


def text_without(texts: Iterable[str], base: Node = nodes.ANY_TEXT, *, starts: Iterable[str] = ()) -> Node:
    """The texts of `base` that hold none of `texts`, and that begin with none of `starts`."""
    holding = sequence((nodes.ANY_TEXT, any_of(texts), nodes.ANY_TEXT))
    beginning = sequence((nodes.Repeat(_BLANK), any_of(starts), nodes.ANY_TEXT))
    return nodes.Terminal(nodes.Difference(base, nodes.Choice((holding, beginning))))
