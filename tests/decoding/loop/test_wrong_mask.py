"""A wrong mask ends in a typed error, never in a loop or an invalid result."""

import pytest

from constrain import Matcher, MatchError, models, regex, select


@pytest.mark.parametrize("grammar", [select(["cat", "dog"]), regex("[a-z]{3}")])
def test_an_invalid_pick_raises(monkeypatch, grammar):
    monkeypatch.setattr(Matcher, "fill_mask", lambda self, out: out.fill(-1))
    with pytest.raises(MatchError, match="the mask allowed a token"):
        models.Mock(script=lambda context: {"7": 0.9}) + ">" + grammar
