"""The nightly page and a run's page, in headless Chromium."""

import os
import shutil
from types import SimpleNamespace

import pytest
from histories.invented import CONFIG, TARGET, commit, finding, timing, write, write_nights

from moehunt.harness.cli.report import report
from moehunt.reports.records.findings import load_case, save_finding
from moehunt.reports.records.run import load_run
from moehunt.reports.render.html import run_html

MARKUP = """</script><img src="x" onerror='document.title=1'><!-- & {{ 1 }}"""
NIGHTS = 24
LONG_NAME = "my_kernels/fused/moe_layer.py:fused_experts_forward"
PEERS = ("vllm", "torch", "sglang", "triton_kernels", "transformers")
OVERLAPPING_LABELS = """[...document.querySelectorAll('.chart')].flatMap((chart) => {
  const labels = [...chart.querySelectorAll('.xtick text, .ytick text, .annotation-text')];
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  return labels.filter((one, at) => labels.slice(0, at).some(
    (other) => overlap(one.getBoundingClientRect(), other.getBoundingClientRect())
  )).map((label) => `${chart.ariaLabel}: ${label.textContent}`);
})"""
# Whether an element's text has this word, and is laid out with the word on one line.
ON_ONE_LINE = """(element, word) => {
  const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const start = texts.currentNode.data.indexOf(word), range = new Range();
    if (start < 0) continue;
    range.setStart(texts.currentNode, start);
    range.setEnd(texts.currentNode, start + word.length);
    return new Set([...range.getClientRects()].map((box) => box.top)).size === 1;
  }
  return false;
}"""
DRAWN = "!document.querySelector('section:not([hidden]) .chart:not(:has(.trace))')"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    if program is None:
        (pytest.fail if os.environ.get("MOEHUNT_REQUIRE_BROWSER") else pytest.skip)("needs Chromium")
    from playwright.sync_api import sync_playwright

    def new_page(**options):
        page = chromium.new_page(**options)
        page.set_default_timeout(300_000)  # the default 30 s is too short on a busy machine
        return page

    with sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=program)
        yield SimpleNamespace(new_page=new_page)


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


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A long name, five peers, close token counts, and two close steps that are no longer recent."""
    folder = tmp_path_factory.mktemp("crowded")
    for night in range(NIGHTS):
        own = 100 if night < 10 else 130 if night < 12 else 160
        timings = [
            timing(time, CONFIG._replace(tokens=tokens), target, floor=60)
            for tokens in (1, 7000, 8192)
            for target, time in zip((LONG_NAME, *PEERS), (own, 150, 200, 220, 240, 280), strict=True)
        ]
        write(folder / "runs", night, "bench", target=" ".join((LONG_NAME, *PEERS)), timings=timings)
        write(folder / "runs/other", night, "bench", minute=-9, timings=[timing(1000 + night / 1000)])
    report([folder / "runs"], out=folder, summary=None)
    return (folder / "report.html").as_uri()


@pytest.mark.parametrize("width", [1280, 390])
def test_a_long_name_and_five_peers_leave_the_table_and_the_labels_readable(crowded, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 6000})
    page.goto(crowded)
    page.wait_for_function(f"() => {DRAWN}")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    row = page.locator("section:visible .speed tr").nth(1).locator("td")
    assert row.all_inner_texts()[:4] == ["1", "160.0", "▼ 0.94x", "150.0"]
    last_in_view = (row.last if width == 1280 else row.nth(3)).bounding_box()
    frame = page.locator("section:visible .speed .scroll").bounding_box()
    assert last_in_view["x"] + last_in_view["width"] <= frame["x"] + frame["width"] + 1
    page.locator(".tabs a").last.click()
    page.locator("#t2").wait_for()
    page.wait_for_function(f"() => {DRAWN}")
    page.evaluate("document.querySelector('#t1').hidden = false")
    assert page.evaluate(OVERLAPPING_LABELS) == []


def test_steps_nights_and_the_focus_show_without_a_mouse(crowded, browser):
    page = browser.new_page()
    page.goto(crowded)
    tab = page.locator(".tabs [aria-current]")
    outline = "(element) => getComputedStyle(element).outlineStyle"
    assert tab.evaluate(outline) == "none"
    page.keyboard.press("Tab")
    assert tab.evaluate(outline) == "solid"
    shown = page.locator("section:visible")
    assert (
        f"+30% on 2026-01-11 {commit(10)[:9]}: Change 10" in shown.locator(".layer .steps").first.inner_text()
    )
    assert "6 slowdowns not undone" in shown.locator(".layer summary").inner_text()
    shown.get_by_text(f"The last {NIGHTS} nights").press("Enter")
    assert f"2026-01-11 02:00\tslower\t{commit(10)[:9]}: Change 10" in shown.inner_text()


def test_a_hunts_page_copies_its_command_and_breaks_neither_it_nor_a_number(tmp_path, browser):
    found = finding(needs=("hidden of 8 or more, where the error of the first column is 8.1e-08",))
    (tmp_path / "report.html").write_text(run_html(load_run(write(tmp_path, 0, "hunt", findings=[found]))))
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    for width in range(300, 700, 32):
        page.set_viewport_size({"width": width, "height": 800})
        for word in (found.replay, "8.1e-08", "top-1"):
            assert page.locator("article").evaluate(ON_ONE_LINE, word), (word, width)
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("String(getSelection())").strip() == found.replay
    where = page.get_by_text("Run commands in the folder in which moehunt was started")
    assert TARGET.partition(":")[0] in where.inner_text()
