"""Is 4-bit safe for tool calling? Audit a model in fp16 and nf4 on questions with known calls.

    python examples/audit_tools.py bfcl.jsonl.xz --out audit-tools

The questions are from the Berkeley Function Calling Leaderboard (ShishirPatil/gorilla, Apache-2.0), as JSON
lines of {"id", "question", "function", "ground_truth"}. If the audit is stopped, the same command resumes it.
"""

import argparse
import json
import lzma
import random
import shlex
import sys

from constrain.audit import Case, audit

JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def json_schema(schema):
    """BFCL names its types as Python does."""
    schema = dict(schema)
    if (kind := schema.pop("type", "any")) != "any":
        schema = {"type": JSON_TYPES.get(kind, kind)} | schema
    if "properties" in schema:
        schema["properties"] = {key: json_schema(each) for key, each in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = json_schema(schema["items"])
    return schema


def accepted(value):
    """A schema for the right values. BFCL lists those of each key, with "" if the key may be left out.

    Strings must match exactly here, while the leaderboard overlooks their case and punctuation.
    """
    if isinstance(value, list):
        items = {"prefixItems": [accepted(each) for each in value]} if value else {}
        return {"type": "array", "minItems": len(value), "maxItems": len(value)} | items
    if not isinstance(value, dict):
        return {"const": value}
    listed = {key: each if isinstance(each, list) else [each] for key, each in value.items()}
    return {
        "properties": {key: {"anyOf": list(map(accepted, each or [[]]))} for key, each in listed.items()},
        "required": [key for key, each in listed.items() if "" not in each],
        "additionalProperties": False,
        "type": "object",
    }


def read_questions(path, category, limit):
    """A seeded sample, which a larger limit extends."""
    with (lzma.open if path.endswith(".xz") else open)(path, "rt", encoding="utf-8") as file:
        rows = [row for row in map(json.loads, file) if row["id"].startswith(category)]
    random.Random(0).shuffle(rows)
    for row in rows[:limit]:
        calls = [
            {"name": name, "schema": accepted(arguments)}
            for call in row["ground_truth"]
            for name, arguments in call.items()
        ]
        yield Case(
            id=row["id"],
            messages=row["question"][0],
            tools=[each | {"parameters": json_schema(each["parameters"])} for each in row["function"]],
            tool_choice="required",
            parallel_tool_calls=row["id"].startswith("parallel"),
            expected=json.dumps(calls, ensure_ascii=False),
        )


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bfcl", help="the questions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--category", default="simple", choices=("simple", "multiple", "parallel"))
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--out", default="audit-tools")
    parser.add_argument("--baseline", help="an earlier report to compare with")
    parser.add_argument("--verify", type=int, default=2, help="cases to run again on stock transformers")
    args = parser.parse_args(argv)
    overview = audit(
        read_questions(args.bfcl, args.category, args.limit),
        args.model,
        "fp16,nf4",
        out=args.out,
        baseline=args.baseline,
        title=f"BFCL, {args.category}",
        command=shlex.join(["python", "examples/audit_tools.py", *argv]),
        verify=args.verify,
        # Each question has tools of its own, so its prompt is most of the work.
        shared_cache=True,
        max_tokens=400 if args.category == "parallel" else 128,
        progress=True,
        isolate=True,
    )
    for each in overview.precisions:
        right = each.figures and each.figures.accuracy
        print(f"{each.name}: {each.error or f'{right.count} of {right.total} right'}")
        if each.decision:
            print(f"{each.name}: {each.decision.verdict}. {each.decision.reason}")
    print(f"See {args.out}/report.html")
    return overview


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]).passed)
