"""Reads a constraint that a client has sent to a server, ours or another engine's. It opens no file."""

import json
import re
from typing import Literal, NamedTuple

from constrain._arguments import encode
from constrain.decoding import select_node
from constrain.dsl.verbs import formats
from constrain.dsl.verbs.generation import regex
from constrain.grammar.nodes import Node

ANY_OBJECT = '{"type": "object"}'

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


class Constraint(NamedTuple):
    """It is hashable, so that requests with one constraint can share its compiled form."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: str
    """A schema or a list of options as JSON, a regex, or a grammar in GBNF or Lark."""

    method: str = "greedy"
    compact: bool = False
    whitespace_pattern: str | None = None

    def read(self) -> Node:
        if self.kind == "choice":
            options = dict.fromkeys(map(encode, json.loads(self.source)))
            return select_node(list(options), method=self.method)
        if self.kind == "regex":
            return regex(self.source).node
        if self.kind == "json":
            return formats.json(
                schema=self.source,
                separators=(",", ":") if self.compact else None,
                whitespace_pattern=self.whitespace_pattern,
            ).node
        read = formats.gbnf if _GBNF_RULE.search(self.source) else formats.lark_from_outside
        return read(self.source).node
