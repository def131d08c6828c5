"""report.html in a real browser, and the Markdown summary. The browser is driven over a pipe."""

import itertools
import os
import re
from functools import partial

import pytest
from markdown_it import MarkdownIt

from constrain.audit import Case, audit, read_report, suite
from constrain.audit.report.files import write_pages
from constrain.backends.mock import MockBackend
from tests.audit.browser import Browser, find_chromium
from tests.audit.helpers import rounded

MARKUP = "</script><!--<b id=bold>{{ 7 * 7 }} *x* $a$ | [link](page)</b>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    odd = Case(
        id=f"{MARKUP}\u202e",
        prompt=f"{MARKUP} \n",
        select=[" <i>\n\u200b"],
        expected=" <i>\n\u200b",
        observed=MARKUP,
    )
    audit([*suite("classification", 20), odd], rounded, ["a", f"f{MARKUP}"], out=folder, title=MARKUP)
    return folder


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        assert not os.environ.get("CONSTRAIN_REQUIRE_BROWSER"), "Chromium is not installed"
        pytest.skip("Chromium is not installed")
    with Browser() as browser:
        yield browser


def test_the_page_needs_no_network_and_keeps_text_as_text(browser, folder):
    browser.open(folder / "report.html")
    assert browser.evaluate("document.querySelector('h1').textContent").startswith(f"f{MARKUP}: ")
    assert browser.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert browser.choose("search", "<b id=bold>") == "1 of 21 cases"
    assert browser.evaluate("document.querySelector('#detail pre').textContent") == f"{MARKUP}␣↵"
    assert browser.evaluate("document.querySelector('#rows .text').textContent") == "␣<i>↵\\u{200b}"
    assert browser.evaluate("document.querySelectorAll('b, i').length") == 0
    assert browser.problems == []
    assert {url.partition(":")[0] for url in browser.requests} == {"file", "data"}


def test_filters_and_the_step_view(browser, folder):
    report = read_report(folder)
    changed = [result for result in report.results if len({run.answer for run in result.runs.values()}) > 1]
    browser.open(folder / "report.html")
    browser.choose("order", "given")
    assert browser.choose("show", "changed") == f"{len(changed)} of 21 cases"
    browser.evaluate("document.querySelectorAll('#rows tr')[1].click()")
    assert browser.evaluate("document.querySelector('#detail h2').textContent") == changed[1].case.id
    cells = "document.querySelector('.steps tbody tr').querySelectorAll('.text')"
    first_steps = [run.steps[0] for run in changed[1].runs.values()]
    tokens = [token for step in first_steps for token in (step.free_top, step.top_valid, step.pick)]
    shown = browser.evaluate(f"[...{cells}].map(cell => cell.parentNode.title)")
    assert shown == [f"token {token.id}" for token in tokens]
    assert browser.choose("show", "disputed") == "1 of 21 cases"
    assert browser.choose("show", "fault") == "0 of 21 cases"


@pytest.mark.parametrize(("scheme", "paper"), [("light", "255, 255, 255"), ("dark", "20, 20, 20")])
def test_a_phone_shows_it_with_no_sideways_scrolling(browser, folder, scheme, paper):
    browser.call(
        "Emulation.setDeviceMetricsOverride", width=340, height=700, deviceScaleFactor=1, mobile=False
    )
    browser.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
    browser.open(folder / "report.html")
    browser.choose("search", "<b id=bold>")
    assert browser.evaluate("document.documentElement.scrollWidth") == 340
    assert browser.evaluate("getComputedStyle(document.body).backgroundColor") == f"rgb({paper})"
    assert browser.evaluate("document.querySelector('#detail h2').textContent").endswith("\\u{202e}")
    browser.call("Emulation.clearDeviceMetricsOverride")


def test_ten_thousand_cases_make_only_the_rows_in_view(browser, folder, tmp_path):
    report = read_report(folder)
    many = (
        result.model_copy(update={"case": result.case.model_copy(update={"id": f"n{number}x"})})
        for number, result in zip(range(10_000), itertools.cycle(report.results[:20]))
    )
    write_pages(tmp_path, report, many)
    browser.open(tmp_path / "report.html")
    rows = "document.querySelectorAll('#rows tr').length"
    assert (browser.choose("show", "all"), browser.evaluate(rows)) == ("10,000 of 10,000 cases", 100)
    browser.evaluate("list.scrollTop = list.scrollHeight; list.dispatchEvent(new Event('scroll'))")
    assert browser.evaluate(rows) == 200
    assert browser.choose("search", "n9876x") == "1 of 10,000 cases"


def test_a_case_that_a_candidate_was_not_run_on_is_no_error(browser, folder, tmp_path):
    report = read_report(folder)
    del report.results[0].runs[report.precisions[1].name]
    write_pages(tmp_path, report, report.results)
    browser.open(tmp_path / "report.html")
    browser.choose("order", "given")
    assert browser.evaluate("document.querySelector('#rows tr').children[3].textContent") == "not run"
    assert browser.choose("show", "fault") == "0 of 21 cases"
    assert browser.problems == []


def test_markdown_keeps_text_as_text(folder):
    tokens = MarkdownIt("commonmark").enable("table").parse((folder / "summary.md").read_text())
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} <= {"text", "softbreak", "strong_open", "strong_close"}
    assert f"f{MARKUP}" in [child.content for child in inline]
    assert sum(token.type == "th_open" for token in tokens) == 3


@pytest.fixture(scope="module")
def long_answers(tmp_path_factory):
    """JSON answers that part late: in `b` for even cases, in `c` for odd ones, and in `a` from a baseline."""
    folder, start = tmp_path_factory.mktemp("long"), "the same long opening " * 3
    ends = ("north", "south", "west")
    cases = [Case(prompt=f"{n}:", schema={"enum": [{"text": start + end} for end in ends]}) for n in range(6)]

    def model(name, usual="north"):
        picks = ["south" if name == "bc"[n % 2] else usual for n in range(6)]
        return MockBackend([f'<s>{n}:{{"text": "{start}{end}"}}' for n, end in enumerate(picks)], exact=True)

    audit(cases[:4], partial(model, usual="west"), "a", out=folder / "old", verify=0)
    audit(cases, model, "a,b,c", out=folder, baseline=folder / "old", verify=0)
    return folder / "report.html"


def _resize(browser, width, height):
    browser.call(
        "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False
    )


def _press(browser, key, code):
    for kind in ("rawKeyDown", "keyUp"):
        browser.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code)


@pytest.mark.parametrize("width", [390, 1920])
def test_every_answer_is_in_view_from_where_it_differs(browser, long_answers, width):
    _resize(browser, width, 1080)
    browser.open(long_answers)
    cells = "[...document.querySelector('#rows tr').querySelectorAll('.text')]"
    assert browser.evaluate(f"{cells}.every(cell => cell.getBoundingClientRect().right <= {width})")
    assert browser.evaluate("list.scrollWidth <= list.clientWidth")
    texts = browser.evaluate(f"{cells}.map(cell => cell.textContent)")
    assert ["north" in texts[0], "south" in texts[1], "north" in texts[2]] == [True] * 3
    browser.call("Emulation.clearDeviceMetricsOverride")


def test_a_case_opens_with_its_divergence_and_the_baseline(browser, long_answers):
    browser.open(long_answers)
    baseline, candidate = browser.evaluate(
        "[...document.querySelectorAll('#detail h2 ~ p')].map(p => p.innerText)"
    )
    assert re.search(r"north.*baseline has.*west", baseline)
    assert re.search(r"^b answers.*south.*north.*precision", candidate, re.DOTALL)
    assert re.search(
        r"west.*became.*north", browser.evaluate("document.querySelector('.changes li').innerText")
    )
    assert browser.evaluate("[...document.querySelectorAll('dt')].some(term => term.innerText == 'Margin')")


def test_the_address_holds_the_filters_and_back_restores_them(browser, long_answers):
    def state():
        return browser.evaluate(
            "[candidate.value, show.value, count.innerText, detail.querySelector('h2').innerText]"
        )

    browser.open(long_answers)
    browser.choose("candidate", "2")
    assert browser.choose("show", "changed") == "3 of 6 cases"
    browser.evaluate("rows.children[1].click()")
    chosen = state()
    assert browser.evaluate("location.hash") == f"#candidate=2&show=changed&case={chosen[3]}"
    browser.choose("show", "all")
    back = "new Promise(done => { addEventListener('popstate', () => done()); history.back(); })"
    browser.call("Runtime.evaluate", expression=back, awaitPromise=True)
    assert state() == chosen
    assert browser.problems == []


def test_the_keyboard_reaches_the_details(browser, long_answers):
    browser.open(long_answers)
    browser.choose("order", "given")
    browser.evaluate("rows.firstChild.focus()")
    _press(browser, "ArrowDown", 40)
    _press(browser, "Tab", 9)
    found = browser.evaluate("[document.activeElement.id, detail.querySelector('h2').innerText]")
    assert found == ["detail", "case-002"]


def test_the_confusion_table_counts_the_cases(browser, folder):
    browser.open(folder / "report.html")
    cells = "[...document.querySelector('.confusion').querySelectorAll('td + td')]"
    assert browser.evaluate(f"{cells}.reduce((sum, cell) => sum + Number(cell.textContent), 0)") == 21
