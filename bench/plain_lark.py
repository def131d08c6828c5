"""A shipped Lark grammar in the part of the language that llguidance reads.

It takes no templates, no `%override` and no lookahead, so lark expands the first two, and a name that looks
ahead for keywords becomes a difference.
"""

import json
import re
from collections import defaultdict

from lark import Lark
from lark.lexer import Pattern

_NAME_BUT_KEYWORDS = re.compile(r"\(\?!\((?P<keywords>.*?)\)\\b\)\s*(?P<name>\S+)\s*\\b", re.DOTALL)


def plain_lark(source: str) -> str:
    parser = Lark(source)
    alternatives = defaultdict(list)
    for rule in parser.rules:
        alternatives[rule.origin.name].append(" ".join(_name(part.name) for part in rule.expansion) or '""')
    rules = [f"{_name(name)}: {' | '.join(bodies)}" for name, bodies in alternatives.items()]
    terminals = [f"{_name(terminal.name)}: {_terminal(terminal.pattern)}" for terminal in parser.terminals]
    return "\n".join([f"start: {_name('start')}", *rules, *terminals])


def _name(name: str) -> str:
    plain = re.sub(r"\W", "_", name)
    return f"T_{plain}" if name.isupper() else f"r_{plain.lower()}"


def _terminal(pattern: Pattern) -> str:
    if pattern.type == "str":
        return json.dumps(pattern.value)
    source = pattern.to_regexp()
    if found := _NAME_BUT_KEYWORDS.search(source):
        name = found["name"].replace(r"\w", "[A-Za-z0-9_]")
        return f"/{name}/ & ~/{''.join(found['keywords'].split())}/"
    return "/" + re.sub(r"\\?([/\x00-\x1f])|\\.", _escaped, source) + "/"


def _escaped(found: re.Match[str]) -> str:
    return rf"\x{ord(found[1]):02x}" if found[1] else found[0]
