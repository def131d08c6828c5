"""Grammar values and verbs, with no model."""

import gc
import itertools
import pickle
import re
import weakref

import pytest

import constrain as c
from constrain import gen, regex, select
from constrain.dsl.values import markers

TEXTS = ["".join(letters) for size in range(6) for letters in itertools.product("ab-", repeat=size)]


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (select(["a", "ab", ""]), "a|ab|"),
        (select(["-", regex("a+"), "b" + c.optional("b")]), "-|a+|bb?"),
        (select(["a", "b-"], recurse=True), "(a|b-)+"),
        (c.zero_or_more("ab"), "(ab)*"),
        (c.one_or_more(select(["a", "b"]) + "-"), "([ab]-)+"),
        (c.exactly_n_repeats(c.any_char(), 3), "..."),
        (c.at_most_n_repeats("a", 2) + "b", "a{0,2}b"),
        (c.sequence(c.char_range("a", "b"), 2, 4), "[ab]{2,4}"),
        (c.one_or_more(c.any_char_but("a")), "[^a]+"),
        (c.one_or_more(c.char_set(r"a\-")), "[a-]+"),
        (c.char_set("a-b") + c.byte_range(b"-", b"a"), "[ab][-a]"),
        (c.prefix_tree(["aba", "b"], partial_matches=True), "|a|ab|aba|b"),
        (c.substring("ab-a"), "|ab|-|a|ab-|-a|ab-a"),
        (c.substring("aab", chunk="character"), "|a|b|aa|ab|aab"),
        (c.substring("ab-b", chunk=lambda text: iter([text[:3], text[3:]])), "|ab-|b|ab-b"),
        (gen(stop="-"), "[ab]*"),
        (gen(stop=["-", "bb"]), "(?!.*bb)[ab]*"),
        (gen(suffix="-"), "[ab]*-"),
        (gen(banned=["ab", "--"]), "(?!.*(ab|--)).*"),
        (gen(regex="[ab]+", banned_regex="(?i)A.A"), "(?!.*a.a)[ab]+"),
        (regex(re.compile("A+", re.IGNORECASE)), "a+"),
        (c.with_temperature(c.token_limit(c.text("a-"), 9), 1), "a-"),
        (c.string("") + f"a{select(['b', '-'])}{c.optional('a')}", "a[b-]a?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_grammar_matches_what_its_regex_does(grammar, pattern):
    assert [text for text in TEXTS if grammar.match(text)] == [t for t in TEXTS if re.fullmatch(pattern, t)]


def test_match_gives_captures():
    item = regex("[a-z]+", name="last") + gen("sizes", regex="[0-9]", list_append=True)
    match = c.capture(c.one_or_more(item), "all").match("ab1c2")
    assert match == {"last": "c", "sizes": ["1", "2"], "all": "ab1c2"}
    assert not match.partial


def test_match_takes_a_beginning_only_on_request():
    grammar = select(["yes", "no"], name="x") + "!"
    assert grammar.match("ye") is None
    assert grammar.match(b"yes", allow_partial=True).partial
    assert grammar.match("x", allow_partial=True) is None


def test_a_mismatch_names_its_place():
    with pytest.raises(c.MatchError, match="line 2, column 3, at 'x1'"):
        regex("é\n[0-9]+").match("é\n12x1", raise_exceptions=True)
    with pytest.raises(c.MatchError, match="'lo' must follow"):
        c.text("hello").match("hel", raise_exceptions=True)


def test_match_counts_bytes_against_max_tokens_only_on_request():
    assert gen(max_tokens=2).match("abc")
    assert gen(max_tokens=2).match("abc", enforce_max_tokens=True) is None


def test_forced_prefix():
    assert ("The " + select(["cart", "carp"])).forced_prefix() == "The car"


def test_a_matcher_takes_a_grammar():
    matcher = c.Matcher(c.Vocabulary([b"a", b"b", b"<e>"], eos_ids=[2]), "a" + select(["b"]))
    assert [matcher.accept(token) for token in (1, 0, 1, 2)] == [False, True, True, True]


def test_a_long_chain_of_joins_needs_no_deep_stack():
    grammar = c.text("")
    for _ in range(20_000):
        grammar += "a"
    assert (grammar + select(["b", "c"])).match("a" * 20_000 + "c")


def test_select_leaves_its_list_alone_and_takes_any_iterable():
    options = [1, 2.5, "x"]
    assert select(options).match("2.5")
    assert options == [1, 2.5, "x"]
    assert select(str(number) for number in range(100_000)).match("99999")


def test_no_text_can_pass_for_an_embedded_grammar():
    grammar = select(["a", "b"], name="x")
    marker = str(grammar)
    forged = re.sub("[0-9a-f]{16}", "0" * 16, marker, count=1)
    for text in (forged, f"{{{{G|{id(grammar)}|G}}}}"):
        assert str(c.models.Mock() + text) == text
    assert str(c.models.Mock() + c.text(marker)) == marker
    assert "x" in c.models.Mock() + marker


def test_a_pickled_grammar_embeds_like_any_other():
    grammar = select(["a", "b", 1], name="x") + "c"
    copy = pickle.loads(pickle.dumps([grammar, str(grammar)]))[0]
    assert c.optional(f"{copy}!").match("bc!")


def test_a_cut_marker_is_refused():
    with pytest.raises(c.UsageError, match="cut or edited"):
        c.models.Mock() + f"{gen()}"[:-5]


def test_a_loop_drops_its_own_embedded_grammars_and_no_others(monkeypatch):
    monkeypatch.setattr(markers, "KEPT_USED", 10)
    template = f"<{select(['a', 'b'])}>"
    assert c.optional(template).match("<a>")
    references, strings = [], []
    for index in range(50):
        grammar = select([index, "x"])
        references.append(weakref.ref(grammar))
        strings.append(f"={grammar}")
        c.optional(strings[-1] + "!")
    gc.collect()
    assert 10 <= sum(reference() is not None for reference in references) < 25
    assert c.optional(template).match("<b>")
    with pytest.raises(c.UsageError, match="keep the grammar in a variable"):
        c.optional(strings[0])


def test_a_used_f_string_keeps_its_grammars_while_the_program_holds_it(monkeypatch):
    monkeypatch.setattr(markers, "KEPT_USED", 10)
    templates = [f"{select([index, 'x'])}={gen(regex='y')}" for index in range(50)]
    first = weakref.ref(markers.split_markers(templates[0])[0])
    for _ in range(2):
        assert all(c.optional(each).match(f"{index}=y") for index, each in enumerate(templates))
    templates.clear()
    for _ in range(200):
        c.optional(f"={gen()}")
    assert first() is None


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: select([]), c.GrammarError, "at least one option"),
        (lambda: select("yes", "no"), c.UsageError, "list of options"),
        (lambda: select(["a", None]), c.UsageError, "option 1 of select .* not NoneType"),
        (lambda: select([gen]), c.UsageError, "gen: call it first"),
        (lambda: select(["\ud800"]), c.UsageError, "surrogate"),
        (lambda: select(["a"], list_append=True), c.UsageError, "needs a name"),
        (lambda: select(["a"], name=3), c.UsageError, "name of a capture"),
        (lambda: select(["a"], method="beam"), c.UsageError, "method"),
        (lambda: select([gen()], method="likelihood"), c.UsageError, "plain texts"),
        (lambda: regex("a("), c.GrammarError, "column 2|position 1|character 2"),
        (lambda: regex(r"[^\s\S]"), c.UnsatisfiableError, "no text"),
        (lambda: regex(None), c.UsageError, "pattern"),
        (lambda: gen(regex="cat", banned="a"), c.UnsatisfiableError, "banned"),
        (lambda: gen(stop=""), c.GrammarError, "stop must not match the empty"),
        (lambda: gen(stop_regex="a*"), c.GrammarError, "stop_regex must not match the empty"),
        (lambda: gen(stop=[1]), c.UsageError, "stop must be"),
        (lambda: gen(stop="a", stop_regex="b"), c.UsageError, "not both"),
        (lambda: gen(max_tokens=-1), c.UsageError, "max_tokens"),
        (lambda: gen(temperature=float("nan")), c.UsageError, "temperature"),
        (lambda: gen(top_p=2), c.UsageError, "top_p"),
        (lambda: gen(n=2), c.UsageError, "needs a name"),
        (lambda: gen("x", save_stop_text=True), c.UsageError, "needs a stop"),
        (lambda: gen(tool_choice="required"), c.UsageError, "need tools"),
        (lambda: gen(max_tool_calls=3), c.UsageError, "need tools"),
        (lambda: gen(stop=f"{gen()}"), c.UsageError, "stop is plain text"),
        (lambda: gen(suffix=f"{gen()}"), c.UsageError, "suffix is plain text"),
        (lambda: regex(f"a{gen()}"), c.UsageError, "regex is plain text"),
        (lambda: c.models.from_backend(c.models.Mock()), c.UsageError, "lm.engine"),
        (lambda: c.sequence("a", 3, 2), c.UsageError, "at least 3"),
        (lambda: c.substring("ab", chunk=lambda text: ["a"]), c.UsageError, "join"),
        (lambda: c.char_range("z", "a"), c.GrammarError, "in order"),
        (lambda: c.commit_point("a"), c.UsageError, "stop="),
        (lambda: f"{gen():>9}", c.UsageError, "no format"),
        (lambda: gen("x")["x"], c.UsageError, "add it to an lm"),
        (lambda: c.json(schema={"type": "strin"}), c.SchemaError, "type"),
        (lambda: c.json(schema=False), c.UnsatisfiableError, "no JSON"),
        (lambda: c.lark("start: missing"), c.GrammarError, "missing"),
        (lambda: c.lark('start: "a" start'), c.UnsatisfiableError, "no text"),
    ],
)
def test_bad_input_is_refused_when_the_grammar_is_built(build, error, message):
    with pytest.raises(error, match=message) as caught:
        build()
    assert len(str(caught.value)) < 300
