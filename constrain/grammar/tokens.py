"""Tokens as Lark and GBNF write them: `<think>`, `<[5]>`, `<[5-9,12]>`, `<[^5]>*` and `!<think>*`."""

import re

from constrain.errors import GrammarError
from constrain.grammar.nodes import Tokens

TOKENS_FORM = r"(?:!<[^<>\s]+>|<\[[*^][^<>\s]*>)(?:[ \t]*[*+])?|<[^<>\s]+>"

_PARTS = re.compile(
    r"(?P<negated>!?)(?P<name><(?:\[(?P<outside>\^?)(?P<ids>.*)\]|.*)>)[ \t]*(?P<repeat>[*+]?)"
)
_IDS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def read_tokens(text: str) -> Tokens:
    """`text` matches `TOKENS_FORM`."""
    parts = _PARTS.fullmatch(text)
    assert parts
    negated = bool(parts["negated"] or parts["outside"]) or parts["ids"] == "*"
    if negated and not parts["repeat"]:
        raise GrammarError("all tokens but some can only be matched as a run: add * or +")
    if parts["negated"] and (parts["outside"] or parts["ids"] == "*"):
        raise GrammarError("this token is negated twice")
    listed: list[bytes | range] = []
    if parts["ids"] is None:
        listed.append(parts["name"].encode(errors="replace"))
    elif parts["ids"] != "*":
        for piece in parts["ids"].split(","):
            if not (ids := _IDS.fullmatch(piece)) or int(ids[2] or ids[1]) < int(ids[1]):
                raise GrammarError("expected token ids such as <[5]> or <[5-9,12]>")
            listed.append(range(int(ids[1]), int(ids[2] or ids[1]) + 1))
    return Tokens(tuple(listed), int(parts["repeat"] == "+") if negated else None, text)
