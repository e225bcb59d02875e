"""What tests need beyond pytest's own environment: other Pythons, and a Slurm."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from driving import ROOT, SUITES, Outcome, environment, heed_signals

_HUNG_SECONDS = 900
_CANNOT_BE_BUILT_HERE = 69


@functools.cache
def interpreter(script, *arguments):
    """Of the environment that one of `scripts/*-env` builds."""
    done = subprocess.run([ROOT / "scripts" / script, *arguments], capture_output=True, text=True)
    if done.returncode == _CANNOT_BE_BUILT_HERE:
        lacking(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


def python38():
    return interpreter("python38-env")


def lacking(reason):
    """Skip for want of a program, except where every test must run."""
    if os.environ.get("TRUESTEP_TEST_EVERYTHING"):
        pytest.fail(f"{reason}, and TRUESTEP_TEST_EVERYTHING is set")
    pytest.skip(reason)


def wait_for(condition):
    began = time.monotonic()
    while not (found := condition()):
        assert time.monotonic() - began < _HUNG_SECONDS
        time.sleep(0.2)
    return found


class Slurm:
    """Runs commands in the namespaces of `scripts/with-slurm`."""

    def __init__(self, pid, configuration):
        self._enter = ["nsenter", f"--target={pid}", "--net", "--uts"]
        self.variables = {"SLURM_CONF": f"/proc/{pid}/root{configuration}"}

    def start(self, *words, **arguments):
        return psutil.Popen(
            [*self._enter, *map(str, words)],
            env=environment(cold=True, PYTHONUNBUFFERED="1", **self.variables),
            preexec_fn=heed_signals,
            **{"stdin": subprocess.DEVNULL, **arguments},
        )

    def ask(self, *words):
        process = self.start(*words, stdout=subprocess.PIPE, text=True)
        output, _ = process.communicate()
        assert process.returncode == 0
        return output

    def jobs(self, name):
        """The state of each job that ever had this name, oldest first."""
        options = ("--noheader", "--states=all", "--sort=i", "--format=%T")
        return self.ask("squeue", f"--name={name}", *options).split()

    @contextlib.contextmanager
    def full(self):
        """Another user's job holds both nodes."""
        words = ("srun", "--job-name=other", "--nodes=2", "--exclusive", "--quiet", "cat")
        other = self.start(*words, stdin=subprocess.PIPE)
        try:
            wait_for(lambda: "RUNNING" in self.jobs("other"))
            yield
        finally:
            other.communicate()

    def suites(self, folder, *arguments):
        return Running(self, folder, arguments)


class Running:
    """pytest on the suites, while it runs."""

    def __init__(self, slurm, folder, arguments):
        self._log, self._results = folder / "output.txt", folder / "results.json"
        words = ["pytest", SUITES, "-p", "no:cacheprovider", f"--truestep-json={self._results}"]
        with self._log.open("w") as log:
            streams = {"stdout": log, "stderr": subprocess.STDOUT}
            self.process = slurm.start(
                sys.executable, "-m", *words, *arguments, cwd=folder, **streams
            )

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        wait_for(lambda: self.process.poll() is not None or condition())
        assert condition(), self.output

    def finish(self):
        status = self.process.wait(_HUNG_SECONDS)
        results = json.loads(self._results.read_text()) if self._results.exists() else {}
        return Outcome(status, self.output, results)


def require_slurm():
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if not all(shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "srun", "ip")):
        lacking("Slurm is not installed (apt-get install slurmctld slurmd slurm-client iproute2)")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        lacking("a private Slurm needs root, to make its namespaces")


@contextlib.contextmanager
def private_slurm():
    require_slurm()
    words = [ROOT / "scripts" / "with-slurm", "sh", "-c", 'echo "$SLURM_CONF" && exec cat']
    holder = psutil.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        configuration = holder.stdout.readline().strip()
        assert configuration, "scripts/with-slurm did not start"
        processes = holder.children(recursive=True)
        yield Slurm(next(p.pid for p in processes if p.name() == "slurmctld"), configuration)
    finally:
        holder.communicate()
    assert [process for process in processes if process.is_running()] == []
    assert not Path(configuration).parent.exists()
