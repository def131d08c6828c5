"""Appended text to token ids and passes. The spelling of a special token in data stays text."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from constrain.backends.base import Backend
from constrain.chat.escaping import special_spellings
from constrain.decoding.prompt.token_buffer import TokenBuffer
from constrain.errors import VocabularyError
from constrain.matching import Vocabulary

PASSES = ("whole", "appends", "blocks")

BLOCK = 64
"""Tokens to a pass, where a prompt is cut into aligned blocks."""

LONG_APPEND = 200
"""The characters from which an append is worth a pass of its own."""


class Piece(NamedTuple):
    """Text, and whether the spelling of a special token in it stands for that token."""

    text: str
    special: bool = False


Append = tuple[Piece, ...]


def encode_pieces(backend: Backend, pieces: Sequence[Piece], *, at_start: bool) -> list[int]:
    """The tokenizer's own split of the pieces as one text."""
    ids: list[int] = []
    for text, special in _encodable_parts(pieces, special_spellings(backend.vocabulary)):
        if text:
            ids += backend.tokenizer.encode(text, special=special, at_start=at_start and not ids)
    return ids


def _encodable_parts(pieces: Sequence[Piece], spellings: re.Pattern[str]) -> Iterator[Piece]:
    """The text in as few parts as can each be encoded in one call. It is cut only beside special tokens."""
    text = "".join(piece.text for piece in pieces)
    is_data = b"".join(bytes([not piece.special]) * len(piece.text) for piece in pieces)
    # `start` is where the part began, and `last` where its last special token ended.
    start = last = position = 0
    spelled_in_data = False
    while match := spellings.search(text, position):
        if is_data.find(1, *match.span()) >= 0:
            spelled_in_data, position = True, match.start() + 1
            continue
        if spelled_in_data:
            yield Piece(text[start:last], True)
            yield Piece(text[last : match.start()])
            start, spelled_in_data = match.start(), False
        last = position = match.end()
    if spelled_in_data:
        yield Piece(text[start:last], True)
        yield Piece(text[last:])
    else:
        yield Piece(text[start:], last > start)


def cut_prompt(buffer: TokenBuffer, ids: Sequence[int], cuts: Sequence[int], *, blocks: bool) -> TokenBuffer:
    """`buffer` and `ids`, with a pass ending at each of `cuts` and, with `blocks`, at aligned blocks."""
    aligned = range(-len(buffer) % BLOCK or BLOCK, len(ids), BLOCK) if blocks else ()
    start = 0
    for end in sorted({*cuts, *aligned} - {0}):
        buffer, start = buffer.extended(ids[start:end]).cut(), end
    return buffer.extended(ids[start:])


def append_cuts(
    vocabulary: Vocabulary, ids: Sequence[int], appends: Sequence[Append], final: bool
) -> list[int]:
    """Where long appends end among their ids; the last one counts only if `final`.

    The cut comes before an append's last token, since that one may merge with whatever a branch adds.
    """
    sizes = [sum(len(piece.text.encode()) for piece in append) for append in appends]
    ends, length = [], 0
    for append, end in zip(appends if final else appends[:-1], accumulate(sizes), strict=False):
        length += sum(len(piece.text) for piece in append)
        if length >= LONG_APPEND:
            ends.append(end)
            length = 0
    if not ends or not ids:
        return []
    tokens = vocabulary.tokens
    offsets = list(accumulate([len(tokens[token]) for token in ids]))
    # The ids may spell more than the text: a BOS, or SentencePiece's leading space.
    lead = offsets[-1] - sum(sizes)
    return [min(bisect_left(offsets, end + lead), len(ids) - 1) for end in ends]


def spell(backend: Backend, data: bytes) -> list[int]:
    """Ordinary tokens that spell exactly `data`: the tokenizer's own split, where it has one."""
    vocabulary = backend.vocabulary
    try:
        ids = backend.tokenizer.encode(data.decode(), special=False, at_start=False)
    except (UnicodeDecodeError, VocabularyError):
        ids = []
    # A tokenizer that normalises its input spells something else.
    if b"".join(vocabulary.tokens[token] for token in ids) == data and vocabulary.special_ids.isdisjoint(ids):
        return ids
    if (fewest := vocabulary.split(data)) is None:
        raise VocabularyError(f"the model's tokens cannot spell {data!r:.60}")
    return fewest


def splits_word(data: bytes, offset: int) -> bool:
    """Whether `offset` lies between two ASCII letters or digits."""
    return 0 < offset < len(data) and data[offset - 1 : offset + 1].isalnum()
