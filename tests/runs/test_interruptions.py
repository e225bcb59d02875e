"""However a run ends, it leaves no process, lease or folder; and two runs can share a folder."""

import json
import signal
import sys
import time

import psutil
import pytest
from driving import SUITES, TESTBED, environment, heed_signals

from truestep.runs.planning.leases import DevicePool
from truestep.runs.running.cleanup import Tenancy, sweep
from truestep.runs.running.workdir import Workdir, new_run_folder

PATIENCE = 120


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class HungRun:
    """One case has passed, and the worker hangs in the next while it holds the only device."""

    def __init__(self, folder, target, *more):
        self.folder, chosen = folder, "test_gradients and (gpt-fp32 or awkward)"
        words = [SUITES, *TESTBED, f"--target={target}", "--target-option=devices=2", "-k", chosen]
        self.process = psutil.Popen(
            [sys.executable, "-m", "pytest", *words, "--truestep-json=results.json", "-v", *more],
            cwd=folder,
            env=environment(cold=True, TMPDIR=str(folder), PYTHONUNBUFFERED="1"),
            stdout=(folder / "output").open("w"),
            preexec_fn=heed_signals,
        )
        wait_for(self._hangs)
        self.family = self.process.children(recursive=True)

    def _hangs(self):
        output = (self.folder / "output").read_text()
        assert self.process.poll() is None, output
        workers = self.folder.glob(".truestep/runs/*/*/workers/*")
        return "PASSED" in output and any(
            (w / "stuck").exists()
            or any("last words" in f.read_text() for f in w.glob("rank1.log"))
            for w in workers
        )

    def check_nothing_is_left(self, monkeypatch):
        self.process.wait(PATIENCE)
        wait_for(lambda: all(map(is_gone, self.family)))
        assert list((self.folder / ".truestep" / "runs").iterdir()) == []
        monkeypatch.setattr("tempfile.tempdir", str(self.folder))
        (kind,) = {lock.name.partition(".")[0] for lock in self.folder.glob("truestep-leases-*/*")}
        DevicePool(kind, ("0", "1")).lease(2).release()

    def check_results(self):
        results = json.loads((self.folder / "results.json").read_text())
        assert results["complete"] is False
        assert [case["outcome"] for case in results["cases"]] == ["passed"]


@pytest.mark.parametrize(
    ("ending", "target"),
    [
        (signal.SIGINT, "fragile:rank_hang"),
        (signal.SIGTERM, "unruly:stuck"),
        (signal.SIGHUP, "fragile:rank_hang"),
        (signal.SIGKILL, "fragile:rank_hang"),
        (signal.SIGKILL, "unruly:stuck"),
    ],
)
@pytest.mark.slow
def test_a_signal_to_pytest(tmp_path, monkeypatch, ending, target):
    run = HungRun(tmp_path, target)
    assert len(run.family) >= 3
    run.process.send_signal(ending)
    run.check_nothing_is_left(monkeypatch)
    if ending != signal.SIGKILL:
        run.check_results()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_signal_to_an_xdist_worker(tmp_path, monkeypatch, ending):
    run = HungRun(tmp_path, "unruly:stuck", "-n1", "--max-worker-restart=0")
    (worker,) = [child for child in run.process.children() if child.children()]
    worker.send_signal(ending)
    run.check_nothing_is_left(monkeypatch)
    run.check_results()


def test_a_dead_runs_folder_is_swept_and_a_live_ones_is_not(tmp_path):
    live, dead, starting = (new_run_folder(tmp_path) for _ in range(3))
    tenancy = Tenancy(live)
    (lock,) = live.iterdir()
    (dead / lock.name).touch()
    (elsewhere := new_run_folder(tmp_path)).joinpath("live.another-host").touch()
    sweep(tmp_path / "runs")
    assert set((tmp_path / "runs").iterdir()) == {live, starting, elsewhere}
    tenancy.end()
    assert not live.exists()


def test_two_runs_keep_the_same_failure_apart_and_a_later_one_replaces_both(tmp_path):
    (trace := tmp_path / "7").mkdir()
    (trace / "trace.json").touch()
    runs = [Workdir(new_run_folder(tmp_path), "main") for _ in range(2)]
    kept = [run.keep_failure("a::case[x]", [trace]) for run in runs]
    assert len(set(kept)) == 2
    assert all((folder / "7" / "trace.json").exists() for folder in kept)
    for run in runs:
        run.run.rmdir()
    latest = Workdir(new_run_folder(tmp_path), "main").keep_failure("a::case[x]", [trace])
    assert list((tmp_path / "failures").iterdir()) == [latest]
