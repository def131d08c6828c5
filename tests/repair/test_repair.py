"""Whole repairs of a tiny model."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from constrain import cli, gen, models, select
from constrain.audit import read_report
from constrain.audit.report.files import write_pages
from constrain.errors import CaseError, ModelError, ReportError, UsageError
from constrain.repair import RepairReport, final_audit, repair, runner, unrelated
from constrain.repair.folder import work_folder
from constrain.repair.weights import adapter, layers
from tests.tiny_models import tiny_folder, tiny_tokenizer

OPTIONS = list("abcdefghijkl")
QUICK = {"reference": "fp32", "verify": 0, "heal": False}


def cases(count):
    chance = random.Random(0)
    texts = sorted({"".join(chance.choices("mnopqrs", k=5)) for _ in range(2 * count)})
    return [{"prompt": f"The answer: {text}", "select": OPTIONS} for text in chance.sample(texts, count)]


@torch.no_grad()
def valid_log_probs(model, prompts):
    ids = [tiny_tokenizer()(prompt, return_tensors="pt").input_ids.to(model.device) for prompt in prompts]
    logits = torch.stack([model(each).logits[0, -1] for each in ids]).float().cpu()
    return logits[:, tiny_tokenizer().convert_tokens_to_ids(OPTIONS)].log_softmax(1)


def keeping(monkeypatch, *names):
    monkeypatch.setattr(runner, "helps", lambda step, before: step.name in names)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """Plots and collections would take most of the time."""
    monkeypatch.setattr("constrain.audit.run.runner.write_pages", lambda *arguments: None)
    monkeypatch.setattr(final_audit, "write_pages", lambda *arguments: None)
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(unrelated, "PASSAGES", ["The cat and the dog are pets."])


def test_the_command_repairs_and_its_figures_hold_in_plain_transformers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(final_audit, "write_pages", write_pages)
    (file := tmp_path / "cases.json").write_text(json.dumps(cases(200)))
    out = tmp_path / "out"
    flags = ["--reference", "fp32", "--no-heal", "--verify", "1", "--seed", "3", "--margin-rate", "5%"]
    assert cli.main(["repair", str(file), "--model", tiny_folder(), "--out", str(out), *flags]) == 0
    printed = capsys.readouterr()
    assert f"The repaired model is {out}." in printed.out
    assert "rounding: 2/2" in printed.err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["cases.json", "out"]
    assert ".partial" not in (out / "audit/report.html").read_text(encoding="utf-8")

    report, final = (
        RepairReport.model_validate_json((out / "repair.json").read_bytes()),
        read_report(out / "audit"),
    )
    assert [each.case.id for each in final.results] == report.split.test
    assert not {*report.split.test} & {*report.split.calibration, *report.split.validation}
    assert final.precisions[1].decision.next == f"use {out} in its place"
    prompts = [each.case.prompt for each in final.results]
    wanted, found = (
        valid_log_probs(AutoModelForCausalLM.from_pretrained(each), prompts) for each in (tiny_folder(), out)
    )
    changed, (plain, rounded) = wanted.argmax(1) != found.argmax(1), report.test
    assert rounded.changed.count == changed.sum() < plain.changed.count
    assert rounded.against_plain.gained - rounded.against_plain.lost == plain.changed.count - changed.sum()
    assert min(plain.unrelated_kl, rounded.unrelated_kl) > 0

    lm = models.Transformers(out, heal=False)
    margins = torch.tensor([(lm + each + select(OPTIONS, name="x")).margin("x") for each in prompts])
    torch.testing.assert_close(margins, -found.topk(2).values.diff()[:, 0], atol=1e-3, rtol=0)
    assert report.margin.deferred.count == (margins < report.margin.threshold).sum()
    assert report.margin.changed.count == (changed & (margins >= report.margin.threshold)).sum()
    assert cli.main(["replay", str(out / "audit"), report.split.test[0], "--precision", "rounded"]) == 0


def test_a_stopped_repair_resumes_to_the_same_bits(tmp_path, monkeypatch):
    keeping(monkeypatch, "rounded", "adapted")
    monkeypatch.setattr(adapter, "_SAVE_SECONDS", 0)
    options = QUICK | {"adapter": True, "adapter_steps": 3}
    whole = repair(cases(40), tiny_folder(), out=tmp_path / "whole", **options)

    calls = []

    def interrupt(module, name, at):
        original = getattr(module, name)

        def counted(*arguments, **keywords):
            calls.append(name)
            if calls.count(name) == at:
                raise KeyboardInterrupt
            return original(*arguments, **keywords)

        monkeypatch.setattr(module, name, counted)

    interrupt(layers, "round_matrices", 6)
    interrupt(adapter, "_cross_entropy", 3)
    interrupt(runner, "unrelated_kl", 1)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            repair(cases(40), tiny_folder(), out=tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
    assert repair(cases(40), tiny_folder(), out=tmp_path / "out", **options).test == whole.test
    # A layer has four groups of matrices. Only the layer and the step in hand are done again.
    assert (calls.count("round_matrices"), calls.count("_cross_entropy")) == (6 + 4, 3 + 1)
    for name in ("model.safetensors", "adapter/adapter_model.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.gpu
def test_both_steps_lower_the_divergence_on_this_device(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    keeping(monkeypatch, "rounded", "adapted")
    report = repair(cases(120), tiny_folder(), out=tmp_path / "out", adapter=True, adapter_steps=10, **QUICK)
    plain, rounded, adapted = (step.kl for step in report.validation)
    assert max(rounded, adapted) < 0.8 * plain


@pytest.mark.parametrize("precision", ["fp4", "int8"])
def test_an_adapter_on_the_plain_weights(tmp_path, monkeypatch, precision):
    from peft import PeftModel

    keeping(monkeypatch, "adapted")
    monkeypatch.setattr(adapter, "_PEAK_RATE", 3e-3)
    out, steps = tmp_path / "out", 15 if precision == "fp4" else 2
    report = repair(cases(80), tiny_folder(), precision, out=out, adapter=True, adapter_steps=steps, **QUICK)
    assert [each.name for each in report.test] == [precision, "adapted"]
    assert json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        out
    )
    moved = Path(shutil.move(out, tmp_path / "moved"))
    lm = models.Transformers(moved / "adapter", exact=True, heal=False, device="cpu")
    assert lm.engine.uses_runtime
    if precision == "fp4":
        assert report.validation[2].kl < 0.8 * report.validation[0].kl
        with_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(moved), moved / "adapter")
        [wanted] = -valid_log_probs(with_peft, ["The answer: m"]).topk(2).values.diff()[0]
        assert (lm + "The answer: m" + select(OPTIONS)).margin() == pytest.approx(float(wanted), abs=1e-3)


def test_when_nothing_helps_nothing_is_written(tmp_path, monkeypatch, capsys):
    def nonsense(weights, *others):
        return round_matrices([-each for each in weights], *others)

    round_matrices = layers.round_matrices
    monkeypatch.setattr(layers, "round_matrices", nonsense)
    (file := tmp_path / "cases.json").write_text(json.dumps(cases(40)))
    assert (
        cli.main(
            ["repair", str(file), "--model", tiny_folder(), "--out", str(tmp_path / "out"), "--verify", "0"]
        )
        == 1
    )
    printed = capsys.readouterr().out
    assert "Nothing helped" in printed
    assert "49 validation cases" in printed
    assert list(tmp_path.iterdir()) == [file]


def program(lm, row):
    lm += row["prompt"] + select(OPTIONS[:4], name="first", method="likelihood")
    return lm + " and " + gen("second", regex="[0-9]{1,2}")


def test_a_program_is_repaired_and_sees_the_margins_of_its_audit(tmp_path, monkeypatch):
    keeping(monkeypatch, "rounded")
    out = tmp_path / "out"
    report = repair(cases(40), tiny_folder(), out=out, program=program, max_changed=0.01, **QUICK)
    assert (report.validation[1].fitted_on, report.helped, report.passed) == (20, True, False)
    lm = models.Transformers(out, exact=True, heal=False)
    for result in read_report(out / "audit").results:
        done = program(lm, result.case.row)
        assert done.margin() == min(done.margin("first"), done.margin("second"))
        assert done.margin() == pytest.approx(result.runs["rounded"].least_margin, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"precision": "fp16"}, UsageError, "precision: .*'nf4', 'fp4' or 'int8'"),
        ({"reference": "nf4"}, UsageError, "reference"),
        ({"model": "mock"}, UsageError, "no weights"),
        ({"model": print}, UsageError, "model must be a path"),
        ({"model": "./absent"}, ModelError, "no such folder"),
        ({"out": "."}, UsageError, "overwrites nothing"),
        ({"adapter_steps": 5}, UsageError, "only with adapter"),
        ({"split": (1, 0, 1)}, UsageError, "three positive numbers"),
        ({"margin_rate": 0}, UsageError, "margin_rate"),
        ({"seed": -1}, UsageError, "seed"),
        ({"max_drop": 1}, UsageError, "expected answer"),
        ({"cases": cases(1) * 50}, CaseError, "1 are distinct"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, monkeypatch, arguments, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        repair(**{"cases": cases(40), "model": tiny_folder(), "out": "out"} | arguments)
    assert not list(tmp_path.iterdir())


def test_cases_that_the_reference_cannot_answer(tmp_path):
    long = [case | {"prompt": "~" * 600 + case["prompt"]} for case in cases(40)]
    with pytest.raises(CaseError, match="the reference fails on"):
        repair(long, tiny_folder(), out=tmp_path / "out", **QUICK)


def test_the_work_folder_is_locked_and_spares_what_is_not_ours(tmp_path):
    (theirs := tmp_path / "out.partial" / "notes").mkdir(parents=True)
    with work_folder(tmp_path / "out", "0a"):
        with pytest.raises(ReportError, match="another repair"), work_folder(tmp_path / "out", "0a"):
            pass
        (tmp_path / "out").mkdir()
    assert list(theirs.parent.iterdir()) == [theirs]
