"""Token healing: the places where a token could start inside the prompt and run past its end.

They depend on the prompt and the vocabulary alone, so a free run and a constrained one make the same passes.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from constrain.backends.base import Backend
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.encoding import spell
from constrain.decoding.prompt.token_buffer import State
from constrain.matching import Vocabulary

_running_past: WeakKeyDictionary[Vocabulary, dict[bytes, list[int]]] = WeakKeyDictionary()


class Opening(NamedTuple):
    """A place in the prompt where its own token may be swapped for one that runs past the end."""

    position: int
    own: tuple[int, ...]
    """The prompt's ids from here to its end."""

    prefix: bytes
    """What they spell."""


def find_openings(vocabulary: Vocabulary, state: State) -> list[Opening]:
    """Every opening, earliest first. None lies before a special token or a sealed one."""
    openings: list[Opening] = []
    longest = vocabulary.longest
    position, own, prefix = len(state.tape), tuple[int, ...](), b""
    for token in reversed(state.tape):
        position, own, prefix = position - 1, (token, *own), vocabulary.tokens[token] + prefix
        if position < state.sealed or token in vocabulary.special_ids or len(prefix) >= longest:
            break
        if running_past(vocabulary, prefix):
            openings.append(Opening(position, own, prefix))
    return openings[::-1]


def heals_in_one_pass(context: Context, openings: list[Opening]) -> bool:
    """Whether the prompt goes in with its own tail, and the logits at the openings are read from that pass.

    That needs later tokens not to disturb earlier ones, and a swap to cost little: the last pass is made
    again. After a final space, a swap is the rule.
    """
    backend = context.backend
    cheap = context.passes == "blocks" and backend.identity.precision == "fp32"
    return bool(openings) and ((cheap and not openings[-1].prefix.endswith(b" ")) or backend.exact)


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


def healed_spelling(backend: Backend, opening: Opening, data: bytes) -> list[int] | None:
    """The tokenizer's split of the opening's text and `data`, if its first token runs past the prompt."""
    ids = spell(backend, opening.prefix + data)
    return ids if len(backend.vocabulary.tokens[ids[0]]) > len(opening.prefix) else None
