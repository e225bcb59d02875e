"""`truestep guard` as a user runs it: the job stays its own, whatever becomes of guard."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from driving import SUPPORT, heed_signals
from watching import processes_of, variables, wait_until

from truestep.errors import SetupError
from truestep.results.units import parse_share

JOB = ("python", str(SUPPORT / "guarded_script.py"))
GUARD = (sys.executable, "-m", "truestep", "guard", "--truestep-json=results.json")


def start(folder, *words, options=()):
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        return subprocess.Popen(
            [*GUARD, *options, "--", *JOB, *words],
            cwd=folder,
            env=variables(),
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=heed_signals,
        )


def read(folder):
    out, err, results = ((folder / name).read_text() for name in ("out", "err", "results.json"))
    return out, err, json.loads(results)


def run(folder, *words, options=(), given=b""):
    process = start(folder, *words, options=options)
    process.communicate(given)
    return process.returncode, *read(folder)


def alone(folder, *words, given=b""):
    done = subprocess.run(
        [*JOB, *words], cwd=folder, env=variables(), input=given, capture_output=True
    )
    return done.stdout.decode()


def has_results(folder):
    path = folder / "results.json"
    return path.exists() and json.loads(path.read_text())["scripts"][0]["timelines"]


def test_the_job_keeps_its_input_its_output_and_every_bit(tmp_path):
    options = ["--budget=100%", "--truestep-html=page.html"]
    status, out, err, results = run(tmp_path, "echo", options=options, given=b"hello")
    assert (status, out) == (0, alone(tmp_path, "echo", given=b"hello")), err
    assert re.match(r"SOUND: \d+ links judged, 0 not judged", err)
    assert results["complete"]
    assert results["scripts"][0]["timelines"][0]["steps"] == 30
    assert "guarded_script.py" in (tmp_path / "page.html").read_text()
    assert (processes_of(tmp_path), os.listdir(tmp_path / ".truestep/runs")) == ([], [])


@pytest.mark.slow
def test_a_finding_is_told_once_while_the_job_runs_and_each_signal_comes_once(tmp_path):
    guard = start(tmp_path, "stale", "waits")
    wait_until(lambda: has_results(tmp_path) and "failed" in json.dumps(read(tmp_path)[2]["cases"]))
    wait_until((tmp_path / "waiting").exists)
    _, err, results = read(tmp_path)
    assert not results["complete"]
    assert re.search(r"combine fails at step 1\d: .* still holds the last step's gradient", err)
    assert re.search(r"at \S*guarded_script.py:\d+\n  on cpu, rank 0 on .* sound at step 1\n", err)
    guard.send_signal(signal.SIGUSR1)
    wait_until(lambda: not psutil.wait_procs([psutil.Process(guard.pid)], 1)[0])
    os.killpg(guard.pid, signal.SIGINT)  # as a terminal does
    wait_until(lambda: not psutil.wait_procs([psutil.Process(guard.pid)], 1)[0])
    (tmp_path / "enough").touch()
    guard.communicate()
    out, err, _ = read(tmp_path)
    assert guard.returncode == 1
    assert out.startswith(f"signals [{int(signal.SIGUSR1)}, {int(signal.SIGINT)}]")
    assert err.count("still holds") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("word", "right"), [("fails", 7), ("dies", -signal.SIGTERM)])
def test_a_job_that_fails_gives_its_own_status(tmp_path, word, right):
    status, _, err, _ = run(tmp_path, "stale", word)
    assert status == right
    assert "FAILED in combine" in err


@pytest.mark.slow
def test_stop_ends_the_job_outside_a_save(tmp_path):
    status, out, err, _ = run(tmp_path, "stale", "waits", "saves", options=["--stop"])
    assert (status, out) == (1, ""), err
    assert (tmp_path / "checkpoint.pt").stat().st_size == 400
    assert processes_of(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(("word", "why"), [("fills", "cannot be written"), ("breaks", "broke")])
def test_the_job_outlives_its_recorder(tmp_path, word, why):
    status, out, err, _ = run(tmp_path, word, "stale")
    assert (status, out) == (3, alone(tmp_path, "stale")), err
    assert re.search(f"\nunguarded from step 4, since the .*{why}", err)
    assert "Traceback" not in err


@pytest.mark.slow
def test_the_job_outlives_guard(tmp_path):
    guard = start(tmp_path, "waits")
    wait_until(lambda: has_results(tmp_path))
    guard.kill()
    guard.communicate()
    wait_until(lambda: "is unguarded from step" in read(tmp_path)[1])
    wait_until(lambda: read(tmp_path)[2]["scripts"][0]["timelines"][0]["unguarded_from"])
    (tmp_path / "enough").touch()
    wait_until(lambda: not os.listdir(tmp_path / ".truestep/runs"))
    assert "weights" in read(tmp_path)[0]


@pytest.mark.verify
def test_a_compiled_job_keeps_the_compilers_own_random_numbers(tmp_path):
    status, out, err, _ = run(tmp_path, "compile", options=["--budget=100%"])
    assert (status, out) == (0, alone(tmp_path, "compile")), err


def test_a_command_that_does_not_train_runs_and_gets_no_verdict(tmp_path):
    done = subprocess.run(
        [*GUARD, "--", "echo", "hello"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (3, "hello\n")
    assert done.stderr.startswith("NOT JUDGED: the command started no Python program")


@pytest.mark.parametrize("typed", ["2%", "2", "0.02", " 2 % ", "2,0%", "+2.%"])
def test_a_budget_as_people_type_it(typed):
    assert parse_share(typed, "--budget") == pytest.approx(0.02)


@pytest.mark.parametrize("typed", ["", "0", "0%", "-1%", "101%", "nan", "two"])
def test_a_bad_budget_is_refused_with_an_example(typed):
    with pytest.raises(SetupError, match="such as 2%"):
        parse_share(typed, "--budget")
