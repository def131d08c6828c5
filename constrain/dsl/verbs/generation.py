"""The verbs that let the model write: `gen`, `regex` and `reasoning`."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from constrain._arguments import check_count, encode, shown
from constrain.chat.tools import ToolChoice, read_tool_choice
from constrain.decoding import gen_node, searched
from constrain.dsl.lm.captures import check_name
from constrain.dsl.lm.model import Model
from constrain.dsl.lm.running import add_grammar
from constrain.dsl.tools.calls import ToolOptions, run_tools
from constrain.dsl.tools.definitions import Tools, read_tools
from constrain.dsl.values.grammars import Call, Grammar, Program, Text
from constrain.dsl.values.markers import has_markers
from constrain.dsl.verbs.combinators import capture_label, named
from constrain.errors import GrammarError, UnsatisfiableError, UsageError
from constrain.grammar import automata, nodes
from constrain.grammar.nodes import Node
from constrain.grammar.regex import read_regex

Pattern = str | re.Pattern[str]


def gen(
    name: str | None = None,
    *,
    max_tokens: int | None = None,
    list_append: bool = False,
    regex: Pattern | None = None,
    stop: str | Iterable[str] | None = None,
    stop_regex: Pattern | Iterable[Pattern] | None = None,
    suffix: str | None = None,
    save_stop_text: bool | str = False,
    banned: str | Iterable[str] | None = None,
    banned_regex: Pattern | Iterable[Pattern] | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    n: int = 1,
    tools: Tools | None = None,
    tool_choice: ToolChoice = "auto",
    max_tool_calls: int | None = None,
    hide_tool_call: bool = False,
    parallel_tool_calls: bool = True,
) -> Any:
    """Text that the model writes. It is a grammar, unless `n` or `tools` make it stateful.

    Args:
        name: The capture.
        max_tokens: The text comes to a valid end within this many tokens.
        list_append: Add to a list under `name`.
        regex: What the whole text must match.
        stop, stop_regex: What ends the text and is left out. Either may be a list.
        suffix: What ends the text and stays, outside the capture.
        save_stop_text: Capture the stop as `<name>_stop_text`, or under this name.
        banned, banned_regex: What must not occur anywhere in the text. The model takes its next choice.
        temperature, top_p: In place of the `lm`'s own.
        n: Capture a list of this many samples. The `lm` goes on from the first.
        tools: What the model may call, up to `max_tool_calls` times (8). A call to a definition that has no
            function ends the text. With `hide_tool_call`, only the results stay in the text.
        tool_choice: `auto`, `none`, `required`, or the name of the tool that must be called.
        parallel_tool_calls: Whether one turn may hold several calls.
    """
    listed = read_tools(tools)
    names, required = read_tool_choice(tool_choice, [tool.name for tool in listed])
    if suffix is not None and not isinstance(suffix, str):
        raise UsageError(f"suffix must be a string, not {type(suffix).__name__}")
    if stop is not None and stop_regex is not None:
        raise UsageError("gen takes stop or stop_regex, not both")
    ending = _any_of(stop, stop_regex, "stop")
    forbidden = _any_of(banned, banned_regex, "banned")
    several = check_count("n", n, 1) > 1
    if several and name is None:
        raise UsageError("gen(n=...) needs a name to keep the samples under")
    label = capture_label(name, list_append or several)
    stop_name = _stop_name(name, save_stop_text, ending is not None)

    def node(
        capture: nodes.Capture | None = label, stop: Node | None = ending, ban: Node | None = None
    ) -> Node:
        ban = nodes.Choice((ban, forbidden)) if ban and forbidden else ban or forbidden
        allowed_text = _body(None, ban)
        return gen_node(
            allowed_text if regex is None else _body(regex, ban),
            stop=stop,
            suffix=_plain(suffix or "", "suffix").decode(),
            capture=capture,
            stop_name=stop_name,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            allowed_text=allowed_text,
        )

    grammar = Grammar(node())
    if listed:
        if ending is not None or suffix or several:
            raise UsageError("gen(tools=...) takes no stop, stop_regex, suffix or n")
        options = ToolOptions(
            tools=[tool for tool in listed if tool.name in names],
            text_node=node,
            label=label,
            constrained=regex is not None,
            required=required,
            parallel=bool(parallel_tool_calls),
            max_calls=check_count("max_tool_calls", 8 if max_tool_calls is None else max_tool_calls, 1),
            hide_calls=hide_tool_call,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
        )
        return Program(Call("gen", partial(run_tools, options)))
    if hide_tool_call or max_tool_calls is not None or not parallel_tool_calls:
        raise UsageError("max_tool_calls, parallel_tool_calls and hide_tool_call need tools")
    if label is not None and several:
        return Program(Call("gen", lambda lm: _samples(lm, grammar, label.name, n, list_append)))
    return grammar


def regex(
    pattern: Pattern,
    *,
    name: str | None = None,
    method: Literal["greedy", "likelihood"] = "greedy",
    particles: int | None = None,
    max_nodes: int | None = None,
) -> Grammar:
    """A text that `re.fullmatch(pattern, text)` accepts.

    Args:
        method: `greedy` picks token by token. `likelihood` searches for the text that is likeliest as a
            whole, which takes more forward passes. `lm.answers(name)` has what it found.
        particles: Sample from the model's distribution over valid texts, with this many rows at a time.
        max_nodes: How many alternatives `likelihood` may follow for a token; by default 128.
    """
    if pattern is None:
        raise UsageError("regex takes a pattern, not None")
    return named(searched(gen_node(_body(pattern, None)), method, particles, max_nodes), name)


def reasoning(
    name: str | None = None,
    *,
    opener: str = "<think>",
    closer: str = "</think>",
    max_tokens: int | None = None,
    temperature: float | None = None,
) -> Grammar:
    """Free text between two markers, to put before a constrained answer. They may be special tokens."""
    if not isinstance(opener, str) or not isinstance(closer, str) or not closer:
        raise UsageError(
            "the opener and closer of reasoning must be strings, and the closer must not be empty"
        )
    thought = gen(name, stop=closer, max_tokens=max_tokens, temperature=temperature)
    return Grammar(Text(opener, "markup"), thought.node, Text(closer, "markup"))


def _read(pattern: Pattern) -> Node:
    if isinstance(pattern, re.Pattern):
        return read_regex(pattern.pattern, flags=pattern.flags)
    if isinstance(pattern, str):
        _plain(pattern, "a regex")
    return read_regex(pattern)


def _plain(text: str, where: str) -> bytes:
    if has_markers(text):
        raise UsageError(f"{where} is plain text, but an f-string has put a grammar in it")
    return encode(text)


def _body(pattern: Pattern | None, forbidden: Node | None) -> Node | None:
    if pattern is None and forbidden is None:
        return None
    body = nodes.ANY_TEXT if pattern is None else _read(pattern)
    if forbidden is not None:
        body = nodes.Difference(body, nodes.Sequence((nodes.ANY_TEXT, forbidden, nodes.ANY_TEXT)))
    if automata.is_empty(body):
        unless = "" if forbidden is None else " without something banned"
        raise UnsatisfiableError(f"no text matches the regex {shown(pattern, 60)}{unless}")
    return nodes.Terminal(body)


def _any_of(texts: object, patterns: object, argument: str) -> Node | None:
    """The regular tree of these texts and patterns, each given alone or in a list."""
    literals = _listed(texts, argument)
    if not all(isinstance(text, str) for text in literals):
        raise UsageError(f"{argument} must be a string or a list of strings")
    choices = [_read(pattern) for pattern in _listed(patterns, f"{argument}_regex")]
    if literals:
        choices.append(nodes.Options(tuple(_plain(text, argument) for text in literals)))
    if not choices:
        return None
    tree = nodes.Choice(tuple(choices)) if len(choices) > 1 else choices[0]
    if automata.matches(tree, b""):
        raise GrammarError(
            f"{argument if '' in literals else argument + '_regex'} must not match the empty text"
        )
    return tree


def _listed(value: object, argument: str) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | re.Pattern):
        return [value]
    if isinstance(value, Iterable):
        return list(value)
    raise UsageError(f"{argument} must be a string or a list of strings, not {type(value).__name__}")


def _stop_name(name: str | None, save_stop_text: bool | str, has_stop: bool) -> str | None:
    if save_stop_text is False:
        return None
    if not has_stop:
        raise UsageError("save_stop_text needs a stop or a stop_regex")
    if save_stop_text is not True:
        return check_name(save_stop_text)
    if name is None:
        raise UsageError("save_stop_text=True needs a name; or give it the name to save under")
    return f"{name}_stop_text"


def _samples(lm: Model, grammar: Grammar, name: str, count: int, list_append: bool) -> Model:
    """The first sample is the one that `n=1` gives."""
    if not list_append and name in lm:
        lm = lm.remove(name)
    first = lm + grammar
    state = lm._state._replace(captures={})
    others = []
    for index in range(1, count):
        settings = replace(state.settings, sampling=state.settings.sampling.for_sample(index))
        sampled = add_grammar(state._replace(settings=settings), grammar, None).captures[name]
        others.append((name, sampled[0] if isinstance(sampled, tuple) else sampled, True))
    return first._with(first._state.with_captures(others))
