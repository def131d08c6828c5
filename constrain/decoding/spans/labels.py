"""The labels of `Marked` nodes that steer the decode loop, and the functions that build such nodes."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from constrain._arguments import check_choice, check_count, check_number
from constrain.errors import BudgetError, GrammarError, UsageError
from constrain.grammar import automata, nodes
from constrain.grammar.nodes import Capture, Marked, Node
from constrain.matching import text_matcher

_ANY_BYTES = nodes.Repeat(nodes.ByteRange(0, 255))
_NO_WORD = nodes.Chars(((0x00, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0x7F)))
"""ASCII, but for letters and digits."""

_FREE_TEXT = nodes.Terminal(nodes.ANY_TEXT)

_DEFAULT_NODES = 128
_MOST_PARTICLES = 100_000


@dataclass(frozen=True, eq=False, slots=True)
class Stop:
    """What ends a `gen` and is then left out."""

    pattern: Node
    overrun_grammar: Node
    """The gen's text, the stop and then anything: what the model may write, though only the first stays."""


@dataclass(frozen=True, eq=False, slots=True)
class Gen:
    """A span that the model may end wherever it is complete."""

    stop: Stop | None = None
    stop_name: str | None = None
    """The capture that the text of the stop belongs in."""

    allowed_text: Node | None = None
    """If some text is banned, what the model may write where the span could end: all else, or a stop."""

    @property
    def masks_at_end(self) -> bool:
        """Whether some tokens are masked even where the span could end."""
        return self.allowed_text is not None


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Select:
    """A choice. It ends as a `Gen` does, and is fed a token to a pass, as free generation is."""

    options: tuple[bytes, ...] | None
    """None if an option is a grammar."""

    method: str = "greedy"
    overrun_grammar: Node | None = None
    """`past_options` of the options."""


@dataclass(frozen=True, eq=False, slots=True)
class Search:
    """A span whose text is chosen as a whole: drawn from `particles`, or else the likeliest that is found."""

    particles: int | None
    max_nodes: int


@dataclass(frozen=True, eq=False, slots=True)
class Limit:
    """A span that at most `max_tokens` tokens may overlap."""

    max_tokens: int


@dataclass(frozen=True, eq=False, slots=True)
class SamplingOverride:
    """A span with sampling settings of its own. None keeps those of the span around it."""

    temperature: float | None
    top_p: float | None = None


def past_options(options: tuple[bytes, ...]) -> Node:
    """An option and what a token may hold after it. The model that writes `cat,` has chosen `cat`."""
    return nodes.Sequence((nodes.Options(options), nodes.Terminal(nodes.Sequence((_NO_WORD, _ANY_BYTES)))))


def limited(body: Node, max_tokens: int | None) -> Node:
    """`body` within a budget of tokens."""
    if max_tokens is None:
        return body
    limit = Limit(check_count("max_tokens", max_tokens))
    if limit.max_tokens:
        return Marked(body, limit)
    # The grammar itself must keep out a token that begins before the span.
    if not text_matcher(body).can_end:
        raise BudgetError("max_tokens is 0, but the constraint does not match the empty text")
    return Marked(_emptied(body), limit)


def _emptied(node: Node) -> Node:
    """The empty text, with the captures that `node` is sure to make."""
    if isinstance(node, nodes.Sequence):
        return nodes.Sequence(tuple(map(_emptied, node.parts)))
    if isinstance(node, Marked):
        body, label = _emptied(node.body), node.label
        if isinstance(label, Gen) and label.stop_name:
            return Marked(body, Gen(stop_name=label.stop_name))
        return Marked(body, label) if isinstance(label, Capture) else body
    return nodes.EMPTY


def tempered(body: Node, temperature: float | None, top_p: float | None = None) -> Node:
    """`body`, sampled with these settings."""
    if temperature is None and top_p is None:
        return body
    override = SamplingOverride(
        None if temperature is None else check_number("temperature", temperature, 0),
        None if top_p is None else check_number("top_p", top_p, 0, 1),
    )
    return Marked(body, override)


def gen_node(
    body: Node | None = None,
    *,
    stop: Node | None = None,
    suffix: str = "",
    capture: Capture | None = None,
    stop_name: str | None = None,
    allowed_text: Node | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
) -> Node:
    """The node of a `gen`. `body`, which is any text by default, and `stop` must be regular.

    The text ends at the first point where it is a match of `body` followed by `stop` or `suffix`. The stop is
    left out. The suffix always follows, outside the capture and the budget. A token that leaves
    `allowed_text`, which must hold all of `body`, is masked instead of ending the text.
    """
    after = nodes.Literal(suffix.encode())
    if suffix:
        stop = after if stop is None else nodes.Choice((stop, after))
    if stop is None:
        node: Node = Marked(_FREE_TEXT if body is None else body, Gen(None, stop_name, allowed_text))
    else:
        if automata.matches(stop, b""):
            raise GrammarError("a stop must not match the empty text")
        text = nodes.ANY_TEXT if body is None else body
        overrun_grammar = nodes.Sequence((text, stop, _ANY_BYTES))
        ending = Stop(nodes.Terminal(stop), nodes.Terminal(overrun_grammar))
        label = Gen(
            ending,
            stop_name,
            None if allowed_text is None else nodes.Choice((allowed_text, ending.overrun_grammar)),
        )
        node = Marked(nodes.Terminal(nodes.Difference(text, overrun_grammar)), label)
    node = tempered(limited(node, max_tokens), temperature, top_p)
    if capture is not None:
        node = Marked(node, capture)
    return nodes.Sequence((node, after)) if suffix else node


def masked_text(body: Node) -> Node:
    """A regular `body` that only a special token ends. Any other token that the grammar rejects is masked."""
    return gen_node(body, allowed_text=body)


def through_specials(node: Node, spellings: Sequence[bytes], *, only_if_first: bool = False) -> Node:
    """`node`, where the free `gen` that it begins with goes on through these special tokens.

    With `only_if_first` it does so only if it opens with one, where it would otherwise be empty.
    """
    if isinstance(node, nodes.Sequence) and node.parts:
        first = through_specials(node.parts[0], spellings, only_if_first=only_if_first)
        return node if first is node.parts[0] else nodes.Sequence((first, *node.parts[1:]))
    if not isinstance(node, Marked):
        return node
    if not isinstance(node.label, Gen):
        body = through_specials(node.body, spellings, only_if_first=only_if_first)
        return node if body is node.body else Marked(body, node.label)
    text, stop = node.body, node.label.stop
    passed = [each for each in spellings if each and not (stop and automata.matches(stop.pattern, each))]
    if not passed or not is_free_text(text):
        return node
    more = nodes.Sequence((nodes.Choice(tuple(map(nodes.Special, passed))), text))
    if only_if_first:
        return Marked(nodes.Choice((text, nodes.Repeat(more, 1))), node.label)
    return Marked(nodes.Sequence((text, nodes.Repeat(more))), node.label)


def is_free_text(text: Node) -> bool:
    """Whether it is any text, but for stops and what is banned."""
    while isinstance(text, nodes.Terminal | nodes.Difference):
        text = text.body if isinstance(text, nodes.Terminal) else text.base
    return text is nodes.ANY_TEXT


def select_node(alternatives: Sequence[bytes | Node], *, method: str = "greedy") -> Marked:
    """The node of a `select` over texts and grammars."""
    check_choice("method", method, ("greedy", "likelihood"))
    if not alternatives:
        raise GrammarError("select needs at least one option")
    texts = tuple(each for each in alternatives if isinstance(each, bytes))
    if len(texts) == len(alternatives):
        return Marked(nodes.Options(texts), Select(texts, method, past_options(texts)))
    if method == "likelihood":
        raise UsageError('select(method="likelihood") needs options that are plain texts, not grammars')
    parts = tuple(nodes.Literal(each) if isinstance(each, bytes) else each for each in alternatives)
    return Marked(nodes.Choice(parts), Select(None))


def searched(
    body: Node, method: str, particles: int | None, max_nodes: int | None, temperature: float | None = None
) -> Node:
    """`body`, decoded by this method or with this many particles."""
    check_choice("method", method, ("greedy", "likelihood"))
    if method == "likelihood" and particles is not None:
        raise UsageError(
            'give method="likelihood" for the likeliest text or particles for a sample, not both'
        )
    if method != "likelihood" and max_nodes is not None:
        raise UsageError('max_nodes needs method="likelihood"')
    if method != "likelihood" and particles is None:
        return body
    asked = 'method="likelihood"' if particles is None else "particles"
    if temperature is not None:
        raise UsageError(f"{asked} goes by the model's own probabilities, and takes no temperature")
    if obstacle := search_obstacle(body):
        raise GrammarError(f"{asked} cannot be used on a grammar that holds {obstacle}")
    if particles is not None and (particles := check_count("particles", particles, 1)) > _MOST_PARTICLES:
        raise UsageError(f"particles must be at most {_MOST_PARTICLES:,}")
    budget = _DEFAULT_NODES if max_nodes is None else min(check_count("max_nodes", max_nodes), sys.maxsize)
    return Marked(body, Search(particles, budget))


def search_obstacle(grammar: Node) -> str | None:
    """The first thing in a grammar that only the token-by-token loop can honour."""
    for node in _walk(grammar):
        match node:
            case nodes.Special() | nodes.Tokens():
                return "a special token or a token id"
            case Marked(label=Limit()):
                return "a rule with max_tokens"
            case Marked(label=SamplingOverride()):
                return "a rule with a temperature"
            case Marked(label=Gen(stop=Stop())):
                return "a rule with a stop"
    return None


def is_chosen_whole(label: object) -> bool:
    return isinstance(label, Search) or (isinstance(label, Select) and label.method == "likelihood")


def steering_nodes(grammar: Node) -> list[Marked]:
    """The nodes of a grammar that carry one of these labels, in the order in which they are written."""
    steering = Gen | Select | Search | Limit | SamplingOverride
    return [node for node in _walk(grammar) if isinstance(node, Marked) and isinstance(node.label, steering)]


def _walk(grammar: Node) -> Iterator[Node]:
    seen, stack = set(), [grammar]
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack += reversed(children(node))


def children(node: Node) -> Sequence[Node]:
    """The parts of a node that may hold a `Marked`."""
    match node:
        case nodes.Sequence():
            return node.parts
        case nodes.Choice():
            return node.alternatives
        case Marked() | nodes.Repeat() | nodes.Rule() if node.body is not None:
            return (node.body,)
        case nodes.Members():
            return [member.value for member in node.named] + [member.value for member in node.others]
    return ()
