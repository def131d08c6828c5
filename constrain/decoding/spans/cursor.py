"""Where a run stands in its grammar: one matcher for the whole, and the spans that are open.

The matcher keeps every parse, so several spans may be open as alternatives. Each is followed by a matcher of
its own body. One chain of nested spans is *active*, and steers the loop: a span stays so for as long as it
can go on, which agrees with how captures are parsed. Text is taken a byte at a time, since a token may cross
a span's edge.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import starmap
from operator import itemgetter
from typing import NamedTuple, TypeVar

from constrain.decoding.records import Move
from constrain.decoding.spans.labels import Gen, Select
from constrain.grammar.nodes import Marked, Node
from constrain.matching import Boundary, Matcher, Vocabulary

_MOST_INACTIVE_STARTS = 16
"""How many starts of one span are followed while another span is active. The latest are kept."""

_Label = TypeVar("_Label")


class RewindableMatcher:
    """A matcher that starts at a byte offset, and can be taken back to any later one."""

    def __init__(self, matcher: Matcher, start: int) -> None:
        self.matcher = matcher
        self.start = start
        self.moves: list[tuple[Move, int]] = []
        """Each with the offset at which it ends."""

    def take(self, move: Move, offset: int) -> bool:
        """Make a move that ends at `offset`, if it is allowed."""
        if isinstance(move, bytes):
            taken = self.matcher.accept_bytes(move)
        else:
            taken = self.matcher.accept(move) if isinstance(move, int) else self.matcher.commit(move)
        if taken:
            self.moves.append((move, offset))
        return taken

    def rewind(self, offset: int) -> None:
        self._keep(bisect_right(self.moves, offset, key=itemgetter(1)))

    def _keep(self, count: int) -> None:
        self.matcher.rollback(len(self.moves) - count)
        del self.moves[count:]

    def pin(self, node: Marked, start: int) -> None:
        """Keep only the parses in which a span of this node opened at `start` and can close now."""
        first = bisect_left(self.moves, start, key=itemgetter(1)) + (start > 0)
        last = bisect_right(self.moves, start, key=itemgetter(1))
        later = self.moves[first:]
        # The opening may belong anywhere among the commits at its offset.
        for place in range(last - first, -1, -1):
            self._keep(first)
            moves = [*later[:place], (Boundary(node, False), start), *later[place:]]
            if all(starmap(self.take, moves)) and Boundary(node, True) in self.matcher.boundaries():
                return
        self._keep(first)
        for move, offset in later:
            self.take(move, offset)


class OpenSpan(RewindableMatcher):
    """A `Marked` node that may have begun at `start`."""

    def __init__(self, vocabulary: Vocabulary, node: Marked, start: int) -> None:
        super().__init__(Matcher(vocabulary, node.body), start)
        self.node = node
        self.inside: frozenset[OpenSpan] = frozenset()
        """The spans that this one lies inside."""

    @property
    def finished(self) -> bool:
        """Whether nothing is left for the model to say, not even which stop it prefers."""
        label = self.node.label
        return self.matcher.must_end and not (isinstance(label, Gen) and label.stop and label.stop_name)

    @property
    def decided(self) -> bool:
        """Whether only one text is left for the span."""
        after = self.matcher.fork()
        after.accept_bytes(after.forced_bytes())
        return after.must_end


class _Frame(NamedTuple):
    """The spans after one move."""

    move: Move
    offset: int
    boundaries: Sequence[Boundary]
    live: tuple[OpenSpan, ...]
    active: tuple[OpenSpan, ...]
    latest: int
    """The rank of the innermost span that was last active."""


class Cursor:
    def __init__(self, vocabulary: Vocabulary, grammar: Node, nodes: list[Marked]) -> None:
        """`nodes` are those of the grammar whose spans are followed."""
        self._vocabulary = vocabulary
        self._whole = RewindableMatcher(Matcher(vocabulary, grammar), 0)
        self.matcher = self._whole.matcher
        self.nodes = nodes
        self._ranks = {node: rank for rank, node in enumerate(self.nodes)}
        self._frames = [_Frame(b"", 0, (), (), (), -1)]
        self._frames[0] = self._frame(b"", 0, [])

    @property
    def offset(self) -> int:
        return self._frames[-1].offset

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(move for move, _ in self._whole.moves)

    def active(self, kind: type[_Label]) -> list[tuple[OpenSpan, _Label]]:
        """The active spans with this kind of label, innermost first."""
        if not (spans := self._frames[-1].active):
            return []
        return [(span, span.node.label) for span in reversed(spans) if isinstance(span.node.label, kind)]

    def active_since(self, offset: int) -> dict[OpenSpan, int]:
        """The spans that were active from `offset` on, each with the last offset at which it was."""
        # Of the frames at one offset only the last counts: the others come before a span was closed.
        frames = {frame.offset: frame for frame in reversed(list(self._since(offset)))}
        return {span: at for at, frame in frames.items() for span in frame.active}

    def _since(self, offset: int) -> Iterator[_Frame]:
        for frame in reversed(self._frames):
            if frame.offset < offset:
                return
            yield frame

    def closings(self, node: Marked, since: int) -> list[int]:
        """The offsets from `since` on at which a span of this node could close, ascending."""
        closing = Boundary(node, True)
        return sorted({frame.offset for frame in self._since(since) if closing in frame.boundaries})

    def can_close(self, span: RewindableMatcher) -> bool:
        if isinstance(span, OpenSpan) and Boundary(span.node, True) not in self._frames[-1].boundaries:
            return False
        return span.matcher.can_end

    def has_closed(self, node: Marked) -> bool:
        """Whether a span of this node was closed at this very offset."""
        return any(frame.move == Boundary(node, True) for frame in self._since(self.offset))

    def ending(self) -> RewindableMatcher | None:
        """What ends here if the next token does not continue the text: a gen, a select or the whole."""
        frame = self._frames[-1]
        for span in reversed(frame.active) if frame.boundaries else ():
            if isinstance(span.node.label, (Gen, Select)) and self.can_close(span):
                return span
        return self._whole if self.matcher.can_end else None

    def takes_any_token(self) -> bool:
        """Whether any token may be picked here, since one that does not continue the text ends it."""
        return self.ending() is not None and not any(label.masks_at_end for _, label in self.active(Gen))

    def is_bound_to(self, span: OpenSpan) -> bool:
        """Whether the text is inside the span, has passed through it, or has no way round it."""
        if span.start < self.offset:
            return span in self._frames[-1].active or bool(self.closings(span.node, span.start + 1))
        inside = self.matcher.fork()
        inside.commit(Boundary(span.node, False))
        masks = self._vocabulary.new_mask(), self._vocabulary.new_mask()
        inside.fill_mask(masks[0])
        self.matcher.fill_mask(masks[1])
        return not self.has_closed(span.node) and bool((masks[0] == masks[1]).all())

    def feed(self, data: bytes) -> int:
        """Take as many of these bytes as are allowed, and say how many."""
        if not self.nodes:
            # There is no edge to look out for.
            taken = self.matcher.viable_length(data)
            return taken if taken and self._move(data[:taken], taken) else 0
        for index in range(len(data)):
            if not self._move(data[index : index + 1], 1):
                return index
        return len(data)

    def feed_special(self, token: int) -> bool:
        return self._move(token, len(self._vocabulary.tokens[token]))

    def close(self, span: OpenSpan) -> bool:
        """Keep only the parses in which the span closes here. False if there are none."""
        self._whole.pin(span.node, span.start)
        return self._move(Boundary(span.node, True), 0, only=span.inside)

    def enter_any(self, nodes: Sequence[Marked]) -> bool:
        """Keep only the parses in which the first of these nodes that can open here does so."""
        return any(self._move(Boundary(node, False), 0) for node in nodes)

    def rewind(self, offset: int) -> None:
        """Take back the text after `offset`. What was closed at `offset` stays closed."""
        move: Move = b""
        while self._frames[-1].offset > offset:
            move = self._frames.pop().move
        for track in (self._whole, *self._frames[-1].live):
            track.rewind(offset)
        if isinstance(move, bytes) and (head := move[: offset - self.offset]):
            self.feed(head)

    def _move(self, move: Move, length: int, only: frozenset[OpenSpan] | None = None) -> bool:
        offset = self.offset + length
        if not self._whole.take(move, offset):
            return False
        live = [
            span
            for span in self._frames[-1].live
            if only is None or span in only
            if (span.start == offset and move == Boundary(span.node, False)) or span.take(move, offset)
        ]
        self._frames.append(self._frame(move, offset, live))
        return True

    def _frame(self, move: Move, offset: int, live: list[OpenSpan]) -> _Frame:
        if not self.nodes:
            return _Frame(move, offset, (), (), (), -1)
        before, boundaries = self._frames[-1], self.matcher.boundaries()
        live = [span for span in live if not span.finished]
        if not boundaries and tuple(live) == before.live:
            return _Frame(move, offset, (), before.live, before.active, before.latest)
        opened = [
            OpenSpan(self._vocabulary, node, offset)
            for node, closing in boundaries
            if not closing and node in self._ranks
            if not any(span.node is node and span.start == offset for span in live)
        ]
        if opened:
            live = _without_old_starts(live, before.active) + opened
            for span in opened:
                opening = Boundary(span.node, False)
                span.inside = frozenset(each for each in live if opening in each.matcher.boundaries()) - {
                    span
                }
            live = [span for span in live if not span.finished]
        active = before.active if tuple(live) == before.live else self._chain(live, before, offset)
        latest = self._ranks[active[-1].node] if active else before.latest
        return _Frame(move, offset, boundaries, tuple(live), active, latest)

    def _chain(self, pool: list[OpenSpan], before: _Frame, offset: int) -> tuple[OpenSpan, ...]:
        """The active spans, outermost first. One that was active stays so; else the next in the grammar."""

        def preference(span: OpenSpan) -> tuple[bool, bool, int, int]:
            distance = (self._ranks[span.node] - before.latest - 1) % len(self._ranks)
            return span not in before.active, span.start == offset, distance, -span.start

        chain = []
        while pool:
            outermost = [span for span in pool if span.inside.isdisjoint(pool)]
            chain.append(min(outermost or pool, key=preference))
            pool = [span for span in pool if chain[-1] in span.inside]
        return tuple(chain)


def _without_old_starts(live: list[OpenSpan], active: tuple[OpenSpan, ...]) -> list[OpenSpan]:
    seen: Counter[Marked] = Counter()
    kept = []
    for span in reversed(live):
        seen[span.node] += 1
        if span in active or seen[span.node] <= _MOST_INACTIVE_STARTS:
            kept.append(span)
    return kept[::-1]
