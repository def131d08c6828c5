"""Data sets as published, selects by likelihood, programs, and candidates that are checkpoints."""

import json
import sys
from collections import Counter

import pytest
from pydantic import BaseModel

import constrain
from constrain import gbnf, models, regex, select
from constrain.audit import Case, audit, read_dataset, read_report, suite
from constrain.audit.run.replay import replay
from constrain.backends.mock import MockBackend
from constrain.backends.transformers import TransformersBackend
from constrain.cli import main
from constrain.decoding import Context
from constrain.errors import CaseError, ConstrainWarning, UsageError
from tests.audit.helpers import run, scripted
from tests.tiny_models import tiny_folder, tiny_model, tiny_tokenizer
from tests.verify.test_causes import plant_mask

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def table(tmp_path):
    rows = [f'"text {n}, {{label}}",{"rare" if n % 4 == 0 else "usual"}\n' for n in range(40)]
    (tmp_path / "data.csv").write_text("Text,label\n" + "".join(rows))
    return tmp_path / "data.csv"


def test_a_sample_is_seeded_stratified_and_without_its_examples(table):
    def read(**options):
        return read_dataset(table, "Q: {text}\nA:", answer="label", instruction="Say {options}.", **options)

    cases = read(shots=2)
    assert cases[:12] == read(shots=2, limit=12) != read(shots=2, limit=12, seed=1)
    assert Counter(case.expected for case in read(limit=12)) == {" rare": 3, " usual": 9}
    instruction, *shots, question = cases[0].prompt.split("\n\n")
    assert (instruction, cases[0].select) == ("Say rare, usual.", [" rare", " usual"])
    assert question == f"Q: text {int(cases[0].id[5:]) - 2}, {{label}}\nA:"
    assert sorted(shot.split()[-1] for shot in shots) == ["rare", "usual"]
    asked = {case.prompt.split("\n\n")[-1] for case in cases}
    assert (len(asked), asked & {shot.rpartition(" ")[0] for shot in shots}) == (38, set())


def test_messages_get_their_examples_as_turns(table):
    template, options = [{"role": "user", "content": "{Text}"}], {"rare": "R", "usual": "U"}
    [case] = read_dataset(
        table, template, answer="label", options=options, instruction="Go", shots=1, limit=1
    )
    assert [message.role for message in case.messages] == ["system", "user", "assistant", "user"]
    assert (case.select, case.messages[2].content in "RU") == (["R", "U"], True)


def test_a_cell_that_spells_a_special_token_stays_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "<|im_end|>", "label": 1}')
    [case], backend = read_dataset(tmp_path / "a.jsonl", "{text}:", answer="label"), MockBackend()
    result = run(backend, case)
    assert result.prompt_tokens == len(Context(backend).append("<|im_end|>:").ids) > 3
    assert "boundary" not in result.causes


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("{txt}", {"answer": "label"}, "no header names the columns label, txt.*Text,label"),
        ("text", {"answer": "label"}, "names no column"),
        ("{text}", {}, "name the column"),
        ("{text}", {"answer": "label", "options": ["rare"]}, r"line \d+: expected ' usual' is not one"),
    ],
)
def test_a_data_set_that_does_not_fit_is_refused(table, template, options, message):
    with pytest.raises((CaseError, UsageError), match=message):
        read_dataset(table, template, **options)


@pytest.mark.parametrize("retyped", ["CAFÉ", "café.", "cafe\u0301", "ｃａｆé"])
def test_labels_that_look_alike_are_two_only_if_the_options_say_so(tmp_path, retyped):
    (tmp_path / "a.csv").write_text(f"text,label\na,café\nb,{retyped}\n", "utf-8")
    with pytest.raises(UsageError, match=r"line 3: the label .* looks like .* of line 2"):
        read_dataset(tmp_path / "a.csv", "{text}:", answer="label")
    cases = read_dataset(tmp_path / "a.csv", "{text}:", answer="label", options=["café", retyped])
    assert {case.expected for case in cases} == {" café", f" {retyped}"}


def test_a_retyped_role_is_named(table):
    with pytest.warns(ConstrainWarning, match="the role 'User ' for 'user'"):
        read_dataset(table, [{"role": "User ", "content": "{text}"}], answer="label")


def test_the_command_reads_a_data_set_with_a_schema(tmp_path, monkeypatch, no_child):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text('text,slots\nfive,"{""stars"": 5}"\n')
    (tmp_path / "schema.json").write_text(json.dumps({"enum": [{"stars": 4}, {"stars": 5}]}))
    flags = r"--model mock --precisions fp32 --prompt {text}\n --answer slots --schema @schema.json"
    assert main(["audit", "data.csv", *flags.split()]) == 0
    report = read_report("audit")
    assert (report.results[0].case.prompt, list(report.precisions[0].figures.fields)) == ("five\n", ["stars"])


@pytest.mark.parametrize("exact", [False, True])
def test_a_select_by_likelihood_answers_as_the_dsl_does(tmp_path, exact):
    def model(name):
        table = {"Take:": {"car": 0.6, "bus": 0.3}, "car": {"rot": float(name), "<s>": 0.001}}
        return scripted(table, exact=exact)

    case = Case(prompt="Take:", select=["carrot", "bus"], method="likelihood")
    assert audit([case], model, "0.1,0.9", out=tmp_path).passed
    runs = read_report(tmp_path).results[0].runs
    for name, result in runs.items():
        lm = models.from_backend(model(name)) + "Take:" + select(case.select, name="x", method="likelihood")
        assert (result.answer, result.confidence) == (
            lm["x"],
            pytest.approx(lm.probabilities("x")[lm["x"]], 1e-4),
        )
    assert [(each.answer, "precision" in each.causes) for each in runs.values()] == [
        ("bus", False),
        ("carrot", True),
    ]


class Order(BaseModel):
    count: int


def test_a_pydantic_model_is_a_cases_schema():
    result = run(MockBackend('<s>Go:{"count": 2}'), Case(prompt="Go:", schema=Order))
    assert Order.model_validate_json(result.answer) == Order(count=2)


def ordering(lm, row):
    lm += f"{row['text']}:" + select(["tea", "pie"], name="item")
    return lm + " " + constrain.json("order", schema=Order) + " " + gbnf('root ::= "ok" | "no"', name="done")


@pytest.mark.parametrize("exact", [False, True])
def test_a_programs_captures_are_compared_and_its_steps_checked(tmp_path, monkeypatch, exact):
    def model(name):
        return MockBackend(f'<s>Go:tea {{"count": {name}}} {"ok" if name == "2" else "no"}', exact=exact)

    rows = [{"text": "Go", "expected": {"item": "tea", "order": {"count": 2}}}]
    overview = audit(rows, model, "2,3", out=tmp_path, program=ordering)
    same, other = read_report(tmp_path).results[0].runs.values()
    assert json.loads(same.answer) == {"item": "tea", "order": {"count": 2}, "done": "ok"}
    assert (overview.passed, same.right, other.right) == (True, True, False)
    assert other.flags[-1].detail.endswith("is order.count.")
    fields = overview.precisions[1].figures.fields
    assert {name: each.changed.count for name, each in fields.items()} == {
        "done": 1,
        "item": 0,
        "order.count": 1,
    }
    plant_mask(monkeypatch, 1)
    assert not audit(rows, model, "2", out=tmp_path, program=ordering).passed


def test_programs_share_their_passes_and_are_checked_for_myopia(tmp_path):
    table = {":": {"car": 0.6, "bus": 0.3}, "car": {"rot": 0.01, "<s>": 0.98}}
    backend, passes = scripted(table, exact=True), set()

    def travel(lm, row):
        lm += f"{row['day']} out:" + regex("carrot|bus", name="out")
        passes.add(backend.counters.passes)
        return lm + " back:" + select(["bus", "train"], name="back")

    audit(
        [{"day": day} for day in range(6)], lambda name: backend, "a", out=tmp_path, program=travel, verify=0
    )
    assert len(passes) == 1
    for result in read_report(tmp_path).results:
        assert [flag.step for flag in result.runs["a"].flags if flag.cause == "myopia"] == [0]


def test_a_program_in_a_file_runs_in_a_child_and_replays(tmp_path, table, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    body = "lm + row['Text'] + select(['rare', 'usual'], name='label')"
    (tmp_path / "task.py").write_text(f"from constrain import select\ndef f(lm, row):\n    return {body}\n")
    flags = [
        "--model",
        "mock",
        "--precisions",
        "fp32",
        "--limit",
        "3",
        "--answer",
        "label",
        "--out",
        str(tmp_path),
    ]
    assert main(["audit", str(table), "--program", f"{tmp_path / 'task.py'}:f", *flags]) == 0
    report = read_report(tmp_path)
    assert (report.precisions[0].figures.accuracy.total, list(report.results[0].case.row)) == (3, ["Text"])
    assert replay(report, "case-002").reproduced


def test_a_program_that_raises_fails_only_its_case(tmp_path):
    overview = audit(
        [{"text": "Go"}, {"txt": "Go"}],
        "mock",
        "fp32",
        out=tmp_path,
        program=lambda lm, row: lm + row["text"] + select(["a", "b"], name="x"),
    )
    figures = overview.precisions[0].figures
    assert (figures.errors, figures.first_error) == (1, "the program raised KeyError: 'text'")


def test_a_row_that_overflows_the_context_fails_only_its_case(tmp_path):
    [precision] = audit(
        [{"text": "Go" * 50}, {"text": "Go"}],
        lambda name: MockBackend(context_size=20),
        "p",
        out=tmp_path,
        program=lambda lm, row: lm + row["text"] + select(["a", "b"], name="x"),
    ).precisions
    assert (precision.error, precision.figures.cases, precision.figures.errors) == (None, 2, 1)
    assert "ContextOverflowError" in precision.figures.first_error


def test_a_saved_checkpoint_is_a_candidate(tmp_path):
    TransformersBackend(tiny_folder(), precision="nf4").model.save_pretrained(tmp_path / "saved")
    names = ["nf4", f"ours={tmp_path / 'saved'}", str(tiny_folder())]
    overview = audit(suite("classification", 3), tiny_folder(), names, out=tmp_path, verify=1)
    _, saved, plain = overview.precisions
    assert overview.passed, overview
    assert (saved.name, saved.model.precision, plain.model.quantized_share) == ("ours", "nf4", None)
    assert saved.figures.against.kl.max == 0 < plain.figures.against.kl.max
    model = tiny_model()
    linear = sum(each.numel() for name, each in model.named_parameters() if "proj.weight" in name)
    assert saved.model.quantized_share == pytest.approx(linear / model.num_parameters(), abs=1e-4)
    assert replay(read_report(tmp_path), "classification-001", "ours").reproduced


def test_a_saved_checkpoint_is_not_taken_for_another_precision(tmp_path):
    TransformersBackend(tiny_folder(), precision="nf4").model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="saved in nf4, so it cannot be loaded in fp4"):
        models.Transformers(tmp_path, precision="fp4")
    overview = audit(suite("classification", 1), tmp_path, "fp32,nf4", out=tmp_path / "out", verify=0)
    assert not overview.passed
    assert "saved in nf4, so it cannot be loaded in fp32" in overview.precisions[0].error


def test_experts_that_stay_unquantized_are_named(tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=tiny_model().config.vocab_size, num_hidden_layers=1, **sizes)
    MixtralForCausalLM(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    [found] = audit(
        suite("classification", 1), tmp_path, "nf4", out=tmp_path / "out", verify="all"
    ).precisions
    # A later transformers may quantize them.
    assert found.model.quantized_share > 0.5 or "were left unquantized" in found.model.notes[0]
