"""Constrained generation that you can audit. Importing this package loads no model library."""

import sys
from types import ModuleType
from typing import Any

from constrain import library, models
from constrain._limits import limits
from constrain.backends.exact import exact
from constrain.chat import ReplyFormat
from constrain.dsl.lm.blocks import assistant, block, role, silent, system, user
from constrain.dsl.tools.definitions import Tool, tool_prompt
from constrain.dsl.values.functions import guidance
from constrain.dsl.values.grammars import Grammar, Program
from constrain.dsl.values.matches import Match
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
    text,
    token_limit,
    with_temperature,
    zero_or_more,
)
from constrain.dsl.verbs.formats import gbnf, gbnf_to_lark, json, lark
from constrain.dsl.verbs.generation import gen, reasoning, regex
from constrain.dsl.verbs.legacy import (
    any_char,
    any_char_but,
    byte_range,
    char_range,
    char_set,
    commit_point,
    prefix_tree,
)
from constrain.errors import (
    BudgetError,
    CaptureError,
    CaseError,
    ChatTemplateError,
    ConstrainError,
    ConstrainWarning,
    ContextOverflowError,
    ExactnessError,
    GrammarError,
    LimitError,
    MatchError,
    MissingDependencyError,
    ModelError,
    NumericsError,
    ReportError,
    SchemaError,
    StateError,
    ToolError,
    UnsatisfiableError,
    UsageError,
    VocabularyError,
)
from constrain.matching import Matcher, Vocabulary

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "CaptureError",
    "CaseError",
    "ChatTemplateError",
    "ConstrainError",
    "ConstrainWarning",
    "ContextOverflowError",
    "ExactnessError",
    "Grammar",
    "GrammarError",
    "LimitError",
    "Match",
    "MatchError",
    "Matcher",
    "MissingDependencyError",
    "ModelError",
    "NumericsError",
    "Program",
    "ReplyFormat",
    "ReportError",
    "SchemaError",
    "StateError",
    "Tool",
    "ToolError",
    "UnsatisfiableError",
    "UsageError",
    "Vocabulary",
    "VocabularyError",
    "any_char",
    "any_char_but",
    "assistant",
    "at_most_n_repeats",
    "block",
    "byte_range",
    "capture",
    "char_range",
    "char_set",
    "commit_point",
    "exact",
    "exactly_n_repeats",
    "gbnf",
    "gbnf_to_lark",
    "gen",
    "guidance",
    "json",
    "lark",
    "library",
    "limits",
    "models",
    "one_or_more",
    "optional",
    "prefix_tree",
    "reasoning",
    "regex",
    "role",
    "select",
    "sequence",
    "silent",
    "special_token",
    "string",
    "substring",
    "system",
    "text",
    "token_limit",
    "tool_prompt",
    "user",
    "with_temperature",
    "zero_or_more",
]


class _CallableModule(ModuleType):
    """After `import constrain as guidance`, `@guidance` is the decorator, as it is in guidance."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return guidance(*args, **kwargs)


sys.modules[__name__].__class__ = _CallableModule
