"""Checks a prompt's ids against its text. The scorer is given those ids, and would agree with any."""

from constrain._sequences import common_length
from constrain.backends.base import Backend
from constrain.verify.scorer import Ids
from constrain.verify.wording import quoted


def check_prompt(backend: Backend, ids: Ids, text: str) -> str | None:
    """What is wrong, if `ids` spell anything but `text` after the tokenizer's own start."""
    wanted, read = text.encode(), spelled(backend, ids)
    start = spelled(backend, backend.tokenizer.start_ids)
    # A context's text has a stand-in for bytes that are not UTF-8.
    if read.decode(errors="replace").encode() in _spellings(wanted, start):
        return None
    if (normal := _normalised(backend, wanted)) not in _spellings(wanted, b""):
        # This tokenizer itself rewrites the text: it composes accents, or moves spaces round special tokens.
        wanted, read = _squeezed(normal), _squeezed(_normalised(backend, read))
        if read in (wanted, start + wanted):
            return None
    left = min(len(each) - common_length(each, read) for each in _spellings(wanted, start))
    rest = wanted[-left:].decode(errors="replace") if left else ""
    where = f"they leave it at {quoted(rest)}" if rest else "they go on past its end"
    return f"The ids that the model read do not spell the prompt: {where}."


def check_split(backend: Backend, ids: Ids, text: str, data: str) -> str | None:
    """What is wrong, if a prompt's `ids` are not the tokenizer's own split of its whole `text`.

    In `data`, the user's part, a special token's spelling is text, which the tokenizer cannot be told.
    """
    if (tokenizer := getattr(backend, "hf_tokenizer", None)) is not None:
        own = tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    else:
        own = tuple(backend.tokenizer.encode(text, special=True, at_start=True))
    start, special = backend.tokenizer.start_ids, backend.vocabulary.special_ids
    ids = ids[len(start) :] if ids[: len(start)] == start else ids
    own = own[len(start) :] if own[: len(start)] == start else own
    if ids == own:
        return None
    lacks_special = sum(token in special for token in own) > sum(token in special for token in ids)
    if lacks_special and any(
        backend.vocabulary.tokens[token] in data.encode() for token in own if token in special
    ):
        return None
    return f"The prompt was fed as {len(ids):,} tokens that are not the tokenizer's own {len(own):,}."


def _squeezed(text: bytes) -> bytes:
    """With no whitespace but that at its end."""
    return b"".join(text.split()) + text[len(text.rstrip()) :]


def _spellings(text: bytes, start: bytes) -> list[bytes]:
    """SentencePiece puts a space first, and a chat template writes its own BOS or none."""
    return [first + space + text for first in (b"", start) for space in (b"", b" ")]


def _normalised(backend: Backend, text: bytes) -> bytes:
    return spelled(
        backend, backend.tokenizer.encode(text.decode(errors="replace"), special=True, at_start=True)
    )


def spelled(backend: Backend, ids: Ids | list[int]) -> bytes:
    return b"".join(map(backend.vocabulary.tokens.__getitem__, ids))
