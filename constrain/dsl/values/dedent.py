"""Take a function's own indentation out of the string literals that span several of its lines."""

import ast
import inspect
import re
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any


def dedent_literals(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the indentation of the line where a literal starts removed from the literal's lines.

    Only the constants of its code change, so closures, `super()` and tracebacks work as before. A function
    whose source cannot be read is returned as it is.
    """
    if not isinstance(function, FunctionType):
        return function
    try:
        lines, _ = inspect.getsourcelines(function.__code__)
        # An indented definition parses as the body of an `if`, with its literals untouched.
        lines = ["if True:\n", *lines] if lines[0][0].isspace() else lines
        tree = ast.parse("".join(lines))
    except (OSError, SyntaxError):
        return function
    replacements = _replacements(tree, lines)
    if not replacements:
        return function
    code = _replace(function.__code__, replacements)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in ("__name__", "__qualname__", "__doc__", "__module__", "__kwdefaults__", "__annotations__"):
        setattr(result, name, getattr(function, name))
    result.__dict__.update(function.__dict__)
    return result


def _replacements(node: ast.AST, lines: list[str]) -> dict[str, str]:
    if not isinstance(node, ast.JoinedStr | ast.Constant):
        found = (_replacements(child, lines) for child in ast.iter_child_nodes(node))
        return {old: new for replacements in found for old, new in replacements.items()}
    line = lines[node.lineno - 1]
    indentation = line[: len(line) - len(line.lstrip())]
    if node.end_lineno == node.lineno or not indentation:
        return {}
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    replacements = {}
    for index, part in enumerate(parts):
        if isinstance(part, ast.Constant) and isinstance(part.value, str):
            # Only the literal's first part starts a line; the others follow a replacement field.
            line_start = r"(?:\A|(?<=\n))" if index == 0 else r"(?<=\n)"
            replacements[part.value] = re.sub(line_start + indentation, "", part.value)
    return {old: new for old, new in replacements.items() if old != new}


def _replace(constant: Any, replacements: dict[str, str]) -> Any:
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=_replace(constant.co_consts, replacements))
    if isinstance(constant, tuple):
        return tuple(_replace(item, replacements) for item in constant)
    return replacements.get(constant, constant) if isinstance(constant, str) else constant
