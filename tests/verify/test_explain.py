"""`lm.explain`."""

import pytest

from constrain import byte_range, gbnf, gen, json, lark, models, regex, select, user
from tests.audit.helpers import PETS
from tests.verify.test_causes import plant_mask


def model(table):
    def script(context):
        return next((row for end, row in table.items() if context.text.endswith(end)), {"<s>": 0.99})

    return models.Mock(
        tokens=list(dict.fromkeys(token for row in table.values() for token in row)), script=script
    )


def test_a_clean_choice_is_a_sentence_and_a_table():
    explanation = (model({"Pet:": PETS}) + "Pet:" + select(list(PETS), name="pet")).explain("pet")
    sentence, _, header, _, row = str(explanation).splitlines()
    assert sentence == 'pet is " cat". Every pick was the top valid token, by 0.69 nats or more.'
    assert "Top valid" in header
    assert '" cat" 60%' in row
    assert explanation.causes == []


def test_it_names_the_space_and_escapes_html():
    lm = (
        model({"Pet:": {" <b>": 0.9, "dog": 0.02, "<b>": 0.01}}) + "Pet:" + select(["<b>", "dog"], name="pet")
    )
    explanation = lm.explain("pet")
    assert explanation.causes == ["steered"]
    assert explanation.valid_mass == pytest.approx(0.03, abs=0.001)
    assert "a leading space" in explanation.sentence
    assert "<b>" not in explanation._repr_html_()


def test_it_covers_one_capture_of_a_longer_grammar():
    table = {"Pet:": PETS, "by ": {"car": 0.6, "bus": 0.3}, "car": {"rot": 0.01, "<s>": 0.98}}
    lm = (
        model(table)
        + "Pet:"
        + (select(list(PETS), name="pet") + " by " + select(["carrot", "bus"], name="way"))
    )
    assert [step.pick.text for step in lm.explain("pet").steps] == [" cat"]
    assert lm.explain("pet").causes == []
    assert "myopia" in lm.explain("way").causes


@pytest.mark.parametrize(
    "verb",
    [
        lambda **how: regex('"(carrot|bus)"', name="x", **how),
        lambda **how: json("x", schema={"type": "string", "pattern": "^(carrot|bus)$"}, max_tokens=9, **how),
        lambda **how: lark('start: /"/ ("carrot" | "bus") /"/', name="x", **how),
        lambda **how: gbnf('root ::= ["] ("carrot" | "bus") ["]', name="x", **how),
    ],
)
def test_myopia_is_found_under_any_grammar_and_the_search_cures_it(verb):
    table = {"by ": {'"': 0.9}, ' "': {"car": 0.6, "bus": 0.3}, "bus": {'"': 0.9}, "rot": {'"': 0.9}}
    lm = model(table | {"car": {"rot": 0.01, "<s>": 0.98}}) + "by "
    assert r'"\"bus\"" (24%) is likelier than "\"carrot\"" (0.5%)' in (lm + verb()).explain("x").sentence
    cured = (lm + verb(method="likelihood")).explain("x")
    assert (cured.causes, cured.sentence.endswith("the likeliest valid text as a whole.")) == ([], True)
    assert (model(table | {"car": {"rot": 0.9}}) + "by " + verb()).explain("x").causes == []


def test_it_names_a_planted_fault(monkeypatch):
    plant_mask(monkeypatch, 0)
    explanation = (model({"Pet:": PETS}) + "Pet:" + select(list(PETS), name="pet")).explain("pet")
    assert explanation.sentence.startswith('pet is " dog". Mask: The mask hid the valid token " cat"')


@pytest.mark.parametrize(
    "grammar",
    [
        gen("x", max_tokens=6),
        gen("x", max_tokens=6, temperature=2.0),
        gen("x", stop=["e", "ab"], max_tokens=9) + "!",
        gen("x", regex="[a-m]{3,9}", stop="z"),
        gen("x", regex="[a-f]+", suffix="q", max_tokens=5),
        gen("y", regex="[a-z]{2}") + select(["one", "two", "three"], name="x", method="likelihood"),
        select(["b", "bc", "cd"], name="x", method="likelihood"),
        regex("[a-c]{2,3}", name="x", method="likelihood", max_nodes=2) + "!",
        regex("[a-c]*", name="x", particles=3),
        gen("x", banned=["e", "ab"], max_tokens=5) + "!",
        select(["", "b", "bc"], name="x"),
        json("x", schema={"type": "array", "items": {"type": "string"}, "minItems": 2}, max_tokens=12),
    ],
)
def test_no_feature_of_the_loop_raises_a_false_alarm(grammar):
    lm = models.Mock()
    with user():
        turn = lm + "<|im_end|> " + grammar
    for before in [lm + "a", lm + "Say: ", lm + "Then b", turn + "b" + grammar]:
        explanation = (before + grammar).explain("x")
        assert {flag.kind for flag in explanation.flags} <= {"note"}, explanation


def test_bytes_that_are_no_text_before_a_choice_are_no_fault():
    lm = models.Mock() + "a" + byte_range(b"\xff", b"\xff") + select([" a", " b"], name="x")
    assert "boundary" not in lm.explain("x").causes
