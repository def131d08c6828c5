"""A slow matcher for regular trees, by sets of end offsets. It shares nothing with the engine."""

import functools
import itertools

import lark

from constrain.grammar import nodes


def tree_matches(node, text):
    @functools.cache
    def ends(node, start):
        match node:
            case nodes.Literal(data):
                return {start + len(data.decode())} if text.startswith(data.decode(), start) else set()
            case nodes.Chars(ranges):
                fits = start < len(text) and any(low <= ord(text[start]) <= high for low, high in ranges)
                return {start + 1} if fits else set()
            case nodes.Sequence(parts):
                return functools.reduce(after, parts, {start})
            case nodes.Choice(alternatives):
                return set().union(*(ends(alternative, start) for alternative in alternatives))
            case nodes.Intersection(parts):
                return set.intersection(*(ends(part, start) for part in parts))
            case nodes.Difference(base, excluded):
                return ends(base, start) - ends(excluded, start)
        assert type(node) is nodes.Repeat
        reached = functools.reduce(after, [node.body] * node.low, {start})
        for _ in range(len(text) if node.high is None else min(node.high - node.low, len(text))):
            reached = reached | after(reached, node.body)
        return reached

    def after(starts, node):
        return set().union(*(ends(node, start) for start in starts))

    return len(text) in ends(node, 0)


def all_texts(alphabet, longest):
    return [
        "".join(chars) for size in range(longest + 1) for chars in itertools.product(alphabet, repeat=size)
    ]


def random_regex(rng, atoms, depth=3, looks=True):
    """A pattern that Python's `re` takes, but for a repeated anchor now and then."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(atoms)
    first, second = (random_regex(rng, atoms, depth - 1, looks) for _ in range(2))
    quantifier = rng.choice(["*", "+", "?", "{2}", "{0,2}", "{2,}"]) + rng.choice(["", "", "?"])
    forms = [first + second] * 4 + [f"(?:{first}|{second})"] * 2 + [f"(?:{first}){quantifier}"] * 3
    if looks:
        behind = "".join(rng.choices(atoms, k=rng.choice([1, 1, 2])))
        forms += [f"(?{rng.choice('=!')}{first}){second}", f"{first}(?<{rng.choice('=!')}{behind})"]
    return rng.choice(forms)


def lark_accepts(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    except RuntimeError as error:
        # Lark 1.3 finds some texts that end in ignored text twice over, and then gives up on their tree.
        return "multiple start symbol items" in str(error)
    return True
