"""Warm workers against new ones for every case: the full loss-match suite of one configuration.

    python benchmarks/warm_workers.py [TARGET:CONFIG] [--sample N]

The warm run is also repeated in a shuffled order. All runs must give the same verdicts. Fresh
workers take about 10 s a case, so `--sample N` runs them on every Nth case and scales up.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """This file is also the pytest plugin that picks and orders the cases."""
    items[:] = items[:: int(os.environ["SAMPLE"])]
    if os.environ["SHUFFLE"]:
        random.Random(0).shuffle(items)


def run(target, folder, *options, sample=1, shuffle=False):
    results = Path(folder, "results.json")
    command = [sys.executable, "-m", "pytest", "--pyargs", "truestep_suites.test_loss_match"]
    command += ["-p", "warm_workers", f"--target={target}", "--truestep-level=full", *options]
    # DeepSpeed's own optimizers compile once, which is no matter of warm or cold.
    command += ["-k", "not optimizer.deepspeed", f"--truestep-json={results}"]
    settings = {"SAMPLE": str(sample), "SHUFFLE": "yes" * shuffle}
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **settings}
    began = time.monotonic()
    subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - began
    return seconds, {
        case["id"]: case["outcome"] for case in json.loads(results.read_text())["cases"]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", nargs="?", default="deepspeed:zero1")
    parser.add_argument("--sample", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        warm_seconds, warm = run(arguments.target, folder)
        _, shuffled = run(arguments.target, folder, shuffle=True)
        fresh_seconds, fresh = run(
            arguments.target, folder, "--truestep-fresh-workers", sample=arguments.sample
        )
    ratio = fresh_seconds / len(fresh) / (warm_seconds / len(warm))
    agree = shuffled == warm and fresh.items() <= warm.items()
    print(f"warm:  {len(warm)} cases in {warm_seconds:.0f} s")
    print(f"fresh: {len(fresh)} cases in {fresh_seconds:.0f} s")
    print(f"warm is {ratio:.1f} times faster; verdicts {'agree' if agree else 'DIFFER'}")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
