"""The verbs that build a grammar from texts and other grammars."""

import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from numbers import Number
from typing import Any, Literal, overload

from constrain._arguments import check_count, check_list, encode, shown
from constrain.decoding import gen_node, limited, select_node, tempered
from constrain.dsl.lm.captures import TextRange, check_name
from constrain.dsl.values.grammars import (
    Call,
    Convert,
    Grammar,
    Program,
    Text,
    as_grammar,
    read_string,
)
from constrain.dsl.values.markers import has_markers
from constrain.errors import GrammarError, UsageError
from constrain.grammar import nodes
from constrain.grammar.build import LARGEST_COUNT
from constrain.grammar.nodes import Capture, Node

Value = str | int | float | Grammar

_PLAIN = (nodes.Literal, nodes.Chars, nodes.ByteRange, nodes.Options)


def text(s: str) -> Grammar:
    """Exactly these characters. The spelling of a special token or of an embedded grammar means nothing."""
    if not isinstance(s, str):
        raise UsageError(f"text takes a string, not {type(s).__name__}")
    encode(s)
    return Grammar(Text(s)) if s else Grammar()


string = text


def special_token(token: str) -> Grammar:
    """The special token with this spelling, such as `<|im_end|>`. It works inside a role too."""
    if not isinstance(token, str) or not token:
        raise UsageError(f"special_token takes a token's spelling, not {shown(token)}")
    return Grammar(nodes.Special(encode(token)))


def select(
    options: Iterable[Value | Enum],
    name: str | None = None,
    list_append: bool = False,
    recurse: bool = False,
    skip_checks: bool = False,
    *,
    method: Literal["greedy", "likelihood"] = "greedy",
) -> Grammar:
    """One of several strings, numbers, grammars or members of an `Enum`, which are written as their values.

    Args:
        name: The capture. `lm.value(name)` is the option itself.
        list_append: Add to a list under `name`.
        recurse: One or more of the options (guidance 0.1).
        skip_checks: Has no effect (guidance 0.1).
        method: `greedy` picks token by token. `likelihood` picks the option that is likeliest as a whole.
    """
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise UsageError(f"select takes a list of options, not {shown(options)}")
    alternatives: dict[bytes | Node, object] = {}
    for index, option in enumerate(options):
        alternatives.setdefault(_alternative(option, index), option)
    choice = select_node(list(alternatives), method=method)
    if recurse:
        return named(nodes.Repeat(choice, 1), name, list_append)
    values = {
        key.decode(): option
        for key, option in alternatives.items()
        if type(option) is not str and isinstance(key, bytes) and isinstance(option, str | Number | Enum)
    }
    return named(choice, name, list_append, partial(_option, values) if values else None)


def _option(values: Mapping[str, object], chosen: str) -> object:
    return values.get(chosen, chosen)


def _alternative(option: object, index: int) -> bytes | Node:
    if isinstance(option, Enum):
        option = option.value
    if isinstance(option, str) and not has_markers(option):
        return encode(option)
    grammar = as_grammar(option, f"option {index} of select")
    texts, rest = grammar.split()
    is_plain = rest is None and all(each.kind != "markup" for each in texts)
    return encode("".join(each.text for each in texts)) if is_plain else grammar.node


def substring(
    target_string: str,
    *,
    chunk: Literal["word", "character"] | Callable[[str], Iterable[str]] = "word",
    name: str | None = None,
) -> Grammar:
    """A run of consecutive chunks of `target_string`, maybe empty: a quotation that cannot be made up."""
    if not isinstance(target_string, str):
        raise UsageError(f"substring takes a string, not {type(target_string).__name__}")
    if callable(chunk):
        chunks = check_list("what chunk returns", chunk(target_string))
        if not all(isinstance(each, str) for each in chunks) or "".join(chunks) != target_string:
            raise UsageError("the chunks of substring must be strings that join to the whole text")
    elif isinstance(chunk, str) and chunk in ("word", "character"):
        chunks = re.findall(r"\w+|\s+|[^\w\s]+", target_string) if chunk == "word" else list(target_string)
    else:
        raise UsageError(f"chunk must be 'word', 'character' or a function, not {shown(chunk)}")
    return named(gen_node(nodes.Substring(tuple(encode(each) for each in chunks if each))), name)


@overload
def capture(value: Value, name: str, list_append: bool = False) -> Grammar: ...
@overload
def capture(value: Program, name: str, list_append: bool = False) -> Program: ...
def capture(value: Value | Program, name: str, list_append: bool = False) -> Grammar | Program:
    """Keep the text of `value`, which may be stateful, under `name`."""
    check_name(name)
    inner = read_string(value) if isinstance(value, str) else value
    if not isinstance(inner, Program):
        grammar = as_grammar(inner, "the value of capture")
        return named(grammar.node, name, list_append, grammar.convert)

    def run(lm: Any) -> Any:
        start = lm._state.context
        lm += inner
        text_range = TextRange(start, lm._state.context, lm._state.history)
        return lm._with(lm._state.with_captures([(name, text_range, list_append)]))

    return Program(Call("capture", run))


def with_temperature(value: Value, temperature: float) -> Grammar:
    """Sample `value` at this temperature, but for the parts that have their own."""
    grammar = as_grammar(value, "the value of with_temperature")
    return Grammar(tempered(grammar.node, temperature), convert=grammar.convert)


def token_limit(value: Value, max_tokens: int) -> Grammar:
    """Bring `value` to a valid end within `max_tokens` tokens."""
    grammar = as_grammar(value, "the value of token_limit")
    return Grammar(limited(grammar.node, max_tokens), convert=grammar.convert)


def sequence(value: Value, min_length: int = 0, max_length: int | None = None) -> Grammar:
    """`value`, repeated from `min_length` to `max_length` times."""
    low = check_count("the least number of repeats", min_length)
    high = None if max_length is None else check_count("the greatest number of repeats", max_length, low)
    if max(low, high or 0) > LARGEST_COUNT:
        raise GrammarError(f"a grammar can be repeated at most {LARGEST_COUNT:,} times")
    body = as_grammar(value, "the value to repeat").node
    repeat = nodes.Repeat(body, low, high)
    return Grammar(nodes.Terminal(repeat) if isinstance(body, _PLAIN) else repeat)


def optional(value: Value) -> Grammar:
    """`value`, or nothing."""
    return sequence(value, 0, 1)


def zero_or_more(value: Value) -> Grammar:
    """`value`, any number of times."""
    return sequence(value)


def one_or_more(value: Value) -> Grammar:
    """`value`, at least once."""
    return sequence(value, 1)


def exactly_n_repeats(value: Value, n_repeats: int) -> Grammar:
    """`value`, `n_repeats` times."""
    return sequence(value, n_repeats, n_repeats)


def at_most_n_repeats(value: Value, n_repeats: int) -> Grammar:
    """`value`, up to `n_repeats` times."""
    return sequence(value, 0, check_count("n_repeats", n_repeats))


def named(node: Node, name: str | None, list_append: bool = False, convert: Convert | None = None) -> Grammar:
    """The grammar of `node`, captured if it has a name."""
    label = capture_label(name, list_append, convert)
    return Grammar(node if label is None else nodes.Marked(node, label), convert=convert)


def capture_label(name: str | None, list_append: bool, convert: Convert | None = None) -> Capture | None:
    if name is None:
        if list_append:
            raise UsageError("list_append needs a name to append to")
        return None
    return Capture(check_name(name), bool(list_append), convert)
