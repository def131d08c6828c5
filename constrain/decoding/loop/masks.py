"""Which tokens may be picked, as bitmasks in the layout of `Matcher.fill_mask`."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from constrain.decoding.prompt.healing import HealingPoint, running_past
from constrain.decoding.records import Mask
from constrain.decoding.spans.cursor import Cursor
from constrain.grammar.nodes import Node
from constrain.matching import Matcher, Vocabulary

_everything: WeakKeyDictionary[Vocabulary, Mask] = WeakKeyDictionary()


def _mask_of(vocabulary: Vocabulary, tokens: Sequence[int]) -> Mask:
    bits = np.zeros(-(-vocabulary.size // 32) * 32, np.bool_)
    bits[np.asarray(tokens, np.intp)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def everything(vocabulary: Vocabulary) -> Mask:
    """The mask of free generation, read-only: all but empty tokens and the padding of the logits."""
    if (mask := _everything.get(vocabulary)) is None:
        real = [token for token, data in enumerate(vocabulary.tokens) if data]
        mask = _everything[vocabulary] = _mask_of(vocabulary, [*real, *vocabulary.eos_ids])
        mask.flags.writeable = False
    return mask


def candidates(
    cursor: Cursor, healing_point: HealingPoint | None, overrun_grammar: tuple[Node, bytes] | None
) -> Mask:
    """The tokens that may be picked. At a healing point, that leaves out the prompt's own."""
    vocabulary = cursor.matcher.vocabulary
    if cursor.takes_any_token():
        if healing_point:
            return _mask_of(vocabulary, running_past(vocabulary, healing_point.prefix))
        return everything(vocabulary)
    mask = _allowed(cursor.matcher, healing_point)
    if overrun_grammar:
        node, text = overrun_grammar
        matcher = Matcher(vocabulary, node)
        if text:
            matcher.accept_bytes(text)
        mask |= _allowed(matcher, healing_point)
    if cursor.ending() and not healing_point:
        mask |= _mask_of(vocabulary, list(vocabulary.special_ids)) & everything(vocabulary)
    return mask


def _allowed(matcher: Matcher, healing_point: HealingPoint | None) -> Mask:
    mask = matcher.vocabulary.new_mask()
    if healing_point:
        matcher.fill_mask_after(healing_point.prefix, mask)
    else:
        matcher.fill_mask(mask)
    return mask


def holds_several(mask: Mask) -> bool:
    return int(np.count_nonzero(mask)) > 1 or int(mask.view(np.uint32).max()).bit_count() > 1


def unpack(mask: Mask, size: int) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), count=size, bitorder="little").view(np.bool_)
