"""Writes the inside of an array."""

import math
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Many
from dataclasses import replace

from constrain.grammar.build import choice, repeat, sequence
from constrain.grammar.nodes import EMPTY, NOTHING, Choice, Node, Repeat, Rule, Sequence
from constrain.schema.read.reader import Reader
from constrain.schema.sets.algebra import Algebra
from constrain.schema.sets.arrays import ArrayShape, Count
from constrain.schema.sets.terms import FALSE, Term, conjoin, min_bound, negate
from constrain.schema.write.canonical import Canonical
from constrain.schema.write.layout import Layout
from constrain.schema.write.unique import WriteMembers, listed_arrays, unique_by_first_member, unique_list

_State = tuple[int, tuple[int, ...]]
"""The number of items so far, and of matches for each `contains`. Each is capped."""

_Step = tuple[Term, tuple[int, ...]]
"""The term for an item, and the numbers of matches after it."""


def _uniform_from(shape: ArrayShape) -> int:
    """The index from which all items are alike."""
    return max(1, len(shape.prefix), shape.low, shape.high or 0, *(count.start for count in shape.counts))


class Items:
    def __init__(
        self,
        reader: Reader,
        algebra: Algebra,
        layout: Layout,
        value: Callable[[Term], Node],
        write_members: WriteMembers,
    ) -> None:
        self._reader = reader
        self._algebra = algebra
        self._layout = layout
        self._value = value
        self._write_members = write_members
        self._canonical = Canonical(algebra, layout)

    def write(self, shape: ArrayShape) -> Node:
        if shape.rest is FALSE:
            shape = replace(shape, high=min_bound(shape.high, len(shape.prefix)))
        if shape.high is not None and shape.high < max(shape.low, 2 if shape.repeating else 0):
            return NOTHING
        if shape.repeating or (shape.unique and (shape.high is None or shape.high > 1)):
            return self._with_uniqueness(shape)
        return self._with_contains(shape) if shape.counts else self._plain(shape)

    def _item(self, term: Term, index: int) -> Node:
        return Sequence((self._layout.comma, self._value(term))) if index else self._value(term)

    def _plain(self, shape: ArrayShape) -> Node:
        # The first item has no comma, so it is always written out.
        first = (shape.prefix or (shape.rest,))[: shape.high]
        most = None if shape.high is None else shape.high - len(first)
        node = EMPTY if most == 0 else repeat(self._item(shape.rest, 1), max(shape.low - len(first), 0), most)
        for index in reversed(range(shape.low, len(first))):
            node = Repeat(Sequence((self._item(first[index], index), node)), 0, 1)
        if not shape.low:
            return node
        return sequence([*(self._item(term, index) for index, term in enumerate(first[: shape.low])), node])

    def _with_uniqueness(self, shape: ArrayShape) -> Node:
        """Arrays whose items must all differ, or must not."""
        place = shape.unique or shape.repeating or ""
        is_list = not (shape.prefix or shape.counts or shape.repeating)
        kinds = {item.kind for item in self._algebra.writable_shapes(shape.rest)}
        of_scalars = is_list and kinds.isdisjoint(("array", "object"))
        if not of_scalars and (arrays := listed_arrays(shape, self._algebra)) is not None:
            return choice(self._plain(array) for array in arrays)
        if not is_list:
            reason = "in a tuple, with contains, or negated, it needs a short array of items with few values"
            return self._unenforced(shape, place, reason)
        self._canonical.omits = False
        node = unique_list(shape, self._algebra, self._layout, self._canonical)
        omits = self._canonical.omits or (node is NOTHING and not of_scalars)
        if not omits and (of_scalars or self._layout.is_fixed):
            return node
        reason = "items are compared as text, so each has one layout and key order"
        if omits:
            reason += ", and some deep or intricate ones are left out"
        if self._reader.lenient:
            return self._unenforced(shape, place, reason)
        self._reader.narrow(place, reason, topic="uniqueItems")
        if not omits:
            return node
        by_first_member = unique_by_first_member(
            shape, self._algebra, self._layout, self._canonical, self._write_members
        )
        return choice([node, by_first_member])

    def _unenforced(self, shape: ArrayShape, place: str, reason: str) -> Node:
        self._reader.refuse(place, reason)
        return self.write(replace(shape, unique=None, repeating=None))

    def _with_contains(self, shape: ArrayShape) -> Node:
        """An automaton over the items: a rule for each state, and a loop where one leads to itself."""
        self._algebra.budget.spend(_uniform_from(shape))
        if shape.high is None:
            states = math.prod(count.low + 1 for count in shape.counts if count.high is None)
            self._algebra.budget.expect(states * len(shape.counts))
        start: _State = (0, (0,) * len(shape.counts))
        rules = {start: Rule("items")}
        waiting = [start]
        while waiting:
            state = index, seen = waiting.pop()
            enough = all(number >= count.low for number, count in zip(seen, shape.counts, strict=True))
            loops: list[Node] = []
            exits: list[Node] = [EMPTY] if enough and index >= shape.low else []
            for term, following in self._steps(shape, state):
                if following == state:
                    loops.append(self._item(term, index))
                    continue
                if following not in rules:
                    rules[following] = Rule("items")
                    waiting.append(following)
                exits.append(Sequence((self._item(term, index), rules[following])))
            rules[state].body = sequence((repeat(choice(loops)), Choice(tuple(exits))))
        return rules[start]

    def _steps(self, shape: ArrayShape, state: _State) -> Iterator[tuple[Term, _State]]:
        index, seen = state
        if index == shape.high:
            return

        def split(steps: Many[_Step], tally: tuple[int, Count]) -> list[_Step]:
            number, count = tally
            if index < count.start or (count.high is None and number == count.low):
                return [(term, (*numbers, number)) for term, numbers in steps]
            # Without a maximum, an item that matches may go uncounted, which spares the negation.
            missed = [
                (term if count.high is None else conjoin(term, negate(count.term)), (*numbers, number))
                for term, numbers in steps
            ]
            counted = [(conjoin(term, count.term), (*numbers, number + 1)) for term, numbers in steps]
            found = missed if number == count.high else missed + counted
            found = [step for step in found if not self._algebra.is_empty(step[0])]
            self._algebra.budget.spend(len(found))
            return found

        first: _Step = shape.item(index), ()
        steps = self._algebra.budget.multiply([first], list(zip(seen, shape.counts, strict=True)), split)
        following = min(index + 1, _uniform_from(shape))
        yield from ((term, (following, numbers)) for term, numbers in steps)
