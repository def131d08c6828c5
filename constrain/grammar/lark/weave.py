"""Weaves the ignored text, and all that terminals ask of their neighbours, into the rules.

Each rule is copied for each pair of contexts that it can begin and end in. The result is an ordinary
context-free grammar, so the engine's pruning keeps it free of dead ends: a comment cannot even begin where
the newline that ends it could not follow. Ignored text goes before each terminal, so that what it asks for
is settled at once, and most grammars need one copy of each rule.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from constrain.grammar.budget import Budget
from constrain.grammar.build import bottom_up, choice, literal, repeat, sequence
from constrain.grammar.lark.contexts import Contexts
from constrain.grammar.lark.terminals import Word
from constrain.grammar.nodes import EMPTY, NOTHING, Choice, Node, Repeat, Rule, Sequence, Terminal
from constrain.grammar.regex.paths import paths


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Wrapped(Node):
    """`wrap(body)`, with the ignored text before it left outside."""

    body: Node
    wrap: Callable[[Node], Node]


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Foreign(Node):
    """A finished tree that begins with a text of `first`, or with no text at all if that is None."""

    node: Node
    first: Node | None


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Touching(Node):
    """`body`, with no ignored text before it."""

    body: Node


class _State(NamedTuple):
    context: int
    past_gap: bool = False
    level: int = 0
    line_start: bool = False
    """The line's indentation is still to be written."""

    bracketed: bool = False

    def after(self, context: int, past_gap: bool = False) -> "_State":
        return self._replace(context=context, past_gap=past_gap)


class Indentation(NamedTuple):
    """What Lark's `Indenter` does, for indents that are all alike.

    Only the rules of blocks get a copy for each level. The others get one for the inside of brackets, where
    line ends are ignored.
    """

    unit: str
    newline: Word
    """Up to the start of a line."""

    brackets: dict[Node, int]
    """1 for each terminal that opens one, and -1 for each that closes one."""

    blocks: set[Node]
    """The nodes that hold a line end, an indent or a dedent."""


INDENT, DEDENT = Node(), Node()
DEEPEST_INDENT = 16


_Moves = dict[_State, Node]


class Weaver:
    def __init__(
        self,
        contexts: Contexts,
        ignored: list[Word],
        ignore_once: bool,
        budget: Budget,
        indentation: Indentation | None,
    ) -> None:
        self._indentation = indentation
        self._contexts = contexts
        self._ignored = ignored
        self._ignore_once = ignore_once
        self._budget = budget
        self._texts = cache(contexts.moves)
        self._gap_graph = cache(self._explore_gap)
        self._gap = cache(self._build_gap)
        self._terminal = cache(Terminal)
        self._word = cache(self._build_word)
        self._unrolled = cache(self._unroll)
        self._copies: dict[tuple[Rule, _State], dict[_State, Rule]] = {}
        self._users: dict[tuple[Rule, _State], dict[tuple[Rule, _State], None]] = defaultdict(dict)
        self._queue: deque[tuple[Rule, _State]] = deque()
        self._queued: set[tuple[Rule, _State]] = set()
        self._current = (Rule(""), _State(0))
        self._memo: dict[tuple[Node, _State], _Moves] = {}

    def weave(self, start: Rule, initial_gap: bool) -> Node:
        """A rule is worked out again whenever one that it uses turns out to have another ending."""
        has_lines = self._indentation is not None
        beginning = start, _State(0, past_gap=has_lines or not initial_gap, line_start=has_lines)
        copies = self._copies[beginning] = {}
        self._enqueue(beginning)
        while self._queue:
            self._current = self._queue.popleft()
            self._queued.remove(self._current)
            self._work_out(*self._current)
        ends = [
            (state._replace(past_gap=False) if state.line_start else state, rule)
            for state, rule in copies.items()
        ]
        return choice(
            sequence([rule, self._gap(state, tuple(filter(self._contexts.may_end, self._after_gap(state))))])
            for state, rule in ends
        )

    def _enqueue(self, key: tuple[Rule, _State]) -> None:
        if key not in self._queued:
            self._queued.add(key)
            self._queue.append(key)

    def _work_out(self, rule: Rule, state: _State) -> None:
        assert rule.body is not None
        self._memo = {}
        copies = self._copies[rule, state]
        for end, body in self._moves(rule.body, state).items():
            if end not in copies:
                copies[end] = Rule(rule.name)
                for user in self._users[rule, state]:
                    self._enqueue(user)
            copies[end].body = body

    def _moves(self, node: Node, state: _State) -> _Moves:
        """What `node` matches from `state`, by the state that it ends in, as far as is known."""
        if (node, state) not in self._memo:
            self._budget.spend(state != _State(0))  # only the copies count
            self._memo[node, state] = self._find_moves(node, state)
        return self._memo[node, state]

    def _find_moves(self, node: Node, state: _State) -> _Moves:
        if self._indentation and (moves := self._line_moves(node, state, self._indentation)) is not None:
            return moves
        match node:
            case Word():
                return self._word(node, state)
            case Rule():
                self._users[node, state][self._current] = None
                if (node, state) not in self._copies:
                    self._copies[node, state] = {}
                    self._enqueue((node, state))
                return dict(self._copies[node, state])
            case Sequence(parts):
                return self._sequence(parts, state)
            case Choice(alternatives):
                return _grouped(
                    [move for other in alternatives for move in self._moves(other, state).items()]
                )
            case Repeat():
                return self._repeat(node, state)
            case Wrapped(body, wrap):
                return _grouped(
                    [
                        (end, sequence([self._gap(state, (context,)), wrap(inner)]))
                        for context in self._after_gap(state)
                        for end, inner in self._moves(body, state.after(context, True)).items()
                    ]
                )
            case Touching(body):
                return (
                    {state: EMPTY} if body is EMPTY else self._moves(body, state.after(state.context, True))
                )
            case Foreign():
                return self._foreign(node, state)
        assert node is EMPTY
        return {state: EMPTY}

    def _line_moves(self, node: Node, state: _State, indentation: Indentation) -> _Moves | None:
        """None if lines and levels make no difference to the moves of `node`."""
        if node is INDENT or node is DEDENT:
            level = state.level + (1 if node is INDENT else -1)
            return (
                {state._replace(level=level): EMPTY}
                if state.line_start and 0 <= level <= DEEPEST_INDENT
                else {}
            )
        if node is indentation.newline:
            moves = {} if state.bracketed else self._word(node, _State(state.context))
            return {_State(end.context, True, state.level, True): text for end, text in moves.items()}
        if node in indentation.blocks or node is EMPTY or not (state.level or state.line_start):
            return None
        # What is still past the gap at its end has matched no terminal, and so has not begun the line.
        margin = literal(indentation.unit * state.level * state.line_start)
        moves = self._moves(node, state._replace(level=0, line_start=False))
        return _grouped(
            (state, text)
            if state.line_start and end.past_gap
            else (end._replace(level=state.level), sequence([margin, text]))
            for end, text in moves.items()
        )

    def _sequence(self, parts: tuple[Node, ...], start: _State) -> _Moves:
        ways: dict[_State, list[Node]] = {start: []}
        brackets = self._indentation.brackets if self._indentation and not start.bracketed else {}
        depths = list(accumulate(brackets.get(part, 0) for part in parts))
        for part, depth in zip(parts, depths, strict=True):
            if not ways:
                # Only a guess at what will be needed, but it saves one pass over the sequence for each part.
                self._moves(part, _State(0))
            arrivals: dict[_State, list[tuple[list[Node], Node]]] = defaultdict(list)
            for state, before in ways.items():
                for end, node in self._moves(part, state).items():
                    if part in brackets and depths[-1] == 0:
                        end = end._replace(bracketed=depth > 0)
                    arrivals[end].append((before, node))
            ways = {end: _joined(steps, len(arrivals) == 1) for end, steps in arrivals.items()}
        return {end: sequence(way) for end, way in ways.items()}

    def _repeat(self, node: Repeat, state: _State) -> _Moves:
        first = self._moves(node.body, state)
        if not first:
            return {} if node.low else {state: EMPTY}
        (steady, once), *others = first.items()
        if others or node.high == 1 or not self._moves(node.body, steady).keys() <= {steady}:
            return self._moves(self._unrolled(node), state)
        again = self._moves(node.body, steady).get(steady, NOTHING)
        if steady == state:
            return {state: self._loop(again, node.low, node.high)}
        rest = self._loop(again, max(node.low - 1, 0), node.high and node.high - 1)
        return _grouped([(steady, sequence([once, rest])), (state, NOTHING if node.low else EMPTY)])

    def _unroll(self, loop: Repeat) -> Node:
        unrolled = _unrolled(loop)
        if self._indentation and loop in self._indentation.blocks:
            self._indentation.blocks.update(list(bottom_up(unrolled, self._indentation.blocks)))
        return unrolled

    def _loop(self, body: Node, low: int, high: int | None) -> Node:
        """An automaton runs a loop of one terminal faster than the parser would."""
        if isinstance(body, Terminal):
            return self._terminal(repeat(body.body, low, high))
        return repeat(body, low, high)

    def _build_word(self, word: Word, state: _State) -> _Moves:
        before: dict[tuple[int, Node], list[int]] = defaultdict(list)
        for context in self._after_gap(state):
            for move in self._texts(word, context).items():
                before[move].append(context)
        return _grouped(
            (state.after(end), sequence([self._gap(state, tuple(contexts)), self._terminal(body)]))
            for (end, body), contexts in before.items()
        )

    def _foreign(self, foreign: Foreign, state: _State) -> _Moves:
        contexts, first = self._contexts, foreign.first
        fitting = tuple(
            context
            for context in self._after_gap(state)
            if (contexts.may_end(context) if first is None else contexts.welcomes(context, first))
        )
        return _grouped([(state.after(0), sequence([self._gap(state, fitting), foreign.node]))])

    def _after_gap(self, state: _State) -> list[int]:
        return list(dict.fromkeys(self._gap_graph(state)[0]))

    def _explore_gap(self, state: _State) -> tuple[list[int], dict[tuple[int, int], Node]]:
        """The context at each point that ignored text leads to, and the texts from one point to another."""
        points = [state.context]
        ignored = self._ignored
        if self._indentation and state.bracketed:
            ignored = [*ignored, self._indentation.newline]
        edges: dict[tuple[int, int], Node] = {}
        for source, context in enumerate(points):
            if state.past_gap or (source and self._ignore_once):
                break
            for word in ignored:
                for target, body in self._texts(word, context).items():
                    if target not in points[1:]:
                        points.append(target)
                    edge = source, points.index(target, 1)
                    edges[edge] = choice([edges.get(edge, NOTHING), body])
        return points, edges

    def _build_gap(self, state: _State, contexts: tuple[int, ...]) -> Node:
        """The ignored texts that lead from `state` to one of `contexts`."""
        points, edges = self._gap_graph(state)
        texts = paths(
            edges, [point for point, context in enumerate(points) if context in contexts], self._budget
        )
        return texts if texts in (EMPTY, NOTHING) else self._terminal(texts)


def _grouped(moves: Iterable[tuple[_State, Node]]) -> _Moves:
    alternatives: dict[_State, list[Node]] = defaultdict(list)
    for end, node in moves:
        if node is not NOTHING:
            alternatives[end].append(node)
    return {end: choice(nodes) for end, nodes in alternatives.items()}


def _joined(steps: list[tuple[list[Node], Node]], only_way: bool) -> list[Node]:
    """The parts of a sequence so far, from the ways into one state. A lone way is extended in place."""
    if len(steps) == 1 and only_way:
        steps[0][0].append(steps[0][1])
        return steps[0][0]
    return [choice(sequence([*before, node]) for before, node in steps)]


def _unrolled(loop: Repeat) -> Node:
    """The same repeat, one step nearer to rules and choices. Counts are halved, so the result stays small."""
    body, low, high = loop.body, loop.low, loop.high
    if (low, high) == (0, 1):
        return Choice((body, EMPTY))
    if high is None and low <= 1:
        rule = Rule("repeat")
        rule.body = Choice((Sequence((rule, body)), body if low else EMPTY))
        return rule
    if low and low != high:
        return Sequence((repeat(body, low, low), repeat(body, 0, high and high - low)))
    assert high is not None
    pair = Rule("repeat", Sequence((body, body)))
    if low:
        return Sequence((repeat(pair, low // 2, low // 2), repeat(body, low % 2, low % 2)))
    if high % 2:
        return Sequence((repeat(pair, 0, high // 2), repeat(body, 0, 1)))
    return Choice((Sequence((body, repeat(body, 0, high - 1))), EMPTY))
