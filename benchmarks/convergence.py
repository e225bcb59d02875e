"""Does the convergence suite cry wolf, and what does it catch? Its four runs, over many seeds.

    python benchmarks/convergence.py [--seeds 5] [--target ipu:single ...]
    python benchmarks/convergence.py --faults [--seeds 5]

Other options go to pytest. The exit status is 1 if a healthy run does not pass.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from truestep.testing import assert_converges, cases
from truestep_suites import specs
from truestep_suites import test_convergence as suite

FIRST_SEED = 1000
SUPPORT = Path(__file__).resolve().parents[1] / "tests" / "support"


def every_run(scope):
    """No configuration leaves a run to another here."""
    for spec, precisions in specs.LONG_RUNS.values():
        yield specs.fitted(scope, spec, *precisions)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CONVERGENCE_SEEDS", "1"))))
@cases(every_run)
def test_run(device, spec, seed):
    assert_converges(
        device,
        spec.replace(seed=FIRST_SEED + seed),
        evaluate_every=suite.EVALUATE_EVERY,
        resume_after=suite.RESUME_AFTER,
    )
    # The summary lists each note once, so this shows how near to its 16 any run came.
    device.notes.append(f"a run passed with {device.verdict.twins + 1} of the twins")


def measure(seeds, options):
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CONVERGENCE_SEEDS": str(seeds), "PYTHONPATH": path}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        words = [__file__, "-q", "--tb=no", "--truestep-level=full", f"--truestep-json={results}"]
        words += ["--truestep-plugin=testbed.long_runs", *options]
        subprocess.run([sys.executable, "-m", "pytest", *words], env=environment, stdout=sys.stderr)
        if not results.exists():
            sys.exit("pytest ran no case")
        ran = [c for c in json.loads(results.read_text())["cases"] if c["outcome"] != "unsupported"]
        return ran or sys.exit("the target supports none of the runs")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--faults", action="store_true", help="run the planted faults")
    arguments, options = parser.parse_known_args()
    if arguments.faults:
        sys.path.append(str(SUPPORT))
        from testbed.long_runs import FAULTS

        options += [f"--target=long_run:{fault}" for fault in FAULTS]
    groups = {}
    for case in measure(arguments.seeds, options):
        groups.setdefault(re.search(r"\w+:\w+-\w+-\w+", case["id"])[0], []).append(case)
    print(f"{'run':<45} seeds  passed  failed  last loss  widest band")
    for name, group in groups.items():
        outcomes = [case["outcome"] for case in group]
        ends = [
            [curves[f"CPU validation, {edge}"][-1][1] for edge in ("low", "high")]
            for curves in (case.get("curves", {}) for case in group)
            if "CPU validation, low" in curves
        ] or [[float("nan")] * 2]
        print(
            f"{name:<45} {len(group):>5} {outcomes.count('passed'):>7} "
            f"{outcomes.count('failed'):>7} "
            f"{sum(map(sum, ends)) / 2 / len(ends):>10.3f} "
            f"{f'±{max(high - low for low, high in ends) / 2:.4f}':>12}"
        )
    healthy = [] if arguments.faults else [case for group in groups.values() for case in group]
    return int(any(case["outcome"] != "passed" for case in healthy))


if __name__ == "__main__":
    sys.exit(main())
