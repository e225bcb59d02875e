"""What a reader sees in the browser after several nights."""

import browser
import pytest
from nights import BENCHMARK, CHECK, benchmark, case, failure, run, store, target
from report_page import Page

from truestep.cli import main

pytestmark = pytest.mark.browser
ON_SIM = CHECK.replace("npu", "sim")
CELL = "//table[@class='matrix']//tr[th='throughput']/td"


@pytest.fixture(scope="module")
def driver():
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def page(driver, tmp_path):
    yield Page(driver, tmp_path)
    assert driver.get_log("browser") == []


def nights(count, speed, sdk="1.0", **more):
    other = benchmark(300, BENCHMARK.replace("fp32", "bf16"))
    return [run(case(), benchmark(speed, **more), other, targets=[target(sdk=sdk)])] * count


@pytest.mark.parametrize(
    ("tonight", "says"),
    [
        (nights(1, 500, valid=False, invalid_because="unchecked")[0], "is invalid: unchecked"),
        (run(case()), "Not measured since 10 Jan 2026"),
    ],
    ids=["invalid", "absent"],
)
def test_a_slowdown_stays_on_the_page_until_it_is_accepted(page, tonight, says):
    page.after(*nights(6, 100), *nights(4, 80, "2.0"), tonight)
    assert (page["h1"], page.is_green) == ("1 benchmark is slower", False)
    assert "−20.0% since 7 Jan 2026" in page[".group.slower"]
    assert says in page[".group.slower"]
    assert "1 slower" in page[CELL]
    assert main(["accept", f"--history={page.folder}"]) == 0
    page.after()
    assert page.is_green


@pytest.mark.parametrize(("outcome", "kind"), [("passed", ""), ("failed", "failing ")])
def test_a_missing_target_is_the_news(page, outcome, kind):
    both = run(case(), case(ON_SIM, outcome, "sim"), targets=[target(), target("sim")])
    page.after(*[both] * 3, run(case()), run(case()))
    assert (page["h1"], page.is_green) == (f"1 {kind}target is missing", False)
    assert "sim missing" in page[".ran"]
    assert "last run on 3 Jan 2026" in page[".group.gone"]
    assert "No outcome" not in page["#changes"]


def test_a_shared_report_has_each_jobs_verdict(page):
    theirs = run(failure(ON_SIM, "sim"), targets=[target("sim")])
    page.after(*[theirs, run(case())] * 3)
    assert page["h1"] == "Nothing broke here, but 1 other job needs attention"
    assert not page.is_green
    assert "sim/quick 1 case still fails 5 Jan 2026" in page["#jobs"]
    assert "gradients differ at step 1" in page["#jobs"]
    assert "What changed since 4 Jan 2026" in page["#changes"]
    page.after(run(case(ON_SIM, on="sim"), targets=[target("sim")]))
    assert page.is_green
    assert "npu/quick Nothing broke" in page["#jobs"]


@pytest.mark.parametrize("content", ['{"format": 1, "cas', '{"format": 2}'])
def test_an_unreadable_newest_night_is_not_shown_as_the_night_before(page, content):
    store(page.folder, *nights(5, 100))
    max(page.folder.glob("nights/*")).write_text(content)
    page.after()
    assert (page["h1"], page.is_green) == ("A newer night cannot be read", False)
    assert "this is the verdict of 4 Jan 2026" in page[".notice.problem"]


def test_a_gap_is_not_green_until_it_is_accepted(page):
    gap = {"name": "npu:ddp", "target": "npu", "reason": "it needs two devices"}
    page.after(run(case()), run(case(), gaps=[gap]))
    assert (page["h1"], page.is_green) == ("Not all was judged", False)
    assert page[".notice.problem"] == "not judged: npu:ddp: it needs two devices"
    assert page[".cure code"] == "--truestep-accept-gap=npu:ddp"
    page.after(run(case(), gaps=[{**gap, "accepted": True}]))
    assert (page[".notice"], page.is_green) == ("accepted gap: npu:ddp: it needs two devices", True)


def test_each_of_two_drops_has_its_date_size_and_versions(page):
    page.after(*nights(6, 100), *nights(5, 90, "2.0"), *nights(4, 72, "3.0"))
    assert page[".group.slower li"].splitlines()[1:-1] == [
        "−28.0% in 2 steps, from 100 to 72.0 samples/s",
        "−10.0% on 7 Jan 2026. Changed then: sdk 1.0 → 2.0",
        "−20.0% on 12 Jan 2026. Changed then: sdk 2.0 → 3.0",
    ]


def test_a_row_has_the_figure_that_counts_and_its_cell_is_not_green(page):
    page.after(*nights(6, 100))
    assert page.has_green(CELL)
    page.after(*nights(1, 40, again=[79, 80, 81], confirmed=True))
    figures = [page[f".series.slower [data-unit='{u}']"] for u in ("samples/s", "tokens/s", "step")]
    assert figures == ["80.0\nmedian of 3", "10,240", "400 ms"]
    assert "Measured first\n40.0" in page[".series.slower dl"]
    assert (page[CELL].split(), page.has_green(CELL)) == (["1", "passed", "1", "slower"], False)


def test_charts_of_a_case_with_control_characters_are_drawn(page):
    page.after(run(case()), run(failure("a::\x1b\u202eb", text="c\u202e")))
    assert r"a::\x1b\u202eb" in page["#failures"]
    page.driver.execute_script("arguments[0].scrollIntoView()", page.find("#failures"))
    browser.settle(page.driver)
    script = "return Chart.getChart(document.querySelector('[data-chart=layers]')).data.labels[0]"
    assert page.driver.execute_script(script) == r"c\u202e.0"
