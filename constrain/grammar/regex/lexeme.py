"""A regex as a lexer uses it: a backtracking match from one place in a longer text.

Such a match takes the first way that succeeds, so `".*?"` ends at the first closing quote, and its
lookarounds can see the neighbouring text. The result lists the texts that match in each neighbourhood.
"""

from collections import defaultdict
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

from constrain.errors import GrammarError
from constrain.grammar.budget import Budget
from constrain.grammar.build import bottom_up, children, choice, parts_of, sequence
from constrain.grammar.nodes import ANY_CHAR, Chars, Choice, Difference, Literal, Node, Repeat, Sequence
from constrain.grammar.ranges import Ranges, complement, meet, merged, of_text
from constrain.grammar.regex.determinism import is_deterministic
from constrain.grammar.regex.dfa import Dfa, explore
from constrain.grammar.regex.machine import MATCH, NO_CLAIMS, Behind, Claim, Machine, Thread, full_matches
from constrain.grammar.regex.syntax import Look, Shapes, WordBoundary

# The place of a thread that matched a shorter text, provided that its claims come true.
_PASSED = -1
_MOST_FOLLOWS = 8

_State = tuple[Behind, tuple[Thread, ...]]


class Precede(NamedTuple):
    """What may come just before: these characters, or the start of the text."""

    ranges: Ranges
    start: bool


class Follow:
    """What all the text after may be. Those that allow the same texts are equal."""

    def __init__(self, dfa: Dfa[bool]) -> None:
        self.dfa = dfa = dfa.minimal()
        self.always = all(dfa.labels)
        self.never = not any(dfa.labels)
        self._form = (*dfa.labels, *(tuple(dfa.edges(state).items()) for state in range(len(dfa.rows))))
        self._hash = hash(self._form)
        self._rests: dict[int, Follow] = {}

    @classmethod
    def unless_next(cls, classes: list[Ranges], banned: list[bool]) -> "Follow":
        """Any text that does not begin with a character of a banned class."""
        rows = [[2 if ban else 1 for ban in banned], [1] * len(banned), [2] * len(banned)]
        return cls(Dfa(classes, rows, [True, True, False]))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Follow) and self._form == other._form

    def rest(self, state: int) -> "Follow":
        """What remains to be asked after a text that leads to `state`."""
        if state not in self._rests:
            rows, labels = self.dfa.rows, self.dfa.labels
            rest = explore(self.dfa.classes, state, lambda at, index: rows[at][index], labels.__getitem__)
            self._rests[state] = Follow(rest)
        return self._rests[state]


class Variant(NamedTuple):
    """The texts that match between such neighbours. None stands for any neighbour."""

    body: Node
    precede: Precede | None = None
    follow: Follow | None = None


class Lexeme(NamedTuple):
    variants: list[Variant]
    shadowed: str | None = None
    """A text that a regex without lazy repeats matches in full, but not as its first way."""


@lru_cache(maxsize=256)
def read_lexeme(regex: Node, what: str, *, longest: bool = False) -> Lexeme:
    """The texts that the first way to match, on reaching their end, takes whole.

    With `longest`, only those that stay the first way whatever else follows: the match cannot stop early.
    """
    shapes, budget = Shapes(), Budget(what)
    plain = not (longest or shapes.of(regex).looks or shapes.of(regex).lazy)
    if plain and is_deterministic(regex, shapes, budget):
        return Lexeme([Variant(regex)])
    if word := _whole_word(regex, shapes):
        return Lexeme([word])
    machine = Machine(regex, budget)
    if (reach := _reach_back(regex, shapes)) > 1:
        raise GrammarError("a lookbehind can see only one character of the text before its terminal")
    variants = []
    shadowed = None
    for precede, dfa in _by_preceding(machine, longest, reach > 0):
        if plain and (shadowed := _shadowed(machine, dfa)) is None:
            return Lexeme([Variant(regex)])
        dfa = _with_few_follows(dfa)
        for follow in filter(None, dict.fromkeys(dfa.labels)):
            variants.append(Variant(dfa.texts(follow, budget), precede, None if follow.always else follow))
    return Lexeme(variants, shadowed)


def _whole_word(regex: Node, shapes: Shapes) -> Variant | None:
    r"""Keywords and names, such as `\bif\b` and `(?!(if|else)\b)\w+\b`, without an automaton.

    Where only word characters come before a `\b`, the one text that can match is the whole word at hand.
    """
    *parts, end = parts_of(regex) or [regex]
    if not isinstance(end, WordBoundary):
        return None
    others = complement(end.word)
    precede, keywords = None, []
    while parts:
        match parts[0]:
            case WordBoundary(word=end.word):
                precede = Precede(others, start=True)
            case Look(Sequence((*keyword, WordBoundary(word=end.word))), ahead=True, negated=True):
                keywords.append(sequence(keyword))
            case _:
                break
        del parts[0]
    body = sequence(parts)
    shape = shapes.of(either := Choice((body, *keywords)))
    if not shape.shortest or shape.looks or shape.lazy or meet(_characters(either), others):
        return None
    follow = Follow.unless_next([others, end.word], [False, True])
    return Variant(Difference(body, choice(keywords)) if keywords else body, precede, follow)


def _characters(regex: Node) -> Ranges:
    """All that a match can hold, and perhaps more."""
    found: list[tuple[int, int]] = []
    for node in bottom_up(regex):
        if isinstance(node, Literal):
            found += of_text(node.data.decode())
        elif not children(node):
            found += (node if isinstance(node, Chars) else ANY_CHAR).ranges
    return merged(found)


def _with_few_follows(dfa: Dfa[Follow | None]) -> Dfa[Follow | None]:
    r"""Past `_MOST_FOLLOWS`, the conditions that forbid something become one: no character that begins any.

    `(?!if\b|else\b)[a-z]+` has one condition for each beginning of a keyword, and each multiplies the rules.
    """
    bans = {follow for follow in dfa.labels if follow and follow.dfa.labels[0] and not follow.always}
    if len(bans) <= _MOST_FOLLOWS:
        return dfa
    harmless = [
        all(ban.rest(ban.dfa.rows[0][index]).always for ban in bans) for index in range(len(dfa.classes))
    ]
    common = Follow.unless_next(dfa.classes, [not allowed for allowed in harmless])
    return Dfa(dfa.classes, dfa.rows, [common if follow in bans else follow for follow in dfa.labels])


def _reach_back(node: Node, shapes: Shapes) -> float:
    """How many characters before its own start `node` may look at."""
    if not shapes.of(node).looks_behind:
        return 0
    match node:
        case Sequence(parts):
            reach: float = 0
            for part in reversed(parts):
                reach = max(_reach_back(part, shapes), reach - shapes.of(part).shortest)
            return reach
        case Choice(alternatives):
            return max([_reach_back(alternative, shapes) for alternative in alternatives])
    assert isinstance(node, Repeat | Look)
    own = shapes.of(node.body).longest if isinstance(node, Look) and not node.ahead else 0
    return own + _reach_back(node.body, shapes)


def _by_preceding(
    machine: Machine, longest: bool, looks_back: bool
) -> list[tuple[Precede | None, Dfa[Follow | None]]]:
    """One automaton for each set of preceding characters that makes a difference."""
    automaton = cache(_FirstWay(machine, longest).automaton)
    start = machine.behind_at_start()
    distinct = [automaton(start)]
    preceding: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, ranges in enumerate(machine.classes if looks_back else ()):
        dfa = automaton(machine.step_behind(start, index))
        if dfa not in distinct:
            distinct.append(dfa)
        preceding[distinct.index(dfa)] += ranges
    if len(distinct) == 1:
        return [(None, distinct[0])]
    return [(Precede(merged(preceding[number]), number == 0), dfa) for number, dfa in enumerate(distinct)]


def _shadowed(machine: Machine, first_way: Dfa[Follow | None]) -> str | None:
    any_way = full_matches(machine)
    return explore(
        machine.classes,
        (0, 0),
        lambda pair, index: (first_way.rows[pair[0]][index], any_way.rows[pair[1]][index]),
        lambda pair: any_way.labels[pair[1]] and first_way.labels[pair[0]] is None,
    ).example(True)


class _FirstWay:
    """Steps a machine's threads in order, and drops those that a match above them has beaten."""

    def __init__(self, machine: Machine, longest: bool) -> None:
        self._machine = machine
        self._longest = longest
        self._follow = cache(self._explore_follow)

    def automaton(self, behind: Behind) -> Dfa[Follow | None]:
        """A state's label says what must follow for a match to end there; None if none can."""
        start: _State = (behind, _unbeaten(self._machine.start(behind)))
        return explore(
            self._machine.classes, start, self._step, self._label, self._machine.watch_growth
        ).minimal()

    def _step(self, state: _State, char_class: int) -> _State:
        behind = self._machine.step_behind(state[0], char_class)
        stepped: list[Thread] = []
        for matched, threads in groupby(state[1], lambda thread: thread[0] <= MATCH):
            moved = self._machine.step(list(map(_as_running, threads)), char_class, behind)
            stepped += [(_PASSED, claims) for _, claims in moved] if matched else moved
        return behind, _unbeaten(stepped)

    def _label(self, state: _State) -> Follow | None:
        rivals: list[Thread] = []
        endings: list[Thread] = []
        for place, claims in state[1]:
            if place == MATCH:
                endings.append((MATCH, claims | {Claim(True, frozenset(rivals))} if rivals else claims))
            elif place == _PASSED or self._longest:
                rivals.append(_as_running((place, claims)))
        if not endings:
            return None
        follow = self._follow(state[0], Claim(False, frozenset(endings)))
        return None if follow.never else follow

    def _explore_follow(self, behind: Behind, claim: Claim) -> Follow:
        def step(state: tuple[Behind, Claim], char_class: int) -> tuple[Behind, Claim]:
            if state[1].verdict() is not None:
                return state
            after = self._machine.step_behind(state[0], char_class)
            return after, self._machine.step_claim(state[1], char_class, after)

        return Follow(explore(self._machine.classes, (behind, claim), step, lambda at: at[1].holds_at_end()))


def _as_running(thread: Thread) -> Thread:
    return max(thread[0], MATCH), thread[1]


def _unbeaten(threads: list[Thread]) -> tuple[Thread, ...]:
    kept = []
    for thread in dict.fromkeys(threads):
        if thread == (_PASSED, NO_CLAIMS):
            break
        kept.append(thread)
        if thread == (MATCH, NO_CLAIMS):
            break
    return tuple(kept)
