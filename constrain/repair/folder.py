"""Where a repair keeps its progress: `OUT.partial`. `OUT` itself appears at the end, whole, by one rename."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from constrain.audit.report.jsonfile import make_folder, write_whole
from constrain.audit.run.store import locked
from constrain.errors import ReportError, UsageError

_PLAN = "repair-plan.txt"


def check_unused(out: Path) -> None:
    if os.path.lexists(out):
        raise UsageError(f"{out} exists, and a repair overwrites nothing; give another folder as out")


@contextmanager
def work_folder(out: Path, plan: str) -> Iterator[Path]:
    """The folder for this `plan`, a digest of all that the result depends on. It goes once all is done."""
    folder = out.with_name(f"{out.name}.partial")
    make_folder(folder)
    marker = folder / _PLAN
    try:
        with locked(folder, "repair"):
            if marker.exists():
                is_ours = marker.read_bytes() == plan.encode()
            else:
                is_ours = {each.name for each in folder.iterdir()} <= {"progress.lock", f"{_PLAN}.partial"}
            if not is_ours:
                raise UsageError(
                    f"{folder} holds something other than this repair; delete it, or give another folder as out"
                )
            write_whole(marker, [plan])
            yield folder
        shutil.rmtree(folder)
    except OSError as error:
        raise ReportError(f"{folder}: {error.strerror or error}; the same command resumes") from None


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path to write a file or a folder at. It becomes `path` only if the block ends well."""
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.replace(path)
