"""Each check passes on a sound model, and fails when its own defect is planted."""

import argparse
import itertools
import shutil

import pytest
import torch
from tokenizers import Tokenizer, normalizers

from constrain import UsageError
from constrain.audit import doctor
from constrain.audit.doctor.checks import Verdict, examine
from constrain.audit.run import precisions
from constrain.backends.transformers import TransformersBackend
from constrain.backends.transformers.stock.rotary import Rotary
from tests.tiny_models import tiny_backend, tiny_folder

TOKENS = 24


def run(*arguments):
    parser = argparse.ArgumentParser()
    doctor.add_arguments(parser)
    return doctor.run(parser.parse_args(["--tokens", str(TOKENS), *arguments]))


def cells(output):
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"
    ]
    return {
        (row[0], label): cell for row in rows[2:] for label, cell in zip(rows[0][1:], row[1:], strict=True)
    }


def with_verdict(backend, verdict):
    return {name for name, finding in examine(backend, TOKENS).items() if finding.verdict is verdict}


def disturb(backend, change):
    """Adds `change(hidden)` to a feature of the last layer's output."""

    def hook(module, inputs, hidden):
        hidden[..., 0] += change(hidden)

    backend.model.model.norm.register_forward_hook(hook)
    return backend


@pytest.mark.gpu
def test_stock_int8_moves_and_exact_does_not(capsys):
    assert run("--model", tiny_folder(), "--precisions", "fp32,int8") == 0
    output = capsys.readouterr().out
    table = cells(output)
    for check in ("chunking", "batch mates"):
        assert table[check, "fp32"].startswith("ok")
        assert table[check, "int8"].startswith("WARN")
        assert table[check, "fp32 exact"] == table[check, "int8 exact"] == "ok"
    assert len(table) == 6 * 4
    assert f"torch {torch.__version__.partition('+')[0]}" in output


def test_a_model_with_memory_fails_reruns(monkeypatch, capsys):
    calls = itertools.count()
    backend = disturb(tiny_backend(), lambda _: 1e-3 * next(calls))
    monkeypatch.setattr(precisions, "load", lambda *_: backend)
    assert run("--model", "any", "--precisions", "fp32") == 1
    output = capsys.readouterr().out
    assert cells(output)["reruns", "fp32"].startswith("FAIL")
    assert cells(output)["reruns", "fp32 exact"] == "n/a"
    assert output.count("cannot be made exact") == 1


@pytest.mark.parametrize("exact", [False, True])
def test_a_model_that_sees_its_cuts_fails_chunking(exact):
    backend = disturb(tiny_backend("cohere", exact=exact), lambda hidden: 1.0 * (hidden.shape[1] == 1))
    assert "chunking" in with_verdict(backend, Verdict.FAIL if exact else Verdict.WARN)


@pytest.mark.parametrize("exact", [False, True])
def test_a_model_that_sees_other_rows_fails_batch_mates(exact):
    backend = tiny_backend("cohere", exact=exact)
    assert not with_verdict(backend, Verdict.FAIL) | with_verdict(backend, Verdict.WARN)
    disturb(backend, lambda hidden: 1.0 * (hidden.shape[:2].numel() > TOKENS))
    assert with_verdict(backend, Verdict.FAIL if exact else Verdict.WARN) == {"batch mates"}


def test_a_cache_that_loses_bits_fails_save_and_restore(monkeypatch):
    def lossy(self, feed, export=TransformersBackend.export_cache):
        arrays = {name: array.copy() for name, array in export(self, feed).items()}
        for name in arrays.keys() - {"label", "moved"}:
            arrays[name][..., 1::4] = 0
        return arrays

    monkeypatch.setattr(TransformersBackend, "export_cache", lossy)
    assert with_verdict(tiny_backend(), Verdict.FAIL) == {"save and restore"}


def test_error_that_piles_up_fails_cache_shifts(monkeypatch):
    def drifting(self, slots, moved, move_back=Rotary.move_back, calls=itertools.count()):  # noqa: B008
        move_back(self, slots, moved)
        slots.keys[0].mul_(1 + 1e-3 * next(calls))

    monkeypatch.setattr(Rotary, "move_back", drifting)
    assert with_verdict(tiny_backend(), Verdict.FAIL) == {"cache shifts"}


def test_keys_turned_wrongly_warn_in_cache_shifts(monkeypatch):
    backend = tiny_backend()
    backend.model.lm_head.weight.data *= 4
    assert not with_verdict(backend, Verdict.WARN)
    monkeypatch.setattr(Rotary, "move_back", lambda self, slots, _: [keys.neg_() for keys in slots.keys])
    assert with_verdict(backend, Verdict.WARN) == {"cache shifts"}


def test_a_tokenizer_that_lowercases_fails_the_round_trip(tmp_path, capsys):
    folder = shutil.copytree(tiny_folder("gpt2"), tmp_path / "a|`b")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert run("--model", str(folder), "--precisions", "fp32") == 1
    output = capsys.readouterr().out
    assert {check for (check, _), cell in cells(output).items() if "FAIL" in cell} == {"tokenizer round trip"}
    assert cells(output)["cache shifts", "fp32"] == "n/a"
    assert "'Hello, World.' comes back as 'hello, world.'" in output


def test_nan_logits_fail_by_name():
    findings = examine(disturb(tiny_backend(), lambda _: torch.nan), TOKENS)
    assert findings["reruns"].verdict is Verdict.FAIL
    assert "nan" in findings["reruns"].note
    assert findings["tokenizer round trip"].verdict is Verdict.OK


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--precisions", "fp32,int7"], "int7"),
        (["--precisions", "int8+exact"], "leave out"),
        (["--model", ""], "needs --model"),
        (["--tokens", "3"], "at least 16"),
        (["--tokens", "600"], "at most 504"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        run("--model", tiny_folder(), *arguments)
