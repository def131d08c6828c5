"""`report.html`: one file that asks nothing of the network.

Jinja escapes the summary. The cases travel as JSON, and the script only ever makes text nodes of them.
"""

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from constrain.audit.cases.case import Message
from constrain.audit.records import CaseResult, CaseRun, Labels, Overview
from constrain.audit.report.plots import plots, short
from constrain.audit.report.table import MOST_LABELS, describe, sections
from constrain.audit.report.verdict import advice, findings, headline, status, tone
from constrain.verify.records import Cause, ScoredToken
from constrain.verify.wording import printable

_NOT_RUN = CaseRun(error="not run")
"""Stands for a case that a precision did not reach, as when it was decided early."""


def html_pieces(overview: Overview, results: Iterable[CaseResult]) -> Iterator[str]:
    script, style, template = (
        files(__package__).joinpath(f"report.{kind}").read_text("utf-8") for kind in ("js", "css", "html")
    )
    names = [precision.name for precision in overview.precisions]
    changes = overview.baseline.changes if overview.baseline else []
    moved: defaultdict[str | None, dict[str, str | None]] = defaultdict(dict)
    for change in changes:
        if change.before is not None or change.precision not in moved[change.case]:
            moved[change.case][change.precision] = change.before
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_plain
    )
    return environment.from_string(template).generate(
        overview=overview,
        headline=headline(overview),
        tone=tone(overview),
        status=status(overview),
        advice=advice,
        confusion=_confusion,
        findings=findings(overview),
        sections=sections(overview),
        changes=[describe(change) for change in changes],
        plots=[(title, caption, _base64(svg.encode())) for title, caption, svg in plots(overview)],
        causes=list(Cause),
        short=short,
        header=_json({"names": names, "reference": names.index(overview.reference)}),
        lines=(_line(result, names, overview.reference, moved.get(result.case.id, {})) for result in results),
        style=Markup(style),
        script=Markup(script),
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _plain(value: object) -> object:
    """An invisible character, such as one that turns the rest of its line round, is spelled out."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _confusion(labels: Labels) -> list[list[str]]:
    """A header and rows: the whole matrix, or for many labels the commonest mistakes."""
    table = labels.confusion
    names = sorted({*table, *(answer for row in table.values() for answer in row)})
    if len(names) <= MOST_LABELS:
        rows = [[label, *(str(row.get(name, "")) for name in names)] for label, row in table.items()]
        return [["Expected", *names], *rows]
    wrong = [
        (-count, label, name) for label, row in table.items() for name, count in row.items() if name != label
    ]
    return [
        ["Expected", "Answer", "Cases"],
        *([label, name, str(-count)] for count, label, name in sorted(wrong)[:50]),
    ]


def _line(result: CaseResult, names: list[str], reference: str, moved: dict[str, str | None]) -> Markup:
    """What the table of cases needs, a tab, and the rest, which is parsed only when the case is opened."""
    case = result.case
    runs = [result.runs.get(name) or _NOT_RUN for name in names]
    prompt = case.prompt or "".join(map(_message, case.messages or []))
    base = runs[names.index(reference)]
    answers = [
        [
            run.answer,
            run.right,
            {flag.cause: flag.kind for flag in run.flags},
            run.error,
            not (run.error or base.error or case.same_answer(run.answer, base.answer)),
            name in moved,
            moved.get(name),
            run is not _NOT_RUN,
        ]
        for name, run in zip(names, runs, strict=True)
    ]
    margins = [margin for run in runs if (margin := run.least_margin) is not None]
    disputed = any(run.observed and not run.observed.agrees for run in runs)
    row = [case.id, prompt, case.expected, answers, _rounded(min(margins, default=None)), disputed]
    constraint = case.model_dump()[case.kind]
    detail = {
        "kind": case.kind,
        "constraint": constraint
        if isinstance(constraint, str)
        else json.dumps(constraint, ensure_ascii=False),
        "observed": case.observed,
        "runs": [_run(run) for run in runs],
    }
    return _json(row) + "\t" + _json(detail)


def _message(message: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.tool_calls or ()]
    return "\n".join([f"[{message.role}]", *filter(None, [message.content]), *calls]) + "\n"


def _run(run: CaseRun) -> dict[str, object]:
    return {
        "free": run.free_text,
        "reply": run.reply,
        "flags": [[flag.cause, flag.kind, flag.step, flag.detail] for flag in run.flags],
        "observed": run.observed and run.observed.detail,
        "own": [
            [
                *map(_token, (s.free_top, s.top_valid, s.pick)),
                _rounded(s.margin),
                _rounded(s.valid_mass),
                s.forced,
            ]
            for s in run.steps
        ],
        "shared": [
            [_token(s.free_top), _token(s.top_valid), _rounded(s.margin), _rounded(s.kl)]
            for s in run.on_reference
        ],
    }


def _token(token: ScoredToken) -> list[object]:
    return [token.text, token.id, _rounded(token.probability), int(token.ends)]


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.3g}")


def _json(value: object) -> Markup:
    # With no "<" in it, nothing can close the script element that holds it.
    return Markup(json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
