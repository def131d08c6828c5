"""The verbs that take a constraint in a format of its own: JSON Schema, Lark and GBNF.

The readers are imported on first use, to keep `import constrain` quick.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from constrain.decoding import gen_node, limited, searched, tempered
from constrain.dsl.values.grammars import Convert, Grammar
from constrain.dsl.verbs.combinators import capture_label, named
from constrain.errors import SchemaError, UsageError
from constrain.grammar.nodes import Node
from constrain.matching import text_matcher

if TYPE_CHECKING:
    from constrain.grammar.lark import RuleOptions

Source = str | os.PathLike[str]

_JSON_OPTIONS: dict[str, Any] = {
    "item_separator": ",",
    "key_separator": ":",
    "whitespace_flexible": True,
    "whitespace_pattern": None,
    "lenient": False,
    "coerce_one_of": False,  # it permits a looser `oneOf`, which is never needed here
}


def json(
    name: str | None = None,
    *,
    schema: object = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    separators: Sequence[str] | None = None,
    whitespace_flexible: bool = False,
    whitespace_pattern: str | None = None,
    key_order: Literal["declared", "any"] = "declared",
    lenient: bool = False,
    list_append: bool = False,
    numbers: Literal["plain", "any"] = "plain",
    documents: Mapping[str, object] | None = None,
    method: Literal["greedy", "likelihood"] = "greedy",
    particles: int | None = None,
    max_nodes: int | None = None,
) -> Grammar:
    """JSON that is valid under a schema. `lm.value(name)` is the parsed or typed value.

    Args:
        schema: A dict, a bool, JSON text, or any type that pydantic takes. None allows any JSON.
        max_tokens: The JSON is closed within this many tokens, and is still valid.
        separators: What follows an item and a key; by default `", "` and `": "`.
        whitespace_flexible: Let the model choose the whitespace, within bounds.
        whitespace_pattern: A regex for that whitespace.
        key_order: Keys come as the schema declares them, or in any order.
        lenient: Drop, with a warning, what cannot be enforced, instead of raising `SchemaError`.
        numbers: Integers have no fraction and no number is endless, or any spelling is allowed, as in `7.0`.
        documents: The schemas that `$ref` may point to, by URI. Nothing is fetched.
        method, particles, max_nodes: As for `regex`.
    """
    from constrain.schema import compile_schema, value_reader

    node = compile_schema(
        schema,
        whitespace_flexible=whitespace_flexible,
        whitespace_pattern=whitespace_pattern,
        separators=separators,
        key_order=key_order,
        lenient=lenient,
        numbers=numbers,
        documents=documents,
    )
    node = searched(node, method, particles, max_nodes, temperature)
    return _finished(node, name, list_append, temperature, max_tokens, value_reader(schema))


def lark(
    lark_grammar: Source,
    *,
    name: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    start: str = "start",
    base_path: Source | None = None,
    whole_words: bool = False,
    list_append: bool = False,
    indent: str = "    ",
    method: Literal["greedy", "likelihood"] = "greedy",
    particles: int | None = None,
    max_nodes: int | None = None,
) -> Grammar:
    """A Lark grammar, as text or as the `Path` of a file. `lm.value(name)` is the parse tree.

    Args:
        start: The rule to begin with.
        base_path: The folder that relative imports are read from; for a file, its own.
        whole_words: Keep a keyword from running into a name.
        indent: One level of indentation, in a grammar that declares `_INDENT` and `_DEDENT`.
        method, particles, max_nodes: As for `regex`.
    """
    from constrain.grammar.lark import read_lark

    grammar = read_lark(
        lark_grammar,
        start=start,
        base_path=base_path,
        whole_words=whole_words,
        indent=indent,
        compile_schema=_embedded_json,
        apply_options=_apply_options,
    )
    parse = partial(grammar.parse, text_matcher=text_matcher)
    node = searched(grammar.node, method, particles, max_nodes, temperature)
    return _finished(node, name, list_append, temperature, max_tokens, parse)


def lark_from_outside(text: str) -> Grammar:
    """A grammar that a client sent. It can neither read a file nor learn whether one exists."""
    from constrain.grammar.lark import read_lark

    grammar = read_lark(text, compile_schema=_embedded_json, apply_options=_apply_options, reads_files=False)
    return Grammar(grammar.node)


def gbnf(
    gbnf_grammar: Source,
    *,
    name: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    start: str = "root",
    list_append: bool = False,
    method: Literal["greedy", "likelihood"] = "greedy",
    particles: int | None = None,
    max_nodes: int | None = None,
) -> Grammar:
    """A grammar in llama.cpp's format, as text or as the `Path` of a file. It is searched as `regex` is."""
    from constrain.grammar.gbnf import read_gbnf

    node = searched(read_gbnf(gbnf_grammar, start=start), method, particles, max_nodes, temperature)
    return _finished(node, name, list_append, temperature, max_tokens, None)


def gbnf_to_lark(gbnf_grammar: Source) -> str:
    """The Lark text of a GBNF grammar."""
    from constrain.grammar import gbnf as reader

    return reader.gbnf_to_lark(gbnf_grammar)


def _finished(
    node: Node,
    name: str | None,
    list_append: bool,
    temperature: float | None,
    max_tokens: int | None,
    convert: Convert | None,
) -> Grammar:
    return named(tempered(limited(node, max_tokens), temperature), name, list_append, convert)


def _embedded_json(schema: object) -> Node:
    """The tree of a `%json`, with the options that llguidance reads from its `x-guidance`."""
    given = schema.get("x-guidance", {}) if isinstance(schema, dict) else {}
    if not isinstance(given, dict) or not given.keys() <= _JSON_OPTIONS.keys():
        raise SchemaError(f"#/x-guidance: expected an object with some of {', '.join(_JSON_OPTIONS)}")
    options = _JSON_OPTIONS | given
    try:
        return json(
            schema=schema,
            separators=(options["item_separator"], options["key_separator"]),
            whitespace_flexible=options["whitespace_flexible"],
            whitespace_pattern=options["whitespace_pattern"],
            lenient=options["lenient"],
        ).node
    except UsageError as error:
        raise SchemaError(f"#/x-guidance: {error}") from None


def _apply_options(body: Node, options: "RuleOptions") -> Node:
    if options.stop is None:
        return tempered(limited(body, options.max_tokens), options.temperature)
    return gen_node(
        body,
        stop=options.stop,
        capture=capture_label(options.capture, False),
        stop_name=options.stop_capture,
        max_tokens=options.max_tokens,
        temperature=options.temperature,
    )
