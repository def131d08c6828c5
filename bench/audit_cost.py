"""Divides the cost of an audit, noise probes aside, by that of the generation which it checks.

OMP_NUM_THREADS=1 python -m bench.audit_cost

The audit is all that `constrain audit` does for a case, the constrained run included. It is set against two
generations of the same answer, each on an empty cache:

ours   what `lm + prompt + grammar` does: forced text shares passes, and a decided ending takes none
plain  the model's own forward on the whole prompt and then on each token, as in `generate`, with no mask
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from constrain import decoding
from constrain.audit import Case, suite
from constrain.audit.cases.suites import SUITES
from constrain.audit.compare.traces import ReferenceTrace
from constrain.audit.records import AuditSettings
from constrain.audit.run.examination import as_the_dsl_builds, examine
from constrain.audit.run.precisions import load
from constrain.backends.base import Backend

Cost = NDArray[np.float64]
"""CPU seconds, passes and tokens."""


_SETTINGS = AuditSettings(model="", probes=0, max_tokens=24)


@contextmanager
def adding_to(total: Cost, backend: Backend) -> Iterator[None]:
    def reading() -> Cost:
        return np.array([time.process_time(), backend.counters.passes, backend.counters.tokens])

    backend.clear_cache()
    before = reading()
    yield
    total += reading() - before


def generate(backend: Backend, case: Case, settings: AuditSettings) -> str:
    context = decoding.Context(backend).append(case.prompt or "", special=True)
    grammar = as_the_dsl_builds(case, case.grammar(), settings.max_tokens)
    return decoding.generate(context, grammar, decoding.Settings()).text


def generate_plainly(backend: Backend, case: Case, answer: str) -> None:
    stream = backend.stream()
    stream.feed(decoding.Context(backend).append(case.prompt or "", special=True).ids).best()
    for token in backend.tokenizer.encode(answer, special=False, at_start=False)[:-1]:
        stream.feed([token]).best()


def costs(
    backend: Backend, cases: Sequence[Case], traces: dict[str, ReferenceTrace]
) -> tuple[Cost, Cost, Cost]:
    """The audit's, ours and the plain one's. The first model to meet a case is its reference."""
    audited, ours, plain = np.zeros((3, 3))
    for case in cases:
        reference = traces.get(case.id)
        trace = None if reference else traces.setdefault(case.id, ReferenceTrace())
        with adding_to(ours, backend):
            answer = generate(backend, case, _SETTINGS)
        with adding_to(audited, backend):
            run = examine(backend, case, _SETTINGS, reference, trace)
        with adding_to(plain, backend):
            generate_plainly(backend, case, answer)
        if run.answer != answer:
            raise RuntimeError(f"{case.id}: the audit checked {run.error or run.answer!r}, not {answer!r}")
    return audited, ours, plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", default="fp16,int8,nf4")
    parser.add_argument("--cases", type=int, nargs=3, default=[1, 6, 5], help=f"of {', '.join(SUITES)}")
    args = parser.parse_args()
    traces: dict[str, ReferenceTrace] = {}
    print("precision, suite: the audit over ours and over plain, in CPU time; passes of the three")
    for precision in args.precisions.split(","):
        backend = load(AuditSettings(model=args.model), precision)
        # Tables of the vocabulary are built on first use.
        costs(backend, [Case(prompt="Pet:", select=[" cat", " dog"])], {})
        for name, count in filter(all, zip(SUITES, args.cases, strict=True)):
            audited, ours, plain = costs(backend, suite(name, count), traces)
            ratios = f"{audited[0] / ours[0]:.2f} {audited[0] / plain[0]:.2f}"
            print(f"{precision}, {name}: {ratios}; {audited[1]:.0f} {ours[1]:.0f} {plain[1]:.0f}", flush=True)


if __name__ == "__main__":
    main()
