"""The built-in suites. Case `n` depends on the seed and `n` alone, so a long run extends a shorter one."""

import random
import string
from collections.abc import Callable
from functools import partial
from numbers import Integral

from constrain._arguments import check_count, shown
from constrain.audit.cases.case import Case
from constrain.errors import UsageError

SUITES = ("recall", "classification", "extraction", "intents")
DEFAULT_COUNT = 100
DEFAULT_ENTRIES = 50

_CODES = [letter + other for letter in string.ascii_uppercase for other in string.ascii_uppercase]

# Each topic has subjects and what may be said of any of them. The last two of each lean toward another topic,
# since only close calls tell precisions apart.
_TOPICS = {
    "sports": (
        ("The goalkeeper", "A young sprinter", "The home team", "The tennis champion", "The club's coach"),
        ("won the final", "broke the season record", "trained for the cup", "signed a costly contract",
         "is out with a knee injury"),
    ),
    "business": (
        ("The bank", "A retail chain", "The airline", "A steel maker", "The firm's founder"),
        ("raised its profit forecast", "cut two hundred jobs", "bought a smaller rival",
         "sponsors a marathon", "opened a research lab"),
    ),
    "science": (
        ("An astronomer", "A team of physicists", "The geologist", "A chemistry student", "The observatory"),
        ("published a new theory", "measured a faint signal", "repeated an old experiment", "sold a patent",
         "studied how we sleep"),
    ),
    "health": (
        ("The hospital", "A family doctor", "The night nurse", "A rural clinic", "The surgeon"),
        ("treated a rare infection", "warned about the flu", "vaccinated the children", "raised its fees",
         "advised daily running"),
    ),
}  # fmt: skip
_WHEN = ("on Monday", "last week", "this spring", "in March", "again", "yesterday")

_NAMES = (
    "Amara",
    "Bruno",
    "Chen",
    "Dalia",
    "Emil",
    "Farah",
    "Goran",
    "Hana",
    "Ines",
    "Jonas",
    "Kofi",
    "Lena",
)
_CITIES = ("Lima", "Oslo", "Cairo", "Porto", "Hanoi", "Quito", "Riga", "Dakar", "Perth", "Kyoto")
_GOODS = ("lamps", "chairs", "books", "plates", "kettles", "towels")
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 16}, "age": {"type": "integer", "maximum": 120}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_ORDER = 'start: COUNT " " GOODS\nCOUNT: /[1-9][0-9]?/\nGOODS: ' + " | ".join(
    f'"{goods}"' for goods in _GOODS
)

# Each intent has requests, whose blanks are filled from `_BLANKS`. Some borrow the words of another intent.
_INTENTS = {
    "weather": (
        "will it rain in {city} {when}", "how cold is it in {city}", "do I need a coat {when}",
        "is it sunny enough for {dish} outside {when}", "will snow delay the trains to {city}",
    ),
    "music": (
        "play some {genre}", "put on a {genre} song by {name}", "I want to hear {genre} from {city}",
        "find a {genre} album for {when}", "turn up the {genre} while I cook {dish}",
    ),
    "travel": (
        "book a flight to {city} {when}", "find me a hotel in {city}", "when is the next train to {city}",
        "get {name} a ticket to {city}", "how do I get to the {genre} festival in {city}",
    ),
    "food": (
        "order {dish} for {when}", "how do I cook {dish}", "find a place that serves {dish} in {city}",
        "book a table for {name} and me {when}", "what goes well with {dish} on a cold day",
    ),
    "alarm": (
        "wake me up at {hour} {when}", "set an alarm for {hour}", "cancel my {hour} alarm",
        "ring at {hour} so I catch the bus to {city}", "wake {name} with {genre} at {hour}",
    ),
}  # fmt: skip
_BLANKS = {
    "city": _CITIES,
    "name": _NAMES,
    "when": ("today", "tomorrow", "tonight", "on Friday", "this weekend", "next week"),
    "dish": ("pizza", "noodles", "soup", "tacos", "pancakes", "curry", "dumplings"),
    "genre": ("jazz", "rock", "reggae", "opera", "techno", "folk", "blues"),
    "hour": ("six", "seven", "noon", "half past five", "eight", "nine"),
}
_EXAMPLES = (
    ("is a storm coming", "weather"),
    ("skip this track", "music"),
    ("I am hungry", "food"),
    ("rent a car at the airport", "travel"),
    ("snooze for ten minutes", "alarm"),
)


def suite(name: str, count: int = DEFAULT_COUNT, *, seed: int = 0, entries: int | None = None) -> list[Case]:
    """The first `count` cases of a built-in suite. `entries` is the length of each list in `recall`."""
    makers: dict[str, Callable[[random.Random, str], Case]] = {
        "recall": partial(_recall, DEFAULT_ENTRIES if entries is None else entries),
        "classification": _classification,
        "extraction": _extraction,
        "intents": _intent,
    }
    if not isinstance(name, str) or name not in makers:
        raise UsageError(f"no suite is called {shown(name)}; the built-in suites are {', '.join(SUITES)}")
    if entries is not None and name != "recall":
        raise UsageError(f"entries applies to the recall suite, not to {name}")
    if entries is not None and not (isinstance(entries, Integral) and 2 <= entries <= len(_CODES)):
        raise UsageError(f"entries must be from 2 to {len(_CODES)}, not {shown(entries)}")
    try:
        # This fails for an int too long to print, and for text with half of a surrogate pair.
        key = f"{name} {seed}".encode().decode()
    except ValueError:
        raise UsageError(f"seed must be a whole number of modest size, not {shown(seed)}") from None
    numbers = range(1, check_count("count", count) + 1)
    return [makers[name](random.Random(f"{key} {n}"), f"{name}-{n:03}") for n in numbers]


def _recall(entries: int, chance: random.Random, case_id: str) -> Case:
    codes = chance.sample(_CODES, entries)
    asked = chance.randrange(entries)
    listing = "".join(f"Entry {number:03}: {code}\n" for number, code in enumerate(codes, 1))
    return Case(
        id=case_id,
        prompt=f"{listing}\nWhich is {asked + 1:03}?\nEntry {asked + 1:03}:",
        select=[f" {code}\n" for code in codes],
        expected=f" {codes[asked]}\n",
    )


def _classification(chance: random.Random, case_id: str) -> Case:
    topics = chance.sample(sorted(_TOPICS), len(_TOPICS))
    topic = chance.choice(topics)
    headline = " ".join(chance.choice(words) for words in (*_TOPICS[topic], _WHEN))
    return Case(
        id=case_id,
        prompt=f"Topics: {', '.join(topics)}.\nNews: {headline}.\nTopic:",
        select=[f" {name}" for name in topics],
        expected=f" {topic}",
    )


def _intent(chance: random.Random, case_id: str) -> Case:
    intent = chance.choice(list(_INTENTS))
    words = {blank: chance.choice(fillers) for blank, fillers in _BLANKS.items()}
    shots = "".join(f"Request: {request}\nIntent: {label}\n\n" for request, label in _EXAMPLES)
    request = chance.choice(_INTENTS[intent]).format(**words)
    return Case(
        id=case_id,
        prompt=f"Intents: {', '.join(_INTENTS)}.\n\n{shots}Request: {request}\nIntent:",
        select=[f" {name}" for name in _INTENTS],
        expected=f" {intent}",
    )


def _extraction(chance: random.Random, case_id: str) -> Case:
    name, other = chance.sample(_NAMES, 2)
    age, other_age = chance.sample(range(18, 90), 2)
    count, goods = chance.randrange(2, 40), chance.choice(_GOODS)
    date = f"{chance.randrange(2001, 2030)}-{chance.randrange(1, 13):02}-{chance.randrange(1, 29):02}"
    city = chance.choice(_CITIES)
    story = f"On {date}, {name}, {age}, of {city} bought {count} {goods} from {other}, {other_age}."

    def asking(question: str) -> str:
        return f"{story}\n{question}\n"

    kind = chance.choice(("regex", "schema", "lark"))
    if kind == "regex":
        return Case(id=case_id, prompt=asking("Date of the sale:"), regex=r"\d{4}-\d\d-\d\d", expected=date)
    if kind == "lark":
        return Case(id=case_id, prompt=asking("Items bought:"), lark=_ORDER, expected=f"{count} {goods}")
    buyer = f'{{"name": "{name}", "age": {age}}}'
    return Case(id=case_id, prompt=asking("The buyer as JSON:"), schema=_PERSON, expected=buyer)
