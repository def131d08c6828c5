"""Deltas and errors in OpenAI's shapes."""

import json
import logging
import time
import uuid
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from constrain.decoding import Context
from constrain.errors import ConstrainError, ContextOverflowError, ModelError
from constrain.server.protocol import Refusal
from constrain.server.rows import Delta, TokenLogProbs

Json = dict[str, Any]

_log = logging.getLogger(__name__)
_ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class Completion:
    """Writes the response to one request of `/v1/completions`."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, fingerprint: str, contexts: list[Context]) -> None:
        self._contexts = contexts
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
        }
        self.prompt_tokens, self.completion_tokens = sum(len(context.ids) for context in contexts), 0

    def whole(self, answers: Iterable[Delta]) -> Json:
        ordered = sorted(answers, key=lambda delta: delta.index)
        choices = [self._choice(delta, streams=False) for delta in ordered]
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        return self._head | {"object": self._CHUNK, "choices": [self._choice(delta, streams=True)]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self._CHUNK, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    def _choice(self, delta: Delta, *, streams: bool) -> Json:
        self.completion_tokens += delta.tokens
        logprobs = None if delta.logprobs is None else self._logprobs(delta.logprobs)
        ending = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {"index": delta.index} | self._text(delta, streams=streams) | ending | delta.extras

    def _text(self, delta: Delta, *, streams: bool) -> Json:
        return {"text": delta.content}

    def _logprobs(self, tokens: list[TokenLogProbs]) -> Json:
        return {
            "tokens": [_spelled(token.data) for token in tokens],
            "token_logprobs": [token.log_prob for token in tokens],
            "top_logprobs": [{_spelled(data): value for data, value in token.top} for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }


class ChatCompletion(Completion):
    """Writes the response to one request of `/v1/chat/completions`."""

    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, fingerprint: str, contexts: list[Context]) -> None:
        super().__init__(model, fingerprint, contexts)
        self._begun: set[int] = set()

    def _text(self, delta: Delta, *, streams: bool) -> Json:
        message: Json = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        message["content"] = delta.content or (None if delta.tool_calls else "")
        if delta.reasoning:
            # Clients differ in which of these they read.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [
                self._call(delta.index, place, call) | ({"index": place} if streams else {})
                for place, call in enumerate(delta.tool_calls)
            ]
        return {"delta" if streams else "message": message}

    def _call(self, index: int, place: int, call: Json) -> Json:
        """Its id is new in the conversation, and the same whenever the request is."""
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        digest = blake2b(
            json.dumps([index, place, function]).encode(), digest_size=12, key=self._contexts[0].feed.key
        )
        return {"id": f"call_{digest.hexdigest()}", "type": "function", "function": function}

    def _logprobs(self, tokens: list[TokenLogProbs]) -> Json:
        def entry(data: bytes, log_prob: float) -> Json:
            return {"token": _spelled(data), "logprob": log_prob, "bytes": list(data)}

        return {
            "content": [
                entry(token.data, token.log_prob) | {"top_logprobs": [entry(*each) for each in token.top]}
                for token in tokens
            ]
        }


def _spelled(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def as_refusal(error: Exception) -> Refusal:
    """What the client is told. The cause of a failure that is not its own goes to the log alone."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ContextOverflowError):
        return Refusal(400, str(error).partition(";")[0], code="context_length_exceeded")
    if isinstance(error, ConstrainError) and not isinstance(error, ModelError):
        return Refusal(400, str(error))
    _log.error("a request failed", exc_info=error)
    return Refusal(500, f"the request failed with {type(error).__name__}; the server's log has the cause")


def error_body(refusal: Refusal) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}
