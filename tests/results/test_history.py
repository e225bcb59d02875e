"""The history's files, and what a night's verdict makes of earlier nights."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from driving import environment
from nights import BENCHMARK, CHECK, benchmark, case, failure, record, run, store, target

from truestep.cli import main
from truestep.results.nightly import changes
from truestep.results.report.digest import NightStatus
from truestep.results.storage.history import History

STEADY = case("masks::test_steady[npu:default]")
EMULATOR = target(backend="emulator", hardware=False)


def verdict(folder, *runs):
    return changes.digest(store(folder, *runs).read(365))


def outcomes(*words):
    return [
        run(STEADY, case(outcome=word), targets=[target(sdk=n)]) for n, word in enumerate(words)
    ]


def speeds(*values, **more):
    return [run(benchmark(value), **more) for value in values]


@pytest.mark.parametrize(
    ("words", "kind", "status", "since", "versions"),
    [
        (["passed", "passed"], None, 0, None, ()),
        (["failed"], "failing", 1, None, ()),
        (["passed", "failed"], "broke", 1, None, ("sdk 0 → 1",)),
        (["passed", "error"], "broke", 3, None, ("sdk 0 → 1",)),
        (["passed", "failed", "error", "failed"], "still", 1, 2, ("sdk 0 → 1",)),
        (["failed", "passed"], "fixed", 0, None, ()),
        (["passed", "known"], "listed", 0, None, ()),
        (["passed", "unsupported"], "dropped", 1, None, ("sdk 0 → 1",)),
        (["passed", "error", "unsupported", "unsupported"], "dropped", 1, 3, ("sdk 0 → 2",)),
        (["unsupported", "unsupported"], None, 0, None, ()),
    ],
)
def test_each_change_of_outcome_is_named_and_dated(tmp_path, words, kind, status, since, versions):
    digest = verdict(tmp_path, *outcomes(*words))
    assert (list(digest.changes), digest.status) == ([kind] if kind else [], status)
    for change in digest.changes.get(kind, ()):
        assert (change.since and change.since.day, change.versions) == (since, versions)


def test_a_night_with_the_target_down_is_broken_and_hides_nothing_from_the_next(tmp_path):
    down = run(case(outcome="error", rerun="x", reason="no driver"), targets=[target(backend=None)])
    digest = verdict(tmp_path, run(STEADY, case()), down)
    assert (digest.status, digest.changes) == (NightStatus.BROKEN, {})
    assert digest.problems == ["nothing was judged for npu: no driver"]
    assert list(verdict(tmp_path, run(STEADY, case(outcome="unsupported"))).changes) == ["dropped"]


def test_a_pass_on_an_emulator_is_not_held_against_the_hardware(tmp_path):
    runs = run(STEADY, case(), targets=[EMULATOR]), run(STEADY, case(outcome="unsupported"))
    digest = verdict(tmp_path, *runs)
    assert (digest.status, digest.drift) == (NightStatus.WELL, ["npu: backend emulator → chip"])


def test_a_case_that_is_no_longer_run_is_shown(tmp_path):
    digest = verdict(tmp_path, run(STEADY, case()), run(STEADY))
    assert [change.case.id for change in digest.changes["missing"]] == [CHECK]


@pytest.mark.parametrize("other", [EMULATOR, target(machine="Chip X2; 16 cores")])
def test_figures_of_another_backend_or_machine_are_another_series(tmp_path, other):
    digest = verdict(tmp_path, *speeds(*[100] * 6), *speeds(*[5] * 6, targets=[other]))
    tonight = {round(t.level): not (t.is_absent or t.job) for t in digest.trends}
    assert tonight == {100: False, 5: True}
    assert digest.status == NightStatus.WELL


def test_invalid_figures_count_toward_no_level(tmp_path):
    wrong = [run(benchmark(900, valid=False, invalid_because="wrong gradients"))] * 6
    (trend,) = verdict(tmp_path, *speeds(*[100] * 6), *wrong).trends
    assert (trend.state, round(trend.level), trend.points[-1].level) == ("invalid", 100, None)
    assert verdict(tmp_path, *speeds(*[100] * 6)).trends[0].state == "steady"


def test_a_slowdown_names_its_night_and_versions_and_lasts_until_accepted(tmp_path, capsys):
    slow = speeds(*[90] * 5, targets=[target(sdk="2.0")])
    digest = verdict(tmp_path, *speeds(*[100] * 9), *slow, *speeds(90, targets=[target(sdk="3.0")]))
    assert digest.status == NightStatus.SLOWER
    assert digest.story(digest.trends[0]) == [
        "−10.0% since 10 Jan 2026, from 100 to 90.0 samples/s",
        "Changed then: sdk 1.0 → 2.0",
    ]
    assert main(["accept", "--history", str(tmp_path), "bert"]) == 4
    assert BENCHMARK in capsys.readouterr().err
    assert main(["accept", "--history", str(tmp_path), "[npu:*-gpt-", "--note", "safer"]) == 0
    digest = verdict(tmp_path, *speeds(90))
    assert (digest.status, digest.trends[0].accepted) == (NightStatus.WELL, "safer")
    assert verdict(tmp_path, *speeds(*[80] * 4)).status == NightStatus.SLOWER


def test_one_acceptance_covers_a_slide_of_small_steps(tmp_path):
    slide = speeds(*(speed for speed in (100, 98, 96, 94, 92) for _ in range(12)))
    assert verdict(tmp_path, *slide).status == NightStatus.SLOWER
    assert main(["accept", "--history", str(tmp_path)]) == 0
    assert verdict(tmp_path).status == NightStatus.WELL


def test_lost_support_can_be_accepted_once(tmp_path):
    store(tmp_path, *outcomes("passed", "unsupported"))
    assert main(["accept", "--history", str(tmp_path)]) == 0
    assert verdict(tmp_path, *outcomes("unsupported")).status == NightStatus.WELL
    assert verdict(tmp_path, *outcomes("passed", "unsupported")).status == NightStatus.FAILED


def spoilt(**changes):
    return json.dumps({**run(case()), **changes}).encode()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        spoilt()[:90],
        b"\0" * 50,
        b"\xff\xfa\x01",
        b"[" * 100_000,
        b"null",
        spoilt(format=2),
        spoilt(started="yesterday"),
        spoilt(targets=[target(machine=["a"])]),
        spoilt(cases=[{"id": "a", "outcome": "passed"}]),
        spoilt(cases=[case(on="unlisted")]),
        spoilt(cases=[case(throughput={"samples_per_second": "fast"})]),
        spoilt(cases=[case(curves={"train": [[1]]})]),
    ],
    ids=lambda content: str(len(content)),
)
def test_a_damaged_night_is_skipped_with_a_warning_and_left(tmp_path, capsys, content):
    store(tmp_path, *outcomes("passed", "passed", "failed"))
    damaged = sorted(tmp_path.glob("nights/*"))[1]
    damaged.write_bytes(content)
    assert main(["report", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert f"a night is skipped: {damaged}" in err
    assert "Changed then: sdk 0 → 2" in out
    assert damaged.name in (tmp_path / "report.html").read_text()
    assert damaged.read_bytes() == content


def test_a_damaged_acceptance_accepts_nothing(tmp_path):
    store(tmp_path, *outcomes("passed", "unsupported"))
    main(["accept", "--history", str(tmp_path)])
    next(tmp_path.glob("accepted/*")).write_text('{"format": 1, "accepted": [7]}')
    digest = verdict(tmp_path)
    assert digest.status == NightStatus.FAILED
    assert "run 'truestep accept' again" in digest.warnings[0]


def test_a_night_is_a_results_file_and_survives_windows(tmp_path, capsys):
    store(tmp_path, run(STEADY, case()), run(STEADY, failure()))
    old, new = sorted(tmp_path.glob("nights/*"))
    old.write_text(old.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert main(["compare", str(old), str(new)]) == 1
    assert "1 broke" in capsys.readouterr().out
    assert list(verdict(tmp_path).changes) == ["broke"]


def test_writers_at_the_same_moment_lose_no_night(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        names = list(pool.map(History(tmp_path).add, map(record, speeds(*range(1, 41)))))
    assert [night.name for night in History(tmp_path).read(365).nights] == sorted(set(names))
    assert len(set(names)) == 40


def test_a_kill_while_writing_leaves_the_history_as_it_was(tmp_path):
    store(tmp_path, run(case()))
    script = """import os, pathlib, sys, nights
os.fsync = lambda file: os.kill(os.getpid(), 9)
nights.store(pathlib.Path(sys.argv[1]), nights.run(nights.case()))"""
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], env=environment())
    assert (killed.returncode, len(os.listdir(tmp_path / "nights"))) == (-9, 2)
    past = History(tmp_path).read(365)
    assert (len(past.nights), past.warnings) == (1, [])


def test_a_night_on_which_all_fails_stays_small(tmp_path):
    wide = failure()
    wide.update(findings=wide["findings"] * 100, layers=wide["layers"] * 50)
    store(tmp_path, run(*({**wide, "id": f"a::b[{n}]"} for n in range(500))))
    (file,) = tmp_path.glob("nights/*")
    night = json.loads(file.read_text())
    assert file.stat().st_size < 2_000_000
    assert all(len(c["findings"]) + c["more_findings"] == 300 for c in night["cases"])
