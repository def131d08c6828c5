"""How much of JSON Schema each engine gets right: MaskBench, the official suite, and random walks.

The shipped grammars are walked too, and checked against lark.

A schema passes if every valid instance is accepted to its end and no invalid one is. A refusal passes only
where nothing is valid. The exit status is 1 if constrain misses a target.
"""

import argparse
import gc
import json
import lzma
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsonschema_specifications import REGISTRY

from bench.engines import Engine, LLGuidance, Refused, XGrammar
from bench.schema_walks import DeadEnd, judge, walk
from bench.shipped_grammars import report_grammars
from bench.vocabularies import Tokenizer, load_tokenizer
from constrain.errors import ConstrainError, ConstrainWarning
from constrain.matching import Matcher, Vocabulary
from constrain.schema import compile_schema

Case = dict[str, Any]
Acceptor = Callable[[Any], Callable[[str], bool]]
"""Compiles a schema, or raises `Refused`, and gives a function that says whether a text is accepted."""

MASKBENCH_TARGET = 0.998
SUITE_TARGET = 0.975
OUTCOMES = ("pass", "refused", "valid rejected", "invalid accepted")


def read_cases(path: Path) -> list[Case]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def suite_groups(cases: list[Case], draft: str) -> list[Case]:
    """The groups of one draft, without those on formats. Older schemas are given their `$schema`."""
    groups = [
        case for case in cases if case["name"].startswith(f"{draft}/") and "/format" not in case["name"]
    ]
    if draft != "draft2020-12":
        uri = {"$schema": f"http://json-schema.org/draft-0{draft[-1]}/schema#"}
        return [
            case | {"schema": uri | case["schema"]} if isinstance(case["schema"], dict) else case
            for case in groups
        ]
    return groups


def read_documents(remotes: Path) -> dict[str, Any]:
    """What the suite's schemas refer to: the metaschemas, and the files of its `remotes` folder."""
    files = sorted(remotes.rglob("*.json"))
    return {uri: REGISTRY.contents(uri) for uri in REGISTRY} | {
        f"http://localhost:1234/{path.relative_to(remotes).as_posix()}": json.loads(path.read_bytes())
        for path in files
    }


def ours(vocabulary: Vocabulary, key_order: str, documents: dict[str, Any] | None) -> Acceptor:
    def compiled(schema: Any) -> Callable[[str], bool]:
        try:
            grammar = compile_schema(
                schema, whitespace_flexible=True, key_order=key_order, numbers="any", documents=documents
            )
            start = Matcher(vocabulary, grammar)
        except ConstrainError as error:
            raise Refused(str(error)) from error

        def accepts(text: str) -> bool:
            matcher = start.fork()
            return matcher.accept_bytes(text.encode(errors="backslashreplace")) and matcher.can_end

        return accepts

    return compiled


def peer(engine: Engine, tokenizer: Tokenizer) -> Acceptor:
    def compiled(schema: Any) -> Callable[[str], bool]:
        grammar = engine.compile_schema(schema)
        engine.start(grammar)
        return lambda text: all(
            map(engine.start(grammar).accept, [*tokenizer.encode(text), tokenizer.eos_id])
        )

    return compiled


def outcome(case: Case, acceptor: Acceptor) -> tuple[str, str]:
    """One of `OUTCOMES`, and the message or the instance behind it."""
    try:
        accepts = acceptor(case["schema"])
    except Refused as refusal:
        nothing_valid = not any(test["valid"] for test in case["tests"]) and (
            case["tests"] or "satisf" in str(refusal)
        )
        return "pass" if nothing_valid else "refused", str(refusal)
    for test in sorted(case["tests"], key=lambda test: test["valid"]):
        text = json.dumps(test["data"], ensure_ascii=False)
        if accepts(text) != test["valid"]:
            return "valid rejected" if test["valid"] else "invalid accepted", text
    return "pass", ""


def report(
    title: str, name: str, cases: list[Case], acceptor: Acceptor, verbose: bool = False
) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in cases:
        result, detail = outcome(case, acceptor)
        counts[result] += 1
        if verbose and result != "pass":
            print(f"  {result}: {case['name']}: {detail[:200]}", file=sys.stderr)
    others = " | ".join(str(counts[result]) for result in OUTCOMES[1:])
    rate = counts["pass"] / len(cases) if cases else 0
    print(f"| {title} | {name} | {len(cases)} | {rate:.1%} | {others} |", flush=True)
    return counts


def random_walks(cases: list[Case], vocabulary: Vocabulary, wanted: int, seed: int) -> int:
    """Walk through `wanted` schemas, in each key order by turns. Gives the number of faults."""
    rng = random.Random(seed)
    counts: Counter[str] = Counter()
    for case in rng.sample(cases, len(cases)):
        if counts.total() == wanted:
            break
        try:
            order = ("declared", "any")[counts.total() % 2]
            grammar = compile_schema(case["schema"], whitespace_flexible=True, key_order=order)
            Matcher(vocabulary, grammar)
        except ConstrainError:
            continue
        try:
            text = walk(vocabulary, grammar, rng)
            fault = judge(case["schema"])(text)
            result, detail = ("invalid", f"{fault[:200]} in {text[:300]!r}") if fault else ("valid", "")
        except (DeadEnd, ConstrainError) as error:
            result, detail = "dead end", str(error)[-300:]
        counts[result] += 1
        if detail:
            print(f"  {result}: {case['name']}: {detail}", file=sys.stderr)
    faults = f"{counts['dead end']} dead ends, {counts['invalid']} invalid"
    print(f"\nRandom walks: {counts.total()} schemas, {faults}")
    return counts.total() - counts["valid"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.conformance", description=__doc__)
    parser.add_argument(
        "maskbench", type=Path, help="JSON Lines of {name, schema, tests: [{valid, data}]}, or .xz"
    )
    parser.add_argument(
        "suite", type=Path, help="the official suite in the same form, named draft2020-12/..."
    )
    parser.add_argument(
        "--remotes", type=Path, help="the suite's remotes; json-schema-test-suite-remotes beside it"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=["llguidance", "xgrammar"], default=["llguidance", "xgrammar"]
    )
    parser.add_argument("--xgrammar-sample", type=int, default=500, help="MaskBench schemas for xgrammar")
    parser.add_argument("--walks", type=int, default=2000, help="schemas to walk through")
    parser.add_argument("--grammar-walks", type=int, default=300, help="walks through each shipped grammar")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="no peers, any key order only, 300 walks, and 10 for each grammar",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--verbose", action="store_true", help="list the schemas that constrain does not pass"
    )
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.peers, arguments.walks = [], min(arguments.walks, 300)
        arguments.grammar_walks = min(arguments.grammar_walks, 10)
    return arguments


def main() -> int:
    arguments = parse_arguments()
    warnings.simplefilter("ignore", ConstrainWarning)
    maskbench, suite = read_cases(arguments.maskbench), read_cases(arguments.suite)
    latest = suite_groups(suite, "draft2020-12")
    if not maskbench or not latest:
        sys.exit("MaskBench has no cases, or the suite has none whose name starts with draft2020-12/")
    tokenizer = load_tokenizer()
    gc.freeze()  # or every collection would walk the whole data set
    vocabulary = Vocabulary(tokenizer.tokens, [tokenizer.eos_id], tokenizer.special_ids)

    print("| Data | Engine | Schemas | Pass | Refused | Valid rejected | Invalid accepted |")
    print("|---|---|--:|--:|--:|--:|--:|")
    runs = [("MaskBench", "any", maskbench, MASKBENCH_TARGET)]
    if not arguments.quick:
        # No pass rate is asked of this order, since many valid instances do not keep it.
        runs += [("MaskBench", "declared", maskbench, 0.0)]
    runs += [("Suite 2020-12", "any", latest, SUITE_TARGET)]
    runs += [
        (f"Suite draft {draft}", "any", suite_groups(suite, f"draft{draft}"), SUITE_TARGET) for draft in "74"
    ]
    missed = False
    documents = read_documents(
        arguments.remotes or arguments.suite.with_name("json-schema-test-suite-remotes")
    )
    for title, order, cases, target in runs:
        acceptor = ours(vocabulary, order, None if cases is maskbench else documents)
        counts = report(title, f"constrain, {order} order", cases, acceptor, arguments.verbose)
        missed |= counts["pass"] < target * len(cases) or counts["invalid accepted"] > 0
    if "llguidance" in arguments.peers:
        llguidance = peer(LLGuidance(tokenizer), tokenizer)
        report("MaskBench", "llguidance", maskbench, llguidance)
        report("Suite 2020-12", "llguidance", latest, llguidance)
    if "xgrammar" in arguments.peers:
        sample = random.Random(arguments.seed).sample(
            maskbench, min(arguments.xgrammar_sample, len(maskbench))
        )
        for title, cases, order in (
            ("MaskBench sample", sample, "declared"),
            ("Suite 2020-12", latest, "any"),
        ):
            engine = XGrammar(tokenizer, dynamic=True, key_order=order)
            report(title, f"xgrammar, {order} order", cases, peer(engine, tokenizer))
    faults = random_walks(maskbench, vocabulary, arguments.walks, arguments.seed)
    print()
    faults += report_grammars(arguments.grammar_walks, arguments.seed)
    return int(faults > 0 or missed)


if __name__ == "__main__":
    sys.exit(main())
