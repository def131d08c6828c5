"""Takes a schema in the forms that users have it in: data, JSON text, a file, or a Python type."""

import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from constrain.errors import MatchError, SchemaError
from constrain.grammar.depth import deeply

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def is_python_type(schema: object) -> bool:
    return schema is not None and not isinstance(
        schema, dict | bool | str | bytes | bytearray | Mapping | Path
    )


def load_document(schema: object) -> Any:
    """The schema as JSON data."""
    if isinstance(schema, dict | bool):
        return schema
    if schema is None:
        return True
    if isinstance(schema, Mapping):
        return dict(schema)
    if isinstance(schema, str | bytes | bytearray):
        return _parse(schema)
    if isinstance(schema, Path):
        try:
            return _parse(schema.read_bytes())
        except OSError as error:
            raise SchemaError(f"cannot read the schema {schema}: {error.strerror}") from None
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError

    try:
        return _adapter(schema).json_schema()
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise _not_a_type(schema, error) from None


def _parse(text: str | bytes | bytearray) -> Any:
    try:
        # From bytes, `json` itself finds the encoding and drops a byte order mark.
        return json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text, parse_float=Decimal)
    except json.JSONDecodeError as error:
        raise SchemaError(
            f"the schema is not JSON: line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except (ValueError, ArithmeticError) as error:  # another encoding, or a number with thousands of digits
        raise SchemaError(f"the schema is not JSON: {str(error)[:100]}") from None


def _not_a_type(schema: object, error: Exception) -> SchemaError:
    reason = str(error).splitlines()[0][:200]
    return SchemaError(
        f"pydantic makes no schema of {getattr(schema, '__name__', type(schema).__name__)}: {reason}"
    )


def _adapter(schema: Any) -> "TypeAdapter[Any]":
    from pydantic import PydanticUserError, TypeAdapter

    if isinstance(schema, TypeAdapter):
        return schema
    if not callable(schema) and type(schema).__module__ not in ("types", "typing", "typing_extensions"):
        raise SchemaError(
            f"a schema is a dict, a bool, JSON text, a path or a type, not a {type(schema).__name__} object"
        )
    try:
        return _class_adapter(schema) if isinstance(schema, type) else TypeAdapter(schema)
    except PydanticUserError as error:
        raise _not_a_type(schema, error) from None


@lru_cache(maxsize=128)
def _class_adapter(cls: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


def value_reader(schema: object) -> Callable[[str], object]:
    """A function from generated text to its value: an instance for a Python type, else plain JSON data."""
    if not is_python_type(schema):
        return _read_data
    from pydantic import ValidationError

    adapter = _adapter(schema)

    def read_instance(text: str) -> object:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            place = "/".join(["#", *map(str, first["loc"])])
            raise MatchError(
                f"{error.title} refuses the generated JSON at {place}: {first['msg']}"
            ) from error

    return read_instance


def _read_data(text: str) -> object:
    try:
        return deeply(lambda: json.loads(text), "the generated JSON")
    except ValueError as error:
        raise MatchError(f"the text cannot be read as JSON: {error}") from None
