"""The commands, on the built-in mock model."""

import json
import subprocess
import sys

import pytest

from constrain.audit import read_report
from constrain.cli import main
from tests.verify.test_causes import plant_mask


def test_audit_report_and_replay(tmp_path, capsys):
    out = str(tmp_path)
    assert (
        main(
            ["audit", "recall", "--model", "mock", "--precisions", "fp16,int8", "--limit", "3", "--out", out]
        )
        == 0
    )
    printed = capsys.readouterr()
    assert "int8: 3/3" in printed.err
    assert "No fault in 3 cases at 2 precisions." in printed.out
    assert "Accuracy, free" in printed.out

    pages = {name: (tmp_path / name).read_text() for name in ("report.html", "summary.md")}
    assert main(["report", out, "--out", str(tmp_path / "again")]) == 0
    assert pages == {name: (tmp_path / "again" / name).read_text() for name in pages}

    assert main(["replay", out, "recall-002", "--precision", "int8"]) == 0
    assert "Reproduced" in capsys.readouterr().out

    data = json.loads((tmp_path / "report.json").read_text())
    data["results"][0]["runs"]["int8"]["answer"] = data["results"][0]["case"]["expected"]
    (tmp_path / "old.json").write_text(json.dumps(data))
    assert main(["report", out, "--baseline", str(tmp_path / "old.json")]) == 1
    assert "regression: recall-001 at int8" in capsys.readouterr().out


def test_a_fault_exits_with_1(tmp_path, monkeypatch, no_child, capsys):
    plant_mask(monkeypatch, 1)
    assert (
        main(
            [
                "audit",
                "classification",
                "--model",
                "mock",
                "--precisions",
                "fp16",
                "--limit",
                "2",
                "--out",
                str(tmp_path),
            ]
        )
        == 1
    )
    assert "Failed: 2 runs with a fault." in capsys.readouterr().out
    assert read_report(tmp_path).precisions[0].figures.causes["mask"] == 2
    assert main(["replay", str(tmp_path)]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("audit recal --model any", "no such file; the built-in suites are recall"),
        ("audit recall --model any --precisions fp16,int7", "int7"),
        ("audit recall --model any --precisions fp16,fp16", "listed twice"),
        ("audit recall --model any --precisions nf4:threshold=2", "only int8 has a threshold"),
        ("audit recall --model any --precisions fp16,missing.gguf", "missing.gguf: no such file"),
        ("audit recall --model any --baseline missing.json", "missing.json: No such file"),
        ("audit classification --model any --entries 4", "entries applies to the recall suite"),
        ("audit bad.jsonl --model any", "bad.jsonl: line 1: select has no options"),
        ("audit recall --model any --out bad.jsonl", "cannot be made a folder"),
        ("report bad.jsonl", "not a report"),
    ],
)
def test_bad_input_exits_with_2_before_any_model_loads(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("constrain.audit.run.workers._Child", pytest.fail)
    (tmp_path / "bad.jsonl").write_text('{"prompt": "x", "select": []}')
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_command_starts_without_torch_or_matplotlib():
    check = "import sys, constrain.cli; assert not {'torch', 'matplotlib', 'ray'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)
