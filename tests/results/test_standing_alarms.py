"""What stays in a verdict until it is mended or accepted, and whose verdict it is."""

import json
import random
from xml.etree import ElementTree

import pytest
from nights import BENCHMARK, CHECK, benchmark, case, record, run, store, target

from truestep.cli import main
from truestep.results.nightly import changes
from truestep.results.report.digest import NightStatus
from truestep.results.storage.history import History

ON_SIM = CHECK.replace("npu", "sim")
STEADY = case("masks::test_steady[npu:default]")
SLOWED = [run(case(), benchmark(speed)) for speed in [100] * 6 + [80] * 4]
INVALID = run(case(), benchmark(500, valid=False, invalid_because="it was not checked"))
ALONE = {"job": {"only": "benchmarks"}}


def verdict(folder, *runs):
    return changes.digest(store(folder, *runs).read(365))


def accept(folder, capsys, *words):
    capsys.readouterr()
    assert main(["accept", f"--history={folder}", *words]) == 0
    return capsys.readouterr().out


def both(outcome="passed", **more):
    return run(case(), case(ON_SIM, outcome, "sim"), targets=[target(), target("sim")], **more)


def daily(folder, days, *runs, first=0):
    """Each run once a day, an hour apart. Return the digest after each."""
    history, digests = History(folder), []
    for day in range(first, first + days):
        for hour, one in enumerate(runs):
            history.add(record({**one, "started": run(night=day + hour / 24)["started"]}))
            digests.append(changes.digest(history.read(365)))
    return digests


@pytest.mark.parametrize(
    ("tonight", "says"),
    [
        (INVALID, "Its last figure is invalid: it was not checked"),
        (run(case()), "Not measured since 10 Jan 2026"),
        (run(case(), job={"only": "conformance"}), "Not measured since 10 Jan 2026"),
        (run(case(), targets=[target(backend="emulator")]), "Not measured since 10 Jan 2026"),
    ],
    ids=["invalid", "absent", "skipped", "elsewhere"],
)
def test_a_slowdown_stands_until_it_is_accepted_with_its_size(tmp_path, capsys, tonight, says):
    digest = verdict(tmp_path, *SLOWED, *[tonight] * 3)
    assert (digest.status, digest.headline) == (NightStatus.SLOWER, "1 benchmark is slower")
    assert digest.story(*digest.having("slower"))[-1] == says
    main(["report", str(tmp_path), f"--junit-xml={tmp_path}/j.xml"])
    (failure,) = ElementTree.parse(tmp_path / "j.xml").iter("failure")
    assert says in failure.text
    said = accept(tmp_path, capsys)
    assert said.startswith(f"accepted {BENCHMARK}: −20.0%, from 100 to 80.0 samples/s")
    assert verdict(tmp_path, tonight).overall == NightStatus.WELL


def test_a_slowdown_ends_by_recovering_after_an_invalid_night(tmp_path):
    back = run(case(), benchmark(100, again=[100] * 3, confirmed=True))
    assert verdict(tmp_path, *SLOWED, INVALID, back).status == NightStatus.WELL


def test_accept_reads_as_many_nights_as_the_last_verdict_did(tmp_path, capsys):
    store(tmp_path, *SLOWED, run(case(), benchmark(80), job={"nights": 4}))
    assert accept(tmp_path, capsys).startswith("nothing to accept")


@pytest.mark.parametrize("seed", range(8))
def test_accept_takes_what_the_report_showed_and_no_more(tmp_path, capsys, seed):
    other = run(case(), benchmark(50), targets=[target(machine="another")])
    choices = [INVALID, run(case()), both(), both("failed"), other, run(benchmark(60), **ALONE)]
    store(tmp_path, *SLOWED, *random.Random(seed).choices(choices, k=5))
    main(["report", str(tmp_path)])
    shown = capsys.readouterr().out
    taken = [
        line.partition(" ")[2].split(": ")[0] for line in accept(tmp_path, capsys).splitlines()
    ]
    assert BENCHMARK in taken
    assert all(name.removeprefix("job ") in shown for name in taken)
    assert accept(tmp_path, capsys).startswith("nothing to accept")


@pytest.mark.parametrize(
    ("outcome", "status", "headline"),
    [
        ("passed", NightStatus.BROKEN, "1 target is missing"),
        ("failed", NightStatus.FAILED, "1 failing target is missing"),
    ],
)
def test_a_missing_target_stays_until_it_is_retired(tmp_path, capsys, outcome, status, headline):
    digest = verdict(tmp_path, both(outcome), both(outcome), *[run(case())] * 3)
    assert (digest.status, digest.headline) == (status, headline)
    said = accept(tmp_path, capsys, "target sim")
    assert said.startswith("retired target sim: last run on 2 Jan 2026")
    assert ("when 1 case failed" in said) == (outcome == "failed")
    assert verdict(tmp_path, run(case())).overall == NightStatus.WELL
    assert verdict(tmp_path, both(outcome), run(case())).status == status


def test_a_retired_target_takes_its_slowdown_along(tmp_path, capsys):
    slowed = [{**both(), "cases": both()["cases"] + night["cases"][1:]} for night in SLOWED]
    digest = verdict(tmp_path, *slowed, run(case(ON_SIM, on="sim"), targets=[target("sim")]))
    assert digest.headline == "1 target is missing and 1 benchmark is slower"
    accept(tmp_path, capsys, "target npu")
    assert verdict(tmp_path).overall == NightStatus.WELL


def test_a_stopped_night_offers_no_target_to_retire(tmp_path, capsys):
    assert verdict(tmp_path, both(), run(case(), complete=False)).status == NightStatus.BROKEN
    assert accept(tmp_path, capsys).startswith("nothing to accept")


def test_leaving_a_failing_case_out_does_not_mend_it(tmp_path, capsys):
    digest = verdict(tmp_path, run(STEADY, case(outcome="failed")), run(STEADY), run(STEADY))
    assert (digest.status, digest.headline) == (
        NightStatus.FAILED,
        "1 failing case is no longer run",
    )
    assert accept(tmp_path, capsys).startswith(f"retired {CHECK}")
    assert verdict(tmp_path, run(STEADY)).status == NightStatus.WELL


FAILING = run(STEADY, case(outcome="failed"), benchmark(100))
BESIDE = {
    "target": run(case(ON_SIM, on="sim"), targets=[target("sim")]),
    "machine": run(STEADY, case(), targets=[target(machine="Chip X2")]),
    "level": run(STEADY, level="full"),
    "benchmarks": run(benchmark(100), **ALONE),
    "benchmarks, as the release wrote them": run(benchmark(100)),
    "name": run(STEADY, case(outcome="unsupported"), job={"name": "new sdk"}),
}


@pytest.mark.parametrize("kind", BESIDE)
def test_two_jobs_keep_their_own_verdicts(tmp_path, kind):
    failing = {**FAILING, "job": {"name": "old sdk"}} if kind == "name" else FAILING
    digests = daily(tmp_path, 4, failing, BESIDE[kind])
    assert [digest.status for digest in digests] == [NightStatus.FAILED, NightStatus.WELL] * 4
    assert [list(digest.changes) for digest in digests[-2:]] == [["still"], []]
    (other,) = digests[-1].others
    assert (digests[-1].overall, other.headline) == (NightStatus.FAILED, "1 case still fails")
    assert other.job != digests[-1].job


def test_a_slowdown_fails_only_the_job_that_measures_it(tmp_path):
    checks = run(case(), job={"only": "conformance"})
    daily(tmp_path, 6, run(benchmark(100), **ALONE), checks)
    timed, checked = daily(tmp_path, 5, run(benchmark(80), **ALONE), checks, first=6)[-2:]
    assert (timed.status, checked.status, checked.overall) == (2, 0, 2)


@pytest.mark.parametrize("whole", [both(), run(case(), STEADY)], ids=["targets", "cases"])
def test_a_daily_job_on_a_part_of_another_is_told_apart_once_they_take_turns(tmp_path, whole):
    digests = daily(tmp_path, 4, whole, run(case()))[2:]
    assert [(d.overall, len(d.others), d.changes) for d in digests] == [
        (NightStatus.WELL, 1, {})
    ] * 6


def test_a_job_keeps_its_past_when_it_is_named_and_the_name_outlasts_its_targets(tmp_path):
    digest = verdict(tmp_path, *SLOWED, run(case(), job={"name": "main"}))
    assert (digest.job, digest.status, digest.others) == ("main", NightStatus.SLOWER, [])
    digest = verdict(tmp_path, {**BESIDE["target"], "job": {"name": "main"}})
    assert [missing.name for missing in digest.missing] == ["npu"]


def test_a_job_that_falls_silent_is_overdue_until_it_is_retired(tmp_path, capsys):
    daily(tmp_path, 3, run(case()), BESIDE["target"])
    digests = daily(tmp_path, 3, BESIDE["target"], first=3)
    assert [(d.status, d.overall) for d in (digests[0], digests[-1])] == [(0, 0), (0, 3)]
    assert accept(tmp_path, capsys, "--job=sim/quick").startswith("nothing to accept")
    assert accept(tmp_path, capsys).startswith("retired job npu/quick: last run on 3 Jan 2026")
    assert verdict(tmp_path).others == []


def test_a_job_whose_cases_another_has_taken_over_is_not_missed(tmp_path):
    digest = verdict(tmp_path, *[run(case())] * 3, *[run(case(), STEADY, level="full")] * 4)
    assert (digest.overall, digest.others) == (NightStatus.WELL, [])


@pytest.mark.parametrize("content", ["{", json.dumps({**run(case()), "format": 2})])
def test_an_unreadable_newest_night_is_not_green_and_nothing_is_accepted(tmp_path, capsys, content):
    store(tmp_path, *[run(case())] * 3)
    max(tmp_path.glob("nights/*")).write_text(content)
    forms = [f"--markdown={tmp_path}/s.md", f"--junit-xml={tmp_path}/j.xml"]
    assert main(["report", str(tmp_path), *forms]) == 0
    assert capsys.readouterr().out.startswith("A newer night cannot be read")
    assert "✅" not in (tmp_path / "s.md").read_text()
    assert "verdict of 2 Jan 2026" in ElementTree.parse(tmp_path / "j.xml").findtext(".//error")
    assert main(["accept", f"--history={tmp_path}"]) == 4
    assert verdict(tmp_path, BESIDE["target"]).overall == NightStatus.BROKEN
    assert verdict(tmp_path, run(case())).overall == NightStatus.WELL


def test_an_unknown_job_is_refused_with_the_names(tmp_path, capsys):
    store(tmp_path, run(case()), run(benchmark(1), **ALONE))
    assert main(["report", str(tmp_path), "--job=npu"]) == 4
    assert "npu/quick, npu/quick/benchmarks" in capsys.readouterr().err
