"""Does the method cry wolf? Healthy targets over many seeds, in every workload and precision.

    python benchmarks/false_alarms.py [--first-seed 20000] [--scale 1.0] [TARGET ...]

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
from pathlib import Path

HEALTHY = Path(__file__).with_name("healthy")
SEEDS = {
    "other_kernels": 32,
    "ipu:single": 8,
    "cpu:ddp": 4,
    "deepspeed:zero2": 5,
    "deepspeed:zero3": 3,
    "torchax": 8,
}


def python_for(target):
    if target != "torchax":
        return sys.executable
    script = Path(__file__).parents[1] / "scripts" / "torchax-env"
    return subprocess.check_output([script, sys.executable], text=True).strip()


def run(target, seeds, first_seed, folder):
    results = Path(folder, "results.json")
    words = [python_for(target), "-m", "pytest", HEALTHY, "-q", f"--target={target}"]
    words += ["--truestep-plugin=other_kernels", f"--truestep-seed={first_seed}"]
    words += [f"--known-failures={HEALTHY / 'known_failures.toml'}"]
    environment = {**os.environ, "SEEDS": str(seeds), "PYTHONPATH": str(HEALTHY)}
    subprocess.run([*words, f"--truestep-json={results}"], env=environment, capture_output=True)
    return json.loads(results.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", default=list(SEEDS))
    parser.add_argument("--first-seed", type=int, default=20000)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of seeds")
    arguments = parser.parse_args()
    total, alarms = 0, 0
    for target in arguments.targets:
        seeds = max(1, round(SEEDS.get(target, 4) * arguments.scale))
        with tempfile.TemporaryDirectory() as folder:
            results = run(target, seeds, arguments.first_seed, folder)
        steps, closest = collections.Counter(), 0.0
        for case in results["cases"]:
            if case["outcome"] in ("failed", "error"):
                alarms += 1
                print(f"ALARM in {case['id']}: {case['reason']}")
            elif case["outcome"] == "unsupported":
                print(f"not counted: {case['id']}, since {case['reason']}")
            elif "test_no_alarm" in case["id"]:
                steps[case["id"].split("-")[2]] += case["steps_unlike_the_twin"]
                closest = max(closest, case["closest"])
        total += steps.total()
        print(f"{target}: {seeds} seeds, steps {dict(steps)}, closest {closest:.2f}", flush=True)
        for note in results["targets"][0]["notes"]:
            if note.endswith("is caught"):
                print(f"  {note}")
    print(f"{alarms} alarms in {total:,} steps")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
