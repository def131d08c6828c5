"""Each cause is planted and must be named, and clean runs must raise nothing."""

import itertools
import math

import pytest

from constrain.audit import Case, suite
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings
from constrain.backends.mock import MockBackend
from constrain.decoding import Context
from constrain.decoding.loop import decoder as loop
from constrain.decoding.loop import drafts
from constrain.decoding.loop.sampling import Sampler
from constrain.decoding.spans.cursor import Cursor
from constrain.decoding.spans.output import Output
from constrain.matching import Matcher
from constrain.verify.prompts import check_prompt
from tests.audit.helpers import PET, PETS, examine, found, run, scripted
from tests.backends.transformers.test_tokenizers import toy_sentencepiece, wrapped


def plant_mask(monkeypatch, token):
    """Flip one bit of every mask."""
    fill = Matcher.fill_mask

    def wrong(self, out):
        fill(self, out)
        out.view("uint32")[token >> 5] ^= 1 << (token & 31)

    monkeypatch.setattr(Matcher, "fill_mask", wrong)


class StaleCache(MockBackend):
    """Answers every feed from what it cached for the first one."""

    cached = None

    def logits(self, feed):
        self.cached = self.cached or super().logits(feed)
        return self.cached


def test_a_clean_run_records_the_step_and_raises_nothing():
    result = run(scripted({"Pet:": PETS}))
    [step] = result.steps
    assert (result.answer, result.right, result.free_answer, result.flags) == (" cat", True, " cat", [])
    assert step.pick == step.top_valid == step.free_top
    assert step.margin == pytest.approx(math.log(2), abs=1e-5)
    assert step.valid_mass == pytest.approx(0.95, abs=1e-3)


@pytest.mark.parametrize("heal", [True, False])
@pytest.mark.parametrize("name", ["recall", "classification", "extraction"])
def test_clean_runs_of_every_suite_raise_no_fault_or_warning(name, heal):
    backend = MockBackend(exact=True)
    for case in suite(name, 4):
        # The trailing letter makes healing swap the prompt's last token now and then.
        result = run(
            backend, case.model_copy(update={"prompt": case.prompt + " a"}), heal=heal, max_tokens=24
        )
        assert result.error is None
        assert result.steps
        assert {flag.kind for flag in result.flags} <= {"note"}, result.flags


@pytest.mark.parametrize(("hidden", "answer"), [(" cat", " dog"), (" emu", " cat")])
def test_a_mask_that_hides_a_valid_token_is_a_fault_even_if_the_pick_survives(monkeypatch, hidden, answer):
    backend = scripted({"Pet:": PETS})
    plant_mask(monkeypatch, backend.tokenizer.ids[hidden.encode()])
    result = run(backend)
    assert result.answer == answer
    assert found(result)[0] == ("mask", "fault")
    assert f'hid the valid token "{hidden}"' in result.flags[0].detail
    assert "sampler" not in result.causes


def test_a_mask_that_lets_an_invalid_token_through(monkeypatch):
    backend = scripted({"Pet:": {**PETS, " fox": 0.04}})
    plant_mask(monkeypatch, backend.tokenizer.ids[b" fox"])
    result = run(backend)
    assert found(result) == [("mask", "fault")]
    assert 'let the invalid token " fox" through' in result.flags[0].detail


def test_a_sampler_that_takes_the_runner_up(monkeypatch):
    pick = Sampler.pick

    def second_best(self, logits, mask, *rest):
        top, mask = logits.best(mask)[0], mask.copy()
        mask.view("uint32")[top >> 5] ^= 1 << (top & 31)
        return pick(self, logits, mask, *rest)

    monkeypatch.setattr(Sampler, "pick", second_best)
    result = run(scripted({"Pet:": PETS}))
    assert result.answer == " dog"
    assert found(result)[0] == ("sampler", "fault")
    assert '" cat" was the top valid token' in result.flags[0].detail


@pytest.mark.parametrize("exact", [False, True])
def test_a_stale_cache(exact):
    backend = scripted({"Pet:": PETS, "Bird:": {" emu": 0.9, " cat": 0.01}}, kind=StaleCache, exact=exact)
    assert run(backend).flags == []
    result = run(backend, Case(prompt="Bird:", select=list(PETS)))
    assert result.answer == " cat"
    assert found(result) == [("numerics", "fault")]
    assert "stale cache" in result.flags[0].detail


def test_a_pick_that_depends_on_the_chunking():
    def script(context):
        return {" cat": 0.46, " dog": 0.44} if len(context.feed.cuts) == 1 else {" cat": 0.44, " dog": 0.46}

    backend = MockBackend(tokens=list(PETS), script=script)
    result = run(backend)
    assert found(result) == [("numerics", "warning")]
    assert result.steps[0].noise.flipped
    assert result.steps[0].noise.shift == pytest.approx(math.log(46 / 44), abs=1e-5)
    assert run(backend, probes=0).flags == []


def test_any_noise_in_an_exact_model_is_a_fault():
    assert run(scripted({"Pet:": PETS}, cut_noise=1e-4)).flags == []
    assert found(run(scripted({"Pet:": PETS}, cut_noise=1e-4, exact=True))) == [("numerics", "fault")]


BRACKETS = {
    "Go:": {"[up": 0.8, "[": 0.1},
    "[up": {"]": 0.9},
    "[": {"down": 0.9, "up": 0.05},
    "down": {"]": 0.9},
}


def test_a_shared_first_character_that_is_forced_as_its_own_token(monkeypatch):
    backend, case = scripted(BRACKETS), Case(prompt="Go:", select=["[up]", "[down]"])
    assert (run(backend, case).answer, run(backend, case).flags) == ("[up]", [])

    # Planted: the shared "[" is forced, whatever the model would write.
    lone, whole = backend.tokenizer.ids[b"["], backend.tokenizer.ids[b"[up"]
    holds = loop.holds

    def split_forced_text(_, matcher):
        return (lone,) if matcher.forced_bytes() == b"[" else (), ()

    monkeypatch.setattr(drafts, "split_forced_text", split_forced_text)
    # Only the free run's mask holds token 100.
    monkeypatch.setattr(
        loop, "holds", lambda mask, token: holds(mask, token) and (token != whole or holds(mask, 100))
    )
    result = run(backend, case)
    assert (result.answer, result.free_answer) == ("[down]", "[up]")
    assert found(result)[0] == ("boundary", "warning")


@pytest.mark.parametrize(
    ("wanted", "options", "named"),
    [
        (" cat", ["cat", "dog"], "a leading space"),
        ("Cat", ["cat", "dog"], "a capital"),
        (" Cat", ["cat", "dog"], "a leading space and a capital"),
    ],
)
def test_steering_names_what_the_model_wanted(wanted, options, named):
    result = run(
        scripted({"Pet:": {wanted: 0.9, "dog": 0.02, "cat": 0.01}}), Case(prompt="Pet:", select=options)
    )
    assert (result.answer, result.free_answer) == ("dog", None)
    assert found(result) == [("steered", "note")]
    assert result.steps[0].valid_mass == pytest.approx(0.03, abs=0.001)
    assert f"only for having {named}; valid tokens held 3%" in result.flags[0].detail


@pytest.mark.parametrize("wanted", ["\n", "<s>"])
def test_an_end_is_no_near_miss(wanted):
    result = run(scripted({"Pet:": {wanted: 0.9, "dog": 0.02}}), Case(prompt="Pet:", select=["cat", "dog"]))
    assert result.flags[0].cause == "steered"
    assert "invalid only" not in result.flags[0].detail


@pytest.mark.parametrize(
    "constraint",
    [{"select": ["carrot", "bus"]}, {"regex": "carrot|bus"}, {"lark": 'start: "carrot" | "bus"'}],
)
def test_myopia(constraint):
    table = {"Take:": {"car": 0.6, "bus": 0.3}, "car": {"rot": 0.01, "<s>": 0.98}}
    case = Case(prompt="Take:", **constraint)
    result = run(scripted(table), case)
    assert result.answer == "carrot"
    assert '"bus" (30%) is likelier than "carrot"' in next(
        f.detail for f in result.flags if f.cause == "myopia"
    )
    assert run(scripted(table | {"car": {"rot": 0.9}}), case).flags == []


def test_precision_is_judged_on_the_references_ids():
    case = Case(prompt="Go:", select=["ax", "ay", "bx", "by"])
    tokens, settings, trace = ["a", "b", "x", "y"], AuditSettings(model="mock"), ReferenceTrace()
    after = {"a": {"x": 0.9, "y": 0.1}, "b": {"x": 0.1, "y": 0.9}}
    assert (
        examine(scripted({"Go:": {"a": 0.6, "b": 0.4}, **after}, tokens), case, settings, trace=trace).answer
        == "ax"
    )

    result = examine(scripted({"Go:": {"a": 0.3, "b": 0.7}, **after}, tokens), case, settings, trace)
    assert result.answer == "by"
    assert [(flag.cause, flag.step) for flag in result.flags] == [("precision", 0)]
    first, second = result.on_reference
    assert (first.top_valid.text, second.top_valid.text) == ("b", "x")
    assert [first.kl, first.kl_valid] == pytest.approx(
        [0.6 * math.log(2) + 0.4 * math.log(4 / 7)] * 2, abs=1e-5
    )
    assert second.kl == 0


def test_a_model_with_other_ids_is_not_compared():
    settings, trace = AuditSettings(model="mock"), ReferenceTrace()
    examine(scripted({"Pet:": PETS}), PET, settings, trace=trace)
    result = examine(scripted({"Pet:": PETS}, ["zz"]), PET, settings, trace)
    assert (result.answer, result.on_reference, result.flags) == (" cat", [], [])


def test_a_token_that_does_not_continue_means_end_here():
    backend = scripted({"N:": {"4": 0.9}, "4": {",": 0.5, ".": 0.3, "2": 0.1, "<s>": 0.05}})
    result = run(backend, Case(prompt="N:", regex="[0-9]+"))
    assert (result.answer, result.free_answer, result.flags) == ("4", "4", [])
    assert result.steps[-1].pick.ends
    # The full stop would end it too, so the rival is the digit.
    assert result.steps[-1].margin == pytest.approx(math.log(5), abs=1e-5)


@pytest.mark.parametrize(
    ("observed", "cause", "step"),
    [
        ("[up]", None, None),
        (" [up]\n", None, None),
        ("[down]", "boundary", 0),
        ("[left]", None, 0),
        ("[u", "mask", None),
    ],
)
def test_another_engines_output(observed, cause, step):
    case = Case(prompt="Go:", select=["[up]", "[down]", "[left]"], observed=observed)
    seen = run(scripted(BRACKETS), case).observed
    assert (seen.agrees, seen.cause, seen.step) == ("up" in observed, cause, step)
    if step is not None:
        assert seen.margin == pytest.approx(math.log(8), abs=1e-5)


def test_an_observed_output_that_another_chunking_reproduces():
    def script(context):
        return {" cat": 0.5, " dog": 0.4} if len(context.feed.cuts) < 3 else {" cat": 0.4, " dog": 0.5}

    case = Case(prompt="Which is the pet:", select=list(PETS), observed="dog")
    seen = run(MockBackend(tokens=list(PETS), script=script), case).observed
    assert (seen.cause, seen.margin) == ("numerics", pytest.approx(math.log(1.25), abs=1e-5))


def test_a_run_that_feeds_the_model_other_text(monkeypatch):
    add = Output.add

    def wrong(self, *args, **options):
        add(self, *args, **options)
        self.buffer = self.buffer.truncated(len(self.buffer) - 1).extended([5])

    monkeypatch.setattr(Output, "add", wrong)
    assert ("boundary", "fault") in found(run(MockBackend(), Case(prompt="N:", regex="[0-9]{3}")))


def test_a_run_that_misses_a_place_to_end(monkeypatch):
    ending = Cursor.ending
    monkeypatch.setattr(Cursor, "ending", lambda self: None if self.matcher.text == b"4" else ending(self))
    result = run(scripted({"N:": {"4": 0.9}, "4": {",": 0.8, "2": 0.1}}), Case(prompt="N:", regex="[0-9]+"))
    assert result.answer == "42"
    assert ("mask", "fault") in found(result)


def test_a_stale_cache_that_leaves_the_pick_alone():
    backend = scripted({"Pet:": PETS, "Cat:": {" cat": 0.99, " dog": 1e-6}}, kind=StaleCache)
    run(backend)
    result = run(backend, Case(prompt="Cat:", select=list(PETS)))
    assert (result.answer, found(result)) == (" cat", [("numerics", "fault")])


def test_a_free_answer_that_is_a_longer_option_is_wrong():
    backend = scripted({"City:": {" New": 0.9}, " New": {" York": 0.9}})
    result = run(backend, Case(prompt="City:", select=[" New", " New York"], expected=" New"))
    assert (result.right, result.free_right) == (False, False)


@pytest.mark.parametrize(
    ("damage", "where"),
    [(lambda text: text[2:], '"My pet: "'), (str.rstrip, '" "'), (lambda text: text + "x", "past its end")],
)
def test_a_context_that_changes_the_prompt(monkeypatch, damage, where):
    append = Context.append
    monkeypatch.setattr(Context, "append", lambda self, text, **how: append(self, damage(text), **how))
    result = run(MockBackend(), Case(prompt="My pet: ", select=["a", "b"]))
    assert found(result)[0] == ("boundary", "fault")
    assert where in result.flags[0].detail


def test_a_context_that_loses_a_message(monkeypatch):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<|im_end|> Pet?"}]
    case, chat = Case(messages=turns, select=["a", "b"]), Context.chat
    assert "boundary" not in run(MockBackend(), case).causes
    monkeypatch.setattr(Context, "chat", lambda self, turns, *rest, **_: chat(self, turns[1:], *rest))
    assert found(run(MockBackend(), case))[0] == ("boundary", "fault")


@pytest.mark.parametrize("style", ["Prepend", "Metaspace"])
@pytest.mark.parametrize("text", ["sun fox ", " fox", "<s>sun</s>fox \n", "ﬁ e\u0301 fox"])
def test_a_tokenizer_that_respells_the_prompt_raises_no_alarm_and_hides_no_loss(style, text):
    tokenizer, vocabulary = wrapped(toy_sentencepiece(style))
    model = MockBackend(tokens=vocabulary.tokens, special_tokens=["<unk>"], eos="</s>", chat_template=None)
    model.tokenizer = tokenizer
    for context in (Context(model).append(text, special=True), Context(model).append(text)):
        assert check_prompt(model, context.ids, text) is None
        assert check_prompt(model, context.ids, text + " ")
        assert check_prompt(model, context.ids, "x" + text)


@pytest.mark.parametrize(
    "constraint",
    [{"lark": "start: /[ab]+/"}, {"regex": "[ab]*"}, {"select": ["a", "ab", "abb", "b", "ba"]}],
)
def test_any_valid_observed_output_is_explained(constraint):
    for prompt, observed in itertools.product(["x", "Go: ", "a"], ["a", "ab", "abb", "b", "ba"]):
        result = run(
            MockBackend(), Case(prompt=prompt, observed=observed, **constraint), max_tokens=4, probes=0
        )
        assert result.observed.agrees == (result.answer == observed)
        assert result.observed.cause != "mask"


_PAIR = {"type": "object", "properties": {"a": {"type": "number", "maximum": 1}, "b": {"const": "é"}}}


@pytest.mark.parametrize(
    ("constraint", "observed", "agrees", "is_invalid"),
    [
        ({"schema": _PAIR}, '{"b": "\\u00e9",\n "a": 5e-1}', True, False),
        ({"schema": _PAIR}, '{"b": "é", "a": 0}', False, False),
        ({"schema": _PAIR}, '{"a":0.00001}', False, False),
        ({"schema": _PAIR}, '{"a": 1E-5}', False, False),
        ({"schema": _PAIR}, '{"b": "é", "a": 2}', False, True),
        ({"schema": _PAIR}, '{"a": 0.5, "b": "é"} and more', False, True),
        ({"regex": "[0-9]+"}, "12\n", False, False),
        ({"lark": 'start: %json {"type": "array"}'}, "[1,\n  2]", False, False),
    ],
)
def test_only_an_invalid_observed_output_is_blamed_on_a_mask(constraint, observed, agrees, is_invalid):
    backend = MockBackend('<s>Go:{"a": 0.5, "b": "é"}', tokens=[])
    seen = run(backend, Case(prompt="Go:", observed=observed, **constraint), probes=0, max_tokens=30).observed
    assert (seen.agrees, seen.cause == "mask") == (agrees, is_invalid)


def test_an_end_token_is_no_near_miss():
    result = run(scripted({"Say:": {"<s>": 0.99}}), Case(prompt="Say:", regex=".{5}"))
    assert result.flags[0].detail.startswith("The model wanted to stop (99%); valid")
