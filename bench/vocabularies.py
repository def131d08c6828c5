"""The Llama 3 and Llama 4 vocabularies, read from the tiktoken files of the `llama-models` package."""

import importlib
from dataclasses import dataclass

import tiktoken

NAMES = ("llama3", "llama4")


@dataclass(frozen=True)
class Tokenizer:
    """A vocabulary in the form that every engine can be set up from."""

    encoding: tiktoken.Encoding
    tokens: list[bytes]
    special_ids: list[int]
    eos_id: int

    def encode(self, text: str) -> list[int]:
        return self.encoding.encode_ordinary(text)


def load_tokenizer(name: str = "llama3") -> Tokenizer:
    """The tokenizer called `name`, one of `NAMES`."""
    llama = importlib.import_module(f"llama_models.{name}.tokenizer").Tokenizer.get_instance()
    tokens = [llama.model.decode_single_token_bytes(token) for token in range(llama.n_words)]
    return Tokenizer(llama.model, tokens, sorted(llama.special_tokens.values()), llama.eos_id)
