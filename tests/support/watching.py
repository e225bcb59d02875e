"""Running `truestep watch` as a user does."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from driving import SUPPORT, Outcome, environment, heed_signals

SCRIPT = SUPPORT / "watched_script.py"


def variables(*paths, **more):
    """Those of a shell in which this environment is active."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return environment(*paths, PATH=path, OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", **more)


def start(folder, *words, env=None):
    command = [sys.executable, "-m", "truestep", "watch", "--truestep-json=results.json", *words]
    with (folder / "output.txt").open("w") as output:
        return subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=env or variables(),
            stdout=output,
            stderr=subprocess.STDOUT,
            preexec_fn=heed_signals,
        )


def finish(folder, process):
    status, file = process.wait(), folder / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    return Outcome(status, (folder / "output.txt").read_text(), results)


def watch(folder, *words, env=None):
    return finish(folder, start(folder, *words, env=env))


def processes_of(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TRUESTEP_WATCH", "").startswith(f"{folder}/"):
                found.append(process)
    return found


def assert_nothing_is_left(folder):
    """No process, no record, and the script did not reach its end."""
    assert processes_of(folder) == []
    assert list((folder / ".truestep" / "runs").iterdir()) == []
    assert not [*folder.glob("finished"), *set_aside(folder).keys() & {"finished"}]


def set_aside(folder):
    """The files that the last command saved, by the names that it gave them."""
    saved = max(folder.glob(".truestep/watch/*"), key=lambda path: path.stat().st_mtime) / "saved"
    return {str(path.relative_to(saved)): path for path in saved.rglob("*") if not path.is_dir()}


def log_of(folder):
    (log,) = folder.glob(".truestep/watch/*/command.log")
    return log.read_text()


def wait_until(holds):
    began = time.monotonic()
    while not holds():
        assert time.monotonic() - began < 200
        time.sleep(0.05)
