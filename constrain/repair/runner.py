"""A whole repair: the reference's runs, each step and its validation, the final audit, and the folder."""

import hashlib
import importlib.util
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from constrain._arguments import check_path
from constrain.audit.cases.case import Case, first_problem
from constrain.audit.cases.files import gather_cases, gather_rows
from constrain.audit.records import AuditSettings
from constrain.audit.report.jsonfile import SavedReport, write_whole
from constrain.audit.run.environment import environment
from constrain.audit.run.precisions import MOCK
from constrain.audit.run.programs import Program, describe_program
from constrain.audit.run.runner import VERIFY, audit, make_bar
from constrain.audit.run.store import open_store
from constrain.errors import MissingDependencyError, UsageError
from constrain.repair import final_audit
from constrain.repair.evaluation import Evaluator, helps, validate
from constrain.repair.folder import check_unused, work_folder
from constrain.repair.margin import check_threshold, fit_threshold
from constrain.repair.records import ADAPTED, ROUNDED, RepairReport, Split, Validation
from constrain.repair.splitting import Parts, split_cases
from constrain.repair.targets import within_tokens
from constrain.repair.unrelated import unrelated_kl

if TYPE_CHECKING:
    from constrain.repair.weights.checkpoint import Source

MARGIN_RATE = 0.02

_ROUNDING_TOKENS = 1 << 17
"""Their hidden states are held in memory three times over."""


class _Options(BaseModel):
    model_config = ConfigDict(strict=True)

    precision: Literal["nf4", "fp4", "int8"]
    reference: Literal["fp32", "fp16", "bf16"]
    adapter: bool
    adapter_steps: Annotated[PositiveInt, Field(le=100_000)] | None
    seed: Annotated[int, Field(ge=0, lt=2**64)]
    margin_rate: Annotated[float, Field(gt=0, lt=1, exclude=True)]


def repair(
    cases: str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]],
    model: str | os.PathLike[str],
    precision: str = "nf4",
    *,
    out: str | os.PathLike[str],
    reference: str = "fp16",
    adapter: bool = False,
    adapter_steps: int | None = None,
    split: Sequence[float] = (2, 1, 1),
    seed: int = 0,
    margin_rate: float = MARGIN_RATE,
    program: Program | None = None,
    max_changed: float | None = None,
    max_drop: float | None = None,
    heal: bool = True,
    revision: str | None = None,
    max_tokens: int = 256,
    verify: int | Literal["all"] = VERIFY,
    progress: bool = False,
) -> RepairReport:
    """Quantize `model` so that it answers `cases` as its `reference` does, into the new folder `out`.

    The cases are `split` in these proportions into those for calibration, validation and the test. The
    weights are rounded again, and with `adapter` a LoRA is trained on top. A step is kept only if it helps on
    the validation cases, and if none does, `out` is not made. `margin_rate` is the share of changed answers
    that the margin is fitted for. The other arguments are those of `audit`.
    """
    check_path("model", model)
    folder, name = check_path("out", out).absolute(), os.fspath(model)
    try:
        options = _Options(
            precision=precision, reference=reference, adapter=adapter,  # type: ignore[arg-type]
            adapter_steps=adapter_steps, seed=seed, margin_rate=margin_rate,
        )  # fmt: skip
        described: dict[str, Any] = {} if program is None else describe_program(program)
        settings = AuditSettings(
            model=name, heal=heal, revision=revision, max_tokens=max_tokens, verify=verify, **described
        )
    except ValidationError as error:
        raise UsageError(first_problem(error)) from None
    _check(name, options, folder)
    listed = gather_cases(cases) if program is None else gather_rows(cases)
    if program is None and any(case.row is not None for case in listed):
        raise UsageError("a case with a row needs a program")
    parts = split_cases(listed, split, seed)
    has_labels = any(case.expected is not None for case in parts.test)
    make_bar(max_changed, max_drop, False, [reference, precision], has_labels)

    from constrain.repair.weights.checkpoint import Source

    source = Source(settings, precision)
    with work_folder(folder, _digest(options, settings, parts, source)) as work:
        with open_store(work) as database:
            evaluator = Evaluator(database, settings, program, reference, progress)
            validation, checkpoint = _run_steps(source, evaluator, options, parts, work, folder)
            names = [precision, *(step.name for step in validation if step.kept)]
            calls = [pair.call for pair in evaluator.pairs(names[-1], parts.validation)]
        if not (saved := work / "unrelated.json").exists():
            write_whole(saved, [json.dumps(unrelated_kl(settings, reference, names, progress=progress))])
        labelled = [f"{each}={settings.candidates[each]}" for each in names[1:]]
        audited = (checkpoint or work) / "audit"
        audit(
            parts.test, name, [reference, precision, *labelled],
            out=audited, title="the test cases of a repair", program=program, progress=progress,
            max_changed=max_changed, max_drop=max_drop,
            heal=heal, revision=revision, max_tokens=max_tokens, verify=verify,
        )  # fmt: skip
        final, threshold = SavedReport(audited), fit_threshold(calls, margin_rate)
        ids = {part: [case.id for case in each] for part, each in parts._asdict().items()}
        report = RepairReport(
            model=name,
            reference=reference,
            precision=precision,
            seed=seed,
            split=Split(**ids, repeated=len(listed) - sum(map(len, parts))),
            validation=validation,
            test=final_audit.results(final, reference, json.loads(saved.read_bytes())),
            margin_rate=margin_rate,
            margin=None
            if threshold is None
            else check_threshold(final_audit.calls(final, names[-1]), threshold),
            passed=checkpoint is not None and final_audit.passed(final.overview),
        )
        if checkpoint:
            final_audit.relocate(final, checkpoint, folder)
            write_whole(checkpoint / "repair.json", [report.model_dump_json(indent=1), "\n"])
            check_unused(folder)
            checkpoint.rename(folder)
    return report


def _check(name: str, options: _Options, folder: Path) -> None:
    if name == MOCK:
        raise UsageError("the mock has no weights to repair")
    if options.adapter_steps and not options.adapter:
        raise UsageError("adapter_steps applies only with adapter")
    if options.adapter and not importlib.util.find_spec("peft"):
        raise MissingDependencyError("an adapter needs peft: pip install 'constrain-lm[adapter]'")
    if not str(folder).isprintable():
        raise UsageError("out must be a path of printable characters")
    check_unused(folder)


def _digest(options: _Options, settings: AuditSettings, parts: Parts, source: "Source") -> str:
    cases = [[case.digest() for case in part] for part in parts]
    # Only whether all cases run on stock changes their results.
    decisive = settings.model_dump() | {"verify": settings.verify == "all"}
    described = options.model_dump(), decisive, environment().libraries
    return hashlib.sha256(repr((described, cases, source.weights_hash)).encode()).hexdigest()[:16]


def _run_steps(
    source: "Source", evaluator: Evaluator, options: _Options, parts: Parts, work: Path, out: Path
) -> tuple[list[Validation], Path | None]:
    """How each model did, and the folder with the steps that were kept. A step with a folder is done."""
    progress = evaluator.progress
    evaluator.run(options.reference, parts.calibration + parts.validation)
    cases = evaluator.examples(parts.calibration)
    steps = [validate(options.precision, evaluator.pairs(options.precision, parts.validation))]

    def judge(name: str, folder: Path, fitted_on: int, started: float) -> bool:
        seconds = time.perf_counter() - started
        evaluator.settings.candidates[name] = str(folder)
        step = validate(name, evaluator.pairs(name, parts.validation))
        best = next((each for each in reversed(steps) if each.kept), steps[0])
        step.kept, step.fitted_on, step.seconds = helps(step, best), fitted_on, seconds
        steps.append(step)
        return step.kept

    base, started, some = work / ROUNDED, time.perf_counter(), within_tokens(cases, _ROUNDING_TOKENS)
    if not base.exists():
        source.save_rounded([example for case in some for example in case], base, progress=progress)
    if not judge(ROUNDED, base, len(some), started):
        base = work / "plain"
    if options.adapter:
        from constrain.repair.weights.adapter import save_adapter

        started = time.perf_counter()
        if not base.exists():
            source.save([], base)
        if not (base / "adapter").exists():
            save_adapter(
                base, cases, steps=options.adapter_steps, seed=options.seed, published=out, progress=progress
            )
        if not judge(ADAPTED, base / "adapter", len(cases), started):
            shutil.rmtree(base / "adapter")
    return steps, base if any(step.kept for step in steps) else None
