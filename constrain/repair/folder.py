"""Where a repair keeps its progress: `OUT.partial`. `OUT` itself appears at the end, whole, by one rename."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from constrain.audit.report.jsonfile import make_folder
from constrain.audit.run.store import locked
from constrain.errors import ReportError, UsageError


def check_unused(out: Path) -> None:
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and a repair overwrites nothing; give another folder as out")


@contextmanager
def work_folder(out: Path, digest: str) -> Iterator[Path]:
    """It is named by a `digest` of all that the result depends on, so no other command reuses it."""
    parent = out.with_name(f"{out.name}.partial")
    make_folder(folder := parent / f"repair-{digest}")
    try:
        with locked(parent, "repair"):
            yield folder
            for each in parent.glob("repair-" + "[0-9a-f]" * len(digest)) if out.exists() else [folder]:
                shutil.rmtree(each)
    except OSError as error:
        raise ReportError(f"{folder}: {error.strerror or error}; the same command resumes") from None
    with suppress(OSError):
        parent.rmdir()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path to write a file or a folder at. It becomes `path` only if the block ends well."""
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.replace(path)
