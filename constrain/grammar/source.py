"""The text of a grammar, from a string or a file, and places in it for error messages."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from constrain._arguments import check_path
from constrain._text import decode
from constrain.errors import GrammarError, UsageError

_FILE_NAME = re.compile(r"([A-Za-z]:)?[^\n:]+\.(lark|gbnf)")


class Source(NamedTuple):
    text: str
    path: Path | None = None

    def place(self, offset: int) -> str:
        line = self.text.count("\n", 0, offset) + 1
        column = offset - self.text.rfind("\n", 0, offset)
        return f"{self.path.name + ', ' if self.path else ''}line {line}, column {column}"

    def error(self, reason: str, offset: int) -> GrammarError:
        return GrammarError(f"{self.place(offset)}: {reason}")

    def unexpected(self, offset: int) -> str:
        """A few words on what stands at `offset`."""
        found = self.text[offset : offset + 20].partition("\n")[0].rstrip()
        return f"unexpected {found!r}" if found else "unexpected end of line"


def read_source(source: str | os.PathLike[str]) -> Source:
    """A string is the grammar itself, and a path names its file."""
    if isinstance(source, str):
        if _FILE_NAME.fullmatch(source):
            raise GrammarError(f"a string is the grammar's own text; for a file, pass Path({source[-80:]!r})")
        return Source(source.removeprefix("\ufeff"))
    if not isinstance(source, os.PathLike):
        raise UsageError(f"a grammar must be a string or a pathlib.Path, not {type(source).__name__}")
    path = check_path("the grammar", source)
    try:
        text = decode(path.read_bytes(), path)
    except OSError as error:
        raise GrammarError(f"cannot read {path}: {error.strerror}") from None
    if text is None:
        raise GrammarError(f"{path.name} is not text; save the file as UTF-8")
    return Source(text, path)


def brief(text: str) -> str:
    """A name or literal, cut to fit in a message."""
    return text if len(text) <= 40 else text[:37] + "..."
