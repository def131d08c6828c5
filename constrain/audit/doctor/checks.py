"""The checks. Each gives a model the same text in two ways, and compares what comes back."""

from collections.abc import Callable, Sequence
from enum import Enum
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from constrain.backends.base import Backend, Feed, Logits
from constrain.errors import ConstrainError, UsageError

_PROSE = (
    "Stock list. 001: K7, 002: B2, 003: Q9, 004: K4. The ferry left the harbour at dawn with ten crates of "
    "lemons, a piano and a letter for the lighthouse keeper, who had ordered none of them. He wrote back: "
    '{"received": false, "reason": "wrong island"}. By noon the fog had lifted, and she asked for entry '
)
_MATE = "def area(radius):\n    return 3.14159 * radius ** 2\n\n# ÉTÉ 2024: !!! $$$ 0x7FFF\n"
_SAMPLES = (
    "Hello, World.",
    " a leading space",
    "two  spaces\n\n\tand a tab ",
    "café, 日本語, 🦉",
    "x = {'a': 1}",
)

_NOTICEABLE = 1e-3
"""A shift of a log-probability that is more than the rounding of fp32."""
_MOST_SHIFT_KL = 1.0
"""A KL, in nats, past which a shifted cache is too far from a fresh evaluation of its text."""
_SHIFTS = 4


class Verdict(Enum):
    OK = "ok"
    WARN = "WARN"
    FAIL = "FAIL"
    SKIPPED = "n/a"


class Finding(NamedTuple):
    verdict: Verdict
    figure: str = ""
    note: str = ""


Pairs = Sequence[tuple[Logits, Logits]]


def reruns(backend: Backend, ids: list[int]) -> Finding:
    """The same passes again: after another text, and on top of a cached prefix."""
    feed = Feed(ids, [len(ids) - 2, len(ids)])
    cold = backend.logits(feed)
    backend.clear_cache()
    backend.logits(Feed(ids[:-2]).then(_text(backend, _MATE, 8)))
    return _identical([(cold, backend.logits(feed))])


def chunking(backend: Backend, ids: list[int]) -> Finding:
    """The prompt whole, and in pieces that end in single tokens."""
    whole, pieces = backend.stream().feed_each(ids)[-3:], backend.stream()
    pieces.feed(ids[: len(ids) // 3])
    found = [pieces.feed(part) for part in (ids[len(ids) // 3 : -2], ids[-2:-1], ids[-1:])]
    return _identical_if_exact(backend, list(zip(whole, found, strict=True)))


def batch_mates(backend: Backend, ids: list[int]) -> Finding:
    """A row alone and beside two others, through its prompt and one more token."""
    alone, together, pairs = backend.batch(), backend.batch(), []
    rows = [Feed(_text(backend, _MATE, len(ids) // 2)), Feed(ids[:-1]), Feed(_text(backend, _MATE[::-1], 5))]
    for _ in range(2):
        first = alone.logits(rows[1:2])[0]
        backend.clear_cache()
        pairs.append((first, together.logits(rows)[1]))
        rows = [row.then(ids[-1:]) for row in rows]
    return _identical_if_exact(backend, pairs)


def save_and_restore(backend: Backend, ids: list[int]) -> Finding:
    """The next token after a cache that went through a file's bytes, and after the original."""
    feed = Feed(ids[:-1])
    saved = safetensors.numpy.save(backend.export_cache(feed))
    uninterrupted = backend.logits(feed.then(ids[-1:]))
    backend.clear_cache()
    backend.import_cache(feed, safetensors.numpy.load(saved))
    return _identical([(uninterrupted, backend.logits(feed.then(ids[-1:])))])


def cache_shifts(backend: Backend, ids: list[int]) -> Finding:
    """Several small shifts against one large one, and that against evaluating the kept tokens afresh."""
    if not backend.can_shift:
        return Finding(Verdict.SKIPPED)
    head, step, last = 4, len(ids) // (4 * _SHIFTS), ids[-1:]
    once = Feed(ids[:-1]).shifted(head, step * _SHIFTS).then(last)
    expected, feed = backend.logits(once), Feed(ids[:-1])
    for _ in range(_SHIFTS):
        feed = feed.shifted(head, step).then(last)
        found = backend.logits(feed)
        feed = feed.shifted(len(feed) - 1, 1)
    if (finding := _identical([(expected, found)])).verdict is not Verdict.OK:
        return finding
    fresh, shifted = _log_probs(backend.logits(Feed(once.ids))), _log_probs(expected)
    possible = np.isfinite(fresh)
    divergence = float(np.exp(fresh[possible]) @ (fresh[possible] - shifted[possible]))
    return Finding(Verdict.OK if divergence < _MOST_SHIFT_KL else Verdict.WARN, f"KL {divergence:.2g}")


def tokenizer_round_trip(backend: Backend, ids: list[int]) -> Finding:
    """Texts, and the spelling of EOS as data, must come back from their tokens' bytes."""
    vocabulary = backend.vocabulary
    ends = [vocabulary.tokens[id_].decode(errors="replace") for id_ in vocabulary.eos_ids[:1]]
    for text in (*_SAMPLES, *ends):
        for at_start in (True, False):
            tokens = backend.tokenizer.encode(text, special=False, at_start=at_start)
            spelled = b"".join(vocabulary.tokens[id_] for id_ in tokens).decode(errors="replace")
            if not vocabulary.special_ids.isdisjoint(tokens):
                return Finding(Verdict.FAIL, note=f"{text!r} is given a special token")
            # SentencePiece starts a text with a space.
            if spelled not in (text, " " * at_start + text):
                return Finding(Verdict.FAIL, note=f"{text!r} comes back as {spelled!r}")
    return Finding(Verdict.OK)


CHECKS: dict[str, Callable[[Backend, list[int]], Finding]] = {
    "reruns": reruns,
    "chunking": chunking,
    "batch mates": batch_mates,
    "save and restore": save_and_restore,
    "cache shifts": cache_shifts,
    "tokenizer round trip": tokenizer_round_trip,
}


def examine(backend: Backend, tokens: int) -> dict[str, Finding]:
    """Every check, on a prompt of this many tokens. One that raises fails, and the others still run."""
    if backend.context_size is not None and tokens + 8 > backend.context_size:
        raise UsageError(f"--tokens must be at most {backend.context_size - 8:,} for this model's context")
    findings = {}
    for name, check in CHECKS.items():
        backend.clear_cache()
        try:
            findings[name] = check(backend, _text(backend, _PROSE, tokens))
        except ConstrainError as error:
            findings[name] = Finding(Verdict.FAIL, note=str(error))
    return findings


def unavailable(reason: str) -> dict[str, Finding]:
    return dict.fromkeys(CHECKS, Finding(Verdict.SKIPPED, note=reason))


def _text(backend: Backend, text: str, length: int) -> list[int]:
    ids = backend.tokenizer.encode(text, special=False, at_start=True)
    return [*backend.tokenizer.start_ids, *islice(cycle(ids), length)][:length]


def _log_probs(logits: Logits) -> NDArray[np.float64]:
    return logits.log_probs(range(len(logits.numpy())))


def _shift(pairs: Pairs) -> float | None:
    """The largest change of a top-10 log-probability, or None if no bit of any logit changed."""
    shifts = []
    for expected, found in pairs:
        top = np.argsort(-expected.numpy())[:10].tolist()
        shifts.append(float(np.abs(expected.log_probs(top) - found.log_probs(top)).max()))
    return None if all(np.array_equal(left.numpy(), right.numpy()) for left, right in pairs) else max(shifts)


def _identical(pairs: Pairs) -> Finding:
    shift = _shift(pairs)
    return Finding(Verdict.OK) if shift is None else Finding(Verdict.FAIL, f"{shift:.2g}")


def _identical_if_exact(backend: Backend, pairs: Pairs) -> Finding:
    if backend.exact or (shift := _shift(pairs)) is None:
        return _identical(pairs)
    return Finding(Verdict.OK if shift < _NOTICEABLE else Verdict.WARN, f"{shift:.2g}")
