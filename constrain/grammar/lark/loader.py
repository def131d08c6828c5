"""Has the lark library load a grammar and its imports, and puts its complaints in the user's terms."""

import os
import re
import sys
from collections import Counter
from pathlib import Path

from lark.exceptions import LarkError, UnexpectedInput
from lark.load_grammar import Grammar, GrammarBuilder, PackageResource, stdlib_loader

from constrain.errors import GrammarError
from constrain.grammar.lark.dialect import Notes, Translation
from constrain.grammar.source import Source, brief, read_source

# Lark loads a file again for each file that imports it, and for ever if they form a cycle.
_MOST_LOADS = 100
_NAME_IN_MESSAGE = re.compile(
    r"'(\w+)'|`(\w+)`|\bin (\w+)\)|(?:defined:|nonexisting \w+|extend \w+|Error at|parameters:) (\w+)"
)


class _Builder(GrammarBuilder):
    def validate(self) -> None:
        """Names are checked where they are used: lark's check takes exponential time on some terminals."""


class Loader:
    """The grammar inside a `%lark` is `nested`, and is in llguidance's dialect whatever it holds."""

    def __init__(self, source: Source, folder: Path | None, reads_files: bool, nested: bool = False) -> None:
        self.notes = Notes(extended=nested)
        self._folder = folder
        self._reads_files = reads_files
        self._main = self._latest = Translation(source, self.notes)
        self._loads: Counter[Path] = Counter()

    def __reduce__(self) -> tuple[object, ...]:
        return Loader, (self._main.source, self._folder, self._reads_files, self.notes.extended)

    def nested(self, source: Source) -> "Loader":
        return Loader(source, self._folder, self._reads_files, nested=True)

    def load(self) -> Grammar:
        builder = _Builder(False, [self._import if self._reads_files else self._import_standard])
        ambient = sys.exception()
        try:
            builder.load_grammar(self._main.text, str(self._folder / "main") if self._folder else "<string>")
            return builder.build()
        except GrammarError:
            raise
        except FileNotFoundError as error:
            missing = Path(error.filename)
            raise self.notes.error(
                f"cannot find {missing} to import; base_path says where to look", missing.stem
            ) from None
        except (LarkError, AssertionError, TypeError, ValueError, OSError) as error:
            # Lark asserts some of its rules, and can fail while it words a syntax error.
            raise self._reworded(error, _first_syntax_error(error, ambient)) from None

    def _import(self, beside: object, name: str) -> tuple[str, str]:
        """A file of the user's. An OSError sends lark on to its own grammars."""
        folder = self._folder if beside is None else beside
        if not isinstance(folder, str | os.PathLike) or not (path := Path(folder, name)).is_file():
            raise FileNotFoundError(name)
        self._loads[path] += 1
        if self._loads[path] > _MOST_LOADS:
            raise self.notes.error(f"{name} imports itself", path.stem)
        self._latest = Translation(read_source(path), self.notes, imported=True)
        return str(path), self._latest.text

    def _import_standard(self, beside: str | PackageResource | None, name: str) -> tuple[object, str]:
        """One of lark's own grammars. After an OSError, lark would look on the disk by itself."""
        try:
            return stdlib_loader(beside, name)
        except OSError:
            reason = "only lark's own grammars can be imported here, as in `%import common.INT`"
            raise self.notes.error(reason, Path(name).stem) from None

    def _reworded(self, error: Exception, cause: UnexpectedInput | None) -> GrammarError:
        message = str(error).partition("\n")[0]
        if cause:
            source = self._latest.source
            offset = self._latest.original_offset(cause.pos_in_stream or 0)
            diagnosis, found, _ = message.partition(", at line")
            hint = f" ({diagnosis[0].lower()}{diagnosis[1:]})" if found and cause is not error else ""
            return source.error(source.unexpected(offset) + hint, offset)
        name = _NAME_IN_MESSAGE.search(message)
        reason = re.sub(r"\w{41,}", lambda word: brief(word[0]), message)[:200]
        reason = reason or "lark cannot load this grammar; is a %declared name used in a terminal?"
        return self.notes.error(reason, name[name.lastindex or 0] if name else "")


def _first_syntax_error(error: BaseException | None, ambient: BaseException | None) -> UnexpectedInput | None:
    """To word a syntax error, lark provokes others, so the user's is the oldest since loading began."""
    found = None
    while error is not None and error is not ambient:
        found = error if isinstance(error, UnexpectedInput) else found
        error = error.__context__
    return found
