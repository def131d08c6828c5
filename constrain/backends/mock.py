"""A scriptable model for tests. It needs no torch, and its logits are a function of the feed alone."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from constrain._arguments import check_number, shown
from constrain.backends.base import Counters, Feed, Identity, Logits, Shift
from constrain.backends.chat import CHATML
from constrain.backends.common import ArrayLogits, check_count, check_feed, check_size, hash_tokens
from constrain.backends.mock_tokenizer import MockTokenizer, default_tokens, to_bytes
from constrain.errors import ModelError, StateError, UsageError
from constrain.matching import Vocabulary

Text = str | bytes

_PATTERN_BIAS = 100.0
_LEAST_PROBABILITY = 1e-12
_LOUDEST_NOISE = 1e30
_REMEMBERED_PASSES = 100_000
_KINDS: dict[str, tuple[Any, str]] = {
    "bos": (Text | None, "a string, bytes or None"),
    "script": (Callable | None, "a function"),
    "chat_template": (str | None, "Jinja text or None"),
}


class Context:
    """What a script is asked to continue."""

    packed_ids: bytes
    data: bytes
    """The ids spelled out, special tokens too."""

    def __init__(self, feed: Feed, tokens: Sequence[bytes], before: "Context | None" = None) -> None:
        """Only the passes in which `feed` differs from that of `before` have to be read."""
        self.feed = feed
        if before and (difference := _difference(before.feed, feed)):
            gone, new = difference
            self.packed_ids = before.packed_ids[: len(before.packed_ids) - 8 * len(gone)]
            self.data = before.data[: len(before.data) - sum(len(tokens[id_]) for id_ in gone)]
        else:
            self.packed_ids, self.data, new = b"", b"", list(feed.ids)
        self.packed_ids += np.array(new, np.int64).tobytes()
        self.data += b"".join([tokens[id_] for id_ in new])

    @cached_property
    def ids(self) -> tuple[int, ...]:
        return tuple(np.frombuffer(self.packed_ids, np.int64).tolist())

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


def _difference(old: Feed, new: Feed) -> tuple[list[int], list[int]] | None:
    """The ids that each feed has after the steps that they share. None if a shift lies among them."""
    feeds = [old, new]
    backwards: tuple[list[int], list[int]] = [], []
    while feeds[0] != feeds[1]:
        longer = len(feeds[1]) > len(feeds[0])
        parent, last = feeds[longer].parent, feeds[longer].last
        if parent is None or isinstance(last, Shift):
            return None
        feeds[longer] = parent
        backwards[longer].extend(reversed(last))
    return backwards[0][::-1], backwards[1][::-1]


Script = Callable[[Context], Mapping[Any, float] | ArrayLike | None]


class MockBackend:
    """Random logits seeded by the context, pushed toward `byte_patterns`, or whatever `script` says.

    Args:
        byte_patterns: Texts, starting with the BOS, that the model follows while the context is their prefix.
        force: Give every token off the patterns probability zero. Past their end, only EOS is left.
        tokens: A toy vocabulary, in the order of its ids. The default is `<s>`, letter pairs and bytes.
        add_bytes: Append the single bytes that `tokens` lacks.
        special_tokens: Tokens that are never text. They, `eos` and `bos` are appended if `tokens` lacks them.
        script: Takes a `Context`. Returns the logits; or {token text or id: probability}, the other tokens
            sharing what is left; or None for the default logits.
        size: The width of the logits, if it is more than the number of tokens.
        chat_template: Jinja text or None. The default is ChatML, whose `<|im_end|>` is a second EOS.
        cut_noise: The standard deviation of noise that depends on the cuts, as a real model's rounding does.
        exact: What the backend claims to be.
    """

    can_shift = True

    def __init__(
        self,
        byte_patterns: Text | Sequence[Text] | None = None,
        force: bool = False,
        *,
        tokens: Sequence[Text] | None = None,
        add_bytes: bool = True,
        special_tokens: Sequence[Text] = (),
        eos: Text | Sequence[Text] = "<s>",
        bos: Text | None = "<s>",
        script: Script | None = None,
        size: int | None = None,
        chat_template: str | None = CHATML,
        cut_noise: float = 0.0,
        context_size: int | None = None,
        exact: bool = False,
        name: str = "mock",
        precision: str = "fp32",
    ) -> None:
        _check_kinds(bos=bos, script=script, chat_template=chat_template, name=name, precision=precision)
        self._cut_noise = check_number("cut_noise", cut_noise, -_LOUDEST_NOISE, _LOUDEST_NOISE)
        if context_size is not None:
            check_size("context_size", context_size, 1)
        ends, special = _texts(eos, "eos"), _texts(special_tokens, "special_tokens")
        if chat_template == CHATML:
            special.append(b"<|im_start|>")
            ends.append(b"<|im_end|>")
        start = to_bytes(bos) if bos else None
        special = [*([start] if start else []), *ends, *special]
        table = default_tokens() if tokens is None else _texts(tokens, "tokens")
        known = set(table)
        singles = [bytes([byte]) for byte in range(256 if add_bytes else 0)]
        table += [token for token in dict.fromkeys(special + singles) if token not in known]

        self.tokenizer = MockTokenizer(table, special, start, chat_template, ends)
        ids = self.tokenizer.ids
        self.vocabulary = Vocabulary(table, [ids[end] for end in ends], [ids[t] for t in special], size=size)
        self.context_size, self.exact, self.counters = context_size, exact, Counters()
        self._patterns = [] if byte_patterns is None else _texts(byte_patterns, "byte_patterns")
        self._force, self._script = force, script
        self.identity = Identity(
            name, "", precision, hash_tokens(table), hash_tokens(self._patterns), "cpu", 0
        )
        # Random text should be readable: no broken characters, and no chat markers out of place.
        self._unlikely = [
            id_
            for id_, token in enumerate(table)
            if token.decode(errors="ignore").encode() != token or (token in special and token not in ends[:1])
        ]
        self._evaluated: set[bytes] = set()
        self._lock = threading.Lock()
        self._latest: Context | None = None
        self._closed = False

    def logits(self, feed: Feed) -> Logits:
        logits = self.evaluate(feed)
        with self._lock:
            if len(self._evaluated) > _REMEMBERED_PASSES:
                self._evaluated.clear()
            while feed.parent is not None and feed.key not in self._evaluated:
                self._evaluated.add(feed.key)
                if not isinstance(feed.last, Shift):
                    self.counters.passes += 1
                    self.counters.tokens += len(feed.last)
                feed = feed.parent
        return logits

    def logits_each(self, feed: Feed, count: int) -> list[Logits]:
        return [*self.evaluate_before(feed, count), self.logits(feed)]

    def evaluate_before(self, feed: Feed, count: int) -> list[Logits]:
        """The logits after each of the last `count` ids but the very last, counting no work."""
        check_feed(feed, self.context_size)
        check_count(feed, count)
        return [self.evaluate(feed.truncated(end)) for end in range(len(feed) - count + 1, len(feed))]

    def evaluate(self, feed: Feed) -> Logits:
        """The logits after `feed`, counting no work."""
        if self._closed:
            raise ModelError("the model has been closed")
        check_feed(feed, self.context_size)
        context = self._latest = Context(feed, self.vocabulary.tokens, self._latest)
        answer = self._script(context) if self._script else None
        if answer is None:
            values = self._follow_patterns(context)
        elif isinstance(answer, Mapping):
            values = self._from_probabilities(answer)
        else:
            values = np.array(answer, np.float64)
        if values.shape != (self.vocabulary.size,):
            raise UsageError(f"the script gave logits of shape {values.shape}, not ({self.vocabulary.size},)")
        if self._cut_noise:
            values += self._cut_noise * self._noise(feed.key)
        return ArrayLogits(values.astype(np.float32))

    def _noise(self, seed: bytes) -> NDArray[np.float64]:
        number = int.from_bytes(blake2b(seed, digest_size=8).digest())
        return np.random.default_rng(number).standard_normal(self.vocabulary.size)

    def _follow_patterns(self, context: Context) -> NDArray[np.float64]:
        data = context.data
        wanted = [
            token
            for pattern in self._patterns
            if pattern.startswith(data)
            for token in self.tokenizer.continuations(pattern, len(data))
        ]
        if self._force:
            values = np.full(self.vocabulary.size, -np.inf)
            values[wanted or list(self.vocabulary.eos_ids[:1])] = 0.0
        else:
            values = self._noise(context.packed_ids)
            values[self._unlikely] = -10.0
        for rank, token in enumerate(wanted):
            values[token] += _PATTERN_BIAS * 0.5**rank
        return values

    def _from_probabilities(self, probabilities: Mapping[Any, float]) -> NDArray[np.float64]:
        others = max(self.vocabulary.size - len(probabilities), 1)
        share = max((1 - sum(probabilities.values())) / others, _LEAST_PROBABILITY)
        values = np.full(self.vocabulary.size, share)
        for token, probability in probabilities.items():
            id_ = self.tokenizer.ids.get(to_bytes(token)) if isinstance(token, Text) else token
            if id_ is None or not 0 <= id_ < len(values):
                raise UsageError(f"the script names {token!r}, which is not a token of the mock model")
            values[id_] = probability
        with np.errstate(divide="ignore"):
            np.log(values, out=values)
        return values

    def count_pass(self, tokens: int) -> None:
        with self._lock:
            self.counters.passes += bool(tokens)
            self.counters.tokens += tokens

    def branches(self, feed: Feed, paths: Sequence[Sequence[int]]) -> Iterator[Logits]:
        root = self.logits(feed)
        self.count_pass(len({tuple(path[: end + 1]) for path in paths for end in range(len(path))}))
        return (self.evaluate(feed.then(path)) if len(path) else root for path in paths)

    def batch(self) -> "_Batch":
        return _Batch(self)

    def stream(self) -> "_Stream":
        return _Stream(self, Feed())

    def replica(self) -> "MockBackend":
        """The same model with a cache of its own."""
        replica = copy(self)
        replica._evaluated = set()
        return replica

    def export_cache(self, feed: Feed) -> dict[str, NDArray[Any]]:
        return {"ids": np.array(feed.ids, np.int64)}

    def import_cache(self, feed: Feed, arrays: Mapping[str, NDArray[Any]]) -> None:
        if "ids" not in arrays or tuple(arrays["ids"]) != feed.ids:
            raise StateError("the saved cache does not belong to these tokens")
        with self._lock:
            self._evaluated.add(feed.key)

    def clear_cache(self) -> None:
        with self._lock:
            self._evaluated.clear()

    def close(self) -> None:
        self._closed = True


class _Stream:
    def __init__(self, backend: MockBackend, feed: Feed) -> None:
        self._backend, self._feed = backend, feed

    def feed(self, ids: Sequence[int]) -> Logits:
        feed = self._feed.then(ids)
        logits = self._backend.evaluate(feed)
        self._feed = feed
        self._backend.count_pass(len(ids))
        return logits

    def feed_each(self, ids: Sequence[int]) -> list[Logits]:
        return [*self._backend.evaluate_before(self._feed.then(ids), len(ids)), self.feed(ids)]

    def fork(self) -> "_Stream":
        return _Stream(self._backend, self._feed)


class _Batch:
    """Counts its work as a real batch does: one pass a call, over the tokens that no row has yet."""

    def __init__(self, backend: MockBackend) -> None:
        self._backend = backend
        self._seen: dict[int, Any] = {}

    def logits(self, feeds: Sequence[Feed]) -> list[Logits]:
        results = [self._backend.evaluate(feed) for feed in feeds]
        self._count(feeds)
        return results

    def logits_each(self, feeds: Sequence[Feed], counts: Sequence[int]) -> list[list[Logits]]:
        rows = zip(feeds, counts, self.logits(feeds), strict=True)
        return [[*self._backend.evaluate_before(feed, count), last] for feed, count, last in rows]

    def branches(self, feeds: Sequence[Feed], paths: Sequence[Sequence[Sequence[int]]]) -> list[list[Logits]]:
        trees = [[feed.then(path) for path in tree] for feed, tree in zip(feeds, paths, strict=True)]
        results = [[self._backend.evaluate(leaf) for leaf in tree] for tree in trees]
        self._count([*feeds, *chain(*trees)])
        return results

    def _count(self, feeds: Sequence[Feed]) -> None:
        new = 0
        for feed in feeds:
            node = self._seen
            for token in feed.ids:
                new += token not in node
                node = node.setdefault(token, {})
        self._backend.count_pass(new)


def _check_kinds(**arguments: object) -> None:
    for argument, value in arguments.items():
        kind, wanted = _KINDS.get(argument, (str, "a string"))
        if not isinstance(value, kind):
            raise UsageError(f"{argument} must be {wanted}, not {shown(value)}")


def _texts(texts: Text | Sequence[Text], argument: str) -> list[bytes]:
    items = [texts] if isinstance(texts, Text) else texts
    if not isinstance(items, Sequence) or not all(isinstance(item, Text) for item in items):
        raise UsageError(f"{argument} must be a string, bytes, or a list of them")
    return [to_bytes(item) for item in items]
