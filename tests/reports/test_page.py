"""The nightly page in headless Chromium."""

import os
import shutil

import pytest
from histories.invented import CONFIG, commit, finding, timing, write, write_nights

from moehunt.harness.cli.report import report
from moehunt.reports.records.findings import load_case, save_finding
from moehunt.reports.records.run import load_run
from moehunt.reports.render.html import run_html

MARKUP = """</script><img src="x" onerror='document.title=1'><!-- & {{ 1 }}"""
NIGHTS = 24
DRAWN = "!document.querySelector('section:not([hidden]) .chart:not(:has(.trace))')"


@pytest.fixture
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    if program is None:
        (pytest.fail if os.environ.get("MOEHUNT_REQUIRE_BROWSER") else pytest.skip)("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def test_the_page_draws_its_charts_offline_on_a_phone_and_keeps_words_as_text(tmp_path, browser):
    runs, file = tmp_path / "runs", tmp_path / "page.html"
    write_nights(runs, NIGHTS, shapes=1, formats=2)
    save_finding(finding(), runs / f"{NIGHTS - 1:03}/hunt-0/findings/F-1234.json")
    for night in (NIGHTS - 2, NIGHTS - 1):
        fields = {"target": MARKUP, "environment": {"gpu": MARKUP, "subject": MARKUP}}
        timings = [timing(9, CONFIG._replace(shape=MARKUP), MARKUP)]
        write(runs / "other", night, "bench", minute=-9, timings=timings, **fields)
        write(
            runs / "other", night, "hunt", findings=[finding(mistake=MARKUP)], refusals={MARKUP: 1}, **fields
        )
    report([runs], out=file, summary=None)

    page, complaints, requests = browser.new_page(viewport={"width": 375, "height": 20_000}), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    shown = page.locator("section:visible")

    def open_everything():
        page.evaluate("document.querySelectorAll('details').forEach((each) => { each.open = true; })")
        page.wait_for_function(f"() => {DRAWN}")
        assert page.evaluate("document.documentElement.scrollWidth") == 375

    open_everything()
    assert shown.locator("h1").inner_text() == "Red: 1 new finding, a confirmed slowdown"
    assert shown.locator(".errors rect").count() > 16
    slower = shown.locator(".alert", has_text="longer")
    slower.get_by_role("button").click()
    copied = page.evaluate("String(getSelection())").strip()
    assert copied.startswith(f"moehunt bisect kernel.py:moe --good {commit(NIGHTS - 2)[:12]} --bad ")
    plot = slower.locator(".chart .nsewdrag")
    plot.hover(position={"x": plot.bounding_box()["width"] - 3, "y": 5}, force=True)
    assert (
        slower.locator(".hovertext").text_content().endswith(f"{commit(NIGHTS - 1)[:9]}: Change {NIGHTS - 1}")
    )
    with page.expect_download() as download:
        shown.get_by_text("Download the case").click()
    assert load_case(download.value.path()).case == finding().case

    page.emulate_media(color_scheme="dark")
    page.locator(".tabs a").last.click()
    shown.get_by_text("Red: 1 earlier finding").wait_for()
    open_everything()
    assert shown.inner_text().count(MARKUP) >= 6
    assert page.locator("img").count() == 0
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]


def test_a_runs_own_page_shows_its_timings(tmp_path):
    timings = [
        timing(100, floor=61.5),
        timing(150, target="vllm"),
        timing(0, target="torch", outcome="refused", reason="no bf16"),
    ]
    page = run_html(load_run(write(tmp_path, 0, "bench", timings=timings)))
    assert all(words in page for words in ("100.0", "61.5", "1.50x", "torch refused: no bf16"))
