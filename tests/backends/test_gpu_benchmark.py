"""The GPU check fills its tables from nothing, and goes on past a part that fails."""

import re

from bench import gpu


def test_every_table_is_filled(tmp_path, capsys):
    options = f"--size tiny --steps 4 --prefill 16 --trials 2 --folder {tmp_path} --part".split()
    assert gpu.main([*options, "model"]) == gpu.main([*options, "int8"]) == 0
    report = capsys.readouterr().out
    assert "Exact mode runs on the runtime" in report
    assert "| Exact | 2 | 2 | 2 |" in report
    for row in ("Stock", "Decoding one stream", "Prefill of 16 tokens"):
        assert re.search(rf"^\| {row}.* \| -?[0-9]", report, re.MULTILINE), row


def test_a_part_that_fails_or_hangs_costs_only_its_own_figures(tmp_path, monkeypatch):
    programs = {
        "model": "",
        "fp16": "raise SystemExit('no card')",
        "int8": "print('so far'); __import__('time').sleep(99)",
    }
    run_part = gpu.run_part

    def stand_in(command, _seconds, **options):
        program = programs.get(command[-1], "print('figures')")
        return run_part(["-S", "-c", program], 3 if "sleep" in program else 60, **options)

    monkeypatch.setattr(gpu, "run_part", stand_in)
    out = tmp_path / "check.md"
    assert gpu.main(["--tests", "", "--out", str(out)]) == 1
    machine, _, failed, hung, last = out.read_text().split("\n## ")
    assert "| torch | " in machine
    assert re.search("FAILED with status 1.*no card", failed, re.DOTALL)
    assert "FAILED at its time limit" in hung
    assert re.search("Passed.*figures", last, re.DOTALL)
