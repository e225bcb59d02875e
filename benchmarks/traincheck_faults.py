"""The faults of TrainCheck's evaluation (Jiang et al., OSDI 2025), given to both tools.

    python benchmarks/traincheck_faults.py [--traincheck BIN] [SETTING ...]

Each kind is written anew in silent_faults/train.py, and run with the fault and without it. BIN is
the `bin` folder of an environment that has TrainCheck and torch. TrainCheck learns from a sound run
of the very same setting on another seed, which is the best that it can be given. The exit status is
1 if truestep misses a fault or raises a false alarm.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("silent_faults") / "train.py"
SETTINGS = {
    "never_cleared": (1, "stackoverflow-60335387"),
    "optimizer_of_frozen_weights": (1, "pytorch-forum-84911"),
    "frozen_too_late": (1, "mmpretrain-702"),
    "dropout_in_evaluation": (1, "transformers-33844"),
    "workers_share_a_seed": (1, "stackoverflow-67180955"),
    "compiled_step_lost": (1, "pytorch-115607"),
    "ddp_hooks_lost": (2, "pytorch-104336"),
    "ddp_bypassed": (2, "x-jxmnop-ddp-out-of-sync"),
    "message_lost": (2, "pytorch-84803, pytorch-96600, baichuan2-86"),
    "clip_on_one_rank": (2, "deepspeed-1801"),
}
"""The number of ranks, and the faults of that kind, by TrainCheck's names."""
SECONDS = 600


def run(words: list, folder: Path) -> subprocess.CompletedProcess:
    path = f"{Path(words[0]).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    words = ["timeout", SECONDS, *words]
    return subprocess.run(list(map(str, words)), cwd=folder, env=variables, **output)


def command(python: object, setting: str, *words: str) -> list[str]:
    ranks = SETTINGS[setting][0]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return [str(python), *launcher * (ranks > 1), "train.py", setting, *words]


def truestep(setting: str, folder: Path) -> list[str]:
    """What it says with the fault, and without. Empty is no alarm."""
    flags = ["--strict", *["--compiled"] * ("compiled" in setting)]
    if setting == "clip_on_one_rank":  # it splits its weights by hand, which is not followed
        flags.append("--truestep-accept-gap=backward,replicas")
    said = []
    for words in (["faulty", "1"], ["1"]):
        watched = command(sys.executable, setting, *words)
        done = run([sys.executable, "-m", "truestep", "watch", *flags, "--", *watched], folder)
        if done.returncode not in (0, 1):
            raise SystemExit(done.stdout)
        found = re.findall(r"^(\S+ (?:fails|warns))", done.stdout, re.MULTILINE)
        said.append(", ".join(dict.fromkeys(found)))
    return said


def traincheck(programs: Path, setting: str, folder: Path) -> list[str]:
    def collect(name: str, *words: str) -> None:
        line = shlex.join(command("python", setting, *words))
        (folder / f"{name}.sh").write_text(f"{line}\n")
        flags = ["--pyscript=train.py", f"--shscript={name}.sh", "--models-to-track=model"]
        require(run([programs / "traincheck-collect", *flags, f"--output-dir={name}"], folder))

    collect("learnt", "0")
    require(run([programs / "traincheck-infer", "-f", "learnt"], folder))
    said = []
    for name, words in (("faulty", ["faulty", "1"]), ("sound", ["1"])):
        collect(name, *words)
        done = run([programs / "traincheck-check", "-f", name, "-i", "invariants.json"], folder)
        broken = re.search(r"Total failed invariants: (\d+)", require(done).stdout)
        said.append(f"{broken[1]} invariants" if broken and int(broken[1]) else "")
    return said


def require(done: subprocess.CompletedProcess) -> subprocess.CompletedProcess:
    if done.returncode:
        why = "ran out of time" if done.returncode == 124 else done.stdout.strip().splitlines()[-1]
        raise ChildProcessError(f"{Path(done.args[2]).name}: {why[:100]}")
    return done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="SETTING", default=list(SETTINGS))
    parser.add_argument("--traincheck", type=Path, metavar="BIN")
    given = parser.parse_args()
    tools = {"truestep": truestep}
    if given.traincheck:
        tools["TrainCheck"] = lambda *both: traincheck(given.traincheck.absolute(), *both)
    rows: dict[str, list[tuple[str, str, float]]] = {name: [] for name in tools}
    for setting in given.settings:
        for name, tool in tools.items():
            with tempfile.TemporaryDirectory() as folder:
                shutil.copy(SCRIPT, folder)
                began = time.monotonic()
                try:
                    caught, alarm = tool(setting, Path(folder))
                except ChildProcessError as error:
                    print(f"{setting:28} {name:10} did not run: {error}", flush=True)
                    continue
                rows[name].append((caught, alarm, seconds := time.monotonic() - began))
            words = f"faulty: {caught or 'MISSED'}; sound: {alarm or 'no alarm'}"
            print(f"{setting:28} {name:10} {seconds:4.0f} s  {words}", flush=True)
    for name, own in rows.items():
        caught, alarms = (sum(bool(row[place]) for row in own) for place in (0, 1))
        seconds = sum(row[2] for row in own)
        print(f"{name}: {caught} of {len(own)} caught, {alarms} false alarms, {seconds:.0f} s")
    return int(any(alarm or not caught for caught, alarm, _ in rows["truestep"]))


if __name__ == "__main__":
    sys.exit(main())
