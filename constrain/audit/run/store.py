"""Finished runs, on disk, so that a killed audit goes on where it was and memory holds one case at a time.

A run is filed under all that it depends on, so another command in the same folder neither reuses nor harms
it.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from constrain.audit.cases.case import Case
from constrain.audit.records import AuditSettings, Bar, CaseRun, Environment, Loaded
from constrain.audit.report.jsonfile import make_folder
from constrain.errors import ReportError
from constrain.verify.records import Record

_COMMIT_SECONDS = 0.2
# "shelf" holds the key of a `RunStore`, and "trail" a `ReferenceTrace`. Release 0.1.0 named the columns.
_TABLES = """
    create table if not exists runs (
        shelf text, digest text, run text, trail text, primary key (shelf, digest)
    );
    create table if not exists models (shelf text primary key, loaded text);
    create table if not exists plans (plan text);
"""


class Plan(Record):
    """The audit that is under way in a folder: all that `constrain report` needs beside the runs."""

    suite: str
    settings: AuditSettings
    environment: Environment
    precisions: list[str]
    cases: list[Case]
    bar: Bar = Bar()
    command: str = ""
    available: int | None = None


def set_plan(database: sqlite3.Connection, plan: Plan | None) -> None:
    database.execute("delete from plans")
    if plan:
        database.execute("insert into plans values (?)", [plan.model_dump_json(exclude_defaults=True)])
    database.commit()


class RunStore:
    """The runs of one precision, by their case's digest."""

    def __init__(self, database: sqlite3.Connection, key: str) -> None:
        self._database, self._key = database, key
        self._committed = time.monotonic()

    def digests(self) -> set[str]:
        return {
            digest
            for (digest,) in self._database.execute("select digest from runs where shelf = ?", [self._key])
        }

    def run(self, digest: str) -> CaseRun | None:
        stored = self._column("run", digest)
        return CaseRun.model_validate_json(stored) if stored else None

    def trace(self, digest: str) -> str | None:
        return self._column("trail", digest)

    def _column(self, name: str, digest: str) -> str | None:
        query = f"select {name} from runs where shelf = ? and digest = ?"
        row = self._database.execute(query, [self._key, digest]).fetchone()
        return row[0] if row else None

    def add(self, digest: str, run: CaseRun, trace: str | None) -> None:
        row = [self._key, digest, run.model_dump_json(exclude_defaults=True), trace]
        self._database.execute("insert or replace into runs values (?, ?, ?, ?)", row)
        if time.monotonic() - self._committed > _COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        self._database.commit()
        self._committed = time.monotonic()

    def model(self) -> Loaded | None:
        row = self._database.execute("select loaded from models where shelf = ?", [self._key]).fetchone()
        return Loaded.model_validate_json(row[0]) if row else None

    def set_model(self, loaded: Loaded) -> None:
        before = self.model()
        if before and before.weights_hash != loaded.weights_hash:
            raise ReportError(
                "the model's weights changed since this audit began; delete progress.sqlite to start over"
            )
        self._database.execute(
            "insert or replace into models values (?, ?)", [self._key, loaded.model_dump_json()]
        )

    def forget(self, digests: Iterable[str]) -> None:
        rows = ((self._key, digest) for digest in digests)
        self._database.executemany("delete from runs where shelf = ? and digest = ?", rows)
        if not self.digests():
            self._database.execute("delete from models where shelf = ?", [self._key])


@contextmanager
def open_store(folder: Path) -> Iterator[sqlite3.Connection]:
    """The folder's `progress.sqlite`, which is removed if it is left empty."""
    path = folder / "progress.sqlite"
    make_folder(folder)
    try:
        with locked(folder, "audit"), closing(sqlite3.connect(path)) as database:
            database.executescript(_TABLES)
            try:
                yield database
            finally:
                database.commit()
                if not database.execute("select 1 from runs limit 1").fetchone():
                    path.unlink()
    except sqlite3.Error as error:
        is_damaged = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
        advice = (
            "delete it to start over" if is_damaged else "once it can be written, the same command resumes"
        )
        raise ReportError(f"{path}: {error}; {advice}") from None


@contextmanager
def locked(folder: Path, command: str) -> Iterator[None]:
    """The system frees the lock when its process dies, so a killed audit leaves none behind."""
    lock = FileLock(folder / "progress.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ReportError(
            f"another {command} is running in {folder}; wait for it, or give another folder"
        ) from None
    except OSError as error:
        raise ReportError(f"{folder}: cannot be written: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def read_store(folder: Path) -> Iterator[tuple[sqlite3.Connection, Plan] | None]:
    """The saved runs and the plan of an audit that is unfinished in this folder, if there is one."""
    path = folder / "progress.sqlite"
    if not path.is_file():
        yield None
        return
    try:
        # A copy, so that a running audit is neither held up nor seen at two different moments.
        with closing(sqlite3.connect("")) as database:
            with closing(sqlite3.connect(path)) as original:
                original.backup(database)
            database.executescript(_TABLES)
            row = database.execute("select plan from plans").fetchone()
            yield (database, Plan.model_validate_json(row[0])) if row else None
    except sqlite3.Error as error:
        raise ReportError(f"{path}: {error}") from None
