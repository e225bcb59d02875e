"""What `truestep guard` adds to a job after its first steps, beside the same job alone.

    python benchmarks/guard_cost.py [--traincheck BIN] [eager] [compiled] [ranks] [fast] [flat]

The job's steps are timed by the clock. To that comes the CPU time of guard and its judge, for each
rank, though they run beside the job. Steps vary by more than the 2% to be shown, so the sum is in
three parts: what the looks add to the guarded run's own median step, the other processes, and the
median step against that of the job alone, which runs at the same time and never counts as a gain.
`fast` has steps of 5 ms, and `flat` follows memory and disk over 100,000 steps. BIN is the `bin`
folder of an environment with TrainCheck. The exit status is 1 if a goal is missed, or if any weight
differs from that of the job alone.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("guard_jobs.py")
LAUNCHER = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
# The script's words, the ranks, and the most that guard may add.
JOBS = {
    "eager": ("384 6 800 evaluate", 1, 0.02),
    "compiled": ("384 6 800 evaluate compile", 1, 0.02),
    "ranks": ("384 6 400 evaluate", 2, 0.02),
    "fast": ("32 2 4000 evaluate", 1, 0.10),
}
GUARD = (sys.executable, "-m", "truestep", "guard", "--truestep-json=results.json", "--")
FIRST_STEPS, MOST_GROWTH = 5, 1.05
VARIABLES = {**os.environ, "OMP_NUM_THREADS": "1"}


class Run:
    """A job in a folder of its own, with the others that its command has started."""

    def __init__(self, *words: object, folder: Path | None = None) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = folder or Path(self._scratch.name)
        shutil.copy(SCRIPT, self.folder)
        (self.folder / "times.json").unlink(missing_ok=True)
        variables = {**VARIABLES, "TIMES": str(self.folder / "times.json")}
        variables["PATH"] = f"{Path(str(words[0])).parent}{os.pathsep}{os.environ['PATH']}"
        with (self.folder / "log").open("w") as log:
            output = {"stdout": log, "stderr": log}
            self.process = psutil.Popen(map(str, words), cwd=self.folder, env=variables, **output)

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def others_seconds(self) -> float:
        """The CPU time of guard and of its judge."""
        seconds = 0.0
        for each in self.family():
            with contextlib.suppress(psutil.Error):
                if "TRUESTEP_WATCH" not in each.environ():
                    seconds += sum(each.cpu_times()[:2])
        return seconds

    def move_to(self, core: int) -> None:
        for each in self.family():
            with contextlib.suppress(psutil.Error):
                if each.cmdline()[1:2] == [SCRIPT.name]:
                    each.cpu_affinity([core])

    def has_a_verdict(self) -> bool:
        return (self.folder / "results.json").exists()

    def finish(self) -> dict:
        if self.process.wait():
            raise SystemExit((self.folder / "log").read_text()[-3000:])
        return json.loads((self.folder / "times.json").read_text())


def job(words: str, ranks: int = 1) -> list[str]:
    return [sys.executable, *LAUNCHER * (ranks > 1), SCRIPT.name, *words.split()]


def added(words: str, ranks: int) -> tuple[float, bool]:
    """The share that guard adds, and whether the weights are the same."""
    beside, run, marks = Run(*job(words, ranks)), Run(*GUARD, *job(words, ranks)), []
    cores = psutil.Process().cpu_affinity()[:2]
    while run.process.poll() is None and not (run.folder / "times.json").exists():
        cores.reverse()  # the cores of a shared machine differ in speed
        if ranks == 1:
            beside.move_to(cores[0])
            run.move_to(cores[-1])
        if run.has_a_verdict():
            marks.append((time.monotonic(), run.others_seconds()))
        time.sleep(0.5)
    alone, guarded = beside.finish(), run.finish()
    bare, steps = (own["seconds"][FIRST_STEPS:] for own in (alone, guarded))
    (timeline,) = json.loads((run.folder / "results.json").read_text())["scripts"][0]["timelines"]
    # A look ends as the step after it begins.
    looked = {n for own in timeline["looks"] for n in range(own["first"] - 1, own["last"] + 1)}
    usual = statistics.median(steps)
    extra = sum(own - usual for n, own in enumerate(steps, FIRST_STEPS) if n in looked)
    (began, first), (ended, last) = marks[0], marks[-1]
    parts = {
        "the looks": extra / (len(steps) * usual),
        "other processes": (last - first) / (ended - began) / ranks,
        "plain steps": usual / statistics.median(bare) - 1,
    }
    said = ", ".join(f"{name} {share:+.1%}" for name, share in parts.items())
    print(f"steps of {usual * 1000:.1f} ms, {len(timeline['looks'])} looks: {said}", end="; ")
    return sum(max(0, share) for share in parts.values()), alone["weights"] == guarded["weights"]


def is_flat() -> bool:
    run, sizes = Run(*GUARD, *job("8 1 100000 evaluate")), []
    while run.process.poll() is None and not (run.folder / "times.json").exists():
        with contextlib.suppress(psutil.Error, OSError):
            if run.has_a_verdict():
                disk = sum(file.lstat().st_size for file in run.folder.rglob("*"))
                sizes.append((sum(each.memory_info().rss for each in run.family()), disk))
        time.sleep(2)
    run.finish()
    quarter = len(sizes) // 4
    growths = []
    for what, own in zip(("memory", "disk"), zip(*sizes, strict=True), strict=True):
        early, late = (statistics.median(own[n * quarter : (n + 1) * quarter]) for n in (0, 3))
        print(f"flat: {what} is {early / 1e6:.1f} MB in the first quarter, {late / 1e6:.1f} last")
        growths.append(late / early)
    return max(growths) <= MOST_GROWTH


def traincheck_adds(programs: Path, words: str) -> float:
    """It learns from a short run, and then checks a longer one online."""

    def collect(name: str, line: str, *more: str) -> Run:
        (folder / f"{name}.sh").write_text(f"python {SCRIPT.name} {line}\n")
        flags = f"--pyscript={SCRIPT.name}", f"--shscript={name}.sh", "--models-to-track=model"
        return Run(
            programs / "traincheck-collect", *flags, f"--output-dir={name}", *more, folder=folder
        )

    with tempfile.TemporaryDirectory() as scratch:
        folder, size = Path(scratch), " ".join(words.split()[:2])
        collect("learnt", f"{size} 3").finish()
        infer = [programs / "traincheck-infer", "-f", "learnt"]
        subprocess.run(infer, cwd=folder, env=VARIABLES, check=True, capture_output=True)
        (folder / "checked").mkdir()
        sampled = "--sampling-interval=10", "--warm-up-steps=3"
        run = collect("checked", words, "--invariants=invariants.json", *sampled)
        while not list((folder / "checked").glob("trace*")) and run.process.poll() is None:
            time.sleep(0.5)
        online = [programs / "traincheck-onlinecheck", "-f", "checked", "-i", "invariants.json"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        checker = psutil.Popen(online, cwd=folder, env=VARIABLES, **quiet)
        try:
            checked = run.finish()["seconds"][FIRST_STEPS:]
        finally:
            checker.kill()
    bare = Run(*job(words)).finish()["seconds"][FIRST_STEPS:]
    return sum(checked) / sum(bare) - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "flat"])
    parser.add_argument("--traincheck", type=Path, metavar="BIN")
    given, is_met = parser.parse_args(), True
    for name in given.jobs:
        if name == "flat":
            is_met &= is_flat()
            continue
        words, ranks, goal = JOBS[name]
        print(f"{name}: ", end="")
        share, is_same = added(words, ranks)
        print(f"in all {share:+.1%}, with {'the same' if is_same else 'OTHER'} weights", flush=True)
        is_met &= share <= goal and is_same
        if name == "eager" and given.traincheck:
            theirs = traincheck_adds(given.traincheck.absolute(), words.replace(" 800", " 105"))
            print(f"TrainCheck adds {theirs:+.1%} to its steps, without its checker's own time")
            is_met &= share <= theirs / 2
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
