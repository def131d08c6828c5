"""A grammar tree as a flat table, since `pickle` recurses, and rules chain deeper than Python allows."""

from dataclasses import fields
from typing import Any, NamedTuple


class _Row(NamedTuple):
    """Stands for the node in this row of the table."""

    number: int


Table = list[tuple[type, dict[str, Any]]]


def flattened(root: object, kinds: tuple[type, ...], constants: tuple[object, ...]) -> Table:
    """Each object of these `kinds` with its fields. The `constants` take the first numbers, and no rows."""
    numbers = {constant: number for number, constant in enumerate(constants)}
    waiting: list[Any] = []

    def packed(value: Any) -> Any:
        if not isinstance(value, kinds):
            return tuple(map(packed, value)) if type(value) is tuple else value
        if value not in numbers:
            numbers[value] = len(numbers)
            waiting.append(value)
        return _Row(numbers[value])

    packed(root)
    table: Table = []
    for node in waiting:
        names = [field.name for field in fields(node)]
        table.append((type(node), {name: packed(getattr(node, name)) for name in names}))
    return table


def rebuilt(table: Table, constants: tuple[object, ...]) -> Any:
    """The root of a table."""
    made: list[object] = [object.__new__(kind) for kind, _ in table]
    numbered = [*constants, *made]

    def unpacked(value: Any) -> Any:
        if type(value) is _Row:
            return numbered[value.number]
        return tuple(map(unpacked, value)) if type(value) is tuple else value

    for node, (_, values) in zip(made, table, strict=True):
        for name, value in values.items():
            object.__setattr__(node, name, unpacked(value))
    return made[0]
