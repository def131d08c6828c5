"""Token healing: the places where a token could start inside the prompt and run past its end.

They depend on the prompt and the vocabulary alone, so a free run and a constrained one make the same passes.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from constrain.backends.base import Backend
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.encoding import spell
from constrain.decoding.prompt.token_buffer import TokenState
from constrain.matching import Vocabulary

_running_past: WeakKeyDictionary[Vocabulary, dict[bytes, list[int]]] = WeakKeyDictionary()


class HealingPoint(NamedTuple):
    """A place in the prompt where its own token may be swapped for one that runs past the end."""

    position: int
    own: tuple[int, ...]
    """The prompt's ids from here to its end."""

    prefix: bytes
    """What they spell."""


def find_healing_points(vocabulary: Vocabulary, state: TokenState) -> list[HealingPoint]:
    """Every healing point, earliest first. None lies before a special token or a sealed one."""
    healing_points: list[HealingPoint] = []
    longest = vocabulary.longest
    position, own, prefix = len(state.buffer), tuple[int, ...](), b""
    for token in reversed(state.buffer):
        position, own, prefix = position - 1, (token, *own), vocabulary.tokens[token] + prefix
        if position < state.sealed or token in vocabulary.special_ids or len(prefix) >= longest:
            break
        if running_past(vocabulary, prefix):
            healing_points.append(HealingPoint(position, own, prefix))
    return healing_points[::-1]


def heals_in_one_pass(context: Context, healing_points: list[HealingPoint]) -> bool:
    """Whether the logits at the healing points are read from one pass over the whole prompt.

    That is right only where later tokens cannot change earlier logits. On a stock model a swap then repeats
    the last pass, so that pass must be a short block, and the prompt must not end in a space, which is
    nearly always swapped.
    """
    backend = context.backend
    cheap = context.passes == "blocks" and backend.identity.precision == "fp32"
    return bool(healing_points) and (
        (cheap and not healing_points[-1].prefix.endswith(b" ")) or backend.exact
    )


def running_past(vocabulary: Vocabulary, prefix: bytes) -> list[int]:
    """The ordinary tokens that begin with `prefix` and are longer."""
    # After a space these are half of the vocabulary, and prompts end in few ways.
    known = _running_past.setdefault(vocabulary, {})
    if (found := known.get(prefix)) is None:
        tokens = vocabulary.tokens
        found = [token for token in vocabulary.starting_with(prefix) if len(tokens[token]) > len(prefix)]
        if found and len(prefix) <= 2:
            known[prefix] = found
    return found


def healed_spelling(backend: Backend, healing_point: HealingPoint, data: bytes) -> list[int] | None:
    """The tokenizer's split of the point's text and `data`, if its first token runs past the prompt."""
    ids = spell(backend, healing_point.prefix + data)
    return ids if len(backend.vocabulary.tokens[ids[0]]) > len(healing_point.prefix) else None
