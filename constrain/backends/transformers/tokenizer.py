"""Text to ids with a transformers tokenizer, which is never changed and may be shared between threads."""

import inspect
import json
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from constrain._arguments import encode
from constrain.backends.chat import NO_TEMPLATE, refusal
from constrain.errors import ChatTemplateError, UsageError, VocabularyError
from constrain.matching import Vocabulary

_REMEMBERED_TEXTS = 128
_LONGEST_REMEMBERED = 16_384
"""Options and forced text come up again in call after call."""


class TransformersTokenizer:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, chat_template: str | None = None) -> None:
        bare, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        self.start_ids = tuple(full[: full.index(bare[0])]) if bare else ()
        tokenizer = _without_mistral_common(tokenizer)
        self._tokenizer, self._vocabulary, self._chat_template = tokenizer, vocabulary, chat_template
        self._lock = threading.Lock()
        self._encoders = _private_encoders(tokenizer)
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(self._encode)

    def encode(self, text: str, *, special: bool, at_start: bool) -> list[int]:
        data, split = encode(text), self._remembered if len(text) <= _LONGEST_REMEMBERED else self._encode
        ids = list(split(text, special, at_start))
        if self._vocabulary.special_ids.isdisjoint(ids):
            if at_start or b"".join([self._vocabulary.tokens[id_] for id_ in ids]) == data:
                return ids
        elif special:
            return ids
        return self._spell(text, at_start)

    def forget(self) -> None:
        self._remembered.cache_clear()

    def _encode(self, text: str, special: bool, at_start: bool) -> list[int]:
        with self._lock:
            if self._encoders:
                encoder = self._encoders[at_start]
                encoder.encode_special_tokens = not special
                return list(encoder.encode(text, add_special_tokens=False).ids)
            options = {"add_special_tokens": False, "split_special_tokens": not special}
            if at_start:
                return list(self._tokenizer.encode(text, **options))
            # A line break in front takes the leading space that SentencePiece adds.
            lead = self._tokenizer.encode("\n", **options)
            return list(self._tokenizer.encode("\n" + text, **options)[len(lead) :])

    def _spell(self, text: str, at_start: bool) -> list[int]:
        """For a text that the tokenizer normalizes or takes for a special token: halve it until it fits."""
        if len(text) <= 1:
            ids = self._vocabulary.split(text.encode())
            if ids is None:
                raise VocabularyError(f"the model's tokens cannot spell {text!r}")
            return ids
        # Cutting before a space leaves the words' own tokens alone.
        middle = max(text.rfind(" ", len(text) // 4, len(text) * 3 // 4), 0) or len(text) // 2
        head = self.encode(text[:middle], special=False, at_start=at_start)
        return head + self.encode(text[middle:], special=False, at_start=False)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], *, generation_prompt: bool, **variables: Any
    ) -> str:
        if not (self._chat_template or self._tokenizer.chat_template):
            raise ChatTemplateError(NO_TEMPLATE)
        options = inspect.signature(self._tokenizer.apply_chat_template).parameters if variables else {}
        if taken := sorted(variables.keys() & options.keys() - {"tools", "documents"}):
            raise UsageError(f"{taken[0]} is an option of apply_chat_template, not a variable of a template")
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                chat_template=self._chat_template,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise refusal(error) from error
        return rendered


def _without_mistral_common(tokenizer: Any) -> Any:
    """An ordinary tokenizer in place of mistral-common's, which reads no special tokens and has no Jinja."""
    if getattr(tokenizer, "backend", None) != "mistral_common":
        return tokenizer
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    return convert_tekken_tokenizer(str(tokenizer.tokenizer.instruct_tokenizer.tokenizer.file_path))


def _private_encoders(tokenizer: Any) -> tuple[Any, Any] | None:
    """Copies for the middle and for the start of a text, or None for a tokenizer written in Python."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    original = tokenizer.backend_tokenizer
    description = json.loads(original.to_str()) | {"truncation": None, "padding": None}
    start = type(original).from_str(json.dumps(description))
    stages = {key: _without_leading_space(description[key]) for key in ("normalizer", "pre_tokenizer")}
    if all(stage == description[key] for key, stage in stages.items()):
        return start, start
    return type(original).from_str(json.dumps(description | stages)), start


def _without_leading_space(stage: Any) -> Any:
    if isinstance(stage, list):
        return [kept for item in stage if (kept := _without_leading_space(item)) is not None]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return None
    changes = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: changes.get(key, _without_leading_space(value)) for key, value in stage.items()}
