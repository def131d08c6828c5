"""The text verbs of `guidance.library`, for programs that import them from there."""

from constrain.dsl.lm.blocks import assistant, block, role, system, user
from constrain.dsl.verbs.combinators import (
    at_most_n_repeats,
    capture,
    exactly_n_repeats,
    one_or_more,
    optional,
    select,
    sequence,
    special_token,
    string,
    substring,
    token_limit,
    with_temperature,
    zero_or_more,
)
from constrain.dsl.verbs.formats import gbnf_to_lark, json, lark
from constrain.dsl.verbs.generation import gen, regex

__all__ = [
    "assistant",
    "at_most_n_repeats",
    "block",
    "capture",
    "exactly_n_repeats",
    "gbnf_to_lark",
    "gen",
    "json",
    "lark",
    "one_or_more",
    "optional",
    "regex",
    "role",
    "select",
    "sequence",
    "special_token",
    "string",
    "substring",
    "system",
    "token_limit",
    "user",
    "with_temperature",
    "zero_or_more",
]
