"""Keeping a span valid within `max_tokens`.

The model writes freely. Only a span that is not complete at its limit is touched: it is taken back to the
latest token from which a shortest ending still fits, and given that ending.
"""

import numpy as np

from constrain.backends.base import Backend
from constrain.backends.common import tokens_of
from constrain.decoding.prompt.encoding import spell
from constrain.decoding.spans.cursor import Cursor, OpenSpan
from constrain.decoding.spans.labels import Limit
from constrain.decoding.spans.output import Output
from constrain.errors import BudgetError, VocabularyError
from constrain.grammar.nodes import Marked
from constrain.matching import Matcher, Vocabulary

_BEAM = 8
_TRIED_PER_STATE = 64
_SEARCH_STATES = 256
"""Bounds on the search for a text that is longer than the shortest, yet has fewer tokens."""


def check_budgets(backend: Backend, nodes: list[Marked]) -> None:
    """Raise, before the model runs, if a span cannot fit its budget."""
    for node in nodes:
        if isinstance(node.label, Limit):
            matcher, room = Matcher(backend.vocabulary, node.body), node.label.max_tokens
            if _ending(backend, matcher, room, search=True) is None:
                raise _too_small(backend.vocabulary, matcher, room)


def close_within_budget(backend: Backend, cursor: Cursor, output: Output, span: OpenSpan, limit: int) -> int:
    """Bring the span to a valid end within `limit` tokens. Returns where the model's own text ends."""
    places = [end for end in output.ends if span.start < end <= cursor.offset]
    for offset in (*reversed(places), span.start):
        room = limit - output.count(span.start, offset)
        cursor.rewind(offset)
        if room < 0 or (offset > span.start and _inside_character(output.data, offset)):
            continue
        ending = _ending(backend, span.matcher, room, search=offset == span.start)
        if ending is not None:
            output.rewrite(offset)
            write_tokens(backend.vocabulary, cursor, output, ending)
            if _within_budgets(cursor, output, span, offset):
                return offset
    cursor.rewind(span.start)
    raise _too_small(backend.vocabulary, span.matcher, limit)


def keeps_text(vocabulary: Vocabulary, cursor: Cursor, output: Output) -> bool:
    """Whether an ending fits from here, so that the text so far stays. With several budgets it says no."""
    if sum(isinstance(node.label, Limit) for node in cursor.nodes) > 1:
        return False
    for span, label in cursor.active(Limit):
        ending = shortest_ending(vocabulary, span.matcher)
        if ending is None or output.count(span.start, cursor.offset) + len(ending) > label.max_tokens:
            return False
    return not _inside_character(output.data, cursor.offset)


def write_tokens(vocabulary: Vocabulary, cursor: Cursor, output: Output, ids: list[int]) -> None:
    """Write valid tokens that the model has no say in."""
    for token in ids:
        output.add(token, None, forced=True)
        if token in vocabulary.special_ids:
            cursor.feed_special(token)
        else:
            cursor.feed(vocabulary.tokens[token])


def shortest_ending(vocabulary: Vocabulary, matcher: Matcher) -> list[int] | None:
    """A shortest way to a valid end in the fewest tokens, or None if the vocabulary cannot spell it."""
    ids: list[int] = []
    for part in matcher.completion():
        spelled = [part] if isinstance(part, int) else vocabulary.split(part)
        if spelled is None:
            return None
        ids += spelled
    return ids


def _ending(backend: Backend, matcher: Matcher, room: int, *, search: bool) -> list[int] | None:
    """At most `room` tokens that end the text: the tokenizer's own split if that fits."""
    fewest = shortest_ending(backend.vocabulary, matcher)
    if fewest is None or len(fewest) > room:
        return _search(backend.vocabulary, matcher, room) if search else None
    parts = matcher.completion()
    own = [token for part in parts for token in ([part] if isinstance(part, int) else spell(backend, part))]
    return own if len(own) <= room else fewest


def _search(vocabulary: Vocabulary, start: Matcher, room: int) -> list[int] | None:
    """A beam search for few tokens, since a shortest text such as `aaaaa` may have more than `hello`."""
    beam, mask = [(start.fork(), list[int]())], vocabulary.new_mask()
    lengths = np.fromiter(map(len, vocabulary.tokens), np.int64)
    for depth in range(1, min(room, _SEARCH_STATES // _BEAM) + 1):
        reached = []
        for matcher, ids in beam:
            matcher.fill_mask(mask)
            allowed = tokens_of(mask, vocabulary.size)
            allowed = allowed[np.argsort(-lengths[allowed], kind="stable")]
            if depth == 1 and (last := _finishing(matcher, allowed.tolist())) is not None:
                return [last]
            for token in allowed[:_TRIED_PER_STATE].tolist():
                after = matcher.fork()
                after.accept(token)
                rest = shortest_ending(vocabulary, after)
                if rest is not None and depth + len(rest) <= room:
                    return [*ids, token, *rest]
                left = sum(1 if isinstance(part, int) else len(part) for part in after.completion())
                reached.append((left, after, [*ids, token]))
        beam = [(matcher, ids) for _, matcher, ids in sorted(reached, key=lambda each: each[0])[:_BEAM]]
    return None


def _finishing(matcher: Matcher, allowed: list[int]) -> int | None:
    for token in allowed:
        matcher.accept(token)
        finishes = matcher.can_end
        matcher.rollback(1)
        if finishes:
            return token
    return None


def _within_budgets(cursor: Cursor, output: Output, outer: OpenSpan, since: int) -> bool:
    """Whether the ending written after `since` also keeps to the budgets of the spans inside `outer`."""
    for span, last in cursor.active_since(since).items():
        if isinstance(span.node.label, Limit) and outer in span.inside:
            # A span that is active and cannot close takes at least one more byte.
            end = last if last in cursor.closings(span.node, last) else last + 1
            if output.count(span.start, end) > span.node.label.max_tokens:
                return False
    return True


def _inside_character(data: bytearray, offset: int) -> bool:
    """Whether the bytes before `offset` end in part of a UTF-8 character."""
    for back, byte in enumerate(reversed(data[max(0, offset - 3) : offset]), 1):
        if byte & 0xC0 != 0x80:
            return byte >= (0xC0, 0xE0, 0xF0)[back - 1]
    return False


def _too_small(vocabulary: Vocabulary, matcher: Matcher, limit: int) -> BudgetError | VocabularyError:
    fewest = shortest_ending(vocabulary, matcher)
    if fewest is None:
        return VocabularyError("the model's tokens cannot spell the shortest valid text")
    text = b"".join(vocabulary.tokens[token] for token in fewest).decode(errors="replace")
    if len(fewest) <= limit:
        return BudgetError(f"no text was found that fits both max_tokens={limit} and the budgets inside it")
    return BudgetError(
        f"max_tokens is {limit}, but the shortest valid text takes {len(fewest)}: {text!r:.60}"
    )
