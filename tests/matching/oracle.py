"""A brute-force reference for the mask engine, which shares no code with it.

A language is written out as a set of strings, up to a length. If that is all of it, masks are exact.
"""

from itertools import permutations, product

import numpy as np

from constrain.grammar import nodes


class TooLarge(Exception):
    """The language has too many strings to write out."""


def language(root, longest, alphabet=b"abc"):
    """Every string of the grammar up to `longest` bytes; recursion is solved as a least fixed point."""
    rules = {}
    while True:
        before = dict(rules)
        texts = _Enumerator(longest, alphabet, rules).of(root)
        if rules == before:
            return texts


class _Enumerator:
    def __init__(self, longest, alphabet, rules):
        self.longest, self.alphabet, self.rules, self.entered = longest, alphabet, rules, set()

    def join(self, *languages):
        joined = {b""}
        for texts in languages:
            if len(joined) * len(texts) > 400_000:
                raise TooLarge
            joined = {a + b for a in joined for b in texts if len(a) + len(b) <= self.longest}
        return joined

    def of(self, node):
        return {text for text in self.uncut(node) if len(text) <= self.longest}

    def uncut(self, node):
        match node:
            case nodes.Literal(data):
                return {data}
            case nodes.Chars(ranges):
                return {bytes([b]) for b in self.alphabet if any(low <= b <= high for low, high in ranges)}
            case nodes.Options(options):
                return set(options)
            case nodes.Substring(chunks):
                return {b"".join(chunks[i:j]) for j in range(len(chunks) + 1) for i in range(j + 1)}
            case nodes.Terminal(body) | nodes.Marked(body):
                return self.of(body)
            case nodes.Sequence(parts):
                return self.join(*map(self.of, parts))
            case nodes.Choice(alternatives):
                return set().union(*map(self.of, alternatives))
            case nodes.Intersection(parts):
                return set.intersection(*map(self.of, parts))
            case nodes.Difference(base, excluded):
                return self.of(base) - self.of(excluded)
            case nodes.Repeat(body, low, high):
                return self.repeated(self.of(body), low, low + self.longest if high is None else high)
            case nodes.Members():
                return self.members(node)
        if node not in self.entered:
            self.entered.add(node)
            self.rules.setdefault(node, set())
            self.rules[node] = self.of(node.body)
        return self.rules[node]

    def repeated(self, body, low, high):
        texts, power = set(), {b""}
        for count in range(high + 1):
            if count >= low:
                texts |= power
            power = self.join(power, body)
        return texts

    def members(self, node):
        names = {member.key for member in node.named}
        entries = [(member.key, member) for member in node.named]
        entries += [(key, other) for other in node.others for key in self.of(other.key) - names]
        opener, separator = self.of(node.opener), self.of(node.separator)
        values = {member: self.of(member.value) for member in node.named + node.others}
        texts = set()
        for count in range(node.low, min(len(entries), len(entries) if node.high is None else node.high) + 1):
            for chosen in permutations(entries, count):
                if _is_valid_list(node, chosen):
                    parts = [
                        part for key, member in chosen for part in (separator, opener, {key}, values[member])
                    ]
                    texts |= self.join(*parts[1:])
        return texts


def _is_valid_list(node, chosen):
    members = [member for _, member in chosen]
    named = [node.named.index(member) for member in members if member in node.named]
    if len({key for key, _ in chosen}) < len(chosen):
        return False
    if any(member.required and member not in members for member in node.named + node.others):
        return False
    if any(need not in named for index in named for need in node.named[index].needs):
        return False
    return not node.ordered or (named == sorted(named) and _others_wait_for_owed(node, members))


def _others_wait_for_owed(node, members):
    for place, member in enumerate(members):
        if member in node.others:
            owed = {named for named in node.named if named.required}
            owed |= {earlier for earlier in members[:place] if earlier in node.named}
            for _ in node.named:
                owed |= {node.named[need] for named in owed for need in named.needs}
            if not owed <= set(members[:place]):
                return False
    return True


def prefixes(texts):
    return {text[:end] for text in texts for end in range(len(text) + 1)}


def all_strings(alphabet, longest):
    return [
        bytes(letters) for length in range(1, longest + 1) for letters in product(alphabet, repeat=length)
    ]


def allowed(matcher):
    """The set of ids in the matcher's mask. The buffer starts full, so a word that is not written shows."""
    mask = matcher.vocabulary.new_mask()
    mask[:] = -1
    matcher.fill_mask(mask)
    return ids_in(mask)


def ids_in(mask):
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())
