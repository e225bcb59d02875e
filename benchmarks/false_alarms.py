"""Does the method cry wolf? Healthy targets over many seeds, in every workload and precision.

    python benchmarks/false_alarms.py [--first-seed 30000] [--keep FOLDER] [--most N] [TARGET ...]

The work comes in pieces of a few seeds. With --keep, each piece's results stay in that folder, and
a later run with the same folder goes on from there; --most stops after so many new pieces.
Only a step whose gradients differ from the twin's counts, since any other passes untested.
The exit status is 1 if there is any alarm.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from truestep.worker.host.machine import usable_cores

HEALTHY = Path(__file__).with_name("healthy")
# How many pieces each target gets, and the most seeds that a workload has in one.
PIECES = {
    "other_kernels": (6, 10),
    "ipu:single": (1, 2),
    "cpu:ddp": (1, 1),
    "deepspeed:zero2": (1, 1),
    "deepspeed:zero3": (1, 1),
    "torchax": (1, 1),
}
# On these, each of 20 seeds trains `gpt` in every precision, and one trains the other workloads.
MESHES = (
    *("cpu:tensor_parallel", "cpu:pipeline", "cpu:hsdp", "cpu:fsdp2_tensor_parallel"),
    "deepspeed:autotp",
)
PIECES.update(dict.fromkeys(MESHES, (1, 20)))
PRECISIONS = ("fp32", "bf16", "fp16")


def python_for(target):
    if target != "torchax":
        return sys.executable
    script = Path(__file__).parents[1] / "scripts" / "torchax-env"
    return subprocess.check_output([script, sys.executable], text=True).strip()


def pieces(targets, first_seed, scale):
    """Each is a target, a first seed and a test."""
    for target in targets:
        count, seeds = PIECES.get(target, (1, 1))
        for seed in range(first_seed, first_seed + max(1, round(count * scale)) * seeds, seeds):
            yield target, seed, "test_no_alarm"
        if target == "other_kernels":
            yield target, first_seed, "test_smallest_error"


def run(target, seed, test, results):
    print(f"running {target} from seed {seed}: {test}", flush=True)
    partial = results.with_suffix(".partial")  # so that a piece that is cut short is run again
    words = [python_for(target), "-m", "pytest", HEALTHY, "-q", f"--target={target}", "-k", test]
    words += ["--truestep-plugin=other_kernels", f"--truestep-seed={seed}"]
    words += [f"--known-failures={HEALTHY / 'known_failures.toml'}", f"--truestep-json={partial}"]
    environment = {**os.environ, "PYTHONPATH": str(HEALTHY)}
    environment["MOST_SEEDS"] = str(PIECES.get(target, (1, 1))[1])
    environment["ON_EVERY_SEED"] = "gpt" if target in MESHES else ""
    environment["OMP_WAIT_POLICY"] = "passive"  # on busy cores, threads that spin take ages
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1) or not partial.exists():
        sys.exit(f"{target} did not run with seed {seed}:\n{done.stdout}{done.stderr}")
    partial.rename(results)


def groups_of(target, case):
    """The lines of the table to which a case counts."""
    yield target
    if "-dropout" in case["id"]:
        yield "of all those, with dropout"
    if case["workload"].startswith("kernel_"):
        yield f"of all those, {case['workload']}"


def tally(finished):
    steps, alarms, closest = collections.defaultdict(collections.Counter), 0, 0.0
    for target, results in finished:
        for case in results["cases"]:
            if case["outcome"] in ("failed", "error"):
                alarms += 1
                print(f"ALARM in {case['id']}: {case['reason']}")
            elif case["outcome"] == "unsupported":
                print(f"not counted: {case['id']}, since {case['reason']}")
            elif "test_no_alarm[" in case["id"]:
                closest = max(closest, case["closest"])
                for group in groups_of(target, case):
                    steps[group][case["id"].split("-")[2]] += case["steps_unlike_the_twin"]
        for note in results["targets"][0]["notes"]:
            if note.endswith("is caught"):
                print(note)
    print(f"| Steps of | {' | '.join(PRECISIONS)} |\n|---|---|---|---|")
    for group in sorted(steps, key=lambda group: group.startswith("of all")):
        print(f"| {group} | {' | '.join(f'{steps[group][p]:,}' for p in PRECISIONS)} |")
    total = sum(steps[target].total() for target in {target for target, _ in finished})
    print(f"{alarms} alarms in {total:,} steps; the closest came to {closest:.2f} of its limit")
    return alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", default=list(PIECES))
    parser.add_argument("--first-seed", type=int, default=30000)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of pieces")
    parser.add_argument("--keep", type=Path, help="a folder for the pieces of this version's run")
    parser.add_argument("--most", type=int, help="how many new pieces to run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (arguments.keep or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        files = {
            piece: folder / "{}.{}.{}.json".format(*piece).replace(":", "-")
            for piece in pieces(arguments.targets, arguments.first_seed, arguments.scale)
        }
        left = [piece for piece in files if not files[piece].exists()][: arguments.most]
        # A piece's processes take turns, and so fill one core.
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(lambda piece: run(*piece, files[piece]), left))
        finished = [
            (p[0], json.loads(file.read_text())) for p, file in files.items() if file.exists()
        ]
    alarms = tally(finished)
    print(f"{len(finished)} of {len(files)} pieces are done")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
