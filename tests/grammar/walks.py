"""Whole texts against the engine, and random walks through its masks."""

import numpy as np

from constrain.matching import Matcher, Vocabulary, text_matcher

_EOS = 256
_BYTES = Vocabulary([bytes([byte]) for byte in range(256)] + [b"<eos>"], eos_ids=[_EOS])


def accepts(grammar, text):
    matcher = text_matcher(grammar)
    return matcher.accept_bytes(text.encode()) and matcher.can_end


def walk(grammar, rng, length, favourites=""):
    """A text of about `length` random bytes, closed the shortest way. It fails at a dead end."""
    matcher, mask = Matcher(_BYTES, grammar), _BYTES.new_mask()
    liked = set(favourites.encode())
    for _ in range(length):
        matcher.fill_mask(mask)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        assert allowed, f"dead end after {matcher.text!r}"
        pool = [token for token in allowed if token in liked] if rng.random() < 0.8 else []
        pool = pool or [token for token in allowed if token < 128 and rng.random() < 0.9]
        pool = pool or [token for token in allowed if token != _EOS]
        if not pool:
            break
        assert matcher.accept(rng.choice(pool))
    assert matcher.accept_bytes(b"".join(matcher.completion()))
    assert matcher.can_end
    return matcher.text.decode()
