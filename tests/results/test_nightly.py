"""`truestep nightly` as a scheduler runs it."""

import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from driving import ROOT, command, environment, run_suites
from nights import BENCHMARK, benchmark, case, record, run, store, target

from truestep.cli import main
from truestep.results.nightly.passes import Passes

PACED = ("--truestep-plugin", "testbed.paced", "--target", "paced", "-p", "no:cacheprovider")
TIMED = "test_training_step and gpt-fp32"
HISTORY = "truestep-history"


def nightly(folder, *words, pace=0.12, sdk="1.0", **variables):
    env = environment(folder, PACE=str(pace), PACED_SDK=sdk, **variables)
    return command(folder, "truestep", "nightly", *PACED, *words, env=env)


def last_night(folder):
    return json.loads(max(folder.glob(f"{HISTORY}/nights/*.json")).read_text())


@pytest.mark.slow
def test_a_planted_slowdown_of_a_fifth_is_flagged_dated_and_accepted(tmp_path):
    first = nightly(tmp_path, "--benchmark-only", "-k", TIMED)
    assert first.status == 0, first.output
    store(tmp_path / HISTORY, *[last_night(tmp_path)] * 3)

    options = ("--benchmark-only", "-k", TIMED, "--markdown=s.md", "--benchmark-json=b.json")
    slow = nightly(tmp_path, *options, "--with-version=commit=abc", pace=0.15, sdk="2.0")
    assert slow.status == 2, slow.output
    (throughput,) = (case["throughput"] for case in last_night(tmp_path)["cases"])
    assert throughput["confirmed"]
    assert len(throughput["again"]) == slow.output.count("again in fresh workers") >= 3
    (timed,) = json.loads((tmp_path / "b.json").read_text())["benchmarks"]
    assert timed["extra_info"]["samples_per_second"] == throughput["samples_per_second"]
    summary = (tmp_path / "s.md").read_text()
    assert "1 benchmark is slower" in summary
    assert "Changed then: sdk 1.0 → 2.0, commit none → abc" in summary
    assert "testbed, not hardware" in summary

    again = re.search("Measure it again: (.*)", slow.output)[1]
    env = environment(tmp_path, PACE="0.01", PACED_SDK="2.0")
    measured = command(tmp_path, *shlex.split(again), env=env)
    assert (measured.status, "samples/s" in measured.output) == (0, True), measured.output

    assert command(tmp_path, "truestep", "accept").output.startswith("accepted throughput::")
    assert "Nothing broke or slowed" in command(tmp_path, "truestep", "report").output


@pytest.mark.slow
def test_a_fault_fails_the_night_and_voids_its_throughput(tmp_path):
    chosen = "(test_gradients or test_training_step) and gpt-fp32-sgd"
    outcome = nightly(tmp_path, "-k", chosen, "--junitxml=j.xml", pace=0, PACED_FAULT="last_only")
    assert outcome.status == 1, outcome.output
    assert "workers [" in outcome.output or "worker [" in outcome.output
    cases = last_night(tmp_path)["cases"]
    assert {case["throughput"]["valid"] for case in cases if "throughput" in case} == {False}
    assert "accumulation is lost" in ElementTree.parse(tmp_path / "j.xml").findtext(".//failure")
    page = (tmp_path / HISTORY / "report.html").read_text()
    assert 'data-chart="layers"' in page
    assert "Invalid, so it counts toward no level" in page


def test_one_run_has_a_report_and_findings_in_pytests_junit(tmp_path):
    name = "loss_match::test_gradients[paced:default-gpt-fp32-sgd-acc3]"
    env = environment(PACE="0", PACED_SDK="1.0", PACED_FAULT="summed")
    files = ("--truestep-html=out/r.html", "--junitxml=j.xml")
    outcome = run_suites(tmp_path, *PACED, f"--truestep-case={name}", *files, env=env)
    assert outcome.verdicts == {name: "failed"}, outcome.output
    assert "<h1>1 case fails</h1>" in (tmp_path / "out/r.html").read_text()
    kept = ElementTree.parse(tmp_path / "j.xml").findall(".//property[@name='truestep.finding']")
    assert len(kept) == len(outcome.cases[0]["findings"]) > 1
    assert kept[0].get("value").startswith("gradient at step 1")


def test_bad_options_record_no_night(tmp_path):
    outcome = nightly(tmp_path, "-n0", "--truestep-case=nothing::such")
    assert outcome.status == 4
    assert "no case is nothing::such" in outcome.output
    assert not list(tmp_path.glob(f"{HISTORY}/nights/*"))


@pytest.mark.slow
def test_a_time_limit_leaves_a_broken_night(tmp_path):
    words = [sys.executable, "-m", "truestep", "nightly", *PACED, "-n0"]
    env = environment(PACE="0.1", PACED_SDK="1.0", PYTHONUNBUFFERED="1")
    with subprocess.Popen(words, cwd=tmp_path, env=env, text=True, stdout=subprocess.PIPE) as night:
        next(line for line in night.stdout if line.startswith("collected"))
        night.send_signal(signal.SIGTERM)
        output = night.stdout.read()
    assert night.returncode == 3, output
    assert last_night(tmp_path)["problems"] == ["the night was stopped by SIGTERM"]
    assert "truestep nightly: benchmarks" not in output


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """A night after six steady ones, whose pytest runs end as the test says."""
    monkeypatch.chdir(tmp_path)
    store(tmp_path / HISTORY, *[run(case(), benchmark(100))] * 6)

    def play(*endings):
        remaining = [(status, results and record(results)) for status, results in endings]
        monkeypatch.setattr(Passes, "_pytest", lambda self, title, extra: remaining.pop(0))
        status = main(["nightly"])
        assert not remaining
        return status

    return play


def timed(*speeds, **more):
    return [(0, run(benchmark(speed), **more)) for speed in speeds]


@pytest.mark.parametrize(
    "again",
    [timed(100, 99), [(3, None)], timed(70, targets=[target(machine="another")])],
    ids=["usual", "crashed", "elsewhere"],
)
def test_an_unconfirmed_suspect_is_shown_and_fails_nothing(scripted, capsys, again):
    assert scripted((0, run(case())), *timed(70), *again) == 0
    assert f"Suspects, not confirmed: 1\n  {BENCHMARK}" in capsys.readouterr().out


def test_a_slowdown_is_measured_again_only_when_it_comes_and_when_it_goes(scripted, capsys):
    assert scripted((0, run(case())), *timed(70, 70, 70, 70)) == 2
    assert scripted((0, run(case())), *timed(70)) == 2
    assert scripted((0, run(case())), *timed(100, 100, 100, 100)) == 0
    assert "Faster: 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("first", "second", "status", "says"),
    [
        ((-9, None), timed(100)[0], 3, "in the conformance pass, with signal 9"),
        ((1, run(case())), timed(100)[0], 3, "failed outside truestep's cases"),
        ((5, None), (5, None), 3, "no case ran"),
        ((0, run(case())), (5, None), 0, "Nothing broke"),
        ((0, run(case())), timed(5, targets=[target(backend="other")])[0], 3, "another backend"),
        ((1, run(case(outcome="failed"))), timed(50)[0], 1, "1 case broke"),
        ((1, run(case(outcome="unsupported"))), timed(100)[0], 1, "1 case lost support"),
    ],
)
def test_exit_statuses(scripted, capsys, first, second, status, says):
    assert scripted(first, second) == status
    assert says in capsys.readouterr().out


def gap(cause, **more):
    return [{"name": "npu:ddp", "target": "npu", "cause": cause, "reason": "no device", **more}]


@pytest.mark.parametrize(
    ("conformance", "benchmarks", "status", "listed"),
    [
        ({"judged": ["npu:ddp"]}, {"gaps": gap("no_verdict")}, 0, 0),
        ({"gaps": gap("no_verdict")}, {"judged": ["npu:ddp"]}, 0, 0),
        ({"gaps": gap("central")}, {"judged": ["npu:ddp"]}, 3, 1),
        ({"gaps": gap("central")}, {"gaps": gap("no_verdict")}, 3, 1),
        ({"gaps": gap("central", accepted=True)}, {}, 0, 1),
    ],
)
def test_a_night_has_the_gaps_of_both_passes(
    scripted, capsys, conformance, benchmarks, status, listed
):
    def ending(one, more):
        return int(any(not g.get("accepted") for g in more.get("gaps", ()))), run(one, **more)

    assert scripted(ending(case(), conformance), ending(benchmark(100), benchmarks)) == status
    tonight = capsys.readouterr().out
    main(["report"])
    for said in (tonight, capsys.readouterr().out):
        assert said.count("npu:ddp: no device") == listed
        assert ("Not all was judged" in said) == ("-gap=npu:ddp" in said) == bool(status)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["nightly", "--history", "file"], "change --history"),
        (["nightly", "--html", "."], "give --html the path of a file"),
        (["nightly", "--html=a", "--markdown=a"], "give --markdown another file"),
        (["nightly", "--nights", "0"], "at least 1"),
        (["nightly", "--markdown="], "is a variable unset?"),
        (["nightly", "--with-version", "abc"], "NAME=VALUE"),
        (["report"], "does not exist"),
        (["report", "file", "--html", "file"], "is also an input"),
        (["report", "--htm1"], "unrecognized"),
        (["accept", "--history", "."], "holds no readable night"),
    ],
)
def test_bad_input_is_named_before_anything_runs(tmp_path, monkeypatch, capsys, words, says):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text(json.dumps(run(case())))
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(words))
    assert stopped.value.code == 4
    assert says in capsys.readouterr().err


def test_the_cron_example_says_why_a_night_did_not_run(tmp_path):
    program = str(Path(sys.executable).with_name("truestep"))
    env = environment(TRUESTEP=program, NIGHTLY_FOLDER=str(tmp_path / "a folder"))
    script = ROOT / "examples/nightly/cron.sh"
    done = subprocess.run([script, "--nights=none"], env=env, text=True, capture_output=True)
    assert done.returncode == 4
    assert "'none' is not a whole number" in done.stdout
