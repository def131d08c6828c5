"""What the schema tests share: matching without a model, and random schemas and values."""

import json

from constrain.errors import UnsatisfiableError
from constrain.matching import Matcher, Vocabulary
from constrain.schema import compile_schema

BYTES = Vocabulary([bytes([byte]) for byte in range(256)] + [b"<end>"], eos_ids=[256])


def acceptor(schema, **options):
    """A function that says whether a text is accepted. Unless told, whitespace and key order are free."""
    try:
        start = Matcher(
            BYTES,
            compile_schema(
                schema, **{"whitespace_flexible": True, "key_order": "any", "numbers": "any"} | options
            ),
        )
    except UnsatisfiableError:
        return lambda text: False

    def accepts(text):
        matcher = start.fork()
        return matcher.accept_bytes(text.encode()) and matcher.can_end

    return accepts


def check(schema, accepted, rejected, **options):
    accepts = acceptor(schema, **options)
    assert [text for text in accepted if not accepts(text)] == []
    assert [text for text in rejected if accepts(text)] == []


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


NAMES = ["a", "b", "c", "ab", 'é"']
_STRINGS = [*NAMES, "", "ba", "abc", "aaaa", "\n"]
_NUMBERS = [0, 1, 2, 3, -1, -4, 6, 10, 12, 0.5, 1.5, -2.25, 100]
_PATTERNS = ["a", "^a", "^.b", "^[ab]*$", "^..?$", "c|b", "^(a|c)$"]
_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def random_value(rng, depth=2):
    kind = rng.randrange(7 if depth else 3)
    if kind < 3:
        return rng.choice([_STRINGS, _NUMBERS, [None, True, False]][kind])
    if kind < 5:
        return [random_value(rng, rng.randrange(depth)) for _ in range(rng.randrange(5))]
    return {
        name: random_value(rng, rng.randrange(depth)) for name in rng.sample([*NAMES, "z"], rng.randrange(4))
    }


def random_schema(rng, depth=3, inside=False, theme=None):
    """Keywords about one kind of value tend to come together, so that they interact."""
    if rng.random() < 0.08:
        return rng.random() < 0.6
    if inside and rng.random() < 0.08:
        return {"$ref": "#"}
    if inside and rng.random() < 0.2:
        return {"enum": rng.sample(NAMES, rng.randint(1, 3))}
    theme = theme or rng.choice(["scalar", "array", "object", "object"] if depth else ["scalar"])

    def child():
        return random_schema(rng, max(depth - 2, 0), inside=True)

    def same():
        return random_schema(rng, depth - 1, inside, theme)

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def several(make):
        return lambda: [make() for _ in range(rng.randint(1, 3))]

    def counts(*keywords):
        return dict.fromkeys(keywords, lambda: rng.randrange(4))

    makers = {
        "scalar": {
            "type": lambda: rng.sample(_TYPES, rng.randint(1, 3)),
            "enum": several(lambda: random_value(rng, 1)),
            "pattern": lambda: rng.choice(_PATTERNS),
            "multipleOf": lambda: rng.choice([2, 3, 0.5, 0.75]),
            **counts("minLength", "maxLength"),
            **dict.fromkeys(
                ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.choice(_NUMBERS)
            ),
        },
        "array": {
            "type": lambda: "array",
            "prefixItems": several(child),
            "uniqueItems": lambda: rng.random() < 0.4,
            **dict.fromkeys(["items", "contains", "unevaluatedItems"], child),
            **counts("minItems", "maxItems", "minContains", "maxContains"),
        },
        "object": {
            "type": lambda: "object",
            "required": names,
            "properties": lambda: {name: child() for name in names()},
            "patternProperties": lambda: {rng.choice(_PATTERNS): child() for _ in range(2)},
            "dependentRequired": lambda: {name: names() for name in names()},
            **dict.fromkeys(["additionalProperties", "propertyNames", "unevaluatedProperties"], child),
            **counts("minProperties", "maxProperties"),
        },
    }[theme]
    schema = {keyword: makers[keyword]() for keyword in rng.sample(sorted(makers), rng.randint(1, 3))}
    if depth and rng.random() < 0.7:
        schema |= rng.choice(
            [
                lambda: {rng.choice(["allOf", "anyOf", "oneOf"]): several(same)()},
                lambda: {"not": same()},
                lambda: {
                    keyword: same() for keyword in rng.sample(["if", "then", "else"], rng.randint(2, 3))
                },
                lambda: {"dependentSchemas": {rng.choice(NAMES): same()}},
            ]
        )()
    return schema
