"""Runs a parsed regex on all texts at once, lookarounds included, so that its states can be listed.

A thread is a place in the program and the claims that its lookaheads have made about the text to come. A
claim is a set of threads, one of which must reach the end of its program, or none of which may. Threads are
kept in the order in which a backtracking matcher would try them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from itertools import count, pairwise
from operator import ge
from typing import NamedTuple, TypeAlias

from constrain.errors import GrammarError
from constrain.grammar.budget import Budget
from constrain.grammar.nodes import Chars, Choice, Literal, Node, Repeat, Sequence
from constrain.grammar.ranges import Ranges, partition
from constrain.grammar.regex.dfa import Dfa, explore
from constrain.grammar.regex.syntax import Lazy, Look, Shapes

Thread: TypeAlias = tuple[int, frozenset["Claim"]]
# For each lookbehind, the threads of its body that began anywhere in the text so far.
Behind: TypeAlias = tuple[frozenset[Thread], ...]


class Claim(NamedTuple):
    negated: bool
    threads: frozenset[Thread]

    def verdict(self) -> bool | None:
        """Whether the claim holds whatever follows; None if that is still open."""
        if (MATCH, NO_CLAIMS) in self.threads:
            return not self.negated
        return None if self.threads else self.negated

    def holds_at_end(self) -> bool:
        return self.negated != any(
            place == MATCH and all(claim.holds_at_end() for claim in claims) for place, claims in self.threads
        )


MATCH = 0
NO_CLAIMS: frozenset[Claim] = frozenset()

_EXPONENTIAL = 1.5

_CHAR, _SPLIT, _AHEAD, _BEHIND, _ENTER, _LEAVE = range(6)


class _Instruction(NamedTuple):
    kind: int
    then: int
    # The set of a character, the second way of a split, the body of a look or the way out of a loop.
    operand: int
    negated: bool = False


class _Round(NamedTuple):
    """One unrolled copy of the body of a repeat, which may lie in copies of other repeats."""

    role: tuple[object, ...]
    """The same for all optional rounds of one repeat."""

    rounds_left: tuple[int, ...]
    serials: Iterator[int]


class Machine:
    """The program of one regex, over the classes of characters that it tells apart."""

    def __init__(self, regex: Node, budget: Budget) -> None:
        self._budget = budget
        self._program = [_Instruction(_CHAR, MATCH, -1)]
        self._sets: dict[Ranges, int] = {}
        self._looks: dict[Look, int] = {}
        self._lookbehinds: list[int] = []
        self._shapes = Shapes()
        self._round = _Round((), (), count())
        self._roles: dict[int, tuple[object, tuple[int, ...]]] = {MATCH: (None, ())}
        self._entry = self._compile(regex, MATCH)
        classes = partition(list(self._sets))
        self.classes = list(classes.values())
        self._memberships = list(classes)
        self._settled = cache(self._settle)
        self.step_behind = cache(self._step_behind)

    def _emit(self, kind: int, then: int, operand: int, negated: bool = False) -> int:
        self._budget.spend(1)
        self._program.append(_Instruction(kind, then, operand, negated))
        return len(self._program) - 1

    def _emit_char(self, ranges: Ranges, then: int) -> int:
        role, rounds_left, serials = self._round
        self._roles[len(self._program)] = (role, next(serials)), rounds_left
        return self._emit(_CHAR, then, self._sets.setdefault(ranges, len(self._sets)))

    def _compile(self, node: Node, then: int) -> int:
        match node:
            case Literal(data):
                for code in map(ord, reversed(data.decode())):
                    then = self._emit_char(((code, code),), then)
            case Chars(ranges):
                then = self._emit_char(ranges, then)
            case Sequence(parts):
                for part in reversed(parts):
                    then = self._compile(part, then)
            case Choice(alternatives):
                entries = [self._compile(alternative, then) for alternative in alternatives]
                then = entries.pop() if entries else self._emit_char((), then)
                for entry in reversed(entries):
                    then = self._emit(_SPLIT, entry, then)
            case Repeat():
                then = self._compile_repeat(node, then)
            case Look(_, ahead, negated):
                then = self._emit(_AHEAD if ahead else _BEHIND, then, self._compile_look(node), negated)
            case _:
                raise GrammarError(
                    "&, ~ and %regex cannot be ignored, or joined to a lazy repeat or lookaround"
                )
        return then

    def _compile_look(self, look: Look) -> int:
        if look not in self._looks:
            entry = self._compile_round(look.body, MATCH, (look,), ())
            self._looks[look] = entry if look.ahead else len(self._lookbehinds)
            if not look.ahead:
                self._lookbehinds.append(entry)
        return self._looks[look]

    def _compile_repeat(self, node: Repeat, out: int) -> int:
        then = out
        role, rounds_left = (self._round.role, next(self._round.serials)), self._round.rounds_left
        for left in range(1 if node.high is None else node.high - node.low):
            split = self._emit(_SPLIT, out, out)
            again = split if node.high is None else then
            if self._shapes.of(node.body).shortest:
                body = self._compile_round(node.body, again, role, (*rounds_left, left))
            else:  # as in `re`, a round that matches nothing is the last
                leave = self._emit(_LEAVE, again, out)
                body = self._emit(
                    _ENTER, self._compile_round(node.body, leave, role, (*rounds_left, left)), leave
                )
            ways = (out, body) if isinstance(node, Lazy) else (body, out)
            self._program[split] = _Instruction(_SPLIT, *ways)
            then = split
        for owed in range(node.low):
            then = self._compile_round(node.body, then, (role, owed), rounds_left)
        return then

    def _compile_round(self, body: Node, then: int, role: tuple[object, ...], left: tuple[int, ...]) -> int:
        outer, self._round = self._round, _Round(role, left, count())
        entry = self._compile(body, then)
        self._round = outer
        return entry

    def widest(self, threads: list[Thread]) -> frozenset[Thread]:
        """Without the threads that differ from another only in having fewer optional rounds left."""
        kept: dict[object, dict[Thread, tuple[int, ...]]] = defaultdict(dict)
        for thread in sorted(threads, key=lambda each: self._roles[each[0]][1], reverse=True):
            role, left = self._roles[thread[0]]
            alike = kept[role, thread[1]]
            if not any(all(map(ge, more, left)) for more in alike.values()):
                alike[thread] = left
        return frozenset(thread for alike in kept.values() for thread in alike)

    def watch_growth(self, reached: list[int]) -> None:
        """Give up early on an automaton whose states keep multiplying, with many characters still to come."""
        growth = min((after / before for before, after in pairwise(reached[-5:]) if before), default=1)
        if len(reached) > 5 and growth >= _EXPONENTIAL:
            self._budget.foresee(growth ** min(self._depth - len(reached), 50))

    @cached_property
    def _depth(self) -> int:
        """The characters that it takes to reach the farthest instruction."""
        depths, waiting = {self._entry: 0}, [self._entry]
        for place in waiting:
            kind, then, operand, _ = self._program[place]
            for target in (then, operand) if kind in (_SPLIT, _AHEAD, _LEAVE) else (then,):
                if target not in depths:
                    depths[target] = depths[place] + (kind == _CHAR)
                    waiting.append(target)
        return max(depths.values())

    def behind_at_start(self) -> Behind:
        return self.step_behind((frozenset(),) * len(self._lookbehinds), 0)

    def start(self, behind: Behind) -> list[Thread]:
        return self._settled(self._entry, NO_CLAIMS, behind)

    def _step_behind(self, behind: Behind, char_class: int) -> Behind:
        # Inner lookbehinds come first, so each finds the ones that it needs already stepped.
        stepped: Behind = ()
        for entry, threads in zip(self._lookbehinds, behind, strict=True):
            moved = self.step([thread for thread in threads if thread[0] != MATCH], char_class, stepped)
            stepped += (frozenset(moved + self._settled(entry, NO_CLAIMS, stepped)),)
        return stepped

    def step(self, threads: Collection[Thread], char_class: int, behind: Behind) -> list[Thread]:
        """The threads after one more character; `behind` is already past it. Matches stay matches."""
        membership = self._memberships[char_class]
        moved = []
        for place, claims in threads:
            _, then, char_set, _ = self._program[place]
            if place == MATCH or membership >> char_set & 1:
                kept = claims and _open_claims([self.step_claim(one, char_class, behind) for one in claims])
                if kept is not None:
                    moved += self._settled(then, kept, behind)
        self._budget.spend(1 + (len(threads) + len(moved)) // 4)
        return list(dict.fromkeys(moved)) if len(moved) > 1 else moved

    def step_claim(self, claim: Claim, char_class: int, behind: Behind) -> Claim:
        return Claim(claim.negated, frozenset(self.step(claim.threads, char_class, behind)))

    def _settle(self, place: int, claims: frozenset[Claim], behind: Behind) -> list[Thread]:
        """Follow every instruction that reads nothing, best thread first."""
        stack = [(place, claims, frozenset[int]())]
        seen = set()
        settled: dict[Thread, None] = {}
        while stack:
            place, claims, entered = item = stack.pop()
            if item in seen:
                continue
            seen.add(item)
            self._budget.spend(1 + len(claims) + len(entered))
            kind, then, operand, negated = self._program[place]
            if kind == _CHAR:
                settled[place, claims] = None
            elif kind == _SPLIT:
                stack += [(operand, claims, entered), (then, claims, entered)]
            elif kind == _ENTER:
                stack.append((then, claims, entered | {operand}))
            elif kind == _LEAVE:
                stack.append((operand if place in entered else then, claims, entered - {place}))
            else:
                claim = Claim(negated, self._look(kind, operand, behind))
                if (made := _open_claims([claim])) is not None:
                    stack.append((then, claims | made, entered))
        return list(settled)

    def _look(self, kind: int, operand: int, behind: Behind) -> frozenset[Thread]:
        if kind == _AHEAD:
            return frozenset(self._settled(operand, NO_CLAIMS, behind))
        return frozenset(thread for thread in behind[operand] if thread[0] == MATCH)


def _open_claims(claims: Iterable[Claim]) -> frozenset[Claim] | None:
    """The claims that are still open, or None if one has failed."""
    kept = []
    for claim in claims:
        verdict = claim.verdict()
        if verdict is None:
            kept.append(claim)
        elif not verdict:
            return None
    return frozenset(kept)


def full_matches(machine: Machine) -> Dfa[bool]:
    """The automaton of the texts that the regex matches from end to end, in whatever way."""

    def step(state: tuple[Behind, frozenset[Thread]], char_class: int) -> tuple[Behind, frozenset[Thread]]:
        behind = machine.step_behind(state[0], char_class)
        threads = machine.step([thread for thread in state[1] if thread[0] != MATCH], char_class, behind)
        return behind, machine.widest(threads)

    behind = machine.behind_at_start()
    start = (behind, frozenset(machine.start(behind)))
    return explore(
        machine.classes,
        start,
        step,
        lambda state: Claim(False, state[1]).holds_at_end(),
        machine.watch_growth,
    )
