"""Audits many mock cases, and measures its memory and how quickly the report opens and filters in Chromium.

python -m bench.report_page out/many
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

from constrain.audit import audit, suite
from constrain.cli import main as command
from tests.audit.browser import Browser
from tests.audit.helpers import rounded


def _audit(count: int, out: Path) -> None:
    cases = suite("classification", count)
    # The suite's templates repeat themselves in the end.
    distinct = (case.model_copy(update={"prompt": f"{case.id}. {case.prompt}"}) for case in cases)
    audit(distinct, rounded, "a,d", out=out)


def _compare(out: Path) -> None:
    with redirect_stdout(StringIO()):
        command(["report", str(out), "--baseline", str(out), "--out", str(out / "again")])


def _measured(work: Callable[[], None]) -> str:
    work()
    return (
        f"{time.process_time():.0f} s, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB"
    )


def _in_a_new_process(work: Callable[[], None]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work).result()


def _browse(page: Path) -> None:
    print(f"report.html: {page.stat().st_size / 1e6:.1f} MB")
    with Browser() as browser:
        browser.call("Performance.enable", timeDomain="threadTicks")

        def busy() -> float:
            metrics = browser.call("Performance.getMetrics")["metrics"]
            return next(1e3 * metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        browser.open(page)
        print(f"open: {busy():.0f} ms of the page's thread")
        for control, value in [("show", "changed"), ("show", "all"), ("order", "margin"), ("search", "bank")]:
            start = busy()
            count = browser.choose(control, value)
            print(f"{control} {value}: {busy() - start:.0f} ms, {count}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the reports; those that are there are used")
    parser.add_argument("--cases", type=int, nargs="+", default=[1_000, 10_000])
    args = parser.parse_args()
    for count in args.cases:
        out = args.out / str(count)
        if not (out / "report.json").exists():
            print(f"{count:,} cases, audit: {_in_a_new_process(partial(_audit, count, out))}", flush=True)
        print(f"{count:,} cases, report --baseline: {_in_a_new_process(partial(_compare, out))}", flush=True)
    _browse(out / "again" / "report.html")


if __name__ == "__main__":
    main()
