"""Audits many mock cases, and measures how quickly their report opens and filters in headless Chromium."""

import argparse
import resource
from pathlib import Path

from constrain.audit import audit, suite
from tests.audit.browser import Browser
from tests.audit.helpers import rounded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the report; one that is there already is used")
    parser.add_argument("--cases", type=int, default=10_000)
    args = parser.parse_args()

    page = args.out / "report.html"
    if not page.exists():
        audit(suite("classification", args.cases), rounded, "a,d", out=args.out, progress=True)
        print(f"peak memory of the audit: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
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


if __name__ == "__main__":
    main()
