"""What a command costs, over all the processes that it starts."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    seconds: float
    memory: int
    """The peak sum of resident sets, which counts a shared page once for each process."""
    disk: int
    """The peak size of the tensor files in its folder."""
    output: str

    def __str__(self) -> str:
        return (
            f"{self.cpu_seconds:.1f} CPU s, {self.seconds:.1f} s, {self.memory / 1e9:.1f} GB of "
            f"memory, {self.disk / 1e9:.2f} GB of disk"
        )


def cost_of(*words: str, workdir: Path | None = None, **variables: str) -> Cost:
    """Run a command in an empty folder. A failure ends the benchmark.

    A command that keeps its files in a `workdir` runs in the current folder instead.
    """
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that an orphan's time is counted too
    before, memory, disk = os.times(), 0, 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        cwd, env = None if workdir else folder, {**os.environ, **variables}
        process = subprocess.Popen(words, cwd=cwd, stdout=output, stderr=output, env=env)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                family = psutil.Process().children(recursive=True)
                memory = max(memory, sum(each.memory_info().rss for each in family))
                # Among the many files of small cases, a walk would slow what it measures.
                if workdir or memory > 2e9:
                    files = Path(workdir or folder).rglob("*.safetensors")
                    disk = max(disk, sum(file.stat().st_size for file in files))
            time.sleep(0.1)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        after = os.times()
        output.seek(0)
        said = output.read()
    if process.returncode:
        raise SystemExit(f"{said}\nthe command ended with status {process.returncode}")
    cpu_seconds = sum(after[2:4]) - sum(before[2:4])
    return Cost(cpu_seconds, after.elapsed - before.elapsed, memory, disk, said)
