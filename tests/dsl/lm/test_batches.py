"""`lm.map` over stateful functions."""

import gc
import sqlite3
from contextlib import closing

import pytest

import constrain as c
from constrain import models


@c.guidance
def triage(lm, ticket, depth=2):
    with c.user():
        lm += f"Ticket {ticket}"
    with c.assistant():
        lm += "Team: " + c.select(["billing dept.", "support dept."], name="team")
        for _ in range(depth if lm["team"].startswith("b") else 1):
            lm += f" {lm['team']}: " + c.gen("notes", regex="[a-z]{4,8}", temperature=1, list_append=True)
        return lm + " Urgency: " + c.regex("[1-5]", name="urgency", method="likelihood")


def outcome(lm):
    return str(lm), lm.compute_token_ids(), lm["notes"], lm.log_prob("team"), lm.probabilities("team")


def test_functions_with_their_own_arguments_equal_single_runs_in_fewer_passes():
    programs = [triage(ticket, ticket % 3 + 1) for ticket in range(12)]
    lm, alone = models.Mock(exact=True), models.Mock(exact=True)
    rows, expected = lm.map(programs, batch_size=12), [alone + program for program in programs]
    assert lm.engine.counters.passes * 4 < alone.engine.counters.passes
    assert list(map(outcome, rows)) == list(map(outcome, expected))


def test_a_function_sees_the_errors_of_its_own_row_and_loses_no_other():
    @c.guidance
    def careful(lm, text):
        try:
            return lm + text + c.gen("x", regex="[0-9]{9}")
        except (c.ContextOverflowError, c.UsageError) as error:
            return lm.set("x", type(error).__name__)

    @c.guidance
    def broken(lm):
        return lm + (lm + "a" + c.gen("x", max_tokens=2)).no_such_thing

    lm = models.Mock(context_size=20, script=lambda context: [0.0] if "!" in context.text else None)
    programs = [careful("1"), careful("1" * 15), broken(), careful("!")]
    with pytest.warns(c.ConstrainWarning):
        first, long, failed, odd = lm.map(programs)
    assert (first["x"], long["x"], odd["x"]) == (
        (lm + programs[0])["x"],
        "ContextOverflowError",
        "UsageError",
    )
    assert isinstance(failed.__cause__, AttributeError)


def test_functions_run_on_the_callers_thread_and_may_use_other_models_and_maps():
    other = models.Mock("<s>?yes<s>")

    @c.guidance
    def noted(lm, key):
        lm += key + c.gen("x", max_tokens=2)
        database.execute("insert into seen values (?)", [key])
        inner = lm.map(["1", "2"], c.guidance(lambda lm: lm + c.gen(max_tokens=2))())
        return inner[1] + (other + "?" + c.gen("y"))["y"] + c.gen(max_tokens=1)

    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table seen (key)")
        lm = models.Mock()
        assert list(map(str, lm.map([noted("a"), noted("b")]))) == [str(lm + noted(key)) for key in "ab"]
        assert database.execute("select count(*) from seen").fetchone() == (4,)


def test_rows_may_go_on_from_one_unfinished_result():
    choose = c.guidance(lambda lm: lm + ">" + c.select(["one long option", "the other one"], name="x"))
    lm, step = models.Mock(exact=True), c.guidance(lambda lm: lm + c.gen(max_tokens=3))
    [base] = lm.map([choose()])
    expected = [(lm + choose() + prompt + step()).compute_token_ids() for prompt in "abc"]
    assert [row.compute_token_ids() for row in base.map(list("abc"), step())] == expected


def test_a_batch_does_not_change_the_bits_of_the_lm_that_it_goes_on_from():
    def passes_left_after(work):
        base = models.Mock() + ">" + c.select(["one long option", "the other one"], name="x")
        work(base)
        return base.engine._evaluated

    step = c.guidance(lambda lm: lm + " " + c.gen(max_tokens=3))
    assert passes_left_after(lambda lm: lm.map(["a", "b"], step())) == passes_left_after(
        lambda lm: lm.compute_token_ids()
    )


def test_an_interrupt_unwinds_every_row():
    unwound = []

    @c.guidance
    def row(lm, index):
        try:
            lm += f"{index}" + c.gen(regex="[a-z]", max_tokens=1)
            if index == 1:
                raise KeyboardInterrupt
            return lm + c.gen(regex="[a-z]{20}")
        finally:
            unwound.append(index)

    with pytest.raises(KeyboardInterrupt):
        models.Mock().map([row(index) for index in range(3)])
    gc.collect()
    assert sorted(unwound) == [0, 1, 2]
