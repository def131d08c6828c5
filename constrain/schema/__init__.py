"""JSON Schema, drafts 4 to 2020-12, compiled to a grammar that accepts only valid JSON.

`read` turns the document into terms, `sets` turns a term into shapes (strings, numbers, arrays, objects), and
`write` turns shapes into nodes. Each step is taken only for the subschemas that a value can reach.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from constrain._arguments import shown
from constrain.errors import (
    ConstrainError,
    ConstrainWarning,
    SchemaError,
    UnsatisfiableSchemaError,
    UsageError,
)
from constrain.grammar.depth import deeply
from constrain.grammar.nodes import NOTHING, Node
from constrain.schema.conflicts import conflicting_part
from constrain.schema.read.loading import is_python_type, load_document, load_documents, value_reader
from constrain.schema.read.reader import Reader
from constrain.schema.write.layout import choose_layout
from constrain.schema.write.writer import Writer, shared_writer

__all__ = ["compile_schema", "value_reader"]


def compile_schema(
    schema: object,
    *,
    whitespace_flexible: bool = False,
    whitespace_pattern: str | None = None,
    separators: Sequence[str] | None = None,
    key_order: str = "declared",
    lenient: bool = False,
    numbers: str = "plain",
    documents: Mapping[str, object] | None = None,
) -> Node:
    """The JSON texts that are valid under `schema`.

    `schema` is a dict, a bool, JSON text, a `Path`, any type that pydantic takes, or None for any JSON.
    `documents` holds the schemas that it refers to, by URI. A keyword that cannot be enforced raises
    `SchemaError` with its JSON pointer; with `lenient` it is dropped with a warning instead.
    """
    if not isinstance(lenient, bool):
        raise UsageError(f"lenient must be True or False, not {shown(lenient)}")
    layout = choose_layout(whitespace_flexible, whitespace_pattern, separators, key_order, numbers)
    bare_integers = layout.plain_numbers or is_python_type(schema)
    others = load_documents(documents)

    def written(document: Any) -> tuple[Node, Reader]:
        reader = Reader(document, bare_integers, lenient, others)
        return Writer(reader, layout, shared_writer(layout)).document(), reader

    def is_impossible(document: Any) -> bool:
        try:
            node, reader = written(document)
        except ConstrainError:
            return False
        return node is NOTHING and not reader.narrowed

    try:
        node, reader = deeply(lambda: written(load_document(schema)), "the schema")
    except UnicodeEncodeError as error:
        raise SchemaError(f"the schema's text {error.object[:40]!a} has half of a surrogate pair") from None
    for warning in reader.warnings.values():
        warnings.warn(warning, ConstrainWarning, stacklevel=2)
    if node is NOTHING and reader.narrowed:
        raise UnsatisfiableSchemaError(
            f"no value that can be written satisfies the schema: {reader.narrowed}"
        )
    if node is NOTHING:
        cause = deeply(lambda: conflicting_part(load_document(schema), is_impossible), "the schema")
        raise UnsatisfiableSchemaError(f"no JSON value satisfies the schema, because of this part: {cause}")
    return node
