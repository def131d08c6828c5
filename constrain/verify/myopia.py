"""Looks for a valid text that is likelier as a whole than the one that a run made token by token."""

import math
from collections.abc import Sequence
from contextlib import suppress

from constrain.decoding import Gen, Limit, SamplingOverride, Select, Settings, SpanResult
from constrain.decoding.loop.scoring import OptionTree
from constrain.decoding.scheduler import Job
from constrain.decoding.search.best_first import BestFirst
from constrain.decoding.search.grammar_tree import GrammarTree
from constrain.decoding.spans.labels import is_free_text, search_obstacle
from constrain.errors import ContextOverflowError
from constrain.grammar.nodes import Capture, Marked, Node
from constrain.verify.wording import percent, quoted

_OPTIONS = 8
"""How many other options of a select are scored."""

_NODES = 24
"""The budget of the search under any other grammar."""


def find_likelier(
    span: SpanResult, starts: Sequence[bytes], settings: Settings, *, is_greedy: bool
) -> Job[str | None]:
    """A sentence that names such a text. `starts` are the beginnings that beat the whole span."""
    node: Node = span.node
    room = math.inf
    while isinstance(node, Marked) and isinstance(node.label, Capture | Limit | SamplingOverride):
        room = min(room, node.label.max_tokens) if isinstance(node.label, Limit) else room
        node = node.body
    label = node.label if isinstance(node, Marked) else None
    if isinstance(label, Select) and label.options is not None:
        return (yield from _among_options(span, label.options, starts, settings))
    is_free = isinstance(node, Marked) and isinstance(label, Gen) and is_free_text(node.body)
    if not starts or not is_greedy or is_free or span.cut_short or search_obstacle(node):
        return None
    before, answer = span.before(), span.text.encode()
    tree = GrammarTree(before, before.state, node, settings, room, expected=answer)
    search = BestFirst(tree)
    # A rival may run on to the end of the model's context.
    with suppress(ContextOverflowError):
        yield from search.run(_NODES)
    best = max(search.found, key=search.found.__getitem__, default=answer)
    # Both figures are bounds, so the rival must beat the most that the answer could have.
    if answer not in search.found or search.found[best] <= search.upper_bound(answer):
        return None
    return _sentence(*((text, search.found[text] - tree.tail_log_prob) for text in (best, answer)))


def _among_options(
    span: SpanResult, every: Sequence[bytes], starts: Sequence[bytes], settings: Settings
) -> Job[str | None]:
    answer = span.text.encode()
    rivals = [option for option in every if answer.startswith(option)]
    rivals += [option for start in starts for option in every if option.startswith(start)]
    tried = tuple(dict.fromkeys([answer, *rivals]))[: 1 + _OPTIONS]
    if len(tried) == 1:
        return None
    # An option must not be credited with a longer one's probability.
    options = list(dict.fromkeys([*tried, *(option for option in every if option.startswith(tried))]))
    before = span.before()
    tree = OptionTree(before, before.state, options, settings)
    scores = tree.scores((yield from tree.ask()))
    if not scores.best:
        return None
    return _sentence(*((options[index], scores.log_probs[index]) for index in (scores.best, 0)))


def _sentence(*texts: tuple[bytes, float]) -> str:
    likeliest, chosen = (
        f"{quoted(text.decode(errors='replace'))} ({percent(math.exp(log_prob))})" for text, log_prob in texts
    )
    return f"As a whole, {likeliest} is likelier than {chosen}."
