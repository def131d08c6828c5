"""`lm.save` and `lm.load`."""

import pickle
import subprocess
import sys
from collections import Counter
from enum import Enum
from functools import reduce
from itertools import islice, product
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from pydantic import BaseModel, model_validator

import constrain as c
from bench.fuzz_states import outcomes, rewrite
from constrain import assistant, gen, models, select, user
from tests.chat.templates import ASKED, FAMILIES, model, reply
from tests.dsl.helpers import says
from tests.tiny_models import tiny_backend, tiny_folder

FIXTURE = Path(__file__).with_name("state-1.safetensors")
MORE = gen("more", regex="[a-z ]{20}")


def begin(lm, temperature=0.6):
    lm = lm.with_sampling_params({"seed": 3, "temperature": temperature, "logit_bias": {9: 1.5}})
    with user():
        lm += "Count <|im_end|> 🦉"
    with assistant():
        return lm + select([1, 2], name="n", list_append=True) + gen("text", regex="[a-z]{9}")


def go_on(lm):
    with user():
        lm += "And?"
    with assistant():
        lm += MORE
    return lm.compute_token_ids(), lm["more"], lm.log_prob("more")


@pytest.mark.parametrize("temperature", [0, 0.6])
def test_a_new_process_goes_on_bit_for_bit(tmp_path, temperature):
    lm = begin(models.Mock(cut_noise=1.0), temperature)
    lm.save(tmp_path / "state")
    code = (
        "import sys, constrain as c; lm = c.models.Mock(cut_noise=1.0).load(sys.argv[1]);"
        "lm += c.gen('more', regex='[a-z ]{20}'); print((lm.compute_token_ids(), lm.log_prob('more')))"
    )
    other = subprocess.run([sys.executable, "-c", code, tmp_path / "state"], capture_output=True, text=True)
    lm += MORE
    assert other.stdout == f"{lm.compute_token_ids(), lm.log_prob('more')}\n", other.stderr


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_saved_cache_spares_the_work_and_changes_no_bit(tmp_path, precision):
    lm = begin(models.from_backend(tiny_backend(precision=precision)))
    work = {}
    for cache in (False, True):
        lm.save(tmp_path / "state", cache=cache)
        fresh = models.from_backend(tiny_backend(precision=precision))
        assert go_on(fresh.load(tmp_path / "state")) == go_on(lm)
        work[cache] = fresh.engine.counters.tokens
    assert work[True] < work[False] - 10


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("policy", ["recompute", "shift"])
def test_a_text_that_has_outgrown_the_context_is_saved_with_its_cache(tmp_path, policy, exact):
    def model():
        backend = tiny_backend("yarn", context_size=32, exact=exact)
        return models.from_backend(backend, on_overflow=policy, keep_head=3)

    lm = begin(model()) + gen(regex="[0-9]{12}") + select([" cat", " car", " dog"], name="pet")
    assert len(lm.compute_token_ids()) > 48
    work = {}
    for cache in (False, True):
        lm.save(tmp_path / "state", cache=cache)
        loaded = model().load(tmp_path / "state")
        before = loaded.engine.counters.tokens
        step = gen("x", regex="[0-9]")
        assert (loaded + step).log_prob("x") == (lm + step).log_prob("x")
        work[cache] = loaded.engine.counters.tokens - before
    assert work[True] < work[False]
    assert loaded.probabilities("pet") == lm.probabilities("pet")


def test_the_first_format_still_opens():
    lm = models.Mock().load(FIXTURE)
    assert (
        str(lm)
        == f"<|im_start|>user\nCount <|im_end|> 🦉<|im_end|>\n<|im_start|>assistant\n{lm['n'][0]}{lm['text']}"
    )
    assert (lm.sampling_params["seed"], type(lm.value("n")[0])) == (3, int)
    assert str(lm + "").endswith("<|im_end|>\n")
    assert go_on(lm)[1].islower()


def test_an_exact_state_of_the_first_format_opens_with_its_cache():
    lm = models.Mock(exact=True).load(FIXTURE.with_name("state-1-exact.safetensors"))
    assert go_on(lm) == go_on(begin(models.Mock(exact=True)))


def test_the_second_format_still_opens():
    lm = models.Mock().load(FIXTURE.with_name("state-2.safetensors"))
    assert str(lm).endswith("<|im_start|>assistant\n<1 dog[false, true]eao é")
    assert (len(lm.compute_token_ids()), lm["note"], lm.value("pair")) == (49, {"a": [None]}, (False, True))
    assert lm.probabilities("pet") == pytest.approx({"cat": 0.824144, "dog": 0.175856}, abs=1e-5)
    assert (lm + "")["all"] == "<1 dog[false, true]eao é>"
    assert go_on(lm)[1].islower()


@pytest.mark.parametrize("origin", ["here", "another device", "the first release"])
def test_an_exact_cache_is_used_only_under_the_arithmetic_that_made_it(tmp_path, origin):
    def other_arithmetic(document, arrays):
        for name in arrays.keys() - {"cache.label", "cache.moved"}:
            arrays[name] = arrays[name] ^ (np.arange(arrays[name].shape[-1]) % 4 == 0).astype(np.uint8)
        document["arithmetic"] = "0" * 64
        if origin == "the first release":
            del document["arithmetic"], document["choices"], document["captures"]["n"][0]["choice"]

    lm, path = begin(models.from_backend(tiny_backend(exact=True))), tmp_path / "state"
    lm.save(path, cache=True)
    if origin != "here":
        rewrite(path, path, other_arithmetic, version="1" if origin == "the first release" else "2")
    fresh = models.from_backend(tiny_backend(exact=True))
    loaded = fresh.load(path)
    before = fresh.engine.counters.tokens
    str(loaded + gen(max_tokens=1))
    assert (fresh.engine.counters.tokens - before < len(lm.compute_token_ids())) == (origin == "here")
    assert go_on(loaded) == go_on(lm)


@pytest.mark.parametrize("heal", [True, False])
def test_probabilities_survive_and_cost_nothing_until_asked(tmp_path, heal):
    class Size(Enum):
        SMALL, LARGE = "small", "large"

    def program():
        lm = models.Mock(cut_noise=1.0, heal=heal) + "Pet: "
        lm += select(["cat", "car", "c"], name="pet") + " and " + c.capture(select([1, 2.5, 10]), "size")
        for _ in range(2):
            lm += " or " + select(["a", "é"], name="list", list_append=True, method="likelihood")
        return lm + select(list(Size), name="enum") + gen("free", max_tokens=2)

    lm, path = program(), tmp_path / "state"
    names = ["pet", "size", "list", "enum", "free"]
    [lm.log_prob(name) for name in names]
    passes = lm.engine.counters.passes
    lm.save(path)
    assert lm.engine.counters.passes == passes
    models.Mock(cut_noise=1.0).load(path).save(path)
    loaded = models.Mock(cut_noise=1.0).load(path)
    for name in names[:3]:
        assert repr(loaded.probabilities(name)) == repr(lm.probabilities(name))
    assert loaded.probabilities("pet").outside == lm.probabilities("pet").outside
    assert loaded.probabilities("enum") == {size.value: p for size, p in lm.probabilities("enum").items()}
    with pytest.raises(c.UsageError, match="loaded"):
        loaded.probabilities("free")


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ('[1, "a"]', tuple[int, str], (1, "a")),
        ('{"a": [[1.5]]}', dict[str, list[tuple[float]]], {"a": [(1.5,)]}),
        ("[true]", set[bool], {True}),
    ],
)
def test_plain_values_keep_their_types(tmp_path, text, schema, value):
    lm = says(text)
    (lm + c.json("x", schema=schema)).save(tmp_path / "state")
    assert repr(lm.load(tmp_path / "state").value("x")) == repr(value)


def test_open_blocks_go_on_with_or_without_their_statement(tmp_path):
    path = tmp_path / "state"
    with assistant(), c.block("all", opener="<", closer=">"):
        lm = models.Mock() + "a"
        lm.save(path)
        lm += "b"
    with user():
        lm += "c"
    with assistant(), c.block("all", opener="<", closer=">"):
        inside = models.Mock().load(path) + "b"
    without = models.Mock().load(path) + "b"
    for loaded in (inside, without):
        with user():
            loaded += "c"
        assert (loaded.compute_token_ids(), loaded["all"]) == (lm.compute_token_ids(), "<ab>")


def test_captures_keep_their_values_and_say_what_is_gone(tmp_path):
    class Empty(BaseModel):
        pass

    lm = says("[1]{}abcdef") + c.json("data") + c.json("typed", schema=Empty) + gen("cut", max_tokens=1)
    lm.set("note", {"a": [None]}).save(tmp_path / "state")
    loaded = lm.reset().load(tmp_path / "state")
    assert (loaded.value("data"), loaded["typed"], loaded["note"]) == ([1], "{}", {"a": [None]})
    assert (loaded.cut_short("cut"), loaded.log_prob("cut")) == (True, lm.log_prob("cut"))
    with pytest.raises(c.UsageError, match="parse its text"):
        loaded.value("typed")
    with pytest.raises(c.UsageError, match="loaded"):
        loaded.explain("cut")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": ["a"]}, "another tokenizer"),
        ({"precision": "int8"}, "in fp32, but this model is in int8"),
        ({"byte_patterns": "x"}, "another model"),
        ({"exact": True}, "exact=False"),
    ],
)
def test_another_model_is_refused(options, message):
    with pytest.raises(c.StateError, match=message):
        models.Mock(**options).load(FIXTURE)


def test_any_damage_is_refused(tmp_path):
    data, path = FIXTURE.read_bytes(), tmp_path / "state"
    cut = [data[:end] for end in range(0, len(data), 97)]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 7)]
    for damaged in [*cut, *flipped, b"\xef\xbb\xbf" + data, safetensors.numpy.save({})]:
        path.write_bytes(damaged)
        with pytest.raises(c.StateError, match=str(path)):
            models.Mock().load(path)
    path.write_bytes(data.replace(b'"version":"1"', b'"version":"9"'))
    for source, message in ((path, "version 9"), (tmp_path, "folder"), (tmp_path / "none", "no such file")):
        with pytest.raises(c.StateError, match=message):
            models.Mock().load(source)


def test_damage_behind_the_checksum_is_refused_or_harmless(tmp_path):
    counts = Counter(result for _, result in islice(outcomes(models.Mock(), tmp_path, seed=0), 150))
    assert counts.keys() == {"refused", "loaded"}


@pytest.mark.parametrize(
    ("place", "changes"),
    [
        (["context", "appends", -1], {"pending": [2], "loose": 1}),
        (["context", "appends", -1], {"pending": [350]}),
        (["context", "appends", 0], {"pieces": [["\ud800", False]]}),
        (["context", "feeds", 0], {"ids": "", "after": False}),
        (["blocks", 0], {"closer": [[7, "data"]]}),
        (["blocks", 0], {"start": -1}),
        (["captures", "text"], {"log_prob": "high"}),
        (["captures", "text"], {"literal": "__import__('os')"}),
        (["captures", "n", 0, "choice"], {"options": -1}),
        (["model"], {"precision": "x" * 999}),
    ],
)
def test_a_wrong_field_is_refused_when_it_is_read(tmp_path, place, changes):
    lm, path = models.Mock(tokens=["ab", "c", b"\xc3"], size=400), tmp_path / "state"
    begin(lm).save(path)
    rewrite(path, path, lambda document, _: reduce(getitem, place, document).update(changes))
    with pytest.raises(c.StateError, match=str(path)) as error:
        lm.load(path)
    assert len(str(error.value)) < 300


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    lm, path = models.Mock() + "old", tmp_path / "state"
    lm.save(path)
    with pytest.raises(c.StateError, match="cannot save 'x'"):
        lm.set("x", object()).save(path)
    with pytest.raises(c.StateError, match="no such folder"):
        lm.save(tmp_path / "missing" / "state")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(c.StateError, match="No space"):
        (lm + " and new").save(path)
    assert (list(tmp_path.iterdir()), str(lm.load(path))) == ([path], "old")


def test_a_transformers_model_goes_on_bit_for_bit_in_a_new_process(tmp_path):
    expected = []
    for precision, temperature, cache in product(("fp32", "int8"), (0, 0.6), (False, True)):
        lm = begin(models.Transformers(tiny_folder(), precision=precision), temperature)
        lm.save(tmp_path / f"{len(expected)}.{precision}", cache=cache)
        lm += MORE
        expected.append(str((lm.compute_token_ids(), lm.log_prob("more"))))
    code = """
import pathlib, sys, constrain as c
for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    lm = c.models.Transformers(sys.argv[1], precision=path.suffix[1:]).load(path)
    lm += c.gen("more", regex="[a-z ]{20}")
    print((lm.compute_token_ids(), lm.log_prob("more")))
"""
    other = subprocess.run(
        [sys.executable, "-c", code, tiny_folder(), tmp_path], capture_output=True, text=True
    )
    assert other.stdout.splitlines() == expected, other.stderr


def test_a_validator_that_fails_does_not_keep_a_state_from_being_saved(tmp_path):
    class Strict(BaseModel):
        @model_validator(mode="after")
        def look_up(self):
            raise KeyError("unknown")

    (says("{}") + c.json("x", schema=Strict)).save(tmp_path / "state")
    assert models.Mock("<s>{}<s>").load(tmp_path / "state")["x"] == "{}"


def with_tools(lm):
    tools = [{"name": "weigh", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}]
    history = [*ASKED, reply([("weigh", {"item": "<|im_end|>"})]), {"role": "tool", "content": "3"}]
    own = c.ReplyFormat(call="<call>$name $arguments</call>")
    history.append(reply([], "It", "Hm."))
    return lm.chat(history, tools, continue_final_message=True, reply_format=own, mood="calm") + gen(
        max_tokens=3
    )


def test_the_third_format_keeps_tools_variables_and_a_continued_message(tmp_path):
    lm = model("{{ mood }}" + FAMILIES["json between markers"])
    original = with_tools(lm)
    original.save(tmp_path / "state")
    for path in (tmp_path / "state", FIXTURE.with_name("state-3.safetensors")):
        loaded = lm.load(path)
        assert loaded.parse_reply("<call>weigh {}</call>")["tool_calls"] == [
            {"name": "weigh", "arguments": {}}
        ]
        assert go_on(loaded) == go_on(original)


def test_pickling_points_to_save():
    with pytest.raises(c.UsageError, match=r"lm\.save"):
        pickle.dumps(models.Mock())
