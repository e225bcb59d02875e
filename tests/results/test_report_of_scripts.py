"""The report of a watched or guarded script, and what becomes of its record on the way there."""

import json
import re

import browser
import pytest
from guarded import COMMAND, link, stale, timeline, watched
from nights import case, record, run, store, target
from report_page import Page
from selenium.webdriver import ActionChains

from truestep.protocol.watched import COMPARISONS, LINKS
from truestep.results.nightly.passes import Passes
from truestep.results.report import html, summary
from truestep.results.report.digest import Digest, NightStatus
from truestep.results.report.page.course import courses
from truestep.results.report.scripts import QUESTIONS
from truestep.results.storage.results import plain, read_run, without_secrets, write_results
from truestep.results.storage.secrets import Secrets

MARKUP = "<img src=x> </script> *b*"
IN_PART = link("backward", "unsupported", judged=12), [("backward", "all but lm_head")]


@pytest.fixture(scope="module")
def driver():
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def page(driver, tmp_path):
    yield Page(driver, tmp_path)
    assert driver.get_log("browser") == []


def long_run():
    job = timeline(1_000_000, 400, 600_000, unguarded_from=900_001, why_unguarded="disk full")
    odd = {"stage": "loop", "step": 250_000, "tensor": "dropout", "detail": "is off"}
    links = stale(601_504, 400_000), link("loop", warnings=[odd]), IN_PART[0]
    return watched(*links, gaps=IN_PART[1], headline="FAILED in combine", timelines=[job])


def course_of(data):
    return courses(Digest.of_run(record(data)).scripts[0])


def test_every_link_has_its_question():
    assert list(QUESTIONS) == [*LINKS, *COMPARISONS]


@pytest.mark.browser
def test_the_first_screen_has_the_script_the_line_the_steps_and_the_gaps(page):
    page.of(watched(stale(2, None), IN_PART[0], gaps=IN_PART[1], headline="FAILED in combine"))
    assert page["h1"] == "FAILED in combine"
    for words in (COMMAND, "train.py:88", "3 steps judged", "judged in part\nbackward: all but"):
        assert words in page["header"]
    assert page.find("header").rect["height"] < 500
    assert "hardware" not in page["main"]
    assert "not judged" not in page["#links"]
    page.find("#find").send_keys("in part")
    assert page.every("#rows code") == ["watch::backward"]


@pytest.mark.browser
def test_a_guarded_run_is_drawn_along_its_steps(page):
    page.of(long_run())
    script = """const all = document.querySelector(".over").getBoundingClientRect();
        const { left, right } = document.querySelector(arguments[0]).getBoundingClientRect();
        return [left, right].map((x) => Math.round(100 * (x - all.left) / all.width))"""
    for part, stretch in {
        ".over .onset.failed": [40, 60],
        ".over .onset.warning": [25, 25],
        ".over .unguarded": [90, 100],
        ".link path.failed": [60, 100],
        ".of-loss polyline": [0, 100],
        ".of-rate polyline": [0, 100],
    }.items():
        assert page.driver.execute_script(script, part) == stretch, part
    assert page.every(".link:has(path.failed) code") == ["combine"]
    assert page.every(".reason > span") == ["the first steps", "its turn", "an evaluation"]
    assert page.every(".course dd") == ["1,000,000", "400", "400", "1.6%", "900,001"]
    assert page.every(".pins p") == [
        "loop warns: first seen at step 250,000",
        "combine fails: began after step 400,000, which was sound, and by step 601,504 "
        "at train.py:88 on cuda:1, rank 1 on node7",
    ]
    assert "from step 900,001: disk full" in page["header"]
    ActionChains(page.driver, 0).move_to_element(page.find(".pin.failed")).perform()
    assert re.match(r"Step (59|60)\d,\d+: .*judged: ", page[".reading"])


@pytest.mark.browser
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_guarded_run_can_be_read_on_a_phone(page, theme):
    page.of(long_run(), width=360, theme=theme)
    page.click(".looks > summary")
    assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 360
    assert browser.small_targets(page.driver) == []
    assert browser.faint_text(page.driver) == []
    script = """return [...document.querySelectorAll(".axis small")]
        .filter((tick) => tick.checkVisibility()).map((tick) => tick.getBoundingClientRect())
        .flatMap(({ left, right }) => [left, right])"""
    edges = page.driver.execute_script(script)
    assert len(edges) >= 4
    assert edges == sorted(edges)


@pytest.mark.browser
def test_a_job_that_still_runs_has_its_verdict_so_far(page):
    waiting = {"gaps": [("saved", "nothing is saved")], "timelines": [timeline(500, 20)]}
    page.of(watched(link("saved", "unsupported"), complete=False, **waiting))
    assert (page["h1"], page.is_green) == ("SOUND so far", False)
    for words in ("still running", "20 of 500 steps judged so far", "not judged yet\nsaved"):
        assert words in page["header"]
    assert page.every(".notice, .cure") == []


def test_the_short_forms_say_that_the_job_still_runs_and_keep_text_as_text():
    data = watched(complete=False, timelines=[timeline(9, 3)], headline=MARKUP)
    digest = Digest.of_run(record(data))
    assert digest.status == NightStatus.BROKEN
    assert summary.text(digest).splitlines()[1:3] == [
        f"  {COMMAND}: 3 of 9 steps judged so far",
        "  the job was still running when this was written, so this is the verdict so far",
    ]
    assert r"\<img src=x\>" in summary.markdown(digest)


def test_a_scripts_texts_are_not_markup():
    job = timeline(9, 3, job=MARKUP, unguarded_from=5, why_unguarded=MARKUP)
    job["looks"][0].update(reasons=[MARKUP], failed=[MARKUP])
    failed = stale(3, 1, line=MARKUP, device=MARKUP, hint=MARKUP, detail=MARKUP)
    data = watched(failed, command=MARKUP, headline=MARKUP, timelines=[job, job])
    page = html.render(Digest.of_run(record(data)))
    assert "<img" not in page
    assert page.count("&lt;img src=x&gt;") > 10


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"steps": 1, "losses": [[1, 2.0]], "rates": [[1, 0.0]], "unguarded_from": 0},
        {"steps": 3, "losses": [[1, -2.0], [2, float("nan")], [9, 1e300]], "spent": float("nan")},
        {"looks": [{"first": 7, "last": 5, "looks": 0}], "unguarded_from": 10**9},
    ],
)
def test_an_odd_timeline_stays_within_its_picture(job):
    page = html.render(Digest.of_run(record(watched(stale(4, 8), timelines=[job]))))
    drawn = " ".join(re.findall(r' (?:points|d)="(.*?)"|$', page))
    drawn += " ".join(re.findall(r'style="((?:left|width): [^";]*)', page))
    numbers = [float(number) for number in re.findall(r"-?[\d.]+|nan|inf", drawn)]
    assert "Along the steps" in page
    assert all(0 <= number <= 100 for number in numbers)


def test_several_looks_in_one_entry_do_not_claim_the_steps_between():
    looks = [{"first": 11, "last": 50, "judged": ["loss"], "looks": 5}]
    (course,) = course_of(watched(timelines=[{"steps": 100, "looks": looks}]))
    ((marks,),) = (lane.marks for lane in course.link_lanes() if lane.marks)
    assert (marks.sure, marks.among) == ("M10 0H11V1H10zM49 0H50V1H49z", "M10 0H50V1H10z")


def test_a_finding_is_pinned_to_the_job_that_met_it():
    jobs = [timeline(100, 100), timeline(100, 100, bad_from=40)]
    assert [len(own.pins) for own in course_of(watched(stale(40, 39), timelines=jobs))] == [0, 1]


def test_a_file_without_scripts_has_a_scripts_headline():
    data = watched(stale(2, None), IN_PART[0], gaps=IN_PART[1])
    del data["scripts"]
    page = html.render(Digest.of_run(record(data)))
    assert "<h1>FAILED in combine: 7 links judged, 1 not judged</h1>" in page
    assert "train.py:88" in page.partition("<header")[2].partition("</header>")[0]


def test_a_gap_in_every_link_takes_one_line_of_the_header():
    names = LINKS[:8]
    links = [link(name, "unsupported", judged=1) for name in names]
    data = watched(*links, gaps=[(name, "not the last steps") for name in names])
    header, _, rest = html.render(Digest.of_run(record(data))).partition("</header>")
    assert header.count(">judged in part<") == 1
    assert ", ".join(names) in header
    assert rest.count("not the last steps") == 8


def test_a_script_beside_other_cases_keeps_its_own_verdict():
    data = watched(IN_PART[0], gaps=IN_PART[1], headline="NO VERDICT without backward")
    data["cases"].append(case(outcome="failed"))
    data["targets"].append(target())
    digest = Digest.of_run(record(data))
    assert digest.headline == "Not all was judged and 1 case fails"
    assert digest.problems == ["judged in part: watch::backward: all but lm_head"]
    assert "<b>NO VERDICT without backward</b>" in html.render(digest)


def test_results_keep_a_timeline_whole_and_a_night_keeps_its_totals(tmp_path):
    data = long_run()
    write_results(tmp_path / "results.json", record(data))
    assert read_run(tmp_path / "results.json").scripts == record(data).scripts
    night = store(tmp_path, data).read(1).last_run
    (job,) = night.scripts[0].timelines
    assert (job.steps, job.unguarded_from, job.looks, job.losses) == (1_000_000, 900_001, (), ())
    page = html.render(Digest.of_run(night))
    assert "400 of 1,000,000 steps judged" in page
    assert ">judged in part<" in page


def test_a_night_keeps_the_scripts_of_its_first_pass(tmp_path):
    passes = Passes([], tmp_path)
    passes._absorb("conformance", record(watched()))
    passes._absorb("benchmarks", record(run(case())))
    assert [script.command for script in passes.run.scripts] == [COMMAND]


def test_masking_hides_a_scripts_secrets_and_spares_its_ids():
    secret = "MADEUP-0123456789"
    job = timeline(99, 20, 50, job=f"train.py --api-key {secret}", why_unguarded=f"no {secret}")
    data = record(watched(command="train.sh", timelines=[job]))
    assert secret not in json.dumps(plain(without_secrets(data)))
    data = record(watched(label="t::epoch", timelines=[timeline(99, 20, 50)]))
    secrets = Secrets().learn(env={"A": "epoch", "B": "turn", "C": "combine", "D": "kernels"})
    assert secrets.masked(data).scripts == data.scripts
