"""Writes a folded GBNF grammar in llguidance's dialect of Lark."""

import json
import re

from constrain.grammar.gbnf.fold import Folder
from constrain.grammar.nodes import Chars, Choice, Literal, Node, Repeat, Rule, Sequence, Terminal, Tokens
from constrain.grammar.ranges import LAST_CODE_POINT, complement, without

_OPERATORS = {(0, None): "*", (1, None): "+", (0, 1): "?"}
_SURROGATES = ((0xD800, 0xDFFF),)
_CHOICE, _SEQUENCE, _REPEAT, _ATOM = range(4)


class Writer:
    def __init__(self, folder: Folder) -> None:
        self._rule_names = folder.names
        self._names: dict[Node, str] = {}
        self._last_number = {"start": 1}
        self._definitions: list[tuple[str, Node]] = [("start", folder.root)]
        if isinstance(folder.root, Rule):
            self._names[folder.root] = "start"
            self._definitions = [("start", folder.root.body or folder.root)]

    def text(self) -> str:
        lines = [f"{name}: {self._spelled(body)[0]}" for name, body in self._definitions]
        return "\n".join(["%llguidance {}", "", *lines, ""])

    def _name(self, node: Node, wanted: str, body: Node) -> str:
        """The name that `body` is defined under, later in the text."""
        if node not in self._names:
            stem = re.sub(r"[-_]+", "_", wanted.lower()).strip("_")
            name = stem = stem if stem[:1].isalpha() else f"r{stem}"
            while name in self._last_number:
                self._last_number[stem] += 1
                name = f"{stem}_{self._last_number[stem]}"
            self._last_number[name] = 1
            self._names[node] = name if isinstance(node, Rule) else name.upper()
            self._definitions.append((self._names[node], body))
        return self._names[node]

    def _operand(self, node: Node, binding: int) -> str:
        if node in self._rule_names:
            return self._name(node, self._rule_names[node], node)
        text, own_binding = self._spelled(node)
        return text if own_binding >= binding else f"({text})"

    def _spelled(self, node: Node) -> tuple[str, int]:
        """The text of a node, and how tightly it binds."""
        match node:
            case Rule():
                return self._name(node, node.name, node.body or node), _ATOM
            case Terminal(Literal() as body):
                return self._spelled(body)
            case Terminal(body):
                return self._name(body, self._rule_names.get(body, "text"), body), _ATOM
            case Tokens(_, outside, written):
                return written, _ATOM if outside is None else _REPEAT
            case Literal(data):
                return json.dumps(data.decode(), ensure_ascii=False).replace("\x7f", "\\u007f"), _ATOM
            case Sequence(parts):
                return " ".join([self._operand(part, _SEQUENCE) for part in parts]), _SEQUENCE
            case Choice(alternatives) if alternatives:
                return " | ".join([self._operand(other, _CHOICE) for other in alternatives]), _CHOICE
            case Repeat(body, low, high):
                operator = _OPERATORS.get((low, high)) or f"{{{low},{'' if high is None else high}}}"
                return self._operand(body, _ATOM) + operator, _REPEAT
        return _class(node.ranges if isinstance(node, Chars) else ()), _ATOM


def _class(ranges: tuple[tuple[int, int], ...]) -> str:
    negated = bool(ranges) and ranges[-1][1] == LAST_CODE_POINT
    members = without(complement(ranges) if negated else ranges, _SURROGATES)
    if not members:
        return r"/[\s\S]/" if negated else r"/[^\s\S]/"
    spelled = "".join(_member(low) + f"-{_member(high)}" * (high > low) for low, high in members)
    return f"/[{'^' * negated}{spelled}]/"


def _member(code: int) -> str:
    if chr(code).isalnum():
        return chr(code)
    return f"\\x{code:02x}" if code < 0x80 else f"\\U{code:08x}"
