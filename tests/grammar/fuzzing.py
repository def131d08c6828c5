"""Damaged inputs for each reader, and what counts as a fault in reading one."""

import re
import warnings

from constrain import ConstrainError, gbnf, gbnf_to_lark, lark
from constrain.grammar.regex import read_ecmascript, read_regex
from constrain.matching import text_matcher
from tests.grammar.walks import accepts, walk

READERS = {"regex": read_regex, "ecmascript": read_ecmascript, "lark": lark, "gbnf": gbnf}

_REGEXES = [
    r"^(?=.*\d)(?!.*--)[a-c\d_-]{2,8}$",
    r"(?i)(?P<word>ſtr|[^\Wa-f]+?)\b\s*(?:#.*)?",
    r"(?x) \x41 \u00e9 [\]\-^] | \N{DIGIT ONE} {1,3} # note",
    r"((?!ab).)*(?<![,;])\.\Z|(?#why)a*+b{,2}",
    r"(?ms)^a.$\n(?-i:B)[\b\0-\7]\101",
    r"\p{Lu}[[:alpha:]&&[^aeiou]]\u{1F989}\ud83e\udd89\cJ[^]\B",
]
_SEEDS = {
    "regex": _REGEXES,
    "ecmascript": _REGEXES,
    "lark": [
        'start: pair{NAME, "a".."c"} ("," item)~1..3 [";"]\n?item.2: NAME -> name\n  | "x"i /y+?z/s\n'
        'pair{key, value}: key value\nNAME: /\\b[a-c]+(?!:)/\n%ignore /#.*/\n%ignore " "',
        "%import common (INT, WS)\n%import common.C_COMMENT -> NOTE\n%ignore WS\n!start: (INT | _other)+\n"
        '_other: NOTE\n%extend INT: "0x"\n%override _other: NOTE? "!"\n%declare _INDENT',
        '%llguidance {"ignore_once": true}\nstart: a-b{1,2} <|end|> c d\na-b[capture, lazy]: /.*;/\n'
        'c[stop="!", max_tokens=5]: T\nd[suffix=/x+/, capture="e"]: S\nT: /[a-z]*/ & ~("a" | "b")\n'
        'S: %regex {"substring_words": "a b"}',
        'start: "=" (%json {"type": "integer"})* word\nword[temperature=0.5]: "" | /^a$/\n%ignore / +/',
    ],
    "gbnf": [
        'root ::= item ("," ws item){0,3} # list\nitem ::= [^\\x00-\\x1f,]+ | "(" root ")" | .\n'
        "ws ::= ([ \\t] ws)?",
        'root ::= (\n  Sum-1 |\n  <end> "\\u00e9\\n"\n)*\nSum-1 ::= Sum-1 "+" start | start\n'
        'start ::= [0-9a-]{2,} | ""',
    ],
}
_NOISE = [
    *'()[]{}|*+?\\^$.-,:"/%&~<>=!#_ \n\r\t\0019aAé🦉\ud800',
    "(?",
    "::=",
    "..",
    "->",
    "{2}",
    "99999999999",
]


def mutant(reader, rng):
    text = rng.choice(_SEEDS[reader])
    for _ in range(rng.choice([1, 1, 2, 4])):
        place, other = rng.randrange(len(text) + 1), rng.choice(_SEEDS[reader])
        start = rng.randrange(len(other))
        added = rng.choice(["", rng.choice(_NOISE), other[start : start + rng.randrange(12)]])
        text = text[:place] + added + text[place + rng.choice([0, 0, 1, 1, 3, 10]) :]
    return text


def fault_in(reader, text, rng):
    """What is wrong with how `text` is read; None if nothing is."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            grammar = READERS[reader](text)
            text_matcher(grammar)
            return (
                None
                if "<" in text and reader in ("lark", "gbnf")
                else _disagreement(reader, text, grammar, rng)
            )
        except ConstrainError as error:
            return f"a message of {len(str(error))} characters" if len(str(error)) > 400 else None
        except Exception as error:
            return repr(error)[:200]


def _disagreement(reader, text, grammar, rng):
    sample = walk(grammar, rng, 8)
    if reader == "gbnf" and not accepts(lark(gbnf_to_lark(text)), sample):
        return f"its Lark form refuses {sample!r}"
    if reader == "regex" and not re.search(r"\[:|&&|--[\[\\]|\\b\{", text):
        try:
            return None if re.fullmatch(text, sample) else f"re refuses {sample!r}"
        except (re.error, OverflowError):
            return None
    return None
