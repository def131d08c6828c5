"""The lines that fit sql.lark and csv.lark to their parameters. They are added at the end of the file."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations, permutations

from constrain._arguments import shown
from constrain.errors import UsageError

_MOST_TABLES_PAIRED = 30

# The words that SQLite's tokenizer knows. As names they are quoted, though it would take some of them bare.
_SQL_KEYWORDS = re.compile(
    """(?ix) abort|action|add|after|all|alter|always|analyze|and|as|asc|attach|autoincrement|before|begin
    |between|by|cascade|case|cast|check|collate|column|commit|conflict|constraint|create|cross|current
    |current_date|current_time|current_timestamp|database|default|deferrable|deferred|delete|desc|detach
    |distinct|do|drop|each|else|end|escape|except|exclude|exclusive|exists|explain|fail|filter|first|following
    |for|foreign|from|full|generated|glob|group|groups|having|if|ignore|immediate|in|index|indexed|initially
    |inner|insert|instead|intersect|into|is|isnull|join|key|last|left|like|limit|match|materialized|natural|no
    |not|nothing|notnull|null|nulls|of|offset|on|or|order|others|outer|over|partition|plan|pragma|preceding
    |primary|query|raise|range|recursive|references|regexp|reindex|release|rename|replace|restrict|returning
    |right|rollback|row|rows|savepoint|select|set|table|temp|temporary|then|ties|to|transaction|trigger
    |unbounded|union|unique|update|using|vacuum|values|view|virtual|when|where|window|with|without"""
)


def none() -> list[str]:
    """For the grammars that take no parameters."""
    return []


def sql(
    tables: Mapping[str, Collection[str]] | None = None, joins: Sequence[Sequence[str]] | None = None
) -> list[str]:
    """One copy of the query template for each table and each join, so that only its columns are in scope."""
    if tables is None and joins is None:
        return []
    if not isinstance(tables, Mapping) or not tables:
        raise UsageError('tables must map each table to its columns, as in {"users": ["id", "name"]}')
    _check_names("the tables", tables)
    for table, columns in tables.items():
        _check_names(f"the columns of {table}", columns)
    number = {table: index for index, table in enumerate(tables)}
    lines = []
    for table, index in number.items():
        columns = [_identifier(column) for column in tables[table]]
        lines += [
            f"TABLE_{index}: {_any_of([_identifier(table)])}",
            f"QUALIFIED_{index}: {_any_of([f'{_identifier(table)}.{column}' for column in columns])}",
            f"COLUMN_{index}: QUALIFIED_{index} | {_any_of(columns)}",
        ]
    scopes = [f"{{TABLE_{index}, COLUMN_{index}}}" for index in number.values()]
    lines.append("%override ?subquery: " + " | ".join(f"lookup{scope}" for scope in scopes))
    for index, group in enumerate(_checked_joins(tables, joins)):
        lines += _join(index, [number[table] for table in group], [tables[table] for table in group])
        scopes.append(f"{{_joined_{index}, JOINED_{index}}}")
    return [*lines, "%override start: " + " | ".join(f"query{scope}" for scope in scopes)]


def _join(index: int, group: list[int], columns: list[Collection[str]]) -> list[str]:
    """Two tables may come in either order, and more only as given. A shared column must be qualified."""
    uses = Counter(column.lower() for names in columns for column in names)
    bare = [_identifier(column) for names in columns for column in names if uses[column.lower()] == 1]
    orders = []
    for order in permutations(group) if len(group) == 2 else [tuple(group)]:
        steps = [
            " | ".join(
                f"join{{TABLE_{table}, QUALIFIED_{left}, QUALIFIED_{table}}}" for left in order[:place]
            )
            for place, table in enumerate(order)
        ]
        orders.append(f"TABLE_{order[0]} " + " ".join(f"({step})" for step in steps[1:]))
    names = [f"QUALIFIED_{table}" for table in group] + ([_any_of(bare)] if bare else [])
    return [f"_joined_{index}: {' | '.join(orders)}", f"JOINED_{index}: {' | '.join(names)}"]


def _checked_joins(tables: Collection[str], joins: Sequence[Sequence[str]] | None) -> Sequence[Sequence[str]]:
    if joins is None:
        if len(tables) > _MOST_TABLES_PAIRED:
            raise UsageError(
                f"with over {_MOST_TABLES_PAIRED} tables, list those that may be joined in joins="
            )
        return list(combinations(tables, 2))
    if not isinstance(joins, list | tuple):
        raise UsageError('joins must be a list such as [("users", "orders")]')
    for group in joins:
        _check_names("the tables of a join", group)
        if len(group) < 2 or not all(table in tables for table in group):
            raise UsageError(f"a join needs two or more of the given tables, not {shown(group, 80)}")
    return joins


def _check_names(what: str, names: object) -> None:
    if isinstance(names, str) or not isinstance(names, Collection) or not names:
        raise UsageError(f"{what} must be a list of one or more names")
    for name in names:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise UsageError(f"{shown(name)} among {what} is not a name")
    name, count = Counter(name.lower() for name in names).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{shown(name)} is twice among {what}")


def _identifier(name: str) -> str:
    if re.fullmatch(r"[^\W\d]\w*", name) and not _SQL_KEYWORDS.fullmatch(name):
        return name
    return '"' + name.replace('"', '""') + '"'


def _any_of(texts: list[str]) -> str:
    """Lark literals for the texts."""
    return " | ".join('"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"' for text in texts)


def csv(columns: int | None = None, delimiter: str = ",") -> list[str]:
    if not isinstance(delimiter, str) or not re.fullmatch(r'[^"\r\n\0\\\ud800-\udfff]', delimiter):
        raise UsageError(
            f"delimiter must be one character, but no quote, backslash or line break: {shown(delimiter)}"
        )
    if columns is not None and (type(columns) is not int or columns < 1):
        raise UsageError(f"columns must be a number from 1, not {shown(columns)}")
    lines = []
    if delimiter != ",":
        code = f"\\U{ord(delimiter):08x}"
        member = f"\\{delimiter}" if delimiter in "]^-/" else code
        lines += [f'%override _DELIMITER: "{code}"', rf'%override PLAIN: /[^{member}"\r\n\x00]+/']
    if columns is not None:
        lines.append(
            "%override row: " + (f"field (_DELIMITER field)~{columns - 1}" if columns > 1 else "filled")
        )
    return lines
