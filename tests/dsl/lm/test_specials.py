"""Special tokens in reasoning and at the start of a turn."""

import pytest

import constrain as c
from constrain import gen
from tests.chat.templates import ASKED, OPENING, model, template
from tests.dsl.helpers import specials

DROPPING = template("<think>", text="{{ m.content.split('</think>')[-1] }}")
SAID = "<think>hm</think>Yes"


def says(text=SAID):
    return model(DROPPING, [text]).chat(ASKED)


@c.guidance(stateless=True)
def thoughts(lm):
    return lm + c.reasoning("why") + c.optional(thoughts())


@pytest.mark.parametrize(
    "nest",
    [
        c.optional,
        c.one_or_more,
        lambda inner: c.select([inner, "-"]),
        lambda inner: c.capture(c.token_limit(inner, 20), "all"),
        lambda _: thoughts(),
    ],
)
def test_reasoning_keeps_its_special_markers_inside_any_verb(nest):
    out = says() + (nest(c.reasoning("why")) + c.select(["Yes", "No"]))
    assert (out["why"], specials(out)[-2:]) == ("hm", ["<think>", "</think>"])


@pytest.mark.parametrize(
    "options", [{}, {"stop": "."}, {"banned": "no"}, {"suffix": "."}, {"max_tokens": 20}]
)
def test_a_turn_that_opens_with_a_special_token_is_not_empty(options):
    assert (says() + gen("x", **options))["x"] == SAID


def test_any_other_special_token_still_ends_the_text():
    assert (says("So" + SAID) + gen("x"))["x"] == "So"
    assert (says() + gen("x", stop="<think>"))["x"] == ""
    assert (says() + c.special_token("<think>") + gen("x"))["x"] == "hm"


def test_the_template_sees_an_earlier_turns_markers_but_not_their_spelling():
    thought = (says() + c.reasoning() + gen()).chat(ASKED)
    assert OPENING + "Yes<|im_end|>" in str(thought)
    assert OPENING + SAID in str((says() + SAID).chat(ASKED))


def test_a_rewritten_turn_keeps_the_special_token_that_follows_it():
    lm = model(template("", text="{{ m.content.split('<|imp')[0] }}")).chat(ASKED) + "a<|important"
    assert specials(lm.chat(ASKED)).count("<|im_end|>") == 3
