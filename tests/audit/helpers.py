"""Scripted models for the audit's tests."""

import zlib

import numpy as np

from constrain.audit import Case, read_report
from constrain.audit.records import AuditSettings
from constrain.audit.run.examination import examination
from constrain.backends.mock import MockBackend
from constrain.verify.batching import run_check

TOPICS = [" business", " health", " science", " sports"]
PETS = {" cat": 0.6, " dog": 0.3, " emu": 0.05}
PET = Case(id="pet", prompt="Pet:", select=list(PETS), expected=" cat")


def scripted(table, tokens=(), kind=MockBackend, **options):
    """A model that follows a text ending in a key of `table` with those probabilities, and else stops."""

    def script(context):
        return next((row for end, row in table.items() if context.text.endswith(end)), {"<s>": 0.99})

    named = [token for row in table.values() for token in row]
    return kind(tokens=list(dict.fromkeys([*tokens, *named])), script=script, **options)


def examine(backend, case, settings, reference=None, trace=None):
    return run_check(examination(backend, case, settings, reference, trace), backend)


def run(backend, case=PET, **settings):
    return examine(backend, case, AuditSettings(model="mock", **settings))


def found(result):
    return [(flag.cause, flag.kind) for flag in result.flags]


def rounded(precision):
    """A random model whose precisions `a`, `b`, `c`... lie ever further from `a`, and are ever noisier."""
    level = "abcdef".index(precision[0])

    def script(context):
        seed = zlib.crc32(context.data)
        shared, own = (np.random.default_rng([key, seed]).standard_normal(size) for key in (0, 1 + level))
        return 2 * shared + 0.3 * level * own + 12 * (np.arange(size) < len(TOPICS))

    backend = MockBackend(tokens=TOPICS, script=script, cut_noise=0.02 * level, precision=precision)
    size = backend.vocabulary.size
    return backend


def findings_of(folder):
    """A report's cases and figures, without the timings."""
    report = read_report(folder)
    timings = {"generation_seconds", "constrained_seconds", "audit_seconds", "probe_seconds"}
    runs = [
        {name: run.model_dump(exclude=timings) for name, run in each.runs.items()} for each in report.results
    ]
    return runs, [each.figures.model_dump(exclude=timings) for each in report.precisions]
