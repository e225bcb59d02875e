"""Comparing benchmarks, measuring one again, and the page on a phone and on paper."""

import base64
import shlex

import browser
import pytest
from nights import CHECK, benchmark, case, failure, record, run, store, target
from report_page import Page
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from truestep.cli import main
from truestep.results.report.page.charts import layers

BOTH = [target(), target("sim")]
SIZES = {"npu": (4, 9, 59, 128), "sim": (2, 10, 58, 64)}


def named(on, config, size, precision="bf16"):
    sized = f"-mb{size}" * (size != 2)
    return (
        f"throughput::test_sweep[{on}:{config}-gpt_mini-{precision}-adamw{sized}-vs-mb{size + 1}]"
    )


SLOWER, SUSPECT = named("npu", "ddp", 128), named("npu", "zero3", 9)


def night(number):
    """Two configurations on both targets, and one that only npu has. npu is a fifth faster."""
    places = [("npu", "ddp"), ("npu", "zero3"), ("npu", "zero1"), ("sim", "ddp"), ("sim", "zero3")]
    speeds = {
        named(on, c, size): (on, 120 if on == "npu" else 100)
        for on, c in places
        for size in SIZES[on]
    }
    speeds[named("sim", "zero3", 59, "fp16")] = "sim", 100
    speeds |= {SLOWER: ("npu", 90)} if number >= 6 else {}
    speeds |= {SUSPECT: ("npu", 60)} if number == 9 else {}
    cases = [benchmark(speed, name, on) for name, (on, speed) in speeds.items()]
    cases += [case(f"{CHECK}{n}") for n in (10, 9, 100)]
    broken = failure("masks::test_broken")
    broken["findings"][0]["line"] = "models/rope.py:12"
    return run(*cases, broken, targets=BOTH)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    with browser.chromium() as driver:
        page = Page(driver, tmp_path_factory.mktemp("configurations"))
        page.after(*map(night, range(10)))
        yield page


@pytest.fixture
def page(history):
    browser.show(history.driver, history.folder / "report.html")
    yield history
    assert history.driver.get_log("browser") == []


def choose(page, text):
    Select(page.find("#first")).select_by_visible_text(text)
    return Select(page.find("#second")).first_selected_option.text


@pytest.mark.browser
def test_b_has_the_same_configuration_and_the_nearest_size(page):
    for chosen, nearest in {
        "npu:zero3 mb59 bf16": "sim:zero3 mb58 bf16",
        "npu:ddp mb128 bf16": "sim:ddp mb64 bf16",
        "npu:zero3 mb4 bf16": "sim:zero3 mb2 bf16",
        "sim:ddp mb10 bf16": "npu:ddp mb9 bf16",
    }.items():
        assert choose(page, chosen) == nearest
    assert page["#caveats"] == "Their settings differ: only A has mb10; only B has mb9."
    assert choose(page, "npu:zero1 mb59 bf16") == "sim:ddp mb58 bf16"
    assert page["#caveats"].endswith("only A has zero1, mb59; only B has ddp, mb58.")
    assert page.every(".choices mark") == ["zero1", "mb59", "ddp", "mb58"]


@pytest.mark.browser
def test_a_suspect_does_not_reverse_the_winner(page):
    choose(page, "npu:zero3 mb9 bf16")
    assert page["#ratio"] == (
        "A, npu:zero3-gpt_mini-bf16-adamw-mb9, is 1.2 times as fast as "
        "B, sim:zero3-gpt_mini-bf16-adamw-mb10: 120 against 100 samples/s on 10 Jan 2026."
    )
    assert "measured 60 that night, so the ratio uses its level of 120" in page["#caveats"]
    page.click("#paired > summary")
    assert "npu:zero3-gpt_mini-bf16-adamw-mb9" in page["#paired thead"]
    assert page.every("#paired td")[:6] == ["60", "100", "A is a suspect", "120", "100", "1.2"]


@pytest.mark.browser
def test_the_search_finds_tensors_files_and_suspects_and_shows_its_filter(page):
    def search(words):
        page.find("#find").send_keys(Keys.CONTROL, "a", Keys.NULL, words)
        return page.every("#rows code")

    assert search("suspect") == [SUSPECT]
    assert search("blocks.3") == search("rope.py") == ["masks::test_broken"]
    assert "names models/rope.py:12" in page["#rows"]
    page.click("header .passed")
    assert page["#filter"] == "Only passed ✕"
    assert search("test_broken") == ["masks::test_broken"]
    assert page["#found"] == "1 case outside the filter, and none in it"
    page.click("#filter button")
    assert (page.every("#filter"), page["#found"]) == ([], "1 case")
    search(f"{CHECK}9")
    page.follow(page.find("#rows .links a").get_dom_attribute("href"))
    assert (page.every("#rows code"), page.every("#rows .tag")) == ([f"{CHECK}9"], ["passed"])


@pytest.mark.browser
def test_numbers_in_names_sort_by_size(page):
    page.find("#find").send_keys("gradients[")
    assert page.every("#rows code") == [f"{CHECK}{n}" for n in (9, 10, 100)]
    options = [option.text for option in Select(page.find("#first")).options[:4]]
    assert options == [f"npu:ddp mb{size} bf16" for size in SIZES["npu"]]
    rows = [f"throughput::{name}" for name in page.every(".place + .place summary code")]
    assert rows[:4] == [named("sim", "ddp", size) for size in (10, 58, 64, 2)]


@pytest.mark.browser
def test_a_phone_has_room_for_a_finger_and_for_what_differs(page):
    browser.show(page.driver, page.folder / "report.html", width=360)
    page.click("header .passed")
    assert browser.small_targets(page.driver) == []
    script = """const select = byId("first"), pen = new OffscreenCanvas(1, 1).getContext("2d");
        pen.font = getComputedStyle(select).font;
        const room = select.clientWidth - 40;
        return [...select.options].every((option) => pen.measureText(option.text).width < room)"""
    assert page.driver.execute_script(script)


@pytest.mark.browser
def test_paper_has_every_chart_in_its_place_and_in_light_colours(page):
    browser.show(page.driver, page.folder / "report.html", theme="dark")
    script = """addEventListener("beforeprint", () => window.onPaper = [
        colour("card"),
        ...[...document.querySelectorAll("canvas")].filter((c) => c.checkVisibility()).map((c) =>
            c.width === 2 * c.parentElement.clientWidth
            && c.getContext("2d").getImageData(0, 0, c.width, c.height).data.some(Boolean))])"""
    page.driver.execute_script(script)
    opened = page.every("[open] > summary")
    paper = page.folder / "report.pdf"
    paper.write_bytes(base64.b64decode(page.driver.execute_cdp_cmd("Page.printToPDF", {})["data"]))
    ground, *charts = page.driver.execute_script("return onPaper")
    assert (ground, set(charts)) == ("#fff", {True})
    assert paper.read_bytes().count(b"/SMask") >= 5
    assert len(charts) > 21
    browser.settle(page.driver)
    assert page.every("[open] > summary") == opened
    assert page.driver.execute_script("return colour('card')") != "#fff"


@pytest.mark.browser
def test_red_bars_are_named_and_a_slowdown_can_be_measured_again(page):
    assert page.every(".red-bars li") == ["1 blocks.2", "2 blocks.3", "3 blocks.4"]
    assert f"--truestep-case={SLOWER}" in shlex.split(page[".group.slower .again code"])


def test_a_lone_red_bar_is_named_beside_a_long_stretch_of_worse_ones():
    errors = [2, 0, *[9] * 30, 0, 3]
    bars = [{"tensor": str(n), "error": error, "limit": 1} for n, error in enumerate(errors)]
    marks = [bar.get("mark") for bar in layers(record(run(case(layers=bars))).cases[0])]
    assert marks == [1, None, *range(2, 12), *[0] * 20, None, 12]


def test_a_night_keeps_the_command_that_times_a_benchmark(tmp_path, capsys):
    def timed(speed):
        return run({**benchmark(speed), "rerun": "pytest mine"})

    store(tmp_path, *[timed(100)] * 6, *[timed(80)] * 4, run(case()))
    assert main(["report", str(tmp_path)]) == 0
    assert "Measure it again: pytest mine --benchmark-only -n0\n" in capsys.readouterr().out
