"""What a reader asks of the page: where a case is, why it failed, and which target is faster."""

import browser
import pytest
from nights import BENCHMARK, CHECK, benchmark, case, failure, run, target
from report_page import Page
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

pytestmark = pytest.mark.browser
BOTH = [target(), target("sim", backend="emulator", hardware=False)]
ON_SIM = BENCHMARK.replace("npu", "sim")
A, B, C = (CHECK.replace("sgd", name) for name in ("a+1 & b", "b", "c"))
TOP = "return document.querySelector('.linked').getBoundingClientRect().top"


@pytest.fixture(scope="module")
def driver():
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def page(driver, tmp_path):
    yield Page(driver, tmp_path)
    assert driver.get_log("browser") == []


def search(page, words):
    page.find("#find").send_keys(Keys.CONTROL, "a", Keys.NULL, words)
    return page.every("#rows code")


def link_of(page, entry):
    return page.find(f"{entry} > .links a").get_dom_attribute("href")


def test_the_search_finds_every_kind_of_case(page):
    theirs = run(case("other::test_job", on="sim"), targets=BOTH[1:])
    ours = [case(A), case(B, "known", reason="a vendor's bug"), failure(C), benchmark(100)]
    old = benchmark(7, "throughput::test_old")
    page.after(theirs, run(*ours, old, case("x::test_gone")), run(*ours))
    assert (search(page, "A+1 gradients"), page.every("#rows .tag")) == ([A], ["passed"])
    assert search(page, "vendor's") == [B]
    assert search(page, "see blocks") == [C]
    assert search(page, "benchmark") == [BENCHMARK, old["id"]]
    assert (search(page, "gone"), page.every("#rows .tag")) == (["x::test_gone"], ["not run"])
    assert search(page, "test_job") == ["other::test_job"]
    assert page.every("#rows .tag") == ["passed", "emulator, not hardware", "job sim/quick"]
    assert (search(page, "no such thing"), page["#found"]) == ([], "No case matches")
    search(page, "vendor's")
    page.follow("#" + page.driver.current_url.partition("#")[2])
    assert page.every("#rows code") == [B]
    page.click("#clear")
    assert page.every("#results") == []


def test_each_count_opens_just_its_cases(page):
    def night(speed, last):
        passed = [case(f"masks::test_{n}") for n in range(30)]
        timed = [benchmark(speed), benchmark(9, ON_SIM, "sim", valid=False)]
        return run(*passed, case(A, last), failure(B), *timed, targets=BOTH)

    theirs = run(case("masks::test_job", on="far"), targets=[target("far")])
    page.after(*[night(100, "passed")] * 6, theirs, *[night(80, "unsupported")] * 4)
    page.click("#jobs summary")
    counts = page.driver.find_elements("css selector", ".totals a")
    assert {"1 slower", "1 invalid", "1 dropped", "32 passed"} <= {count.text for count in counts}
    for count in counts:
        count.click()
        browser.settle(page.driver)
        assert page["#found"].split()[0] == count.text.split()[0], count.text
    page.click("header .passed")
    assert len(page.every("#rows li")) == 25
    page.click("#more")
    assert (len(page.every("#rows li")), page.every("#more")) == (32, [])
    assert search(page, "throughput") == [BENCHMARK, ON_SIM]


def test_links_lead_to_the_same_entries_on_the_next_night(page):
    other = benchmark(5, BENCHMARK.replace("fp32", "bf16"))
    known = case("k::one", "known", reason="a vendor's bug")
    page.after(run(failure(A, text="x"), failure(B, text="y"), failure(C), known, benchmark(100)))
    links = {name: link_of(page, f'[id="case={name}"]') for name in (A, B, C)}
    timed, excused = link_of(page, ".series"), link_of(page, "#known .entry")
    # All positions shift, B is mended and C is gone.
    cases = [failure("a::new"), case("k::new", "known"), known, failure(A, text="x"), case(B)]
    page.after(run(*cases, other, benchmark(100)))
    for link, shows in ((links[A], A), (timed, "fp32-sgd]"), (excused, "a vendor's bug")):
        page.follow(link)
        assert shows in page[".linked[open] > summary"]
        assert 0 <= page.driver.execute_script(TOP) < 900
    page.follow(links[B])
    assert page.every("#rows li") == [f"{B} passed\n\nLink to this"]
    page.follow(links[C])
    assert page.every("#rows .tag") == ["not run"]
    page.follow("#case=never")
    assert page["#found"].startswith("never is not in this report")


def test_a_link_to_a_benchmark_keeps_to_its_machine_while_that_is_listed(page):
    page.after(run(benchmark(100)))
    old = link_of(page, ".series")
    page.after(run(benchmark(200), targets=[target(machine="Chip X2")]))
    page.follow(old)
    assert page[".linked [data-unit] b"] == "100"
    page.follow(old.partition("@")[0] + "@00000000")
    assert page[".linked [data-unit] b"] == "200"


def test_the_released_reports_links_lead_somewhere(page):
    timed = [benchmark(100), benchmark(5, "throughput::test_other")]
    page.after(run(failure(A), failure(B), failure(C, text="odd"), *timed))
    for link, shows in (("#failure-1", B), ("#series-1", "test_other")):
        page.follow(link)
        assert shows in page[".linked[open] > summary"]
        assert "on another night it may have meant another case" in page["#remark"]
    for link in ("#failure-7", "#unsupported"):
        page.follow(link)
        assert page["#remark"] == "What this link led to is not in this report."


def test_the_odd_failure_among_many_comes_first(page):
    def failing(n, cause, hint, **more):
        return {**failure(f"{CHECK}{n:03}"), "cause": cause, "hint": hint, **more}

    def kernel(n, name):
        found = {"stage": "gradient", "hint": name, "operator": name}
        return failing(n, "wrong_kernel", f"{name} is wrong", findings=[found])

    cases = [failing(n, "too_large", f"it is ×{2 + (n > 99)}") for n in range(117)]
    cases += [kernel(117, "aten.mm"), kernel(118, "aten.mm"), kernel(119, "aten.silu")]
    cases[-1]["bundle"] = "failures/odd.zip"
    errors = [case(f"e::{n}", "error", reason="on fire", rerun=f"pytest e{n}") for n in range(2)]
    page.after(run(*(case(one["id"]) for one in cases)), run(*errors, *cases))
    assert [row.splitlines()[0] for row in page.every(".cause > summary")] == [
        "1 failed new npu: likely cause: aten.silu is wrong",
        "2 failed new npu: likely cause: aten.mm is wrong",
        "117 failed new npu: likely cause: it is ×2",
        "2 errors npu: on fire",
    ]
    assert page.every(".group.broke code") == [f"{CHECK}{n:03}" for n in (119, 117, 118, 0)]
    page.click("//a[.='and 116 more with this cause']")
    assert page[".linked > summary"].startswith("117 failed")
    page.click(".cause > summary")
    assert page.every(".cause .command")[:2] == ["pytest blocks", "failures/odd.zip"]
    page.follow("#case=e::1")
    assert page.every(".cause .command") == ["pytest e0", "pytest e1"]


def test_the_error_that_stopped_a_target_has_its_rerun_command(page):
    told = case(A, "error", reason="no device", rerun="pytest a")
    page.after(run(told, case(B, "error", reason="the preflight failed")))
    assert page.every("#failures .command") == ["pytest a"]


def test_two_targets_share_a_chart_with_a_ratio_and_a_table_to_copy(page):
    def night(speed, **more):
        wider = benchmark(600, ON_SIM.replace("fp32", "bf16"), "sim")
        return run(benchmark(speed), wider, benchmark(50, ON_SIM, "sim", **more), targets=BOTH)

    page.after(night(100.125), night(110, valid=False), night(123.456))
    assert page["#ratio"] == (
        "A, npu:default-gpt-fp32-sgd, is 2.47 times as fast as "
        "B, sim:default-gpt-fp32-sgd (emulator, not hardware): "
        "123.5 against 50 samples/s on 3 Jan 2026."
    )
    page.click("nav [href='#compare']")
    script = "return Chart.getChart('pair').data.datasets.map((d) => d.data.map((p) => p.y))"
    assert page.driver.execute_script(script) == [[100.125, 110, 123.456], [50, 50]]

    def press(*keys):
        ActionChains(page.driver, 0).send_keys(*keys).perform()
        browser.settle(page.driver)

    press(Keys.TAB, Keys.TAB, Keys.TAB, Keys.ENTER)
    press(Keys.TAB, Keys.ENTER, Keys.TAB)
    assert page.driver.switch_to.active_element.aria_role == "region"
    box = page.driver.execute_script("return document.body.appendChild(make('textarea'))")
    box.send_keys(Keys.CONTROL, "v")
    assert [line.split("\t") for line in box.get_property("value").splitlines()] == [
        [
            "Night",
            "A: samples/s of npu:default-gpt-fp32-sgd",
            "B: samples/s of sim:default-gpt-fp32-sgd (emulator, not hardware)",
            "A ÷ B",
        ],
        ["3 Jan 2026", "123.456", "50", "2.47"],
        ["2 Jan 2026", "110", "invalid", ""],
        ["1 Jan 2026", "100.125", "50", "2"],
    ]
    Select(page.find("#second")).select_by_visible_text("sim:default bf16")
    assert "only A has fp32; only B has bf16" in page["#caveats"]
    chosen = "#" + page.driver.current_url.partition("#")[2]
    page.after(night(300))
    page.follow(chosen)
    assert page["#ratio b"] == "0.5 times"


def test_an_invalid_figure_makes_no_ratio_and_is_marked_in_its_table(page):
    page.after(*[run(benchmark(100), benchmark(9, ON_SIM, "sim", valid=False), targets=BOTH)] * 2)
    assert page["#ratio"] == "There is no ratio, since B has no valid figure."
    page.click(".series.invalid > summary")
    page.click(".series.invalid .figures > summary")
    assert page.every(".series tbody td") == ["9", "", "invalid"] * 2


def test_the_page_says_what_was_judged_and_what_was_not(page):
    def link(name, outcome="passed", **more):
        return case(f"watch::{name}[mine]", outcome, **more)

    left_out = {"aten.bernoulli_": "it draws random numbers"}
    wrong = [{"stage": "operator", "tensor": "aten.mm", "operator": "aten.mm"}]
    cases = [
        link("backward", "unsupported", reason="it needs more memory"),
        link("combine", "failed", reason="stale gradients"),
        link("kernels", reason="9 calls", operators={"aten.add": 5, "aten.mm": 4}),
        link("loop", reason="a batch repeats\n  at train.py:7", warnings=[{}]),
        link("replicas", "unsupported", reason="there is one process"),
        case(A, "failed", operators={"aten.add": 2}, findings=wrong),
        case(B, operators_not_judged=left_out, not_judged=3),
        case(C, "unsupported", reason="it does not offer masks"),
    ]
    gap = {"name": cases[0]["id"], "target": "npu", "reason": "too large", "named": False}
    page.after(run(*cases, gaps=[gap]))
    assert list(zip(page.every(".chain code"), page.every(".chain .tag"))) == [
        ("kernels", "passed"),
        ("backward", "not judged"),
        ("combine", "failed"),
        ("replicas", "does not apply"),
        ("loop", "warning"),
    ]
    assert "at train.py:7" in page["#links"]
    page.click(".chain:has(.failed) a")
    assert "stale gradients" in page[".failure.linked"]
    assert page.every(".grid tbody tr") == [
        "aten.mm\twrong",
        "aten.add\tright",
        "aten.bernoulli_\tnot judged\t\nit draws random numbers",
    ]
    for words in ("too large", "does not offer masks", "draws random numbers", "3 comparisons"):
        assert words in page["#not-judged"]


def test_a_page_without_charts_leaves_their_library_out(page):
    page.after(run(case(), benchmark(100)))
    assert (page.folder / "report.html").stat().st_size < 50_000
    assert search(page, "gradients") == [CHECK]
