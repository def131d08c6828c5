"""Text that outgrows the model's context."""

import pytest

from constrain.backends.base import Feed, Shift
from constrain.backends.mock import MockBackend
from constrain.decoding import Context, Settings, generate, score_options
from constrain.errors import ContextOverflowError, NumericsError, UsageError
from tests.decoding.toys import gen, generate_many, join, run, select

DIGITS = gen(regex="[0-9]{30}")


def test_overflow_is_an_error_before_the_model_runs():
    model = MockBackend(context_size=16)
    with pytest.raises(ContextOverflowError, match="17 tokens"):
        run(model, DIGITS, "1" * 15 + "a")
    assert model.counters.passes == 0


def test_a_text_that_just_fits():
    assert run(MockBackend(context_size=8), join(select("12"), "345", select("12")), "000").text[1:4] == "345"


@pytest.mark.parametrize("policy", ["recompute", "shift"])
@pytest.mark.parametrize("prompt", ["abcdefgh!", "!" * 70])
def test_the_model_sees_the_head_and_the_recent_tail(policy, prompt):
    model = MockBackend(context_size=16)
    result = generate(Context(model).append(prompt), DIGITS, Settings(on_overflow=policy, keep_head=3))
    ids = result.context.finished().ids
    for index, step in enumerate(result.steps()):
        seen, before = step.feed.ids, ids[: len(ids) - 30 + index]
        assert min(len(before), 10) <= len(seen) <= 16
        assert seen == before[:3] + before[3 - len(seen) :]
        assert step.log_prob == pytest.approx(model.evaluate(Feed(seen)).log_probs([step.token])[0])
    assert any(isinstance(each, Shift) for each in result.steps()[-1].feed.steps) == (policy == "shift")
    assert model.counters.passes <= 31


@pytest.mark.parametrize("policy", ["recompute", "shift"])
def test_the_window_does_not_depend_on_where_runs_end(policy):
    model, overflow = MockBackend(context_size=16, cut_noise=1.0), Settings(on_overflow=policy)
    context = start = Context(model).append("!")
    for _ in range(6):
        context = generate(context, gen(regex="[0-9]{5}"), overflow).context
        context = Context.from_json(model, context.to_json())
        assert sum(score_options(context, [b"1234", b"5"], overflow).probabilities) == pytest.approx(1)
    assert context.ids == generate(start, DIGITS, overflow).context.finished().ids


def test_settings_that_cannot_work():
    model = MockBackend(context_size=16)
    with pytest.raises(UsageError, match="keep_head"):
        generate(Context(model), DIGITS, Settings(on_overflow="recompute", keep_head=16))
    model.can_shift = False
    with pytest.raises(UsageError, match="recompute"):
        generate(Context(model), DIGITS, Settings(on_overflow="shift"))


def test_a_failing_row_does_not_lose_the_others():
    def script(context):
        if "!" in context.text:
            raise NumericsError("planted")

    model = MockBackend(context_size=16, script=script)
    prompts = ["1", "2" * 14, "!", "3" * 40, "4"]
    results = dict(
        generate_many((Context(model).append(each), gen(regex="[0-9]{5}"), Settings()) for each in prompts)
    )
    kinds = [type(results[index]).__name__ for index in range(5)]
    assert kinds == ["Result", "ContextOverflowError", "NumericsError", "ContextOverflowError", "Result"]
