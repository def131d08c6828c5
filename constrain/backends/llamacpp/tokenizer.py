"""The vocabulary, the tokenizer and the chat template that a GGUF file holds."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from constrain._arguments import encode, shown
from constrain.backends.chat import render_template
from constrain.backends.llamacpp.loading import library
from constrain.errors import ModelError, VocabularyError
from constrain.matching import Vocabulary

_PIECE_BYTES = 4096


def read_vocabulary(llama: Any) -> Vocabulary:
    llama_cpp = library()
    table, ids = llama_cpp.llama_model_get_vocab(llama.model), range(llama.n_vocab())
    buffer, tokens = ctypes.create_string_buffer(_PIECE_BYTES), []
    for id_ in ids:
        length = llama_cpp.llama_token_to_piece(table, id_, buffer, _PIECE_BYTES, 0, True)
        tokens.append(ctypes.string_at(buffer, max(length, 0)))
    not_text = (
        llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
        | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        | llama_cpp.LLAMA_TOKEN_ATTR_UNUSED
    )
    return Vocabulary(
        tokens,
        eos_ids=[id_ for id_ in ids if llama_cpp.llama_vocab_is_eog(table, id_)],
        special_ids=[id_ for id_ in ids if llama_cpp.llama_vocab_get_attr(table, id_) & not_text],
    )


class LlamaCppTokenizer:
    def __init__(self, llama: Any, vocabulary: Vocabulary, chat_template: str | None) -> None:
        self._llama, self._vocabulary = llama, vocabulary
        self._template = chat_template or llama.metadata.get("tokenizer.chat_template")
        bos, eos = llama.token_bos(), llama.token_eos()
        self._variables = {
            name: vocabulary.tokens[id_].decode(errors="replace") if id_ >= 0 else ""
            for name, id_ in (("bos_token", bos), ("eos_token", eos))
        }
        self.start_ids = (bos,) if llama.tokenize(b"a", add_bos=True)[:1] == [bos] else ()
        self._line_break = self._split(b"\n", special=False)
        self._adds_space = self._spelled(self._line_break) != b"\n"

    def encode(self, text: str, *, special: bool, at_start: bool) -> list[int]:
        data = encode(text)
        if at_start or not self._adds_space:
            ids = self._split(data, special)
        else:
            # A line break in front takes the leading space that SentencePiece adds.
            ids = self._split(b"\n" + data, special)[len(self._line_break) :]
        if self._vocabulary.special_ids.isdisjoint(ids):
            if self._spelled(ids) in (data, b" " * (at_start and self._adds_space) + data):
                return ids
        elif special:
            return ids
        # llama.cpp drops or changes what its tokenizer does not know.
        if (spelling := self._vocabulary.split(data)) is None:
            raise VocabularyError(f"the model's tokens cannot spell {shown(text, 60)}")
        return spelling

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], *, generation_prompt: bool, **variables: Any
    ) -> str:
        return render_template(self._template, messages, generation_prompt, **self._variables | variables)

    def close(self) -> None:
        self._llama = None

    def _split(self, data: bytes, special: bool) -> list[int]:
        if self._llama is None:
            raise ModelError("the model has been closed")
        return list(self._llama.tokenize(data, add_bos=False, special=special))

    def _spelled(self, ids: Sequence[int]) -> bytes:
        return b"".join(self._vocabulary.tokens[id_] for id_ in ids)
