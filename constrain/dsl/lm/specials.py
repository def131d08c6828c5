"""Gives a grammar the special tokens of the model that is about to run it."""

import re
from dataclasses import replace
from typing import TypeGuard
from weakref import WeakKeyDictionary

from constrain.chat.escaping import special_spellings
from constrain.chat.markup import markup
from constrain.decoding import Context
from constrain.decoding.spans.labels import children, through_specials
from constrain.dsl.values.grammars import Grammar, Markup, Text, sequence_of
from constrain.grammar import nodes
from constrain.grammar.nodes import Node

# The same node must come back each time, since the engine keeps what it has compiled by node.
# None stands for the node itself, which a weak dictionary must not hold.
_resolved: WeakKeyDictionary[Node, dict[tuple[re.Pattern[str], bool], Node | None]] = WeakKeyDictionary()


def resolve(grammar: Grammar, context: Context) -> Node:
    """The node that runs `grammar` after `context`."""
    vocabulary = context.backend.vocabulary
    spellings, node = special_spellings(vocabulary), grammar.node
    if context.role is None and any(spellings.search(part.text) for part in grammar.parts if _is_bare(part)):
        node = sequence_of(
            [Markup(part.text) if _is_bare(part) else Grammar(part).node for part in grammar.parts]
        )
    known, key = _resolved.setdefault(node, {}), (spellings, context.at_turn_start)
    if key not in known:
        new = _with_specials(node, spellings)
        if new is node and context.at_turn_start:
            tokens = sorted(vocabulary.special_ids.difference(vocabulary.eos_ids))
            specials = [vocabulary.tokens[token] for token in tokens if token < len(vocabulary.tokens)]
            new = through_specials(node, specials, only_if_first=True)
        known[key] = None if new is node else new
    return known[key] or node


def _is_bare(part: object) -> TypeGuard[Text]:
    return isinstance(part, Text) and part.kind == "bare"


def _with_specials(root: Node, spellings: re.Pattern[str]) -> Node:
    """`root`, with special tokens in the markup that it holds at any depth."""
    parents: dict[Node, list[Node]] = {root: []}
    waiting = [root]
    changed: list[Node] = []
    while waiting:
        node = waiting.pop()
        if isinstance(node, Markup) and spellings.search(node.text):
            changed.append(node)
        # The members of a JSON object hold no markup.
        for child in () if isinstance(node, nodes.Members) else children(node):
            waiting += [] if child in parents else [child]
            parents.setdefault(child, []).append(node)
    # Each node on the way to such markup gets a rule for its copy, so that cycles need no special care.
    rules: dict[Node, nodes.Rule] = {}
    while changed:
        if (node := changed.pop()) not in rules:
            rules[node] = nodes.Rule("with special tokens")
            changed += parents[node]
    for node, rule in rules.items():
        parts = tuple(rules.get(child, child) for child in children(node))
        match node:
            case Markup():
                rule.body = markup(node.text, spellings)
            case nodes.Sequence() | nodes.Choice():
                rule.body = type(node)(parts)
            case nodes.Repeat() | nodes.Marked():
                rule.body = replace(node, body=parts[0])
            case nodes.Rule():
                rule.body = parts[0]
    return rules.get(root, root)
