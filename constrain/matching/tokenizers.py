"""Reads every token's bytes from a tokenizer of transformers, tokenizers, sentencepiece, tiktoken or
mistral-common."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from constrain.errors import VocabularyError

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_END_SPELLINGS = (b"<|endoftext|>", b"<|end_of_text|>", b"<|eot_id|>", b"<|im_end|>", b"</s>", b"<eos>")


class TokenTable(NamedTuple):
    tokens: list[bytes]
    """By id. A special token has its spelling, and an unused id is empty."""

    eos_ids: list[int]
    special_ids: list[int]


def read_tokenizer(tokenizer: Any) -> TokenTable:
    """The table of a byte-level BPE, SentencePiece or tiktoken tokenizer. Any other is refused."""
    if (tekken := _inside_mistral(tokenizer)) is not None:
        return _read_tekken(tekken)
    if hasattr(tokenizer, "all_special_ids"):
        return _read_transformers(tokenizer)
    if hasattr(tokenizer, "get_added_tokens_decoder"):
        return _with_usual_ends(_read_tokenizers(tokenizer))
    if hasattr(tokenizer, "id_to_piece"):
        return _read_sentencepiece(tokenizer)
    if hasattr(tokenizer, "decode_single_token_bytes"):
        return _with_usual_ends(_read_tiktoken(tokenizer))
    raise VocabularyError(
        f"cannot read a {type(tokenizer).__name__}: pass a tokenizer of transformers, tokenizers, "
        "sentencepiece or tiktoken, or give Vocabulary the bytes of each token"
    )


def _inside_mistral(tokenizer: Any) -> Any:
    """The tokenizer of mistral-common, under any wrappers of its own, of transformers or of vLLM."""
    for wrapped in ("transformers_tokenizer", "tokenizer", "instruct_tokenizer", "tokenizer"):
        tokenizer = getattr(tokenizer, wrapped, tokenizer)
    return tokenizer if type(tokenizer).__module__.startswith("mistral_common.") else None


def _read_tekken(core: Any) -> TokenTable:
    if not hasattr(core, "id_to_byte_piece"):
        raise VocabularyError("of mistral-common's tokenizers only Tekken is read: pass mistral_format=False")
    special = range(core.num_special_tokens)
    tokens = [core.id_to_piece(id_).encode() for id_ in special]
    tokens += map(core.id_to_byte_piece, range(len(special), core.n_words))
    return TokenTable(tokens, [core.eos_id], list(special))


def _read_transformers(tokenizer: Any) -> TokenTable:
    with_roles = set(tokenizer.all_special_ids)
    if hasattr(tokenizer, "backend_tokenizer"):
        table = _read_tokenizers(tokenizer.backend_tokenizer)
        # Its decoder keeps a plain token that was given a role later, as "!" is by `pad_token_id = 0`.
        with_roles &= tokenizer.added_tokens_decoder.keys()
    else:
        # Tokenizers written in Python keep the one that does the work under one of these names.
        inner = (getattr(tokenizer, name, None) for name in ("sp_model", "tokenizer", "model"))
        core = next((core for core in inner if hasattr(core, "encode")), None)
        if core is None:
            raise VocabularyError(f"cannot tell the bytes of the tokens of a {type(tokenizer).__name__}")
        table = _renumber(read_tokenizer(core), core, tokenizer)
    eos = tokenizer.eos_token_id
    return TokenTable(table.tokens, [] if eos is None else [eos], sorted({*table.special_ids, *with_roles}))


def _renumber(table: TokenTable, core: Any, tokenizer: Any) -> TokenTable:
    """The inner tokenizer's table under the ids of its wrapper, with the wrapper's added tokens."""
    ids: list[int] = list(range(len(table.tokens)))
    if hasattr(core, "id_to_piece"):
        ids = tokenizer.convert_tokens_to_ids([core.id_to_piece(id_) for id_ in ids])
    tokens = dict(zip(ids, table.tokens, strict=True))
    special = [ids[id_] for id_ in table.special_ids]
    for id_, added in tokenizer.added_tokens_decoder.items():
        if added.special:
            special.append(id_)
        if added.special or id_ not in tokens:
            tokens[id_] = added.content.encode()
    return TokenTable(_by_id(tokens), [], special)


def _read_tokenizers(tokenizer: Any) -> TokenTable:
    spell = _speller(list(_stages(_settings(tokenizer.decoder))))
    pieces = tokenizer.get_vocab(with_added_tokens=False)
    tokens = {id_: spell(piece) for piece, id_ in pieces.items()}
    special = []
    for id_, added in tokenizer.get_added_tokens_decoder().items():
        if added.special:
            special.append(id_)
            tokens[id_] = added.content.encode()
        elif spell is _spell_byte_level:
            # An added token is matched in the text as it is written, not in the byte alphabet.
            tokens.setdefault(id_, added.content.encode())
        else:
            tokens[id_] = spell(added.content)
    if (unknown := pieces.get(getattr(tokenizer.model, "unk_token", None))) is not None:
        special.append(unknown)
    return TokenTable(_by_id(tokens), [], sorted(set(special)))


def _settings(decoder: Any) -> Any:
    try:
        return None if decoder is None else json.loads(decoder.__getstate__())
    except Exception as error:  # tokenizers raises nothing narrower
        raise VocabularyError(f"cannot tell the bytes of tokens from this decoder: {error}") from None


def _stages(decoder: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if decoder is not None:
        yield decoder
        for stage in decoder.get("decoders", ()):
            yield from _stages(stage)


def _speller(stages: list[Mapping[str, Any]]) -> Callable[[str], bytes]:
    """How the decoder that has these stages spells one token in the middle of a text."""
    kinds = {stage["type"] for stage in stages} - {"Sequence"}
    if "ByteLevel" in kinds:
        return _spell_byte_level
    if not kinds or kinds - {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        raise VocabularyError(
            f"a tokenizer whose decoder is {' and '.join(sorted(kinds)) or 'missing'} gives its tokens "
            "no fixed bytes; byte-level BPE and SentencePiece do"
        )
    swaps = [(stage["replacement"], " ") for stage in stages if stage["type"] == "Metaspace"]
    for stage in stages:
        if stage["type"] == "Replace":
            if "String" not in stage["pattern"]:
                raise VocabularyError("a tokenizer that decodes with a regex gives its tokens no fixed bytes")
            swaps.append((stage["pattern"]["String"], stage["content"]))
    return lambda piece: _spell_piece(piece, swaps, "ByteFallback" in kinds)


def _spell_piece(piece: str, swaps: Iterable[tuple[str, str]], byte_fallback: bool) -> bytes:
    if byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
        return bytes.fromhex(byte[1])
    for old, new in swaps:
        piece = piece.replace(old, new)
    return piece.encode()


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE writes a printable byte as itself, and the others in turn from U+0100 on."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    # Written as itself, a hidden byte is outside the alphabet, so it is sent outside Latin-1.
    return {0x100 + rank: byte for rank, byte in enumerate(hidden)} | dict.fromkeys(hidden, 0x100)


_BYTE_ALPHABET = _byte_alphabet()


def _spell_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:
        # The decoder passes a token through when it is not written in the alphabet.
        return piece.encode()


def _read_sentencepiece(model: Any) -> TokenTable:
    ids = range(model.get_piece_size())
    tokens = [_spell_piece(model.id_to_piece(id_), [("▁", " ")], model.is_byte(id_)) for id_ in ids]
    special = [id_ for id_ in ids if model.is_control(id_) or model.is_unknown(id_) or model.is_unused(id_)]
    return TokenTable(tokens, [model.eos_id()] if model.eos_id() >= 0 else [], special)


def _read_tiktoken(encoding: Any) -> TokenTable:
    tokens = {}
    for id_ in range(encoding.n_vocab):
        try:
            tokens[id_] = encoding.decode_single_token_bytes(id_)
        except KeyError:
            continue
    special = [encoding.encode(name, allowed_special="all")[0] for name in encoding.special_tokens_set]
    return TokenTable(_by_id(tokens), [], sorted(set(special)))


def _with_usual_ends(table: TokenTable) -> TokenTable:
    """For tokenizers that do not record which special token ends a text."""
    return table._replace(eos_ids=[id_ for id_ in table.special_ids if table.tokens[id_] in _END_SPELLINGS])


def _by_id(tokens: Mapping[int, bytes]) -> list[bytes]:
    return [tokens.get(id_, b"") for id_ in range(max(tokens, default=-1) + 1)]
