import pickle

import pytest

from constrain.backends.base import Feed, Shift
from constrain.errors import UsageError


def test_feeds_are_equal_when_ids_and_cuts_are():
    feed = Feed().then([1, 2]).then([]).then([3])
    assert (feed.ids, feed.cuts, len(feed)) == ((1, 2, 3), (2, 3), 3)
    assert {feed} == {Feed([1, 2, 3], [2, 3])}
    assert feed != Feed([1, 2, 3])
    assert feed.shifted(1, 1) != feed.then([1, 1])


def test_truncating_keeps_the_earlier_cuts():
    feed = Feed(range(6), [2, 5, 6])
    assert [feed.truncated(end).cuts for end in (0, 2, 3, 9)] == [(), (2,), (2, 3), (2, 5, 6)]


def test_a_shift_drops_ids():
    feed = Feed(range(6)).shifted(1, 2).then([9])
    assert feed.steps == [(0, 1, 2, 3, 4, 5), Shift(1, 2), (9,)]
    assert (feed.ids, feed.cuts, feed.is_shifted) == ((0, 3, 4, 5, 9), (4, 5), True)
    assert feed.truncated(2).ids == (0, 3)


def test_a_long_chain_is_pickled_and_freed_without_recursion():
    feed = Feed.from_steps([token] for token in range(30_000)).shifted(1, 2)
    assert pickle.loads(pickle.dumps(feed)) == feed


@pytest.mark.parametrize("cuts", [[], [2], [0, 3], [2, 2, 3], [4]])
def test_bad_cuts(cuts):
    with pytest.raises(UsageError, match="cuts"):
        Feed([1, 2, 3], cuts)
