"""Takes a schema in the forms that users have it in: data, JSON text, a file, or a Python type."""

import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from constrain._arguments import check_path, shown
from constrain._text import decode
from constrain.errors import MatchError, SchemaError, UsageError
from constrain.grammar.depth import deeply


def is_python_type(schema: object) -> bool:
    return schema is not None and not isinstance(
        schema, dict | bool | str | bytes | bytearray | Mapping | Path
    )


def load_document(schema: object, name: str = "the schema") -> Any:
    """The schema as JSON data. Errors call it `name`, unless it is a file."""
    if isinstance(schema, dict | bool):
        return schema
    if schema is None:
        return True
    if isinstance(schema, Mapping):
        return dict(schema)
    if isinstance(schema, str | bytes | bytearray):
        return _parse(schema, name)
    if isinstance(schema, Path):
        try:
            return _parse(check_path("schema", schema).read_bytes(), str(schema))
        except OSError as error:
            raise SchemaError(f"cannot read the schema {schema}: {error.strerror}") from None
    from constrain.schema.read.python_types import document_of

    return document_of(schema)


def load_documents(documents: object) -> dict[str, dict[str, Any]]:
    """The schemas that another may refer to, as JSON objects by their URIs."""
    if documents is None:
        return {}
    if not isinstance(documents, Mapping) or not all(isinstance(uri, str) for uri in documents):
        raise UsageError(f"documents must map URIs to schemas, not be {shown(documents)}")
    loaded = {uri.removesuffix("#"): load_document(schema, uri[:80]) for uri, schema in documents.items()}
    return {uri: data if isinstance(data, dict) else {"allOf": [data]} for uri, data in loaded.items()}


def _parse(text: str | bytes | bytearray, name: str) -> Any:
    if isinstance(text, str) and text.endswith(".json") and "\n" not in text:
        raise SchemaError(f"a string is the schema's own text; for a file, pass Path({text[-80:]!r})")
    try:
        # UTF-16 without a byte order mark is no text to `decode`, but `json` recognizes it.
        source = text.lstrip("\ufeff") if isinstance(text, str) else decode(bytes(text), name) or text
        return json.loads(source, parse_float=Decimal)
    except json.JSONDecodeError as error:
        raise SchemaError(
            f"{name} is not JSON: line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except (ValueError, ArithmeticError) as error:  # another encoding, or a number with thousands of digits
        raise SchemaError(f"{name} is not JSON: {str(error)[:100]}") from None


def value_reader(schema: object) -> Callable[[str], object]:
    """A function from generated text to its value: an instance for a Python type, else plain JSON data."""
    if not is_python_type(schema):
        return _read_data
    from constrain.schema.read.python_types import adapter_of, read_instance

    deeply(lambda: adapter_of(schema), "the type")
    return partial(read_instance, schema)


def _read_data(text: str) -> object:
    try:
        return deeply(lambda: json.loads(text), "the generated JSON")
    except ValueError as error:
        raise MatchError(f"the text cannot be read as JSON: {error}") from None
