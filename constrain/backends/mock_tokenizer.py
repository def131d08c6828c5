"""The mock model's toy tokenizer: at each place, the longest token that fits."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from constrain._arguments import encode
from constrain.backends.chat import render_template
from constrain.errors import VocabularyError


def to_bytes(text: str | bytes) -> bytes:
    return encode(text) if isinstance(text, str) else text


def default_tokens() -> list[bytes]:
    """`<s>`, the letter pairs from `aa` to `yy` and the bytes, numbered as in guidance's mock."""
    letters = range(ord("a"), ord("z"))
    pairs = [bytes([first, second]) for first in letters for second in letters]
    return [b"<s>", *pairs, *(bytes([byte]) for byte in range(256))]


class MockTokenizer:
    def __init__(
        self,
        tokens: Sequence[bytes],
        special: Iterable[bytes],
        bos: bytes | None,
        chat_template: str | None,
        eos: Sequence[bytes] = (),
    ) -> None:
        self.ids = {token: id_ for id_, token in reversed(list(enumerate(tokens)))}
        self.special = {token: self.ids[token] for token in special}
        self.start_ids = () if bos is None else (self.ids[bos],)
        self._longest = max(map(len, tokens))
        spellings = b"|".join(map(re.escape, sorted(self.special, key=len, reverse=True)))
        self._special_pattern = re.compile(b"(%s)" % (spellings or b"(?!)"))
        self._chat_template = chat_template
        self._variables = {
            "bos_token": (bos or b"").decode(errors="replace"),
            "eos_token": b"".join(eos[:1]).decode(errors="replace"),
        }

    def tokens_at(self, data: bytes, start: int) -> Iterator[bytes]:
        """The ordinary tokens that `data` has at `start`, longest first."""
        for end in range(min(start + self._longest, len(data)), start, -1):
            if (token := data[start:end]) in self.ids and token not in self.special:
                yield token

    def continuations(self, data: bytes, start: int) -> list[int]:
        """The ids that could spell `data` from `start` on, longest first. A special token wins over all."""
        if special := self._special_pattern.match(data, start):
            return [self.special[special[0]]]
        return [self.ids[token] for token in self.tokens_at(data, start)]

    def encode(self, text: str, *, special: bool, at_start: bool) -> list[int]:
        data = text.encode()
        ids = []
        for index, part in enumerate(self._special_pattern.split(data) if special else [data]):
            ids += [self.special[part]] if index % 2 else self._encode_ordinary(part)
        return ids

    def _encode_ordinary(self, data: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(data):
            token = next(self.tokens_at(data, start), None)
            if token is None:
                raise VocabularyError(f"no token of the mock model spells {data[start : start + 20]!r}")
            ids.append(self.ids[token])
            start += len(token)
        return ids

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], *, generation_prompt: bool, **variables: Any
    ) -> str:
        return render_template(
            self._chat_template, messages, generation_prompt, **self._variables | variables
        )
