"""Seeded random grammar trees over the letters a, b and c."""

from constrain.grammar import nodes
from tests.matching.oracle import all_strings


def word(rng, shortest=0, longest=3):
    return bytes(rng.choices(b"abc", k=rng.randint(shortest, longest)))


def counts(rng, finite):
    low = rng.choice([0, 0, 1, 2])
    return low, None if not finite and rng.random() < 0.5 else low + rng.randint(0, 2)


def leaf(rng):
    kind = rng.random()
    if kind < 0.5:
        return nodes.Literal(word(rng, longest=2))
    if kind < 0.8:
        low = rng.choice(b"abc")
        return nodes.Chars(((low, rng.randint(low, ord("c"))),))
    if kind < 0.92:
        return nodes.Options(tuple(word(rng) for _ in range(rng.choice([0, 2, 3, 40]))))
    return nodes.Substring(tuple(word(rng, longest=2) for _ in range(3)))


def pattern(rng, depth, finite, boolean=True):
    if depth == 0 or rng.random() < 0.15:
        return leaf(rng)
    first, second = (pattern(rng, depth - 1, finite, boolean) for _ in range(2))
    match rng.choice("ssccrr" + "id" * boolean):
        case "s":
            return nodes.Sequence((first, second))
        case "c":
            return nodes.Choice((first, second))
        case "r":
            return nodes.Repeat(first, *counts(rng, finite))
        case "i":
            return nodes.Intersection((first, pattern(rng, depth, finite=False)))
    return nodes.Difference(first, pattern(rng, depth - 1, finite=False))


def grammar(rng, depth, finite, rules=(), shared=None):
    shared = [] if shared is None else shared
    if depth == 0 or rng.random() < 0.15:
        if (rules or shared) and rng.random() < 0.45:
            return rng.choice([*rules, *rules, *shared])
        return nodes.Terminal(pattern(rng, rng.randint(0, 2), finite, boolean=finite))
    parts = tuple(grammar(rng, depth - 1, finite, rules, shared) for _ in range(rng.randint(2, 3)))
    node = rng.choice(
        [
            nodes.Sequence(parts),
            nodes.Sequence(parts[:2]),
            nodes.Choice(parts),
            nodes.Choice(parts),
            nodes.Repeat(parts[0], *counts(rng, finite)),
            nodes.Marked(parts[0], "label"),
        ]
    )
    shared.append(node)
    return node


def recursive_grammar(rng):
    rules = tuple(nodes.Rule(f"r{index}") for index in range(rng.randint(1, 3)))
    for rule in rules:
        rule.body = nodes.Choice(tuple(grammar(rng, rng.randint(0, 2), False, rules) for _ in range(2)))
    return rules[0]


def many_members(rng):
    """Enough keys for the parser to scan them as one terminal, and few at a time. Some begin others."""
    names = rng.sample([name + end for name in all_strings(b"ab", 5) for end in (b"", b"c")], 80)
    values = [nodes.EMPTY, nodes.Literal(b"ca"), nodes.Literal(b"cbb"), nodes.Literal(b"c")]
    required = rng.choice([None, 70, 79])
    named = tuple(
        nodes.NamedMember(name, rng.choice(values), required=index == required, needs=())
        for index, name in enumerate(names)
    )
    other = nodes.OtherMember(nodes.Options((b"cbc", b"cac", names[0])), nodes.EMPTY, required=False)
    opener, others = rng.choice([nodes.EMPTY, nodes.Literal(b"b")]), rng.choice([(), (other,)])
    return nodes.Members(named, others, opener, nodes.Literal(b","), rng.random() < 0.5, rng.randint(0, 2), 2)


def members(rng):
    """A list whose keys end in `c`, with few enough other keys to write out."""
    names = rng.sample([b"ac", b"bc", b"aac", b"abc", b"c"], rng.randint(0, 3))
    low = rng.choice([0, 0, 1, 2])
    values = [nodes.EMPTY, nodes.EMPTY, nodes.Literal(b"a"), nodes.Options((b"", b"b")), nodes.NOTHING]
    named = tuple(
        nodes.NamedMember(
            name,
            rng.choice(values),
            required=rng.random() < 0.25,
            needs=tuple(index for index in range(len(names)) if low < 2 and rng.random() < 0.15),
        )
        for name in names
    )
    others = ()
    if rng.random() < 0.5:
        keys = nodes.Options((b"bbc", b"bac", *rng.sample([b"ac", b"bc", b"c"], 2)))
        others = (nodes.OtherMember(keys, rng.choice(values), required=rng.random() < 0.25),)
    opener = rng.choice([nodes.EMPTY, nodes.Literal(b"b")])
    high = rng.choice([None, None, 1, 2, 3])
    return nodes.Members(named, others, opener, nodes.Literal(b","), rng.random() < 0.5, low, high)
