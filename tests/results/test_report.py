"""The report in a real browser, and its Markdown and JUnit forms in real parsers."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import browser
import pytest
from markdown_it import MarkdownIt
from nights import benchmark, case, failure, run, store, target, year
from selenium.webdriver import ActionChains

from truestep.cli import main

MARKUP = '</script><img src=x onerror="document.title=1"> `a` | *b* [c](d) &amp; <!-- ]]> {{ 7 }}'
# A year's table takes time to make, so only those of each target's first benchmark are opened.
OPEN_ALL = """document.querySelectorAll("details:not(:is(.series ~ .series, .rest) .figures)")
    .forEach((d) => d.open = true)"""


@pytest.fixture(scope="module")
def driver():
    with browser.chromium() as driver:
        yield driver


def build(source):
    forms = [f"--markdown={source}.md", f"--junit-xml={source}.xml", f"--html={source}.html"]
    assert main(["report", str(source), *forms]) == 0
    return source.with_name(f"{source.name}.html")


@pytest.fixture(scope="module")
def long_history(tmp_path_factory):
    folder = tmp_path_factory.mktemp("year") / "history"
    store(folder, *year(series=40, cases=20))
    return build(folder)


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """Markup wherever a run has text."""

    def night(speed, sdk, *cases):
        place = dict.fromkeys(("backend", "machine", "description"), MARKUP)
        sweep = {"axis": MARKUP, "value": MARKUP, "speed": 1.5, "memory": None}
        timed = benchmark(speed, f"t::{MARKUP}", MARKUP, sweep=sweep)
        npu = target(MARKUP, sdk, hardware=False, notes=[MARKUP], **place)
        return run(timed, *cases, targets=[npu])

    last = [
        failure(f"{MARKUP}::f", MARKUP, MARKUP),
        case("e::log", "error", MARKUP, reason=f"# {MARKUP}\n\x1b[31mred\x00\udc80"),
        case(f"u::{MARKUP}", "unsupported", MARKUP, reason=MARKUP),
        case(f"watch::kernels[{MARKUP}]", on=MARKUP, reason=MARKUP, operators={MARKUP: 1}),
        benchmark(50, f"t::b[{MARKUP}-{MARKUP}]", MARKUP),
    ]
    folder = tmp_path_factory.mktemp("markup") / "history"
    store(folder, *[night(100, "1")] * 6, *[night(80, MARKUP)] * 5, night(80, MARKUP, *last))
    return build(folder)


def text(driver, selector):
    return driver.find_element("css selector", selector).text


def drawn(driver):
    return driver.execute_script("return Object.keys(Chart.instances).length")


def tooltip(driver, kind, dataset, index):
    """What a reader sees with the mouse on a point of the first such chart."""
    canvas = driver.find_element("css selector", f"canvas[data-chart={kind}]")
    driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
    browser.settle(driver)
    script = """const [canvas, dataset, index] = arguments;
        const { x, y } = Chart.getChart(canvas).getDatasetMeta(dataset).data[index];
        return [x - canvas.clientWidth / 2, y - canvas.clientHeight / 2].map(Math.round)"""
    offset = driver.execute_script(script, canvas, dataset, index)
    ActionChains(driver, 0).move_to_element_with_offset(canvas, *offset).perform()
    script = """const [canvas, done] = arguments, tip = Chart.getChart(canvas).tooltip;
        const read = () => tip.title ? done([tip.title, tip.body.map((b) => b.lines)].flat(2))
            : requestAnimationFrame(read);
        read()"""
    return driver.execute_async_script(script, canvas)


@pytest.mark.browser
def test_the_answer_comes_first_and_charts_wait_until_they_are_seen(driver, long_history):
    browser.show(driver, long_history)
    assert text(driver, "h1") == "2 cases broke and 1 benchmark is slower"
    assert "What changed since 30 Dec 2026" in text(driver, "section")
    assert "sdk 3.2 → 3.3" in text(driver, ".group.broke")
    assert "since 22 Dec 2026" in text(driver, ".group.slower")
    assert "emulator, not hardware" in text(driver, ".matrix thead")
    assert 0 < drawn(driver) < 10
    assert driver.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert "sdk 3.0 → 3.1" in tooltip(driver, "trend", 0, 0)
    assert driver.get_log("browser") == []


@pytest.mark.browser
def test_a_change_leads_to_its_failure_and_the_search_to_a_series(driver, long_history):
    browser.show(driver, long_history)
    driver.find_elements("css selector", ".group.broke a")[1].click()
    browser.settle(driver)
    assert "accumulation is lost" in text(driver, ".failure.linked")
    driver.find_element("id", "find").send_keys("SIM batch38]")
    (found,) = driver.find_elements("css selector", "#rows a")
    found.click()
    browser.settle(driver)
    assert "batch38]" in text(driver, ".rest .series.linked")


@pytest.mark.parametrize("page", ["long_history", "marked_up"])
@pytest.mark.browser
def test_nothing_overflows_a_phone(driver, request, page):
    browser.show(driver, request.getfixturevalue(page), width=360)
    driver.execute_script(OPEN_ALL)
    browser.settle(driver)
    assert driver.execute_script("return document.documentElement.scrollWidth") <= 360
    assert driver.get_log("browser") == []


@pytest.mark.browser
def test_a_phone_keeps_errors_limits_and_the_names_of_rows(driver, long_history):
    browser.show(driver, long_history, width=320)
    driver.execute_script(OPEN_ALL + "; document.querySelector('#matrix .scroll').scrollLeft = 999")
    script = """return [...document.querySelectorAll(arguments[0])].map((cell) => {
        const { left, right } = cell.getBoundingClientRect();
        return 0 <= left && left < right && right <= document.documentElement.clientWidth })"""
    assert driver.execute_script("return document.querySelector('#matrix .scroll').scrollLeft") > 20
    for cells in (".findings td:is(:nth-child(4), :nth-child(5))", ".matrix tbody th"):
        assert set(driver.execute_script(script, cells)) == {True}


@pytest.mark.browser
def test_every_row_that_opens_has_an_arrow(driver, marked_up):
    browser.show(driver, marked_up)
    script = """return [...document.querySelectorAll("summary")]
        .map((row) => getComputedStyle(row, "::before").borderRightWidth)"""
    assert set(driver.execute_script(script)) == {"2px"}


@pytest.mark.browser
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_all_text_has_contrast(driver, long_history, theme):
    browser.show(driver, long_history, theme=theme)
    # Every tone, as a tag and as a count, on every ground that the page has.
    script = """const tones = ["passed", "failed", "slower", "known", "unsupported"];
        const grounds = "header, .notice, .matrix td, .matrix .bad, .matrix .slow, .entry, pre";
        for (const ground of grounds.split(", ")) for (const tone of tones) {
            const tag = make("span", { className: `tag ${tone}` }, tone);
            document.querySelector(ground)?.append(tag);
        }"""
    driver.execute_script(script)
    assert browser.faint_text(driver) == []
    driver.execute_script("document.querySelector('footer').style.color = '#777'")
    assert len(browser.faint_text(driver)) == 1


@pytest.mark.browser
def test_page_and_charts_follow_the_theme(driver, long_history):
    script = """const done = arguments[0];
        requestAnimationFrame(() => requestAnimationFrame(() => done(
            [getComputedStyle(document.body).backgroundColor, Chart.defaults.color])))"""
    browser.show(driver, long_history)
    light = driver.execute_async_script(script)
    browser.set_theme(driver, "dark")
    dark = driver.execute_async_script(script)
    browser.settle(driver)
    assert light[0] != dark[0]
    assert light[1] != dark[1]
    assert drawn(driver) > 0


@pytest.mark.browser
def test_markup_is_text_on_the_page_and_in_its_charts(driver, marked_up):
    browser.show(driver, marked_up)
    driver.execute_script(OPEN_ALL)
    driver.find_element("id", "find").send_keys("<img")
    parts = ("header", "#changes", "#matrix", "#failures", "#throughput", "#unsupported", "#links")
    for part in (*parts, "#operators", "#rows", "#ratio", "#paired table", ".figures table"):
        assert MARKUP in text(driver, part)
    assert driver.find_elements("css selector", "img") == []
    assert len(driver.find_elements("css selector", "script")) == 3
    driver.find_element("css selector", "#rows a").click()
    browser.settle(driver)
    assert text(driver, ".linked summary") == f"{MARKUP}::f"
    assert f"{MARKUP}.2" in tooltip(driver, "layers", 0, 2)
    assert f"{MARKUP}: 4" in tooltip(driver, "curves", 0, 1)
    assert f"sdk 1 → {MARKUP}" in tooltip(driver, "trend", 0, 0)
    assert driver.get_log("browser") == []


def test_markup_is_text_in_markdown(marked_up):
    source = marked_up.with_suffix(".md").read_text()
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}
    shown = {span.content for span in spans}
    assert {f"{MARKUP}::f", f"# {MARKUP}", MARKUP, f"{MARKUP} ({MARKUP}, not hardware)"} <= shown
    assert [block.tag for block in blocks if block.type == "heading_open"] == ["h2"]


def test_junit_keeps_findings_slowdowns_and_markup(marked_up):
    root = ElementTree.parse(marked_up.with_suffix(".xml")).getroot()
    assert [root.get(total) for total in ("tests", "failures", "errors", "skipped")] == [*"6211"]
    slower, failed = (element.text for element in root.iter("failure"))
    assert slower.startswith("slower: −20.0% since 7 Jan 2026")
    assert f"gradient at step 1, {MARKUP}.2: off by 76%, limit 0.012%" in failed
    assert root.findtext(".//error") == f"# {MARKUP}\n\\x1b[31mred\\x00\\udc80"


@pytest.mark.browser
def test_one_results_file_shows_curves_and_invalid_figures(driver, tmp_path):
    curves = {
        label: [[step, loss - step / 10] for step in range(20)]
        for label, loss in {"train": 4, "CPU train, low": 3.9, "CPU train, high": 4.1}.items()
    }
    void = benchmark(100, valid=False, invalid_because="its gradients differ")
    (tmp_path / "run").write_text(json.dumps(run(case(curves=curves), void, complete=False)))
    browser.show(driver, build(tmp_path / "run"))
    driver.execute_script(OPEN_ALL)
    assert text(driver, "h1") == "The run is broken"
    assert "its gradients differ" in text(driver, ".series.invalid")
    assert "1 invalid" in text(driver, ".matrix")
    assert "train: 3.5" in tooltip(driver, "curves", 0, 5)
    assert driver.get_log("browser") == []


def test_a_report_of_one_run_imports_no_numpy():
    script = (
        "import sys, truestep.cli, truestep.results.report.html; sys.exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
