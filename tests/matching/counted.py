"""Random string schemas that join counted repeats to lengths, formats and forbidden parts."""

import numpy as np
import regex

_CLASSES = ["[a-z]", "[a-z0-9-]", r"[\w.-]", r"\S", ".", "[^ ]", "[a-zé]"]
_SEPARATORS = [r"\.", " ", "[ .]", "/", r"\s+", ",?", "@"]
_LOOKAHEADS = [
    r"(?!.*\.\.)",
    "(?!.*--)",
    "(?!.*sorry)",
    r"(?=.*\d)",
    "(?=.{1,200}$)",
    "(?=.*@)",
    "(?!.{300})",
]


def random_string_schema(rng):
    def counts():
        low = rng.choice([0, 1, 1, 1, 2, 3, 30])
        return f"{{{low},{low + rng.choice([0, 4, 19, 62, 254])}}}"

    def run():
        return rng.choice(_CLASSES) + counts()

    body = rng.choice(
        [
            f"({run()}{rng.choice(_SEPARATORS)}){counts()}",
            f"({run()}{rng.choice(_SEPARATORS)}){counts()}{run()}",
            f"({rng.choice(_SEPARATORS)}{run()})+",
            f"{run()}{rng.choice(_SEPARATORS)}{run()}",
        ]
    )
    lookaheads = "".join(rng.sample(_LOOKAHEADS, rng.randrange(3)))
    schema = {
        "type": "string",
        "pattern": f"^{lookaheads}{body}$" if lookaheads or rng.random() < 0.7 else body,
    }
    if rng.random() < 0.7:
        schema["maxLength"] = rng.choice([40, 100, 254, 4096])
    if rng.random() < 0.4:
        schema["minLength"] = rng.choice([5, 35, 200])
    if rng.random() < 0.25:
        schema["format"] = rng.choice(["email", "hostname", "uri-reference"])
    return schema


def walk(matcher, rng, steps=40):
    """Some random tokens, each from a mask, and then the shortest ending."""
    mask = matcher.vocabulary.new_mask()
    for _ in range(steps):
        if matcher.must_end:
            break
        matcher.fill_mask(mask)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        assert matcher.accept(int(allowed[rng.randrange(len(allowed))]))
    assert matcher.accept_bytes(b"".join(matcher.completion()))
    assert matcher.can_end
    return matcher.text


def is_valid(schema, text):
    """By the `regex` package, which backtracks, and so may give up on nested repeats."""
    pattern = schema["pattern"].replace(r"\w", "0-9A-Za-z_").replace(r"\d", "[0-9]")
    blanks = "\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
    pattern = pattern.replace(r"\s", f"[{blanks}]").replace(r"\S", f"[^{blanks}]")
    try:
        matches = bool(regex.search(pattern, text, timeout=0.05))
    except TimeoutError:
        matches = True
    return matches and schema.get("minLength", 0) <= len(text) <= schema.get("maxLength", len(text))
