"""Turns the definitions of terminals into regexes, joined as Lark joins them, and those into words."""

import json
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from lark import Token, Tree
from lark.exceptions import LarkError
from lark.load_grammar import eval_escaping

from constrain.errors import ConstrainWarning, GrammarError
from constrain.grammar import automata
from constrain.grammar.build import chars, choice, literal, parts_of, repeat, sequence
from constrain.grammar.lark.dialect import AND, NOT, UNBOUNDED, Insert, Notes
from constrain.grammar.nodes import ANY_TEXT, Difference, Intersection, Node, Substring
from constrain.grammar.regex.characters import RUST_CLASSES, VERBOSE
from constrain.grammar.regex.lexeme import Variant, read_lexeme
from constrain.grammar.regex.parser import FLAG_LETTERS, Parser
from constrain.grammar.regex.syntax import END, END_OF_LAST_LINE, START, RegexError, Shapes
from constrain.grammar.source import brief

_WORDS = re.compile(r"\s+|\w+|[^\s\w]+")


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Word(Node):
    """A terminal in a rule. Its texts may depend on its neighbours."""

    variants: list[Variant]

    @property
    def may_be_empty(self) -> bool:
        return any(automata.matches(variant.body, b"") for variant in self.variants)


class _Piece(NamedTuple):
    """Part of a terminal. Lark joins the texts of regexes, and ranks alternatives by that text's length."""

    alternatives: list[Node]
    length: int
    flags: int = 0
    escapes: int = 0

    @property
    def joined_length(self) -> int:
        return self.length + self.escapes + len("(?i:)") * self.flags


def counts_of(operator: list[Any]) -> tuple[int, int | None]:
    """The bounds of the repeat that these tokens spell."""
    if operator[0] != "~":
        return int(operator[0] == "+"), 1 if operator[0] == "?" else None
    return int(operator[1]), None if int(operator[-1]) == UNBOUNDED else int(operator[-1])


def spelling_of(tree: Any) -> str:
    """The literal that `tree` consists of; "" if it is something else."""
    while isinstance(tree, Tree) and len(tree.children) == 1 and tree.data != "maybe":
        tree = tree.children[0]
    return str(tree) if isinstance(tree, Token) else ""


class Terminals:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._shapes = Shapes()
        # Lark shares the tree of a terminal among its users, and trees compare by content.
        self._pieces: dict[int, tuple[Tree[Any], _Piece]] = {}

    def regex(self, tree: Tree[Any]) -> Node:
        return choice(self._piece(tree).alternatives)

    def word(self, regex: Node, name: str, *, ignored: bool = False) -> Word:
        """`name` is the terminal's name or literal."""
        shape = self._shapes.of(regex)
        if self._notes.extended and not (ignored or shape.looks or shape.lazy):
            return Word([Variant(regex)])
        try:
            lexeme = read_lexeme(regex, f"the terminal {brief(name)}", longest=ignored)
        except GrammarError as error:
            raise self._notes.error(str(error), name) from None
        if lexeme.shadowed is not None:
            reason = (
                f"as in Lark, {brief(name)} never matches {brief(lexeme.shadowed)!r}, because it finds a "
                "shorter match first; put the longer alternative first, or begin with %llguidance {}"
            )
            warnings.warn(str(self._notes.error(reason, name)), ConstrainWarning, stacklevel=1)
        return Word(lexeme.variants)

    def alone(self, regex: Node, name: str) -> Node:
        """The texts of a terminal that has no neighbours."""
        return choice(
            body
            for body, precede, follow in self.word(regex, name).variants
            if (precede is None or precede.start) and (follow is None or follow.dfa.labels[0])
        )

    def _piece(self, tree: Tree[Any]) -> _Piece:
        if id(tree) not in self._pieces:
            self._pieces[id(tree)] = tree, self._convert(tree.data, tree.children)
        return self._pieces[id(tree)][1]

    def _convert(self, kind: str, children: list[Any]) -> _Piece:
        match kind:
            case "literal":
                return self._literal(str(children[0]))
            case "range":
                return self._range(*map(str, children))
            case "expr":
                return _repeated(self._piece(children[0]), children[1:])
            case "maybe":
                return _repeated(self._piece(children[0]), ["?"])
            case "expansion":
                return self._conjunction(children)
            case "value" if isinstance(children[0], Tree):
                return self._piece(children[0])
            case "expansions":
                return self._alternation([self._piece(child) for child in children])
        symbol = children[-1] if kind == "alias" else children[0]
        raise self._notes.error("a terminal cannot hold an alias, a rule or a template", symbol.name)

    def _alternation(self, pieces: list[_Piece]) -> _Piece:
        if len(pieces) == 1:
            return pieces[0]
        ranked = []
        for piece in pieces:
            node = choice(piece.alternatives)
            shape = self._shapes.of(node)
            ranked.append(((-shape.longest, -shape.shortest, -piece.length), node))
        ranked.sort(key=lambda entry: entry[0])
        length = sum(piece.joined_length + 1 for piece in pieces) + 3
        return _Piece([choice(node for _, node in ranked)], length)

    def _conjunction(self, items: list[Any]) -> _Piece:
        operands: list[list[_Piece]] = [[]]
        negated = False
        for item in items:
            if _is_mark(item, AND) and not negated:
                operands.append([])
            elif _is_mark(item, NOT):
                negated = not negated
            else:
                operands[-1].append(self._negated(item) if negated else self._piece(item))
                negated = False
        if negated or (len(operands) > 1 and not all(operands)):
            raise self._notes.error("& or ~ lacks an operand", NOT if negated else AND)
        pieces = [_concatenation(operand) for operand in operands]
        if len(pieces) == 1:
            return pieces[0]
        return _Piece([Intersection(tuple(self.alone(choice(each.alternatives), AND) for each in pieces))], 0)

    def _negated(self, item: Tree[Any]) -> _Piece:
        # ~ binds tighter than a repeat.
        operand, *operator = item.children if item.data == "expr" else [item]
        piece = _Piece([Difference(ANY_TEXT, self.alone(self.regex(operand), NOT))], 0)
        return _repeated(piece, operator) if operator else piece

    def _range(self, first: str, last: str) -> _Piece:
        low, high = (self._string(bound.removesuffix("i"), bound) for bound in (first, last))
        if len(low) != 1 or len(high) != 1 or low > high:
            raise self._notes.error("a range needs two single characters, the lower one first", first)
        return _Piece([chars(((ord(low), ord(high)),))], len(first) + len(last) - 1)

    def _literal(self, spelling: str) -> _Piece:
        if spelling in (AND, NOT):
            raise self._notes.error("& or ~ lacks an operand", spelling)
        if insert := self._notes.inserts.get(spelling):
            return _Piece([self._substring(insert, spelling)], 0)
        quoted = spelling.rstrip("imslux")
        letters = set(spelling[len(quoted) :])
        if "l" in letters:
            raise self._notes.error("the locale flag is not supported", spelling)
        flags = sum(FLAG_LETTERS[letter] for letter in letters)
        if quoted.startswith('"'):
            text = self._string(quoted, spelling)
            node = choice(Parser(re.escape(text), flags).alternatives()) if flags else literal(text)
            return _Piece([node], len(text), len(letters), len(re.escape(text)) - len(text))
        if "\n" in quoted and not flags & VERBOSE:
            raise self._notes.error("this regex is not closed on its line, and has no x flag", spelling)
        pattern = self._pattern(quoted[1:-1])
        alternatives = self._parse(pattern, flags | RUST_CLASSES * self._notes.extended, spelling)
        if self._notes.extended:
            alternatives = [_without_anchors(alternative) for alternative in alternatives]
        grouped = self._notes.extended or letters
        return _Piece([choice(alternatives)] if grouped else alternatives, len(pattern), len(letters))

    def _parse(self, pattern: str, flags: int, spelling: str) -> list[Node]:
        try:
            return list(_parsed(pattern, flags))
        except RegexError as error:
            unchanged = spelling.startswith(pattern[: error.offset], 1)
            raise self._notes.error(error.reason, spelling, error.offset + 1 if unchanged else 0) from None

    def _pattern(self, written: str) -> str:
        """Lark undoes Python's string escapes before it reads a regex, and llguidance does not."""
        unescaped = None if self._notes.extended else _unescaped(written)
        return written if unescaped is None else unescaped

    def _string(self, quoted: str, spelling: str) -> str:
        if self._notes.extended:
            try:
                return str(json.loads(quoted))
            except ValueError:
                pass
        text = _unescaped(quoted[1:-1])
        if text is None:
            raise self._notes.error("this string has a malformed escape", spelling)
        return text.replace("\\\\", "\\")

    def _substring(self, insert: Insert, spelling: str) -> Node:
        if insert.kind != "%regex":
            raise self._notes.error(
                "a schema, token, nested grammar or parameter cannot be part of a terminal", spelling
            )
        match insert.value if isinstance(insert.value, dict) and len(insert.value) == 1 else None:
            case {"substring_chunks": list(chunks)} if all(isinstance(chunk, str) for chunk in chunks):
                pass
            case {"substring_words": str(text)}:
                chunks = _WORDS.findall(text)
            case {"substring_chars": str(text)}:
                chunks = list(text)
            case _:
                reason = "%regex takes one of substring_chunks, substring_words and substring_chars"
                raise self._notes.error(reason, spelling)
        try:
            return Substring(tuple(chunk.encode() for chunk in chunks))
        except UnicodeEncodeError:
            raise self._notes.error("this text has a lone surrogate", spelling) from None


@lru_cache(maxsize=256)
def _parsed(pattern: str, flags: int) -> tuple[Node, ...]:
    """The same nodes each time, by which the lexeme of a terminal is found again."""
    return tuple(Parser(pattern, flags, keep_lazy=True).alternatives())


def _is_mark(item: Tree[Any], mark: str) -> bool:
    return item.data == "value" and item.children == [Tree("literal", [mark])]


def _unescaped(written: str) -> str | None:
    try:
        return str(eval_escaping(written)) if "\\" in written else written  # type: ignore[no-untyped-call]
    except (LarkError, ValueError):
        return None


def _without_anchors(regex: Node) -> Node:
    parts = parts_of(regex)
    starts, ends = parts[:1] == (START,), parts[-1:] in ((END,), (END_OF_LAST_LINE,))
    return sequence(parts[starts : len(parts) - ends])


def _repeated(piece: _Piece, operator: list[Any]) -> _Piece:
    length = piece.joined_length + len("(?:)") + sum(map(len, operator)) + len(operator) - 1
    return _Piece([repeat(choice(piece.alternatives), *counts_of(operator))], length, piece.flags)


def _concatenation(pieces: list[_Piece]) -> _Piece:
    """Lark adds no brackets here, so `/a|b/ "c"` is `a|bc`."""
    if len(pieces) == 1:
        return pieces[0]
    alternatives: list[list[Node]] = [[]]
    for piece in pieces:
        first, *others = piece.alternatives
        alternatives[-1].append(first)
        alternatives += [[other] for other in others]
    nodes = [sequence(parts) for parts in alternatives]
    if len(nodes) > 3:
        nodes[1:-1] = [choice(nodes[1:-1])]
    return _Piece(nodes, sum(piece.joined_length for piece in pieces))
