"""For each shipped grammar, a check by the tool that would consume its texts. Each raises on a bad one."""

import ast
import contextlib
import csv
import io
import json
import sqlite3


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def run_sql(text, tables, joins=None):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        # Otherwise a quoted name that is no column would pass as a string.
        if hasattr(database, "setconfig"):
            database.setconfig(sqlite3.SQLITE_DBCONFIG_DQS_DML, False)
        for table, columns in tables.items():
            database.execute(f"CREATE TABLE {quoted(table)} ({', '.join(map(quoted, columns))})")
            rows = [[value] * len(columns) for value in (1, 2.5, "a", None)]
            database.executemany(
                f"INSERT INTO {quoted(table)} VALUES ({', '.join('?' * len(columns))})", rows
            )
        database.execute(text).fetchall()


def read_csv(text, columns=None, delimiter=","):
    rows = list(csv.reader(io.StringIO(text, newline=""), strict=True, delimiter=delimiter))
    assert rows
    assert all(row and len(row) == (columns or len(row)) for row in rows), rows


def read_python(text):
    ast.parse(text, mode="eval")


CHECKERS = {
    "arithmetic": read_python,
    "csv": read_csv,
    "json": json.loads,
    "python": read_python,
    "sql": run_sql,
}

# Walks lean towards these characters, or they would seldom leave a name or a string.
FAVOURITES = {
    "arithmetic": "()+-*/%1 ",
    "csv": 'a,;"\n',
    "json": '{}[],:"1 \\',
    "python": "()[]{},:.*-'\" ifornlab1=",
    "sql": " (),'SACWFGOHLIJNBDRus1=",
}
