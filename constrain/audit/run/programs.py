"""Audits a DSL program: it runs as it is, and then each grammar that it ran is repeated and checked."""

import hashlib
import inspect
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from constrain._arguments import shown
from constrain.audit.cases.case import Case
from constrain.audit.cases.values import captures_as_json
from constrain.audit.compare.teacher_forcing import reference_step
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings, CaseRun
from constrain.audit.run.examination import ends_the_precision, recording_errors
from constrain.backends.base import Backend
from constrain.decoding.functions import function_job
from constrain.dsl.lm.model import Model
from constrain.errors import UsageError
from constrain.grammar.nodes import Capture
from constrain.models import from_backend
from constrain.verify.batching import Check, Stopwatch
from constrain.verify.inspection import Inspection, Scored
from constrain.verify.margins import option_margins
from constrain.verify.records import Cause
from constrain.verify.scorer import Ids
from constrain.verify.wording import quoted

Function = Callable[[Model, dict[str, Any]], Model]
Program = Function | str
"""A function, or `file.py:name`."""


def describe_program(program: object) -> dict[str, str]:
    """The settings that name a program. Its source is hashed, so that an edited one is not resumed."""
    if isinstance(program, str):
        _function(program)
        name, source = program, Path(program.rpartition(":")[0]).read_bytes()
    elif callable(program):
        name, source = getattr(program, "__name__", "program"), b""
        with suppress(OSError, TypeError):
            source = inspect.getsource(program).encode()
    else:
        raise UsageError(f"program must be a function or FILE.py:NAME, not {shown(program)}")
    return {"program": name, "program_hash": hashlib.sha256(source).hexdigest()[:16]}


def _function(program: Program) -> Function:
    if callable(program):
        return program
    file, _, name = program.rpartition(":")
    try:
        function: Any = _globals_of(Path(file).resolve(), Path(file).read_bytes()).get(name)
    except Exception as error:  # The file is the user's code, and can fail in any way.
        raise UsageError(
            f"cannot load the program {shown(program)}, which must be FILE.py:NAME: {error}"
        ) from None
    if not callable(function):
        raise UsageError(f"{file} has no function {name!r}")
    result: Function = function
    return result


@lru_cache(1)
def _globals_of(path: Path, source: bytes) -> dict[str, Any]:
    """`source` is only part of the cache's key."""
    # As under `python file.py`, it can import the modules beside it.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    return runpy.run_path(str(path))


def examine_program(
    backend: Backend,
    program: Program,
    case: Case,
    settings: AuditSettings,
    trace: ReferenceTrace | None,
    *,
    batched: bool,
) -> Check[CaseRun]:
    """Record the steps in `trace` if there is one."""
    stopwatch = Stopwatch()
    try:
        call = partial(
            _function(program), from_backend(backend, heal=settings.heal), deepcopy(case.row or {})
        )
        with stopwatch.timing("program"):
            lm = yield from stopwatch.wait_for(function_job(backend, call))
    except Exception as error:
        if ends_the_precision(error):
            raise
        return CaseRun(error=f"the program raised {type(error).__name__}: {error}")
    if not isinstance(lm, Model):
        return CaseRun(error=f"the program must return its lm, not {type(lm).__name__}")
    if not lm._state.captures:
        return CaseRun(error="the program captured nothing, so there is no answer to compare")
    return (yield from recording_errors(_check_runs(lm, case, settings, trace, stopwatch, batched), trace))


def _check_runs(
    lm: Model,
    case: Case,
    settings: AuditSettings,
    trace: ReferenceTrace | None,
    stopwatch: Stopwatch,
    batched: bool,
) -> Check[CaseRun]:
    """Repeat each grammar that made `lm`, and check its picks."""
    answer = captures_as_json({name: lm[name] for name in lm._state.captures})
    run = CaseRun(answer=answer, right=case.is_right(answer))
    before: Ids = ()

    def record(scored: Scored) -> None:
        nonlocal before
        if trace:
            trace.steps.append(reference_step(scored, before))
        before = scored.ids

    margins: list[float] = []
    for earlier in reversed(list(lm._state.history or ())):
        # What a step callback wrote is no pick of the model's.
        if earlier.given:
            continue
        probes = 0 if batched else settings.probes
        inspection = Inspection(
            earlier.context, earlier.node, earlier.settings, stopwatch, probes=probes, batched=batched
        )
        yield from inspection.follow(earlier.context.text, record)
        if (again := inspection.run.result.text) != earlier.result.text:
            detail = f"The same grammar gave {quoted(earlier.result.text)} and then {quoted(again)}."
            inspection.fault(0, (Cause.NUMERICS, detail))
        for span in inspection.run.result.spans:
            if isinstance(span.label, Capture):
                yield from inspection.check_myopia(span, inspection.steps_of(span.start, span.end))
        run.flags += [
            flag.model_copy(update={"step": flag.step + len(run.steps)}) for flag in inspection.flags
        ]
        run.steps += inspection.steps
        margins += option_margins(earlier.result.spans)
    run.option_margin = min(margins, default=None)
    run.generation_seconds = run.constrained_seconds = stopwatch.seconds["program"]
    run.probe_seconds = stopwatch.seconds["probes"]
    run.audit_seconds = stopwatch.elapsed - run.generation_seconds - run.probe_seconds
    return run
