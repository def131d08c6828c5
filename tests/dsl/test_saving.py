"""`lm.save` and `lm.load`."""

import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import safetensors.numpy
from pydantic import BaseModel, model_validator

import constrain as c
from constrain import assistant, gen, models, select, user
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
    return lm.token_ids, lm["more"], lm.log_prob("more")


@pytest.mark.parametrize("temperature", [0, 0.6])
def test_a_new_process_goes_on_bit_for_bit(tmp_path, temperature):
    lm = begin(models.Mock(cut_noise=1.0), temperature)
    lm.save(tmp_path / "state")
    code = (
        "import sys, constrain as c; lm = c.models.Mock(cut_noise=1.0).load(sys.argv[1]);"
        "lm += c.gen('more', regex='[a-z ]{20}'); print((lm.token_ids, lm.log_prob('more')))"
    )
    other = subprocess.run([sys.executable, "-c", code, tmp_path / "state"], capture_output=True, text=True)
    lm += MORE
    assert other.stdout == f"{lm.token_ids, lm.log_prob('more')}\n", other.stderr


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


def test_the_first_format_still_opens():
    lm = models.Mock().load(FIXTURE)
    assert (
        str(lm)
        == f"<|im_start|>user\nCount <|im_end|> 🦉<|im_end|>\n<|im_start|>assistant\n{lm['n'][0]}{lm['text']}"
    )
    assert (lm.sampling_params["seed"], type(lm.value("n")[0])) == (3, int)
    assert str(lm + "").endswith("<|im_end|>\n")
    assert go_on(lm)[1].islower()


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
        assert (loaded.token_ids, loaded["all"]) == (lm.token_ids, "<ab>")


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
        expected.append(str((lm.token_ids, lm.log_prob("more"))))
    code = """
import pathlib, sys, constrain as c
for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    lm = c.models.Transformers(sys.argv[1], precision=path.suffix[1:]).load(path)
    lm += c.gen("more", regex="[a-z ]{20}")
    print((lm.token_ids, lm.log_prob("more")))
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
