"""`lm.margin`, on a model whose probabilities are known."""

import math

import pytest

from constrain import gen, models, regex, select
from constrain.errors import CaptureError, UsageError

NEXT = {
    ":": {"a": 0.4, "b": 0.1, "z": 0.45},
    "a": {"1": 0.5, "2": 0.2, "b": 0.25},
    "1": {",": 0.5, "2": 0.4},
}


@pytest.fixture
def lm():
    return models.Mock(tokens=["a"], script=lambda context: NEXT.get(context.text[-1])) + "Q:"


def test_each_capture_has_the_lead_of_its_own_closest_call(lm):
    done = lm + (select(["a", "b"], name="letter") + gen("number", regex="[12]+") + ",")
    assert (done["letter"], done["number"]) == ("a", "1")
    # The invalid "z" does not count, and the choice to end the number does.
    assert done.margin("letter") == pytest.approx(math.log(4), abs=1e-5)
    assert done.margin("number") == done.margin() == pytest.approx(math.log(5 / 4), abs=1e-5)


def test_the_choice_against_a_longer_option_counts(lm):
    done = lm + (select(["a", "ab"], name="x") + "1")
    assert done.margin("x") == pytest.approx(math.log(2), abs=1e-5)


def test_a_select_by_likelihood_leads_by_whole_options(lm):
    done = lm + select(["a2", "b"], name="x", method="likelihood", list_append=True)
    assert done.margin("x") == [pytest.approx(0, abs=1e-5)]


def test_no_choice_and_no_run(lm):
    assert (lm + select(["abc"], name="x")).margin("x") == math.inf
    with pytest.raises(CaptureError):
        lm.margin("x")
    with pytest.raises(UsageError, match="was set"):
        lm.set("x", "a").margin("x")
    with pytest.raises(UsageError, match="not generated"):
        lm.margin()


@pytest.mark.parametrize("how", [{"method": "likelihood"}, {"particles": 4}])
def test_a_searched_answer_is_not_called_safe(how):
    lm = models.Mock() + "Code: " + regex("[ab]{2}", name="code", **how)
    for key in ("code", None):
        with pytest.raises(UsageError, match="no margin"):
            lm.margin(key)
